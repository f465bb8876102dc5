"""The prefix tree of a batch: one node for each distinct prefix of its sequences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch


class Block(NamedTuple):
    """Consecutive nodes that attend in one kernel call. They can see only each other and `ancestors`."""

    start: int
    stop: int
    ancestors: np.ndarray

    @property
    def keys(self) -> np.ndarray:
        """The nodes that the block's nodes can attend to."""
        return np.concatenate([self.ancestors, np.arange(self.start, self.stop)])


@dataclass(frozen=True)
class PrefixTree:
    """A batch's sequences with their shared prefixes merged.

    Nodes are numbered depth first, so node q descends from node k exactly when k <= q < ends[k].
    """

    tokens: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    paths: list[np.ndarray]  # for each sequence, as given, the node of each of its tokens
    branches: list[Block]  # the nodes that each sequence adds to those sorted before it

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray]) -> "PrefixTree":
        """Build the tree of these sequences of token ids."""
        capacity = sum(map(len, sequences))
        tokens, positions, ends = np.empty((3, capacity), dtype=np.int64)
        paths = [np.empty(0, dtype=np.int64)] * len(sequences)
        branches = []
        path = paths[0]  # of the previous sequence in sorted order
        size = 0
        for index, shared in in_tree_order(sequences):
            added = sequences[index][shared:]
            start = size
            size += len(added)
            tokens[start:size] = added
            positions[start:size] = np.arange(shared, shared + len(added))
            paths[index] = path = np.concatenate([path[:shared], np.arange(start, size)])
            ends[path] = size
            if len(added):
                branches.append(Block(start, size, path[:shared]))
        return cls(tokens[:size], positions[:size], ends[:size], paths, branches)

    def blocks(self, size: int) -> list[Block]:
        """Join short branches into blocks of up to `size` nodes, so that each is worth a kernel call."""
        blocks: list[Block] = []
        for branch in self.branches:
            if blocks and branch.stop - blocks[-1].start <= size:
                blocks[-1] = blocks[-1]._replace(stop=branch.stop)
            else:
                blocks.append(branch)
        return blocks


def in_tree_order(sequences: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Yield the sequences' indices in lexicographic order, each with the tokens that it shares with the one before."""
    previous = np.empty(0, dtype=np.int64)
    # Big-endian bytes sort in the same order as the tokens.
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i].astype(">u8").tobytes()):
        yield index, shared_length(previous, sequences[index])
        previous = sequences[index]


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    """Return the length of the prefix that two sequences have in common."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def sequence_cells(
    input_ids: torch.Tensor, attention_mask: torch.Tensor | None, position_ids: torch.Tensor | None
) -> list[np.ndarray]:
    """Return, for each sequence of a padded or packed batch, its tokens' indices in the flattened batch."""
    rows, width = input_ids.shape
    used = np.ones((rows, width), dtype=bool) if attention_mask is None else attention_mask.bool().cpu().numpy()
    starts = used & (used.cumsum(axis=1) == 1)
    if position_ids is not None:
        starts |= used & (position_ids.cpu().numpy() == 0)
    cells = np.flatnonzero(used)
    return np.split(cells, np.flatnonzero(starts.ravel()[cells])[1:])
