"""On-policy distillation: the model answers, and learns the teacher's distribution at each of its own tokens."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from burnish.errors import SettingError
from burnish.kinds.context import Context
from burnish.kinds.online import OnlineStage
from burnish.kinds.stage import Input, Product

if TYPE_CHECKING:
    from burnish.models.source import ModelSource
    from burnish.scoring.completions import Prompt
    from burnish.training.job import TrainingJob
    from burnish.training.memory.workload import RowLengths, Workload
    from burnish.training.trainer import BaseTrainer


class Distill(OnlineStage):
    roles: ClassVar = {"teacher": "companion"}

    teacher: str = Field(min_length=1)

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.distill import DistillTrainer

        return DistillTrainer

    def inputs(self) -> list[Input]:
        return [*super().inputs(), Input(("teacher",), self.teacher, (Product.model,))]

    def workload(self, source: "ModelSource", rows: "RowLengths | None") -> "Workload":
        return super().workload(source, rows).trained_with(logits="tiles")

    def trainer_arguments(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> dict[str, Any]:
        teacher = self.load_aux_model(context, job, "teacher", "language")
        return super().trainer_arguments(context, job, prompts) | {"teacher": teacher}

    def check_before_training(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> None:
        from burnish.models.loading import load_config

        self.require_same_tokens(context, job, "teacher")
        if self.teacher in context.inputs:
            configs = (load_config(context.model(name)).get_text_config() for name in (self.teacher, self.model))
            theirs, ours = (max(config.vocab_size, len(job.encoder.tokenizer)) for config in configs)
            if theirs != ours:
                raise SettingError(("teacher",), f"predicts {theirs} tokens, and {self.model} {ours}. They must agree.")
