"""A few numbers for each row, which is all that curating holds in memory. The records wait on disk."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]

TRAIN, VALIDATION, TEST = range(3)
UNDECIDED = -1


class Fate(IntEnum):
    """What becomes of a row, in the order of the steps. A row counts under the first step that drops it."""

    kept = 0
    rejected = 1
    filtered = 2
    too_long = 3
    duplicate = 4
    near_duplicate = 5
    contaminated = 6
    limit = 7
    weight = 8


FACTS = np.dtype(
    [
        ("source", np.int32),
        ("fate", np.int8),
        ("shape", np.int8),
        ("split", np.int8),
        # The user put the row into the validation or the test split.
        ("is_benchmark", np.bool_),
        ("prompt_key", np.int64),
        ("split_key", np.int64),
        ("content_key", np.int64),
        # For a pair, the sign of the chosen answer's length less the rejected one's.
        ("longer_side", np.int8),
        ("is_rejected_side_empty", np.bool_),
        # In tokens, and zero for a row that was not measured.
        ("longest", np.int32),
        ("tokens", np.int32),
        ("supervised", np.int32),
    ]
)


@dataclass(frozen=True)
class Ledger:
    facts: NDArray[np.void]
    # The keys of each conversation up to its earlier turns, and the row that each belongs to.
    earlier_keys: NDArray[np.int64]
    earlier_rows: NDArray[np.int64]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.facts[name]

    @property
    def kept(self) -> Mask:
        return self["fate"] == Fate.kept

    def drop(self, rows: Mask | NDArray[np.intp], fate: Fate) -> None:
        fates = self["fate"][rows]
        self["fate"][rows] = np.where(fates == Fate.kept, fate, fates)

    def asks(self, prompt_keys: NDArray[np.int64]) -> Mask:
        """The rows that have one of these prompts, at their last turn or an earlier one."""
        rows = np.isin(self["prompt_key"], prompt_keys)
        rows[self.earlier_rows[np.isin(self.earlier_keys, prompt_keys)]] = True
        return rows
