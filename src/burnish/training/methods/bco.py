"""Binary classifier optimisation (BCO), which learns from completions labelled good or bad.

Unlike the paper, it does not reweight examples to match the prompts of the two labels.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import TrainingArguments
from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference
from trl.trainer.utils import hash_module
from typing_extensions import override

from burnish.engine.positions import predictions
from burnish.training.batching import Batch
from burnish.training.reference import PrecomputedReference
from burnish.training.trainer import CustomTrainer


@dataclass
class BCOConfig(TrainingArguments):
    """The `trainer:` settings of a BCO stage."""

    learning_rate: float = field(default=1e-6, metadata={"help": "The initial learning rate."})
    beta: float = field(default=0.1, metadata={"help": "The scale of the log-ratio to the reference, as in DPO."})
    baseline_decay: float = field(
        default=0.99, metadata={"help": "The decay of the moving averages of good and of bad completions' rewards."}
    )

    def __post_init__(self) -> None:
        if self.beta <= 0 or not 0 <= self.baseline_decay < 1:
            raise ValueError("beta must be above 0, and baseline_decay at least 0 and below 1")
        super().__post_init__()


class BcoTrainer(CustomTrainer, PrecomputedReference):
    """Train a classifier whose logit is a completion's implicit reward less a moving baseline."""

    config_class = BCOConfig
    reference_columns = ("ref_logps",)

    def __init__(self, rows_digest: str, **arguments: Any) -> None:
        self.rows_digest = rows_digest
        self._precompute_model_hash = hash_module(arguments["model"])
        super().__init__(**arguments)
        # The mean rewards of bad and of good completions. Before the first step every reward is 0.
        self.mean_rewards = torch.zeros(2, device=self.args.device)
        self._rewards: dict[int, float] = {}  # by row, since a micro-batch may be computed twice

    def disables_dropout(self) -> bool:
        return True

    def reference_settings(self) -> list[Any]:
        return ["bco"]

    def collate(self, rows: list[dict[str, Any]]) -> Batch:
        collator = DataCollatorForUnpairedPreference(self.processing_class.pad_token_id)
        return collator([row | {"label": bool(row["is_good"][0])} for row in rows])

    def further_state(self) -> dict[str, torch.Tensor]:
        return {"mean_rewards": self.mean_rewards}

    @torch.no_grad()
    def compute_ref_log_probs(self, model: torch.nn.Module, batch: Batch) -> tuple[torch.Tensor]:
        """Return each completion's log-probability, as the one reference column."""
        with self.accelerator.autocast():
            return (_log_probs(model, batch),)

    def prepare_full_batch(self, batch: Batch) -> Batch:
        return batch | {"row": torch.arange(len(batch["label"]))}

    @override
    def compute_loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        rewards = self.args.beta * (_log_probs(model, batch) - batch["ref_logps"])
        logits = rewards - self.mean_rewards.mean()
        self._rewards |= zip(batch["row"].tolist(), rewards.tolist(), strict=True)
        self.record(accuracy=((logits > 0) == batch["label"]).float().mean())
        return binary_cross_entropy_with_logits(logits, batch["label"].float())

    def _accumulate(self, model: torch.nn.Module, batch: Batch, logged: dict[str, int]) -> torch.Tensor | None:
        """Also update the baseline, once the whole batch is done, so that it does not depend on the micro-batches."""
        self._rewards.clear()
        loss = super()._accumulate(model, batch, logged)
        if loss is not None:
            self._update_baseline(batch)
        return loss

    def _update_baseline(self, batch: Batch) -> None:
        by_row: dict[int, float] = {}
        for of_rank in self.job.world.gather(self._rewards):
            by_row |= of_rank
        rewards = self.mean_rewards.new_tensor(list(by_row.values()))
        labels = batch["label"][list(by_row)]
        for label, name in enumerate(("rewards/rejected", "rewards/chosen")):
            with_label = rewards[labels == label]
            if len(with_label):
                self.mean_rewards[label].lerp_(with_label.mean(), 1 - self.args.baseline_decay)
                self.record(**{name: with_label.mean()})


def _log_probs(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    """Return each completion's log-probability: the sum over its tokens."""
    is_completion = batch["completion_mask"].bool()
    log_probs = predictions(model, batch["input_ids"], batch["attention_mask"], is_completion).log_probs
    return log_probs.new_zeros(is_completion.shape).masked_scatter(is_completion, log_probs).sum(dim=1)
