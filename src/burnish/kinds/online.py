"""What the kinds have in common that train on the model's own answers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import model_validator

from burnish.core.settings import Resources
from burnish.data.records import DatasetType
from burnish.errors import SettingError
from burnish.kinds.context import Context
from burnish.kinds.generating import ASSUMED_PROMPT, GeneratingStage, ScoringStage
from burnish.kinds.stage import Estimate, Result
from burnish.kinds.training import TrainingStage
from burnish.sampling.generation import Generation

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from burnish.models.loading import ModelHead
    from burnish.models.source import ModelSource
    from burnish.scoring.completions import Prompt
    from burnish.training.job import TrainingJob
    from burnish.training.memory.workload import RowLengths, Workload


class OnlineStage(GeneratingStage, TrainingStage):
    dataset_type: ClassVar[DatasetType] = "prompts"

    @model_validator(mode="before")
    @classmethod
    def _decoding_from_trainer(cls, settings: Any) -> Any:
        """TRL's configs have these too, and users bring them along."""
        if not isinstance(settings, dict):
            return settings
        trainer, generation = settings.get("trainer", {}), settings.get("generation", {})
        if not (isinstance(trainer, dict) and isinstance(generation, dict)):
            return settings
        moved = {name: value for name, value in trainer.items() if name in Generation.model_fields}
        for name in moved.keys() & generation.keys():
            raise ValueError(f"{name} is set in both `trainer` and `generation`; keep the one in `generation`")
        kept = {name: value for name, value in trainer.items() if name not in moved}
        return settings | {"trainer": kept, "generation": generation | moved}

    @model_validator(mode="after")
    def _explores(self) -> Self:
        if self.generation.temperature == 0:
            raise ValueError("at `generation.temperature: 0` a prompt's answers are all alike; raise it")
        return self

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        remarks = super().check_resources(resources, device_type)
        if resources.samples_with_vllm(device_type) and (reason := self._why_not_vllm(resources)):
            if resources.sampler == "vllm" or resources.sampler_devices:
                raise SettingError(("resources", "sampler"), f"must be builtin, since {reason}.")
            remarks.append(f"It uses the built-in sampler, since {reason}.")
        if resources.strategy == "fsdp":
            remarks.append("While it samples, each rank holds the whole model.")
        if resources.tensor_parallel > 1:
            remarks.append("It does not use `tensor_parallel`, which is for stages that train nothing.")
        return remarks

    def _why_not_vllm(self, resources: Resources) -> str | None:
        if resources.context_parallel > 1:
            return "vLLM cannot follow ranks that share their passes"
        return "vLLM cannot follow `strategy: deepspeed`" if resources.strategy == "deepspeed" else None

    def trainer_arguments(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> dict[str, Any]:
        vllm = None if self._why_not_vllm(context.resources) else self.vllm_plan(context, self.model, job.encoder)
        return {"prompts": prompts, "generation": self.decoding(), "vllm": vllm}

    def run(self, context: Context) -> Result:
        from burnish.training.rl.rollouts import prompt_dataset
        from burnish.training.train import train

        job = self.job(context)
        prompts = self.prompts(context, self.model, job.encoder)
        if reader := self.on_validation(context):
            job = replace(job, held_out=reader.prompts(context, self.model, job.encoder, "validation"))
        arguments = self.trainer_arguments(context, job, prompts)
        metrics = train(job, self.trainer_class(), prompt_dataset(prompts), prompts[0].token_ids, **arguments)
        return self.result({"rows": len(prompts), **metrics}, context.out)

    def check_before_training(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> None:
        """What `check` can try without the models' weights."""

    def workload(self, source: "ModelSource", rows: "RowLengths | None") -> "Workload":
        """Describe what the stage holds in memory. `rows` are the prompts', and each completion is at its longest."""
        from burnish.training.memory.workload import RolloutSize, RowLengths

        new_tokens = self.generation.max_new_tokens
        mean = (rows.mean if rows else ASSUMED_PROMPT) + new_tokens
        longest = rows.longest if rows else ASSUMED_PROMPT + new_tokens
        sides, config = self.trainer_class().sides, self.trainer_config()
        per_prompt = sides * getattr(config, "num_generations", 1)
        count = per_prompt * self.batch_size * (getattr(config, "steps_per_generation", None) or 1)
        targets = new_tokens / mean
        shared = (1 - targets) * (1 - 1 / per_prompt)
        work = super().workload(source, RowLengths(sides * mean, sides * longest, targets, shared))
        return replace(work, answers=RolloutSize(count, longest - new_tokens, new_tokens, per_prompt))

    def estimate_on_data(self, context: Context) -> Estimate:
        from burnish.kinds.workload import with_aux_models

        job = self.job(context)
        if self.data not in context.inputs:
            return self.estimate_from_config(context)
        prompts = self.prompts(context, self.model, job.encoder)
        self.check_before_training(context, job, prompts)
        self.on_validation(context)
        lengths = [len(prompt.token_ids) for prompt in prompts]
        iterations = self.trainer.get("num_iterations", getattr(self.trainer_class().config_class, "num_iterations", 1))
        batches = len(prompts) // self.batch_size * int(str(iterations))
        estimate = self.estimate(
            job, len(prompts), sum(lengths), max(lengths) + self.generation.max_new_tokens, batches
        )
        return with_aux_models(estimate, self, context)

    def require_same_tokens(self, context: Context, job: "TrainingJob", setting: str) -> None:
        """Of a model that reads the token ids of the one that is trained."""
        from burnish.models.loading import load_encoder

        if (name := getattr(self, setting)) not in context.inputs:
            return
        if load_encoder(context.model(name), context.chat).tokenizer.get_vocab() != job.encoder.tokenizer.get_vocab():
            raise SettingError((setting,), f"is {name}, whose tokens are not those of {self.model}.")

    def load_aux_model(
        self, context: Context, job: "TrainingJob", setting: str, head: "ModelHead", is_trained: bool = False
    ) -> "PreTrainedModel":
        import torch

        from burnish.models.lazy_loading import load_unplaced
        from burnish.models.loading import fit_to_tokenizer, load_model

        self.require_same_tokens(context, job, setting)
        dtype = torch.float32 if is_trained else job.hardware.dtype
        source, is_sharded = context.model(getattr(self, setting)), job.resources.strategy == "fsdp"
        model = (
            load_unplaced(source, head, dtype) if is_sharded else load_model(source, head, dtype, job.hardware.device)
        )
        fit_to_tokenizer(model, job.encoder)
        return model


class RewardedStage(ScoringStage, OnlineStage):
    def outputs(self) -> list[str]:
        return [*super().outputs(), *["answers.jsonl"] * bool(self.rewards)]

    def trainer_arguments(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> dict[str, Any]:
        scorer = {"scorer": self.scorer(context, prompts, job.encoder)} if self.rewards else {}
        return super().trainer_arguments(context, job, prompts) | scorer

    def check_before_training(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> None:
        self.scorer(context, prompts, job.encoder, with_models=False)
