"""A process reward model (PRM), which classifies each reasoning step as right or wrong at its last token."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import TrainingArguments
from trl.trainer.utils import pad
from typing_extensions import override

from burnish.data.tokenization.encoder import IGNORED
from burnish.engine.positions import token_scores
from burnish.scoring.reward_model import SCORES_STEPS
from burnish.training.batching import Batch
from burnish.training.job import TrainingJob
from burnish.training.trainer import CustomTrainer


@dataclass
class PRMConfig(TrainingArguments):
    """The `trainer:` settings of a PRM stage."""

    learning_rate: float = field(default=1e-5, metadata={"help": "The initial learning rate."})


class PrmTrainer(CustomTrainer):
    """Train a scoring head with binary cross-entropy at the end of each reasoning step."""

    config_class = PRMConfig
    model_head = "new_score"

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        super().set_up(job, undo)
        setattr(self.unwrapped_model.config, SCORES_STEPS, True)
        if self.engine:
            self.engine.reads_last_token = False

    def collate(self, rows: list[dict[str, Any]]) -> Batch:
        ids = [torch.tensor(row["input_ids"]) for row in rows]
        labels = [torch.tensor(row["labels"]) for row in rows]
        return {
            "input_ids": pad(ids, self.processing_class.pad_token_id),
            "attention_mask": pad([torch.ones_like(row) for row in ids], 0),
            "labels": pad(labels, IGNORED),
        }

    def example_weights(self, batch: Batch) -> np.ndarray:
        return (batch["labels"] != IGNORED).sum(dim=1).cpu().numpy()

    @override
    def compute_loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        is_end = batch["labels"] != IGNORED
        logits = token_scores(model, batch["input_ids"], batch["attention_mask"])[is_end]
        labels = batch["labels"][is_end].float()
        self.record(accuracy=((logits > 0) == labels).float().mean())
        return binary_cross_entropy_with_logits(logits, labels)
