"""Cut an optimiser step's batch into parts that fit in memory, keeping shared prefixes together."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch

from burnish.engine.tree import in_tree_order, shared_length

Batch = dict[str, Any]
# The sequences that must stay together: a row, or the two sides of a pair.
Unit = Sequence[np.ndarray]


@dataclass
class Splitter:
    max_units: int | None  # the recipe's `micro_batch`, which overrides `max_tokens`
    max_tokens: int
    shares_prefixes: bool = True

    def cut(self, units: Sequence[Unit]) -> list[list[int]]:
        order = [index for index, _ in in_tree_order([unit[0] for unit in units])]
        if self.max_units is not None:
            return [order[start : start + self.max_units] for start in range(0, len(order), self.max_units)]
        before = [None, *(units[index][0] for index in order)]
        costs = [self._tokens(units[index], previous) for index, previous in zip(order, before, strict=False)]
        # Even parts, so that no small one is left over at the end.
        aim = sum(costs) / max(1, ceil(sum(costs) / self.max_tokens))
        parts: list[list[int]] = []
        used = 0
        for index, cost in zip(order, costs, strict=True):
            if not parts or used >= aim or used + cost > self.max_tokens:
                parts.append([])
                used, cost = 0, self._tokens(units[index], None)
            parts[-1].append(index)
            used += cost
        return parts

    def _tokens(self, unit: Unit, previous: np.ndarray | None) -> int:
        tokens = 0
        for sequence in unit:
            shared = shared_length(previous, sequence) if self.shares_prefixes and previous is not None else 0
            tokens += len(sequence) - shared
            previous = sequence
        return tokens


def units_of(input_ids: torch.Tensor, attention_mask: torch.Tensor, sides: int) -> list[Unit]:
    """TRL lays pairs out as all the chosen rows, then all the rejected."""
    rows = [ids[mask] for ids, mask in zip(input_ids.cpu().numpy(), attention_mask.bool().cpu().numpy(), strict=True)]
    count = len(rows) // sides
    return [rows[index::count] for index in range(count)]


def select(batch: Batch, part: Sequence[int], count: int) -> Batch:
    """The units `part` of a batch of `count`."""

    def selected(value: Any) -> Any:
        if not torch.is_tensor(value) or not value.dim():
            return value
        return value.unflatten(0, (-1, count))[:, list(part)].flatten(0, 1)

    return {name: selected(value) for name, value in batch.items()}


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has a type for it."""
    words = ("can't allocate memory", "out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)
