"""Binary classifier optimisation, without its matching of the two labels' prompts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import TrainingArguments
from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference
from trl.trainer.utils import hash_module

from burnish.engine.positions import predictions
from burnish.models.outputs import remove_dropout
from burnish.training.batching import Batch
from burnish.training.reference import PrecomputedReference
from burnish.training.trainer import CustomTrainer


@dataclass
class BCOConfig(TrainingArguments):
    learning_rate: float = 1e-6
    beta: float = 0.1
    baseline_decay: float = 0.9  # of the moving averages of good and bad answers' rewards

    def __post_init__(self) -> None:
        if self.beta <= 0 or not 0 <= self.baseline_decay < 1:
            raise ValueError("beta must be above 0, and baseline_decay at least 0 and below 1")
        super().__post_init__()


class BcoTrainer(CustomTrainer, PrecomputedReference):
    config_class = BCOConfig
    reference_columns = ("ref_logps",)

    def __init__(self, rows_digest: str, **arguments: Any) -> None:
        self.rows_digest, self._precompute_model_hash = rows_digest, hash_module(arguments["model"])
        super().__init__(**arguments)
        remove_dropout(self.model)
        # Of bad and of good answers. Before the first step every reward is 0.
        self.mean_rewards = torch.zeros(2, device=self.args.device)
        self._rewards: dict[int, float] = {}  # by row, since a part may be computed twice

    def reference_settings(self) -> list[Any]:
        return ["bco"]

    def collate(self, rows: list[dict[str, Any]]) -> Batch:
        collator = DataCollatorForUnpairedPreference(self.processing_class.pad_token_id)
        return collator([row | {"label": bool(row["is_good"][0])} for row in rows])

    def further_state(self) -> dict[str, torch.Tensor]:
        return {"mean_rewards": self.mean_rewards}

    @torch.no_grad()
    def compute_ref_log_probs(self, model: torch.nn.Module, batch: Batch) -> tuple[torch.Tensor]:
        with self.accelerator.autocast():
            return (_log_probs(model, batch),)

    def prepare_full_batch(self, batch: Batch) -> Batch:
        return batch | {"row": torch.arange(len(batch["label"]))}

    def compute_loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        rewards = self.args.beta * (_log_probs(model, batch) - batch["ref_logps"])
        logits = rewards - self.mean_rewards.mean()
        self._rewards |= zip(batch["row"].tolist(), rewards.tolist(), strict=True)
        self.record(accuracy=((logits > 0) == batch["label"]).float().mean())
        return binary_cross_entropy_with_logits(logits, batch["label"].float())

    def _accumulate(self, model: torch.nn.Module, batch: Batch, logged: dict[str, int]) -> torch.Tensor | None:
        """The baseline moves between steps, so that it does not depend on how a batch is cut."""
        self._rewards.clear()
        if (loss := super()._accumulate(model, batch, logged)) is not None:
            by_row = {row: value for own in self.job.world.gather(self._rewards) for row, value in own.items()}
            rewards, labels = self.mean_rewards.new_tensor(list(by_row.values())), batch["label"][list(by_row)]
            for label, name in enumerate(("rewards/rejected", "rewards/chosen")):
                if len(found := rewards[labels == label]):
                    self.mean_rewards[label].lerp_(found.mean(), 1 - self.args.baseline_decay)
                    self.record(**{name: found.mean()})
        return loss


def _log_probs(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    is_answer = batch["completion_mask"].bool()
    found = predictions(model, batch["input_ids"], batch["attention_mask"], is_answer).log_probs
    return found.new_zeros(is_answer.shape).masked_scatter(is_answer, found).sum(dim=1)
