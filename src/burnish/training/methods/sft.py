"""Supervised fine-tuning (SFT), with TRL's trainer on our tokens."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from trl import SFTConfig, SFTTrainer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from burnish.data.tokenization.encoder import IGNORED
from burnish.engine.head import HeadOutputs
from burnish.training.batching import Batch
from burnish.training.trainer import BaseTrainer


@dataclass
class _Unpacking:
    """A collator that gives each example of a packed row its own row, so that no backend attends across examples.

    The engine computes no padding, so this costs nothing.
    """

    collator: DataCollatorForLanguageModeling

    def __call__(self, rows: list[dict[str, list[int]]]) -> Batch:
        examples = []
        for row in rows:
            lengths = row.get("seq_lengths", [len(row["labels"])])
            for start, end in pairwise(accumulate(lengths, initial=0)):
                examples.append({"input_ids": row["input_ids"][start:end], "labels": row["labels"][start:end]})
        return self.collator(examples)


class SftTrainer(SFTTrainer, BaseTrainer):
    """Run TRL's SFT loss, a mean over the batch's supervised tokens, in micro-batches."""

    config_class = SFTConfig
    _prepare_dataset = BaseTrainer._prepare_dataset

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.data_collator: Any = _Unpacking(self.data_collator)

    def head(self) -> HeadOutputs:
        return HeadOutputs(("entropy", "top1"))

    def example_weights(self, batch: Batch) -> np.ndarray:
        return (batch["labels"][:, 1:] != IGNORED).sum(dim=1).cpu().numpy()
