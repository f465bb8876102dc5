"""Which split a row belongs to, and how many rows each source gives."""

import numpy as np

from burnish.data.hashing import uniform_by_key, seeded_order
from burnish.data.prepare.row_index import TEST, TRAIN, UNDECIDED, VALIDATION, DropReason, RowIndex, Mask
from burnish.data.prepare.settings import PrepareSettings
from burnish.errors import UserError


def assign_splits(ledger: RowIndex, curation: PrepareSettings, seed: int) -> None:
    """Test takes the lowest draws and validation the highest, so resizing one leaves the other as it is."""
    undecided = ledger["split"] == UNDECIDED
    draws = uniform_by_key(ledger["split_key"][undecided], seed, "split")
    ledger["split"][undecided] = np.select(
        [draws < curation.test, draws >= 1 - curation.validation], [TEST, VALIDATION], TRAIN
    )


def apply_limits(ledger: RowIndex, curation: PrepareSettings, seed: int) -> None:
    for index, source in enumerate(curation.sources):
        if source.limit is not None:
            _keep(source.limit, ledger.kept & (ledger["source"] == index), ledger, seed, DropReason.limit)


def apply_weights(ledger: RowIndex, curation: PrepareSettings, seed: int) -> None:
    """The largest train split with these shares that repeats no row."""
    filled = ((index, source) for index, source in enumerate(curation.sources) if index in ledger["source"])
    weights = {index: source.weight for index, source in filled if source.weight}
    training = ledger.kept & (ledger["split"] == TRAIN)
    rows = {index: training & (ledger["source"] == index) for index in weights}
    for index in weights:
        if not rows[index].any():
            raise UserError(
                f"{curation.sources[index].name} has a `weight`, but none of its rows is left for the train "
                "split. Give it more rows, or remove the source."
            )
    scale = min((rows[index].sum() / weight for index, weight in weights.items()), default=0)
    for index, weight in weights.items():
        _keep(max(1, round(scale * weight)), rows[index], ledger, seed, DropReason.weight)


def _keep(count: int, among: Mask, ledger: RowIndex, seed: int, others: DropReason) -> None:
    rows = np.flatnonzero(among)
    ledger.drop(rows[seeded_order(ledger["prompt_key"][rows], seed, "mixture")[count:]], others)
