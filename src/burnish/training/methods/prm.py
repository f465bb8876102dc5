"""A process reward model: at the end of each step, a classifier of whether it is right."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import TrainingArguments
from trl.trainer.utils import pad

from burnish.data.tokenization.encoder import IGNORED
from burnish.engine.positions import token_scores
from burnish.scoring.reward_model import SCORES_STEPS
from burnish.training.batching import Batch
from burnish.training.job import TrainingJob
from burnish.training.trainer import CustomTrainer


@dataclass
class PRMConfig(TrainingArguments):
    learning_rate: float = 1e-5


class PrmTrainer(CustomTrainer):
    config_class = PRMConfig
    model_head = "new_score"

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        super().set_up(job, undo)
        setattr(self.unwrapped_model.config, SCORES_STEPS, True)
        if self.engine:
            self.engine.reads_last_token = False

    def collate(self, rows: list[dict[str, Any]]) -> Batch:
        ids, labels = ([torch.tensor(row[name]) for row in rows] for name in ("input_ids", "labels"))
        return {
            "input_ids": pad(ids, self.processing_class.pad_token_id),
            "attention_mask": pad([torch.ones_like(row) for row in ids], 0),
            "labels": pad(labels, IGNORED),
        }

    def example_weights(self, batch: Batch) -> np.ndarray:
        return (batch["labels"] != IGNORED).sum(dim=1).cpu().numpy()

    def compute_loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        is_end = batch["labels"] != IGNORED
        logits = token_scores(model, batch["input_ids"], batch["attention_mask"])[is_end]
        labels = batch["labels"][is_end].float()
        self.record(accuracy=((logits > 0) == labels).float().mean())
        return binary_cross_entropy_with_logits(logits, labels)
