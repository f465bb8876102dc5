"""REINFORCE leave-one-out (RLOO), with TRL's trainer on our prompts, sampler and rewards."""

from typing import Any

import torch
from trl import RLOOConfig, RLOOTrainer
from typing_extensions import override

from burnish.engine.head import HeadOutputs
from burnish.training.batching import examples_of
from burnish.training.rl.trainer import GroupTrainer
from burnish.training.trainer import BaseTrainer


class RlooTrainer(GroupTrainer, RLOOTrainer, BaseTrainer):
    """Run TRL's RLOO loss on our rollouts, in micro-batches."""

    config_class = RLOOConfig

    def head(self) -> HeadOutputs:
        return HeadOutputs(("entropy",), temperature=self.temperature)

    @override
    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, kept: int, *size: int, **options: Any
    ) -> Any:
        """Give a tool's tokens a log-probability of 0. TRL's RLOO sums over whole completions, and has no mask."""
        log_probs, *rest = super()._get_per_token_logps_and_entropies(
            model, input_ids, attention_mask, kept, *size, **options
        )
        if self.rollouts.runner:
            masks = {tuple(one.prompt_ids + one): one.loss_mask for one in self.played}
            is_own = torch.zeros_like(log_probs)
            for row, (ids,) in zip(is_own, examples_of(input_ids, attention_mask, 1), strict=True):
                # There is none for a completion that `mask_truncated_completions` hides.
                mask = masks.get(tuple(ids.tolist()), [])
                row[: len(mask)] = torch.tensor(mask)
            log_probs = log_probs * is_own
        return log_probs, *rest
