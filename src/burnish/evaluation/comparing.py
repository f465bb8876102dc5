"""The base classes of the online kinds that learn from which of two rollouts is the better."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, model_validator

from burnish.core.settings import Resources
from burnish.errors import SettingError
from burnish.kinds.context import Context
from burnish.kinds.online import RewardedStage
from burnish.kinds.stage import BASE, Input, Product
from burnish.scoring.settings import Judge, Reward

if TYPE_CHECKING:
    from burnish.scoring.completions import Prompt
    from burnish.training.job import TrainingJob


class ComparingStage(RewardedStage):
    """An online stage whose pairs of rollouts are ranked by rewards or by a judge."""

    plays_episodes: ClassVar = True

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


class RivalStage(ComparingStage):
    """A comparing stage in which one of each pair's rollouts comes from the reference, or from a mixture with it."""

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        if resources.strategy != "ddp":
            raise SettingError(
                ("resources", "strategy"), "must be ddp for this kind, which samples from its reference."
            )
        return super().check_resources(resources, device_type)
