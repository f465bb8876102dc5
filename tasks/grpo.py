"""Group relative policy optimisation: sample answers to each prompt, and move towards the better ones."""

from typing import TYPE_CHECKING

from burnish.kinds.online import RewardedStage

if TYPE_CHECKING:
    from burnish.training.adapter import Adapter


class Grpo(RewardedStage):
    def method(self) -> "type[Adapter]":
        from burnish.training.grpo import GrpoTrainer

        return GrpoTrainer
