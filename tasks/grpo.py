"""Group relative policy optimisation: sample answers to each prompt, and move towards the better ones."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import model_validator

from burnish.data.records import View
from burnish.engine.generation import Generation
from burnish.kinds.answering import AnsweringStage
from burnish.kinds.context import Context
from burnish.kinds.stage import Result, Survey
from burnish.kinds.training import TrainingStage

if TYPE_CHECKING:
    from burnish.training.adapter import Adapter


class Grpo(AnsweringStage, TrainingStage):
    view: ClassVar[View] = "prompts"

    @model_validator(mode="before")
    @classmethod
    def _decoding_from_trainer(cls, settings: Any) -> Any:
        """TRL's config has these too, and users bring them along."""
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

    def method(self) -> "type[Adapter]":
        from burnish.training.grpo import GrpoTrainer

        return GrpoTrainer

    def outputs(self) -> list[str]:
        return [*super().outputs(), "answers.jsonl"]

    def run(self, context: Context) -> Result:
        from burnish.training.grpo import prompt_dataset
        from burnish.training.routine import train

        job = self.job(context)
        prompts = self.prompts(context, self.model, job.encoder)
        scorer = self.scorer(context, prompts, job.encoder)
        if reader := self.on_validation(context):
            held_out = reader.prompts(context, self.model, job.encoder, "validation")
            job = replace(job, held_out=(held_out, scorer.on_rows([prompt.row for prompt in held_out])))
        arguments: dict[str, Any] = {"prompts": prompts, "generation": self.decoding(), "scorer": scorer}
        arguments["vllm"] = self.vllm_plan(context, self.model, job.encoder)
        metrics = train(job, self.method(), prompt_dataset(prompts), prompts[0].token_ids, **arguments)
        return self.result({"rows": len(prompts), **metrics}, context.out)

    def survey(self, context: Context) -> Survey:
        job = self.job(context)
        if self.data not in context.inputs:
            return self.estimate_without_rows(job)
        prompts = self.prompts(context, self.model, job.encoder)
        self.scorer(context, prompts, job.encoder, with_models=False)
        self.on_validation(context)
        lengths = [len(prompt.token_ids) for prompt in prompts]
        batches = len(prompts) // self.batch_size * int(str(self.trainer.get("num_iterations", 1)))
        return self.estimate(job, len(prompts), sum(lengths), max(lengths) + self.generation.max_new_tokens, batches)
