"""Proximal policy optimisation: one rollout of each prompt, with a value model as its baseline."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from burnish.core.settings import Resources
from burnish.errors import SettingError
from burnish.kinds.context import Context
from burnish.kinds.defaults import Choice, DataSize, Defaults
from burnish.kinds.online import RewardedStage
from burnish.kinds.stage import Input, Product

if TYPE_CHECKING:
    from burnish.models.source import ModelSource
    from burnish.scoring.completions import Prompt
    from burnish.training.job import TrainingJob
    from burnish.training.memory.workload import RowLengths, Workload
    from burnish.training.trainer import BaseTrainer

# How many times the policy's learning rate the value gets. At the same rate it lags too far behind to be a baseline.
_VALUE_FACTOR = 10


class Ppo(RewardedStage):
    """Train with PPO: one scored rollout of each prompt, with a value model as the baseline."""

    roles: ClassVar = {"value_model": "critic"}
    plays_episodes: ClassVar = True
    defaults: ClassVar = Defaults(rate=2e-6, also=("lam", "value_learning_rate"))

    value_model: str | None = Field(
        None,
        min_length=1,
        description="A reward model with the policy's vocabulary, from which a separate value model starts. "
        "By default the value is a linear head on the policy.",
    )
    train_layers: PositiveInt | None = Field(
        None,
        description="Train only this many blocks at the top of the model, and of the value model. By default all "
        "train. It does not go with `lora`.",
    )

    @model_validator(mode="after")
    def _check_train_layers(self) -> Self:
        if self.train_layers and self.lora is not None:
            raise ValueError("give `train_layers` or `lora`, which has `layers_to_transform` for this")
        return self

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.ppo import PpoTrainer

        return PpoTrainer

    def choices(self, source: "ModelSource", size: DataSize | None) -> dict[str, Choice]:
        choices = super().choices(source, size)
        if "value_learning_rate" in self.trainer:
            return choices
        chosen = choices.get("trainer.learning_rate")
        rate = chosen.value if chosen else self.checked_trainer()["learning_rate"]
        if self.value_model and self.lora is not None:  # its whole weights train, and LoRA's rate is high for those
            factor, reason = 1, "as the policy's rate"
        else:
            factor, reason = _VALUE_FACTOR, f"as {_VALUE_FACTOR} times the policy's rate"
        return choices | {"trainer.value_learning_rate": Choice(rate and float(f"{factor * rate:.6g}"), reason)}

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        if resources.strategy != "ddp":
            raise SettingError(("resources", "strategy"), "must be ddp for ppo, whose value model is not sharded.")
        return super().check_resources(resources, device_type)

    def inputs(self) -> list[Input]:
        if self.value_model:
            return [*super().inputs(), Input(("value_model",), self.value_model, (Product.reward_model,))]
        return super().inputs()

    def workload(self, source: "ModelSource", rows: "RowLengths | None") -> "Workload":
        return super().workload(source, rows).trained_with(has_reference=True, top_blocks=self.train_layers)

    def trainer_arguments(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> dict[str, Any]:
        value_model = None
        if self.value_model:
            value_model = self.load_aux_model(context, job, "value_model", "score", is_trained=True)
        arguments = super().trainer_arguments(context, job, prompts)
        return arguments | {"value_model": value_model, "train_layers": self.train_layers}

    def check_before_training(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> None:
        from burnish.models.loading import empty_model
        from burnish.training.methods.ppo_reference import train_only_top

        super().check_before_training(context, job, prompts)
        self.require_same_tokens(context, job, "value_model")
        if self.train_layers:  # a trial on a model without weights, which raises if it lacks such blocks
            train_only_top(empty_model(job.source, "language"), self.train_layers)
