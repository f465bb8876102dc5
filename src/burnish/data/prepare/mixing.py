"""Assign rows to splits, and decide how many rows each source contributes."""

import numpy as np

from burnish.data.hashing import seeded_order, uniform_by_key
from burnish.data.prepare.row_index import TEST, TRAIN, UNDECIDED, VALIDATION, DropReason, Mask, RowIndex
from burnish.data.prepare.settings import PrepareSettings
from burnish.errors import UserError


def assign_splits(row_index: RowIndex, curation: PrepareSettings, seed: int) -> None:
    """Draw a split for each row that its source has not placed.

    Test takes the lowest draws and validation the highest, so resizing one leaves the other as it is.
    """
    undecided = row_index["split"] == UNDECIDED
    draws = uniform_by_key(row_index["split_key"][undecided], seed, "split")
    row_index["split"][undecided] = np.select(
        [draws < curation.test, draws >= 1 - curation.validation], [TEST, VALIDATION], TRAIN
    )


def apply_limits(row_index: RowIndex, curation: PrepareSettings, seed: int) -> None:
    """Keep a seeded sample of the rows of each source that has a `limit` or a `fraction`."""
    for index, source in enumerate(curation.sources):
        rows = row_index.kept & (row_index["source"] == index)
        counts = [source.limit, source.fraction and max(1, round(source.fraction * rows.sum()))]
        if any(counts):
            _keep_sample(int(min(filter(None, counts))), rows, row_index, seed, DropReason.limit)


def apply_weights(row_index: RowIndex, curation: PrepareSettings, seed: int) -> None:
    """Drop training rows until the sources have the shares that their weights give.

    The result is the largest train split with those shares that repeats no row.
    """
    weights = {
        index: source.weight
        for index, source in enumerate(curation.sources)
        if source.weight and index in row_index["source"]
    }
    training = row_index.kept & (row_index["split"] == TRAIN)
    rows = {index: training & (row_index["source"] == index) for index in weights}
    for index in weights:
        if not rows[index].any():
            raise UserError(
                f"{curation.sources[index].name} has a `weight`, but none of its rows is left for the train "
                "split. Give it more rows, or remove the source."
            )
    scale = min((rows[index].sum() / weight for index, weight in weights.items()), default=0)
    for index, weight in weights.items():
        _keep_sample(max(1, round(scale * weight)), rows[index], row_index, seed, DropReason.weight)


def _keep_sample(count: int, among: Mask, row_index: RowIndex, seed: int, drop_reason: DropReason) -> None:
    """Keep a seeded sample of `count` rows from `among`, and drop the rest. An image's rows are drawn together."""
    rows = np.flatnonzero(among)
    keys = np.where(row_index["image_group"] != 0, row_index["image_group"], row_index["prompt_key"])
    row_index.drop(rows[seeded_order(keys[rows], seed, "mixture")[count:]], drop_reason)
