"""The state of a dataset while it is prepared: a few numbers for each row in memory, and the records on disk."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from burnish.data.records import Record
from burnish.data.store import SCHEMA, SPLITS, from_batch, split_writer

Mask = NDArray[np.bool_]

# Positions in `SPLITS`.
TRAIN, VALIDATION, TEST = range(3)
UNDECIDED = -1


class DropReason(IntEnum):
    """Why a row was dropped, in the order in which the checks run. A row counts under the first that drops it."""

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
        ("drop_reason", np.int8),
        ("shape", np.int8),
        ("split", np.int8),
        # The user put the row into the validation or the test split.
        ("is_benchmark", np.bool_),
        ("prompt_key", np.int64),
        # The split is drawn from this: a hash of the `split_by` value, else `image_group`, else the prompt's key.
        ("split_key", np.int64),
        # Equal for rows that share an image, directly or through other rows. 0 for a row without images.
        ("image_group", np.int64),
        # Equal for exact duplicates.
        ("content_key", np.int64),
        # A hash of the sentences in columns that the record does not use. Duplicates must agree in it.
        ("prose_key", np.int64),
        # For a pair, 1 if the chosen completion is the longer, -1 if the rejected one is, and 0 if neither.
        ("longer_side", np.int8),
        ("is_rejected_side_empty", np.bool_),
        # In tokens, and zero for a row that was not measured.
        ("longest", np.int32),
        ("tokens", np.int32),
        ("supervised", np.int32),
    ]
)


@dataclass(frozen=True)
class RowIndex:
    """The `FACTS` of every row, in the order of the spool. `row_index["split"]` is one column of them."""

    facts: NDArray[np.void]
    # The keys of each conversation up to its earlier turns, and the row that each belongs to.
    earlier_keys: NDArray[np.int64]
    earlier_rows: NDArray[np.int64]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.facts[name]

    @property
    def kept(self) -> Mask:
        """The mask of the rows that have not been dropped."""
        return self["drop_reason"] == DropReason.kept

    def drop(self, rows: Mask | NDArray[np.intp], drop_reason: DropReason) -> None:
        """Mark rows as dropped. A row that was dropped earlier keeps its first reason."""
        drop_reasons = self["drop_reason"][rows]
        self["drop_reason"][rows] = np.where(drop_reasons == DropReason.kept, drop_reason, drop_reasons)

    def asks(self, prompt_keys: NDArray[np.int64]) -> Mask:
        """Return the mask of the rows that have one of these prompts, at their last turn or an earlier one."""
        rows = np.isin(self["prompt_key"], prompt_keys)
        rows[self.earlier_rows[np.isin(self.earlier_keys, prompt_keys)]] = True
        return rows


_GROUP_ROWS = 1024
_GROUP_BYTES = 1 << 26


class RecordSpool:
    """A temporary Arrow file that holds every record, so that a dataset need not fit in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def writer(self) -> pa.RecordBatchStreamWriter:
        """Open the file for writing batches of records."""
        return pa.ipc.new_stream(str(self._path), SCHEMA)

    def batches(self, wanted: Mask) -> Iterator[pa.RecordBatch]:
        """Yield the rows that the mask selects, as Arrow batches."""
        for rows, batch in self._all_batches():
            if wanted[rows].any():
                yield batch.filter(wanted[rows])

    def records(self, wanted: Mask) -> Iterator[Record]:
        """Yield the rows that the mask selects, as records."""
        for batch in self.batches(wanted):
            yield from from_batch(batch)

    def write_splits(self, folder: Path, row_index: RowIndex) -> None:
        """Write the kept rows to the Parquet files of their splits."""
        masks = [row_index.kept & (row_index["split"] == index) for index in range(len(SPLITS))]
        with ExitStack() as stack:
            files = [_EvenGroups(stack.enter_context(split_writer(folder, split))) for split in SPLITS]
            for rows, batch in self._all_batches():
                for file, mask in zip(files, masks, strict=True):
                    if mask[rows].any():
                        file.add(batch.filter(mask[rows]))
            for file in files:
                file.flush()

    def _all_batches(self) -> Iterator[tuple[slice, pa.RecordBatch]]:
        """Yield each batch with the slice of the row index that it covers."""
        start = 0
        with pa.OSFile(str(self._path)) as file:
            for batch in pa.ipc.open_stream(file):
                yield slice(start, start + len(batch)), batch
                start += len(batch)


class _EvenGroups:
    """A Parquet writer with row groups of one size, so that the bytes do not depend on how records were read."""

    def __init__(self, writer: pq.ParquetWriter) -> None:
        self._writer = writer
        self._pending = SCHEMA.empty_table()

    def add(self, batch: pa.RecordBatch) -> None:
        self._pending = pa.concat_tables([self._pending, pa.Table.from_batches([batch])])
        while len(self._pending) >= _GROUP_ROWS or self._pending.nbytes > _GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        if len(self._pending):
            self._writer.write_table(self._pending.slice(0, _GROUP_ROWS).combine_chunks())
            self._pending = self._pending.slice(min(_GROUP_ROWS, len(self._pending)))
