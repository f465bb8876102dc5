"""Online DPO: train on pairs of completions that the model has just generated.

It builds on TRL's offline DPO trainer. The step of TRL's online one cannot be cut into micro-batches, and cannot
compute a pair's prompt once.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from typing_extensions import override

from burnish.scoring.completions import Prompt
from burnish.scoring.judges import PairwiseJudge
from burnish.training.batching import Batch
from burnish.training.methods.dpo import LiveDpoTrainer
from burnish.training.rl.rollouts import padded
from burnish.training.rl.trainer import OnlineTrainer


class _OnlineDpo(OnlineTrainer, LiveDpoTrainer):
    """Generate two completions for each prompt, and train on the pair. A subclass decides which one wins."""

    data_collator: Any

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        # The data loader yields plain lists of prompts. `_prepare_inputs` makes the pairs and collates them.
        self.data_collator = list

    @classmethod
    def config_overrides(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        return LiveDpoTrainer.config_overrides(options, batch_size)

    @abstractmethod
    def margins(self, prompts: Sequence[Prompt], completions: Sequence[list[int]]) -> np.ndarray:
        """Return by how much the first completion of each consecutive pair beats the second, or NaN if unknown."""

    @override
    def _prepare_inputs(self, rows: list[dict[str, Any]]) -> Batch:
        self.rollouts.check_learning()
        prompts = [self.rollouts.prompts[row["row"]] for row in rows for _ in range(2)]
        completions = self.rollouts.play(prompts)
        margins = np.nan_to_num(self.margins(prompts, completions))
        self.rollouts.record_lengths(completions)
        self.record(frac_reward_zero_std=np.mean(margins == 0))
        pairs = []
        # A tie teaches nothing. If all are ties, one is kept with a weight of 0, so that the step still has a loss.
        for index in np.flatnonzero(margins).tolist() or [0]:
            chosen, rejected = completions[2 * index : 2 * index + 2]
            if margins[index] < 0:
                chosen, rejected = rejected, chosen
            pairs.append((chosen, rejected))
        batch = padded([side for sides in zip(*pairs, strict=True) for side in sides], self.job.encoder.pad_id)
        batch["completion_mask"] = batch.pop("is_target").long()
        return super()._prepare_inputs(batch) | {"weights": torch.full((len(pairs),), float(margins.any()))}

    def example_weights(self, batch: Batch) -> np.ndarray:
        return batch["weights"].numpy()


class OnlineDpoTrainer(_OnlineDpo):
    """Online DPO in which the completion with the higher reward wins."""

    primary_metric = "reward"

    def margins(self, prompts: Sequence[Prompt], completions: Sequence[list[int]]) -> np.ndarray:
        totals = self.rollouts.total_rewards(prompts, completions)
        return totals[::2] - totals[1::2]


class JudgedDpoTrainer(_OnlineDpo):
    """Online DPO in which a judge compares the two completions."""

    def __init__(self, referee: PairwiseJudge, **arguments: Any) -> None:
        self.referee = referee
        super().__init__(**arguments)

    def margins(self, prompts: Sequence[Prompt], completions: Sequence[list[int]]) -> np.ndarray:
        rollouts = self.rollouts.decode(prompts, completions)
        shares = np.array(self.referee(list(zip(rollouts[::2], rollouts[1::2], strict=True))), dtype=float)
        self.record(unreadable_verdicts=np.isnan(shares).sum())
        return shares - 0.5

    def finish(self) -> dict[str, float]:
        unreadable = round(sum(step.get("unreadable_verdicts", 0) for step in self.state.log_history))
        if unreadable:
            self.job.reporter.note(f"{unreadable} verdicts were unreadable, and their pairs were left out.")
        return {"unreadable_verdicts": unreadable}
