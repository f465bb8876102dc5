"""An order of rows that keeps each prompt's pairs together, so that the engine computes the prompt once."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

import numpy as np
from torch.utils.data import Sampler


class ByPrompt(Sampler[int]):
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
