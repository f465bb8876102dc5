"""REINFORCE leave-one-out: a rollout's baseline is the mean reward of the other rollouts of its prompt."""

from typing import TYPE_CHECKING, ClassVar

from burnish.kinds.defaults import Defaults
from burnish.kinds.online import RewardedStage

if TYPE_CHECKING:
    from burnish.training.trainer import BaseTrainer


class Rloo(RewardedStage):
    """Train with RLOO: a REINFORCE loss on several scored rollouts of each prompt."""

    takes_images: ClassVar = True
    plays_episodes: ClassVar = True
    defaults: ClassVar = Defaults(rate=2e-6)

    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.rloo import RlooTrainer

        return RlooTrainer
