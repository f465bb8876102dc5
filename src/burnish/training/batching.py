"""Cut an optimiser step's batch into parts that fit in memory, keeping shared prefixes together."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from burnish.engine.prefix_tree import in_tree_order, shared_length

Batch = dict[str, Any]
# The sequences that must stay together: a row, or the two sides of a pair.
Example = Sequence[np.ndarray]


@dataclass
class MicroBatcher:
    max_examples: int | None  # the recipe's `micro_batch`, which overrides `max_tokens`
    max_tokens: int
    shares_prefixes: bool = True

    def cut(self, examples: Sequence[Example]) -> list[list[int]]:
        order = [index for index, _ in in_tree_order([example[0] for example in examples])]
        if self.max_examples is not None:
            return [order[start : start + self.max_examples] for start in range(0, len(order), self.max_examples)]
        return [order[start:stop] for start, stop in pairwise(self._bounds([examples[index] for index in order]))]

    def _bounds(self, examples: Sequence[Example]) -> list[int]:
        """Where to cut so that the fewest tokens are computed again, by dynamic programming from the end."""
        if not examples:
            return []
        sequences, sides = [sequence for example in examples for sequence in example], len(examples[0])
        lengths = np.array([len(sequence) for sequence in sequences])
        # What the plain pass needs for the largest unit has to fit anyway, so other units may join it for as much.
        most = max(self.max_tokens, int(lengths.reshape(-1, sides).sum(axis=1).max()))
        overlaps, shared = _Overlaps(sequences), np.zeros_like(lengths)
        least, stops = np.zeros(len(examples) + 1), [0] * len(examples)
        for start in reversed(range(len(examples))):
            for first in range(start * sides, (start + 1) * sides) if self.shares_prefixes else ():
                shared[first + 1 :] = np.maximum(shared, overlaps.of(first))[first + 1 :]
            tokens = (lengths - shared)[start * sides :].cumsum()[sides - 1 :: sides]
            tokens = tokens[tokens <= most]
            # A pass has a cost of its own. The square breaks ties towards even parts.
            costs = tokens + most / 16 + tokens**2 / (64 * most) + least[start + 1 :][: len(tokens)]
            least[start], stops[start] = costs.min(), start + 1 + int(costs.argmin())
        bounds = [0]
        while bounds[-1] < len(examples):
            bounds.append(stops[bounds[-1]])
        return bounds


def partition(examples: Sequence[Example], hands: int) -> list[list[int]]:
    """Stretches of the tree's order with about as many distinct tokens each. With few units, some are empty."""
    sequences, sides = [sequence for example in examples for sequence in example], len(examples[0])
    costs = np.zeros(len(examples))
    for index, shared in in_tree_order(sequences):
        costs[index // sides] += len(sequences[index]) - shared
    order = np.array([index for index, _ in in_tree_order([example[0] for example in examples])])
    # Every rank computes what all units start with, so that weighs on none of them.
    costs[order[0]] -= min(shared_length(examples[order[0]][0], examples[order[-1]][0]), costs[order[0]])
    costs = costs[order] + 1
    hand = ((costs.cumsum() - costs / 2) * hands / costs.sum()).astype(int)
    return [order[hand == one].tolist() for one in range(hands)]


class _Overlaps:
    """In sorted order, two sequences share the least that any neighbours between them do."""

    def __init__(self, sequences: Sequence[np.ndarray]) -> None:
        order, self.with_previous = np.array(list(in_tree_order(sequences))).T
        self.ranks = order.argsort()

    def of(self, index: int) -> np.ndarray:
        """How many tokens each other sequence shares with this one."""
        before, after = np.split(self.with_previous[1:], [self.ranks[index]])
        runs = np.minimum.accumulate(before[::-1])[::-1], [0], np.minimum.accumulate(after)
        return np.concatenate(runs)[self.ranks]


def examples_of(input_ids: torch.Tensor, attention_mask: torch.Tensor, sides: int) -> list[Example]:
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


def rollout_examples(batch: Batch) -> list[Example]:
    """TRL's online trainers keep prompts and answers apart."""
    ids, mask = (torch.cat([batch[f"prompt_{x}"], batch[f"completion_{x}"]], dim=1) for x in ("ids", "mask"))
    return examples_of(ids, mask, 1)


class PromptGroupedSampler(Sampler[int]):
    """Each epoch shuffles the prompts, and the rows of each."""

    def __init__(self, keys: Iterable[Hashable], seed: int) -> None:
        groups = defaultdict(list)
        for row, key in enumerate(keys):
            groups[key].append(row)
        self.groups, self.seed, self.epoch = list(groups.values()), seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng([self.seed, self.epoch])
        for group in random.permutation(len(self.groups)):
            yield from random.permutation(self.groups[group]).tolist()
