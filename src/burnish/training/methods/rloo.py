"""TRL's RLOO trainer on our prompts, sampler and rewards."""

from typing import Any

from trl import RLOOConfig, RLOOTrainer

from burnish.engine.head import HeadOutputs
from burnish.training.rl.groups import Groups
from burnish.training.trainer import BaseTrainer


class RlooTrainer(Groups, RLOOTrainer, BaseTrainer):
    config_class = RLOOConfig

    def head(self) -> HeadOutputs:
        return HeadOutputs(("entropy",), temperature=self.temperature)

    def _generate_single_turn(self, prompt_ids: list[list[int]], *_: Any) -> list[list[int]]:
        return self.answer(prompt_ids)
