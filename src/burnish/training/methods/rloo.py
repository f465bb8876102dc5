"""REINFORCE leave-one-out (RLOO), with TRL's trainer on our prompts, sampler and rewards."""

from trl import RLOOConfig, RLOOTrainer

from burnish.engine.head import HeadOutputs
from burnish.training.rl.trainer import GroupTrainer
from burnish.training.trainer import BaseTrainer


class RlooTrainer(GroupTrainer, RLOOTrainer, BaseTrainer):
    """Run TRL's RLOO loss on our rollouts, in micro-batches."""

    config_class = RLOOConfig

    def head(self) -> HeadOutputs:
        return HeadOutputs(("entropy",), temperature=self.temperature)
