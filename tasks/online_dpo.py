"""Online DPO: the model answers each prompt twice, and rewards or a judge choose between the two."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from burnish.kinds.context import Context
from burnish.kinds.online import RewardedStage
from burnish.kinds.stage import BASE, Input, Product
from burnish.scoring.settings import Judge, Reward

if TYPE_CHECKING:
    from burnish.scoring.completions import Prompt
    from burnish.training.job import TrainingJob
    from burnish.training.trainer import BaseTrainer


class OnlineDpo(RewardedStage):
    rewards: list[Reward] = Field(default_factory=list)
    judge: Judge | None = None

    @model_validator(mode="after")
    def _one_referee(self) -> Self:
        if bool(self.rewards) == bool(self.judge):
            raise ValueError("give one of `rewards` and `judge`")
        if self.judge and self.judge.against != BASE:
            raise ValueError("here the judge compares the model's own answers; remove `judge.against`")
        if self.judge and self.validation:
            raise ValueError("`validation` needs `rewards`, since a judge gives no figure for one answer")
        return self

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.online_dpo import JudgedDpoTrainer, OnlineDpoTrainer

        return JudgedDpoTrainer if self.judge else OnlineDpoTrainer

    def inputs(self) -> list[Input]:
        if not (self.judge and self.judge.model):
            return super().inputs()
        return [*super().inputs(), Input(("judge", "model"), self.judge.model, (Product.model, Product.reward_model))]

    def trainer_arguments(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> dict[str, Any]:
        from burnish.evaluation.win_rate import persistent_judge

        referee = {"referee": persistent_judge(self, self.judge, context)} if self.judge else {}
        return super().trainer_arguments(context, job, prompts) | referee
