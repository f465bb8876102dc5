"""On-policy distillation: the model generates, and learns the teacher's distribution at each of its own tokens."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from burnish.errors import SettingError
from burnish.kinds.context import Context
from burnish.kinds.defaults import Defaults
from burnish.kinds.online import OnlineStage
from burnish.kinds.stage import Input, Product

if TYPE_CHECKING:
    from burnish.models.source import ModelSource
    from burnish.scoring.completions import Prompt
    from burnish.training.job import TrainingJob
    from burnish.training.memory.workload import RowLengths, Workload
    from burnish.training.trainer import BaseTrainer


class Distill(OnlineStage):
    """Distil a teacher into the model, on completions that the model generates itself."""

    roles: ClassVar = {"teacher": "companion"}
    defaults: ClassVar = Defaults(rate=5e-5, warms_up=True)

    teacher: str = Field(
        min_length=1, description="The model to learn from. It must have the same vocabulary as `model`."
    )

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
        if self.teacher not in context.inputs:
            return

        def output_size(name: str) -> int:
            config = load_config(context.model(name)).get_text_config()
            return max(config.vocab_size, len(job.encoder.tokenizer))

        teacher_size, student_size = output_size(self.teacher), output_size(self.model)
        if teacher_size != student_size:
            raise SettingError(
                ("teacher",), f"predicts {teacher_size} tokens, and {self.model} {student_size}. They must agree."
            )
