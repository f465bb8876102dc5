"""TRL's SFT trainer on our tokens."""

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
    """Gives each example of a packed row a row of its own, so that no backend can attend across examples.

    The engine computes no padding, so this costs nothing.
    """

    collator: DataCollatorForLanguageModeling

    def __call__(self, rows: list[dict[str, list[int]]]) -> Batch:
        return self.collator(
            [
                {"input_ids": row["input_ids"][start:end], "labels": row["labels"][start:end]}
                for row in rows
                for start, end in pairwise(accumulate(row.get("seq_lengths", [len(row["labels"])]), initial=0))
            ]
        )


class SftTrainer(SFTTrainer, BaseTrainer):
    config_class = SFTConfig
    _prepare_dataset = BaseTrainer._prepare_dataset

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.data_collator: Any = _Unpacking(self.data_collator)

    def head(self) -> HeadOutputs:
        return HeadOutputs(("entropy", "top1"))

    def example_weights(self, batch: Batch) -> np.ndarray:
        return (batch["labels"][:, 1:] != IGNORED).sum(dim=1).cpu().numpy()
