"""DPO on pairs that the model has just written.

It stands on TRL's DPO trainer: the step of TRL's own online one can neither be cut nor share a prompt.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from burnish.scoring.completions import Prompt
from burnish.scoring.judges import PairwiseJudge
from burnish.training.batching import Batch
from burnish.training.methods.dpo import LiveDpoTrainer
from burnish.training.rl.trainer import OnlineTrainer


class _OnlineDpo(OnlineTrainer, LiveDpoTrainer):
    data_collator: Any

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.collate_pairs, self.data_collator = self.data_collator, list

    @classmethod
    def config_overrides(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        return LiveDpoTrainer.config_overrides(options, batch_size)

    @abstractmethod
    def margins(self, prompts: Sequence[Prompt], completions: Sequence[list[int]]) -> np.ndarray:
        """By how much each even answer beats the one after it. NaN if that is not known."""

    def _prepare_inputs(self, rows: list[dict[str, Any]]) -> Batch:
        self.rollouts.check_learning()
        prompts = [self.rollouts.prompts[row["row"]] for row in rows for _ in range(2)]
        completions = self.rollouts.generate([prompt.token_ids for prompt in prompts]).completions
        margins = np.nan_to_num(self.margins(prompts, completions))
        self.rollouts.record_lengths(completions)
        self.record(frac_reward_zero_std=np.mean(margins == 0))
        pairs = []
        # A tie says nothing. If all are ties, one stays without weight, so that the step still has a loss.
        for index in np.flatnonzero(margins).tolist() or [0]:
            chosen, rejected = completions[2 * index : 2 * index + 2][:: -1 if margins[index] < 0 else 1]
            pairs.append({"prompt_ids": prompts[2 * index].token_ids, "chosen_ids": chosen, "rejected_ids": rejected})
        weights = torch.full((len(pairs),), float(margins.any()))
        return super()._prepare_inputs(self.collate_pairs(pairs)) | {"weights": weights}

    def example_weights(self, batch: Batch) -> np.ndarray:
        return batch["weights"].numpy()


class OnlineDpoTrainer(_OnlineDpo):
    primary_metric = "reward"

    def margins(self, prompts: Sequence[Prompt], completions: Sequence[list[int]]) -> np.ndarray:
        totals = self.rollouts.total_rewards(prompts, completions)
        return totals[::2] - totals[1::2]


class JudgedDpoTrainer(_OnlineDpo):
    def __init__(self, referee: PairwiseJudge, **arguments: Any) -> None:
        self.referee = referee
        super().__init__(**arguments)

    def margins(self, prompts: Sequence[Prompt], completions: Sequence[list[int]]) -> np.ndarray:
        rollouts = self.rollouts.decode(prompts, completions)
        shares = np.array(self.referee(list(zip(rollouts[::2], rollouts[1::2], strict=True))), dtype=float)
        self.record(unreadable_verdicts=np.isnan(shares).sum())
        return shares - 0.5

    def finish(self) -> dict[str, float]:
        if unreadable := round(sum(step.get("unreadable_verdicts", 0) for step in self.state.log_history)):
            self.job.reporter.note(f"{unreadable} verdicts were unreadable, and their pairs were left out.")
        return {"unreadable_verdicts": unreadable}
