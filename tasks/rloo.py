"""REINFORCE leave-one-out: an answer's baseline is the mean reward of the other answers to its prompt."""

from typing import TYPE_CHECKING

from burnish.kinds.online import RewardedStage

if TYPE_CHECKING:
    from burnish.training.trainer import BaseTrainer


class Rloo(RewardedStage):
    def method(self) -> "type[BaseTrainer]":
        from burnish.training.methods.rloo import RlooTrainer

        return RlooTrainer
