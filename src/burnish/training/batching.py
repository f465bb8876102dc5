"""Cut an optimiser step's batch into micro-batches that fit in memory, keeping shared prefixes together."""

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
    """Cut a batch into micro-batches, by a number of examples or by a number of distinct tokens."""

    max_examples: int | None  # the recipe's `micro_batch`, which overrides `max_tokens`
    max_tokens: int
    shares_prefixes: bool = True

    def cut(self, examples: Sequence[Example]) -> list[list[int]]:
        """Return each micro-batch as a list of indices into `examples`."""
        order = [index for index, _ in in_tree_order([example[0] for example in examples])]
        if self.max_examples is not None:
            return [order[start : start + self.max_examples] for start in range(0, len(order), self.max_examples)]
        return [order[start:stop] for start, stop in pairwise(self._bounds([examples[index] for index in order]))]

    def _bounds(self, examples: Sequence[Example]) -> list[int]:
        """Return where to cut so that the fewest tokens are computed twice, by dynamic programming from the end."""
        if not examples:
            return []
        sequences = [sequence for example in examples for sequence in example]
        sides = len(examples[0])
        lengths = np.array([len(sequence) for sequence in sequences])
        # The largest example has to fit anyway, even on the plain pass, so any micro-batch may be that large.
        limit = max(self.max_tokens, int(lengths.reshape(-1, sides).sum(axis=1).max()))
        overlaps = _Overlaps(sequences)
        shared = np.zeros_like(lengths)  # the tokens that each sequence shares with an earlier one from `start` on
        least_cost = np.zeros(len(examples) + 1)  # of the examples from each index on
        stops = [0] * len(examples)  # where the micro-batch that starts at each index should end
        for start in reversed(range(len(examples))):
            if self.shares_prefixes:
                for first in range(start * sides, (start + 1) * sides):
                    shared[first + 1 :] = np.maximum(shared, overlaps.of(first))[first + 1 :]
            # The distinct tokens of a micro-batch that starts here, for each example at which it could end.
            tokens = (lengths - shared)[start * sides :].cumsum()[sides - 1 :: sides]
            tokens = tokens[tokens <= limit]
            cost_of_a_pass = limit / 16
            tie_break = tokens**2 / (64 * limit)  # towards micro-batches of even size
            costs = tokens + cost_of_a_pass + tie_break + least_cost[start + 1 :][: len(tokens)]
            least_cost[start] = costs.min()
            stops[start] = start + 1 + int(costs.argmin())
        bounds = [0]
        while bounds[-1] < len(examples):
            bounds.append(stops[bounds[-1]])
        return bounds


def partition(examples: Sequence[Example], ranks: int) -> list[list[int]]:
    """Divide the examples among `ranks` ranks, so that each gets about as many distinct tokens.

    Each rank gets a slice of the examples in the prefix tree's order. With few examples, some slices are empty.
    """
    sequences = [sequence for example in examples for sequence in example]
    sides = len(examples[0])
    costs = np.zeros(len(examples))
    for index, shared in in_tree_order(sequences):
        costs[index // sides] += len(sequences[index]) - shared
    order = np.array([index for index, _ in in_tree_order([example[0] for example in examples])])
    # Every rank computes the prefix that all examples share, so it does not count towards any rank's load.
    costs[order[0]] -= min(shared_length(examples[order[0]][0], examples[order[-1]][0]), costs[order[0]])
    costs = costs[order] + 1
    rank_of_example = ((costs.cumsum() - costs / 2) * ranks / costs.sum()).astype(int)
    return [order[rank_of_example == rank].tolist() for rank in range(ranks)]


class _Overlaps:
    """The lengths of the prefixes that sequences share.

    In sorted order, two sequences share as much as the neighbouring pair between them that shares least.
    """

    def __init__(self, sequences: Sequence[np.ndarray]) -> None:
        order, self.with_previous = np.array(list(in_tree_order(sequences))).T
        self.ranks = order.argsort()

    def of(self, index: int) -> np.ndarray:
        """Return how many tokens each other sequence shares with this one."""
        before, after = np.split(self.with_previous[1:], [self.ranks[index]])
        runs = np.minimum.accumulate(before[::-1])[::-1], [0], np.minimum.accumulate(after)
        return np.concatenate(runs)[self.ranks]


def examples_of(input_ids: torch.Tensor, attention_mask: torch.Tensor, sides: int) -> list[Example]:
    """Return each example's sequences without padding. TRL lays pairs out as all chosen rows, then all rejected."""
    rows = [ids[mask] for ids, mask in zip(input_ids.cpu().numpy(), attention_mask.bool().cpu().numpy(), strict=True)]
    count = len(rows) // sides
    return [rows[index::count] for index in range(count)]


def select(batch: Batch, part: Sequence[int], count: int) -> Batch:
    """Return the micro-batch that holds the examples `part` of a batch of `count` examples."""

    def selected(value: Any) -> Any:
        if not torch.is_tensor(value) or not value.dim():
            return value
        return value.unflatten(0, (-1, count))[:, list(part)].flatten(0, 1)

    return {name: selected(value) for name, value in batch.items()}


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error is a lack of memory. Only CUDA has a type for that, so the message is read too."""
    words = ("can't allocate memory", "out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)


def rollout_examples(batch: Batch) -> list[Example]:
    """Return the examples of an online batch, in which TRL keeps prompts and completions in separate tensors."""
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
    mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)
    return examples_of(ids, mask, 1)


class PromptGroupedSampler(Sampler[int]):
    """Order the rows so that those with one prompt stay together. Each epoch shuffles the prompts and their rows."""

    def __init__(self, keys: Iterable[Hashable], seed: int) -> None:
        groups = defaultdict(list)
        for row, key in enumerate(keys):
            groups[key].append(row)
        self.groups = list(groups.values())
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch whose order the next iteration gives."""
        self.epoch = epoch

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng([self.seed, self.epoch])
        for group in random.permutation(len(self.groups)):
            yield from random.permutation(self.groups[group]).tolist()
