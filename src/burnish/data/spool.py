"""Records on disk while their fates are decided, and from there into the splits' files."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from burnish.data.ledger import Ledger, Mask
from burnish.data.records import Record
from burnish.data.store import SCHEMA, SPLITS, from_batch, split_writer

_GROUP_ROWS = 1024
_GROUP_BYTES = 1 << 26


class Spool:
    def __init__(self, path: Path) -> None:
        self._path = path

    def writer(self) -> pa.RecordBatchStreamWriter:
        return pa.ipc.new_stream(str(self._path), SCHEMA)

    def batches(self, wanted: Mask) -> Iterator[pa.RecordBatch]:
        for rows, batch in self._all_batches():
            if wanted[rows].any():
                yield batch.filter(wanted[rows])

    def records(self, wanted: Mask) -> Iterator[Record]:
        for batch in self.batches(wanted):
            yield from from_batch(batch)

    def write_splits(self, folder: Path, ledger: Ledger) -> None:
        masks = [ledger.kept & (ledger["split"] == index) for index in range(len(SPLITS))]
        with ExitStack() as stack:
            files = [_EvenGroups(stack.enter_context(split_writer(folder, split))) for split in SPLITS]
            for rows, batch in self._all_batches():
                for file, mask in zip(files, masks, strict=True):
                    if mask[rows].any():
                        file.add(batch.filter(mask[rows]))
            for file in files:
                file.flush()

    def _all_batches(self) -> Iterator[tuple[slice, pa.RecordBatch]]:
        start = 0
        with pa.OSFile(str(self._path)) as file:
            for batch in pa.ipc.open_stream(file):
                yield slice(start, start + len(batch)), batch
                start += len(batch)


class _EvenGroups:
    """Row groups of one size, so that the same records give the same bytes however they were read."""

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
