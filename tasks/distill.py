"""On-policy distillation: the model generates, and learns the teacher's distribution at each of its own tokens."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, model_validator

from burnish.data.records import Record, Shape, shape_of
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
    plays_episodes: ClassVar = True
    defaults: ClassVar = Defaults(rate=5e-5, warms_up=True)

    teacher: str = Field(
        min_length=1, description="The model to learn from. It must have the same vocabulary as `model`."
    )
    dataset_share: float = Field(
        0,
        ge=0,
        le=1,
        description="The share of prompts that get the dataset's own completion in place of the model's, as in GKD, "
        "whose lambda is 1 minus this.",
    )

    @model_validator(mode="after")
    def _check_single_turn(self) -> Self:
        if self.dataset_share and self.is_multi_turn:
            raise ValueError("`dataset_share` takes single completions, so it cannot go with tools")
        return self

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.distill import DistillTrainer

        return DistillTrainer

    def inputs(self) -> list[Input]:
        return [*super().inputs(), Input(("teacher",), self.teacher, (Product.model,))]

    def records(self, context: Context, split: str = "train") -> Iterator[Record]:
        """Return the rows, without a `solution` column that `dataset_share` would take in place of a completion."""
        for record in super().records(context, split):
            is_hidden = self.dataset_share and shape_of(record) is not Shape.prompt
            yield {name: value for name, value in record.items() if not (is_hidden and name == "solution")}

    def workload(self, source: "ModelSource", rows: "RowLengths | None") -> "Workload":
        return super().workload(source, rows).trained_with(logits="tiles")

    def trainer_arguments(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> dict[str, Any]:
        self._check_solutions(prompts)
        teacher = self.load_aux_model(context, job, "teacher", "language")
        share = {"dataset_share": self.dataset_share} if self.dataset_share else {}
        return super().trainer_arguments(context, job, prompts) | {"teacher": teacher, **share}

    def _check_solutions(self, prompts: "Sequence[Prompt]") -> None:
        if self.dataset_share and (lacking := sum(prompt.row.get("solution") in (None, "") for prompt in prompts)):
            raise SettingError(("dataset_share",), f"needs a completion in every row, and {lacking} have none.")

    def check_before_training(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> None:
        from burnish.models.loading import load_config

        self._check_solutions(prompts)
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
