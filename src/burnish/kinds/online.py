"""The base classes of the online kinds, which train on completions that the model generates as it learns."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import model_validator

from burnish.core.settings import Resources
from burnish.data.records import DatasetType
from burnish.errors import SettingError
from burnish.kinds.context import Context
from burnish.kinds.defaults import DataSize
from burnish.kinds.generating import ASSUMED_PROMPT, GeneratingStage, ScoringStage
from burnish.kinds.images import image_notes
from burnish.kinds.stage import Estimate, Result
from burnish.kinds.training import TrainingStage
from burnish.sampling.generation import Generation

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from burnish.models.loading import ModelHead
    from burnish.models.source import ModelSource
    from burnish.scoring.completions import Prompt
    from burnish.scoring.episodes import EpisodeRunner
    from burnish.training.job import TrainingJob
    from burnish.training.memory.workload import RowLengths, Workload

__all__ = ["OnlineStage", "RewardedStage"]


class OnlineStage(GeneratingStage, TrainingStage):
    """A stage that trains on the model's own rollouts. Its dataset supplies only the prompts."""

    dataset_type: ClassVar[DatasetType] = "prompts"

    @model_validator(mode="before")
    @classmethod
    def _move_decoding_to_generation(cls, settings: Any) -> Any:
        """Accept decoding settings under `trainer` too, since that is where TRL's users put them."""
        if not isinstance(settings, dict):
            return settings
        trainer, generation = settings.get("trainer", {}), settings.get("generation", {})
        if not (isinstance(trainer, dict) and isinstance(generation, dict)):
            return settings
        moved = {name: value for name, value in trainer.items() if name in Generation.model_fields}
        for name in moved:
            if name in generation:
                raise ValueError(f"{name} is set in both `trainer` and `generation`; keep the one in `generation`")
        kept = {name: value for name, value in trainer.items() if name not in moved}
        return settings | {"trainer": kept, "generation": generation | moved}

    @model_validator(mode="after")
    def _check_temperature(self) -> Self:
        if self.generation.temperature == 0:
            raise ValueError("at `generation.temperature: 0` a prompt's completions are all alike; raise it")
        for name in self.generation.constraint():
            raise ValueError(
                f"`generation.{name}` is not for training, whose loss needs rollouts of the unconstrained model; "
                "reward the format instead"
            )
        return self

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        remarks = super().check_resources(resources, device_type)
        reason = self._why_not_vllm(resources)
        if reason and resources.samples_with_vllm(device_type):
            if resources.sampler == "vllm" or resources.sampler_devices:
                raise SettingError(("resources", "sampler"), f"must be builtin, since {reason}.")
            remarks.append(f"It uses the built-in sampler, since {reason}.")
        if resources.strategy == "fsdp":
            remarks.append("While it samples, each rank holds the whole model.")
        if resources.tensor_parallel > 1:
            remarks.append("It does not use `tensor_parallel`, which is for stages that train nothing.")
        return remarks

    def _why_not_vllm(self, resources: Resources) -> str | None:
        """Return why training with these resources cannot use vLLM, or None if it can."""
        if resources.context_parallel > 1:
            return "weight sync to vLLM does not work with `context_parallel`"
        if resources.strategy == "deepspeed":
            return "weight sync to vLLM does not work with `strategy: deepspeed`"
        return None

    def trainer_arguments(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> dict[str, Any]:
        """Return the keyword arguments that this kind's trainer gets besides the common ones."""
        vllm = None if self._why_not_vllm(context.resources) else self.vllm_launcher(context, self.model, job.encoder)
        runner = {"runner": self._runner(context, job)} if self.has_episodes else {}
        return {"prompts": prompts, "generation": self.decoding(), "vllm": vllm, **runner}

    def _runner(self, context: Context, job: "TrainingJob") -> "EpisodeRunner":
        from burnish.scoring.episodes import EpisodeRunner

        runner = EpisodeRunner(self, context.root, context.resources)
        runner.check_template(job.encoder)
        return runner

    def run(self, context: Context) -> Result:
        from burnish.training.rl.rollouts import prompt_dataset
        from burnish.training.train import train

        job = self.job(context)
        prompts = self.prompts(context, self.model, job.encoder)
        job, settings = self.job_with_choices(job, DataSize(self._steps_in_epoch(len(prompts))))
        if validation_stage := self.on_validation(context):
            job = replace(job, held_out=validation_stage.prompts(context, self.model, job.encoder, "validation"))
        arguments = self.trainer_arguments(context, job, prompts)
        metrics = train(job, self.trainer_class(), prompt_dataset(prompts), prompts[0].token_ids, **arguments)
        return replace(self.result({"rows": len(prompts), **metrics}, context.out), facts={"settings": settings})

    def _steps_in_epoch(self, prompts: int) -> int:
        default_iterations = getattr(self.trainer_class().config_class, "num_iterations", 1)
        return prompts // self.batch_size * self.checked_trainer().get("num_iterations", default_iterations)

    def check_before_training(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> None:
        """Raise for the mistakes that `burnish check` can find without loading any weights."""

    def workload(self, source: "ModelSource", rows: "RowLengths | None") -> "Workload":
        """Describe what the stage holds in memory. `rows` are the prompts', and each completion is at its longest."""
        from burnish.training.memory.workload import RowLengths

        new_tokens = self.generation.max_new_tokens
        mean = (rows.mean if rows else ASSUMED_PROMPT) + new_tokens
        longest = rows.longest if rows else ASSUMED_PROMPT + new_tokens
        return with_rollouts(super().workload(source, RowLengths(mean, longest)), self, new_tokens)

    def estimate_on_data(self, context: Context) -> Estimate:
        from burnish.kinds.workload import with_aux_models

        job = self.job(context)
        if self.data not in context.inputs:
            return self.estimate_from_config(context)
        prompts = self.prompts(context, self.model, job.encoder)
        self.check_before_training(context, job, prompts)
        if self.has_episodes:
            self._runner(context, job)  # for its check of the template
        self.on_validation(context)  # raises if there are no validation rows
        lengths = [len(prompt.token_ids) for prompt in prompts]
        longest = max(lengths) + self.generation.max_new_tokens
        estimate = self.estimate(job, len(prompts), sum(lengths), longest, self._steps_in_epoch(len(prompts)))
        notes = image_notes(token for prompt in prompts for token in prompt.token_ids)
        return with_aux_models(replace(estimate, notes=notes), self, context)

    def require_same_tokens(self, context: Context, job: "TrainingJob", setting: str) -> None:
        """Raise unless the model that `setting` names has the policy's vocabulary, whose token ids it will read."""
        from burnish.models.loading import load_encoder

        name = getattr(self, setting)
        if name not in context.inputs:
            return
        if load_encoder(context.model(name), context.chat).tokenizer.get_vocab() != job.encoder.tokenizer.get_vocab():
            raise SettingError((setting,), f"is {name}, whose tokens are not those of {self.model}.")

    def load_aux_model(
        self, context: Context, job: "TrainingJob", setting: str, head: "ModelHead", is_trained: bool = False
    ) -> "PreTrainedModel":
        """Load the auxiliary model that `setting` names, such as a teacher or a value model."""
        import torch

        from burnish.models.lazy_loading import load_unplaced
        from burnish.models.loading import fit_to_tokenizer, load_model

        self.require_same_tokens(context, job, setting)
        dtype = torch.float32 if is_trained else job.hardware.dtype
        source = context.model(getattr(self, setting))
        if job.resources.strategy == "fsdp":
            model = load_unplaced(source, head, dtype)
        else:
            model = load_model(source, head, dtype, job.hardware.device)
        fit_to_tokenizer(model, job.encoder)
        return model


class RewardedStage(ScoringStage, OnlineStage):
    """An online stage whose rollouts are scored by rewards."""

    def outputs(self) -> list[str]:
        if self.rewards:
            return [*super().outputs(), "answers.jsonl"]
        return super().outputs()

    def trainer_arguments(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> dict[str, Any]:
        scorer = {"scorer": self.scorer(context, prompts, job.encoder)} if self.rewards else {}
        return super().trainer_arguments(context, job, prompts) | scorer

    def check_before_training(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> None:
        self.scorer(context, prompts, job.encoder, with_models=False)  # for its self-test

    def estimate_on_data(self, context: Context) -> Estimate:
        from burnish.scoring.completions import text_prompts

        estimate = super().estimate_on_data(context)
        if not (estimate.steps and estimate.workload and estimate.workload.answers):
            return estimate
        config = self.trainer_config()
        steps_per_batch = (getattr(config, "steps_per_generation", None) or 1) * getattr(config, "num_iterations", 1)
        completions = estimate.workload.answers.total * ceil(estimate.steps / steps_per_batch)
        notes = self.judging_notes(context, text_prompts(self.records(context)), completions)
        return replace(estimate, notes=(*estimate.notes, *notes))


def with_rollouts(work: "Workload", stage: TrainingStage, new_tokens: int) -> "Workload":
    """Add an online stage's rollouts to a workload whose rows are each one prompt with its longest completion."""
    from burnish.training.memory.workload import RolloutSize, RowLengths

    assert work.training is not None
    mean, longest = work.training.rows.mean, work.training.rows.longest
    sides = stage.trainer_class().sides
    config = stage.trainer_config()
    per_prompt = sides * getattr(config, "num_generations", 1)
    count = per_prompt * stage.batch_size * (getattr(config, "steps_per_generation", None) or 1)
    completion_share = new_tokens / mean
    repeated_share = (1 - completion_share) * (1 - 1 / per_prompt)  # all but the first copy of each prompt
    rows = RowLengths(sides * mean, sides * longest, completion_share, repeated_share)
    rollouts = RolloutSize(count, longest - new_tokens, new_tokens, per_prompt)
    return replace(work.trained_with(rows=rows), answers=rollouts)
