"""Online DPO: the model completes each prompt twice, and rewards or a judge choose between the two rollouts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, model_validator

from burnish.kinds.context import Context
from burnish.kinds.defaults import Defaults
from burnish.kinds.online import RewardedStage
from burnish.kinds.stage import BASE, Input, Product
from burnish.scoring.settings import Judge, Reward

if TYPE_CHECKING:
    from burnish.scoring.completions import Prompt
    from burnish.training.job import TrainingJob
    from burnish.training.trainer import BaseTrainer


class OnlineDpo(RewardedStage):
    """Train with DPO on pairs of the model's own rollouts, ranked by rewards or by a judge."""

    defaults: ClassVar = Defaults(rate=2e-6)

    rewards: list[Reward] = Field(
        default_factory=list, description="Rewards whose weighted sum ranks the two rollouts. Give these or a `judge`."
    )
    judge: Judge | None = Field(
        None, description="A judge that picks the better of the two rollouts, in place of `rewards`."
    )

    @model_validator(mode="after")
    def _check_rewards_or_judge(self) -> Self:
        if bool(self.rewards) == bool(self.judge):
            raise ValueError("give one of `rewards` and `judge`")
        if self.judge and self.judge.against != BASE:
            raise ValueError("here the judge compares the model's own completions; remove `judge.against`")
        if self.judge and self.validation:
            raise ValueError("`validation` needs `rewards`, since a judge gives no score for a single completion")
        return self

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.online_dpo import JudgedDpoTrainer, OnlineDpoTrainer

        return JudgedDpoTrainer if self.judge else OnlineDpoTrainer

    def pairwise_judge(self) -> Judge | None:
        return self.judge

    def inputs(self) -> list[Input]:
        if not (self.judge and self.judge.model):
            return super().inputs()
        return [*super().inputs(), Input(("judge", "model"), self.judge.model, (Product.model, Product.reward_model))]

    def trainer_arguments(self, context: Context, job: "TrainingJob", prompts: "Sequence[Prompt]") -> dict[str, Any]:
        from burnish.evaluation.win_rate import persistent_judge

        referee = {"referee": persistent_judge(self, self.judge, context)} if self.judge else {}
        return super().trainer_arguments(context, job, prompts) | referee
