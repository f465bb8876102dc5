"""The one pass over the sources: records go to the spool, their facts to the ledger, bad rows aside."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from burnish.data.hashing import stable_hash
from burnish.data.parallel import map_on_all_cores
from burnish.data.prepare.rejections import Rejections
from burnish.data.prepare.row_index import FACTS, TRAIN, UNDECIDED, DropReason, RecordSpool, RowIndex
from burnish.data.prepare.settings import PrepareSettings
from burnish.data.prepare.token_counts import length_of
from burnish.data.readers.cells import BadRow, as_text
from burnish.data.readers.columns import find_column
from burnish.data.readers.read import ParsedRow, RawChunk, no_rows_error, parse_chunk, read_chunks
from burnish.data.records import FIELDS, Record, Shape, answer_text, extra_columns, shape_of
from burnish.data.sources import Source
from burnish.data.store import SPLITS, to_batch
from burnish.errors import UserError

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder

Locate = Callable[[Source], tuple[Path, str | None]]

SHAPES = list(Shape)


class _IngestedChunk(NamedTuple):
    source: int
    batch: pa.RecordBatch
    facts: NDArray[np.void]
    rejected: list[ParsedRow]
    filtered: int
    columns: set[str]


@dataclass
class SourceStats:
    """What is known of a source besides its rows in the ledger."""

    dropped: Counter[DropReason] = field(default_factory=Counter)
    other_columns: set[str] = field(default_factory=set)


def ingest(
    curation: PrepareSettings, locate: Locate, encoder: "Encoder | None", spool: RecordSpool, rejections: Rejections
) -> tuple[RowIndex, list[SourceStats]]:
    tallies = [SourceStats() for _ in curation.sources]
    facts, earlier_keys, earlier_rows, start = [], [], [], 0
    taker = _ChunkIngester(curation.split_by, curation.max_length, encoder)
    with spool.writer() as writer, closing(map_on_all_cores(taker, _chunks(curation, locate))) as results:
        for taken in results:
            writer.write_batch(taken.batch)
            rejections.add(taken.rejected)
            tallies[taken.source].other_columns |= taken.columns
            tallies[taken.source].dropped.update(
                {DropReason.rejected: len(taken.rejected), DropReason.filtered: taken.filtered}
            )
            facts.append(taken.facts)
            # Copies, since a view would keep the whole batch alive.
            earlier_keys.append(np.array(taken.batch["earlier_keys"].flatten()))
            earlier_rows.append(np.array(taken.batch["earlier_keys"].value_parent_indices()) + start)
            start += len(taken.batch)
    rejections.check(start + rejections.count, curation.max_rejected)
    if not facts:
        raise no_rows_error(curation.sources[0])
    row_index = RowIndex(np.concatenate(facts), np.concatenate(earlier_keys), np.concatenate(earlier_rows))
    for index, source in enumerate(curation.sources):
        if index not in row_index["source"]:
            if tallies[index].dropped[DropReason.rejected]:
                raise rejections.error(f"No row of {source.name} can be used. Mend it, or remove the source.")
            if tallies[index].dropped[DropReason.filtered]:
                raise UserError(f"No row of {source.name} passes `where: {source.where}`. Check its values.")
            # Training rows may be yet to come. Without its held-out rows, a model would be judged on others.
            if source.into not in (None, "train"):
                raise no_rows_error(source)
    return row_index, tallies


def _chunks(curation: PrepareSettings, locate: Locate) -> Iterator[tuple[int, RawChunk]]:
    for index, source in enumerate(curation.sources):
        for chunk in read_chunks(source, *locate(source)):
            yield index, chunk


@dataclass(frozen=True)
class _ChunkIngester:
    split_by: str | None
    max_length: int | None
    encoder: "Encoder | None"

    def __call__(self, item: tuple[int, RawChunk]) -> _IngestedChunk:
        source, chunk = item
        split_by = self.split_by if chunk.into is None else None
        records, groups, rejected = [], [], []
        for row in parse_chunk(chunk):
            try:
                if row.record is None:
                    raise BadRow(row.rejected)
                if split_by is not None:
                    groups.append(_group_key(split_by, row.fields | row.record))
                records.append(row.record)
            except BadRow as error:
                rejected.append(ParsedRow(row.file, row.number, rejected=str(error)))

        batch = to_batch(records)
        shapes = [shape_of(record) for record in records]
        facts = np.zeros(len(records), FACTS)
        facts["source"] = source
        facts["shape"] = [SHAPES.index(shape) for shape in shapes]
        facts["split"] = UNDECIDED if chunk.into is None else SPLITS.index(chunk.into)
        facts["is_benchmark"] = facts["split"] > TRAIN
        facts["prompt_key"] = batch["prompt_key"].to_numpy()
        facts["split_key"] = facts["prompt_key"] if split_by is None else groups
        facts["content_key"] = list(map(_content_key, records, shapes))
        if Shape.pair in shapes:
            chosen, rejected_side = np.array(list(map(_side_lengths, records, shapes))).T
            facts["longer_side"] = np.sign(chosen - rejected_side)
            facts["is_rejected_side_empty"] = (chosen > 0) & (rejected_side == 0)
        if records and self.encoder is not None and self.max_length is not None:
            facts[["longest", "tokens", "supervised"]] = [length_of(each, self.encoder) for each in records]
            facts["drop_reason"][facts["longest"] > self.max_length] = DropReason.too_long
        filtered = len(chunk.rows) - len(records) - len(rejected)
        columns = {name for record in records for name in extra_columns(record)}
        return _IngestedChunk(source, batch, facts, rejected, filtered, columns)


def _group_key(name: str, columns: Record) -> int:
    column = find_column(name, columns)
    if column is None or columns[column] is None or not (group := as_text(columns[column]).strip()):
        raise BadRow(f"the row has no `{name}`, which `split_by` names. Fill it in, or correct the name.")
    return stable_hash(group.encode())


def _content_key(record: Record, shape: Shape) -> int:
    """An id or a date does not make a row new. A prompt's columns may: they tell rewards what is right."""
    names = record if shape is Shape.prompt else (*FIELDS[shape], "tools", "solution")
    return stable_hash(orjson.dumps({name: record.get(name) for name in names}, option=orjson.OPT_SORT_KEYS))


def _side_lengths(record: Record, shape: Shape) -> list[int]:
    if shape is not Shape.pair:
        return [0, 0]
    return [sum(len(answer_text(turn)) for turn in record[side]) for side in ("chosen", "rejected")]
