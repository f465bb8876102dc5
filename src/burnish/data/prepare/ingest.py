"""Read the sources in one pass: records go to the spool, their facts to the row index, bad rows to rejected.jsonl."""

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
from burnish.data.images import image_token
from burnish.data.parallel import map_on_all_cores
from burnish.data.prepare.rejections import Rejections
from burnish.data.prepare.row_index import FACTS, TRAIN, UNDECIDED, DropReason, RecordSpool, RowIndex
from burnish.data.prepare.settings import PrepareSettings
from burnish.data.prepare.token_counts import length_of
from burnish.data.readers.cells import BadRow, as_text
from burnish.data.readers.expressions import value_of
from burnish.data.readers.hints import unused_prose
from burnish.data.readers.images import ImageReader
from burnish.data.readers.read import ParsedRow, RawChunk, accounted_for, no_rows_error, parse_chunk, read_chunks
from burnish.data.records import FIELDS, TEMPLATE_ARGS, Record, Shape, extra_columns, images_of, shape_of, turn_text
from burnish.data.sources import Source
from burnish.data.store import SPLITS, to_batch
from burnish.errors import UserError

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder

# Returns the folder from which a source is read, and the commit to which a Hub source is pinned.
Locate = Callable[[Source], tuple[Path, str | None]]

# The row index stores a shape as its position here.
SHAPES = list(Shape)


class _IngestedChunk(NamedTuple):
    """What a worker makes of one chunk of a source."""

    source: int
    batch: pa.RecordBatch
    facts: NDArray[np.void]
    rejected: list[ParsedRow]
    filtered: int
    columns: set[str]
    notes: list[str]
    image_links: list[tuple[int, int]]  # the tokens of two images that are in one row


@dataclass
class SourceStats:
    """What is known of a source besides its rows in the row index."""

    dropped: Counter[DropReason] = field(default_factory=Counter)
    other_columns: set[str] = field(default_factory=set)
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set


def ingest(
    curation: PrepareSettings,
    locate: Locate,
    encoder: "Encoder | None",
    spool: RecordSpool,
    rejections: Rejections,
    images: ImageReader | None = None,
) -> tuple[RowIndex, list[SourceStats]]:
    """Parse every source into `spool`, on all cores. Return the row index and each source's statistics."""
    stats = [SourceStats() for _ in curation.sources]
    facts = []
    earlier_keys = []
    earlier_rows = []
    image_links = []
    rows_read = 0
    ingester = _ChunkIngester(curation.split_by, curation.max_length, encoder)
    with spool.writer() as writer, closing(map_on_all_cores(ingester, _chunks(curation, locate, images))) as chunks:
        for chunk in chunks:
            writer.write_batch(chunk.batch)
            rejections.add(chunk.rejected)
            stats[chunk.source].other_columns |= chunk.columns
            stats[chunk.source].notes |= dict.fromkeys(chunk.notes)
            stats[chunk.source].dropped.update(
                {DropReason.rejected: len(chunk.rejected), DropReason.filtered: chunk.filtered}
            )
            facts.append(chunk.facts)
            image_links += chunk.image_links
            # Copies, since a view would keep the whole batch alive.
            earlier_keys.append(np.array(chunk.batch["earlier_keys"].flatten()))
            earlier_rows.append(np.array(chunk.batch["earlier_keys"].value_parent_indices()) + rows_read)
            rows_read += len(chunk.batch)
    rejections.check(rows_read + rejections.count, curation.max_rejected)
    if not facts:
        raise no_rows_error(curation.sources[0])
    row_index = RowIndex(np.concatenate(facts), np.concatenate(earlier_keys), np.concatenate(earlier_rows))
    _join_image_groups(row_index, image_links)
    if curation.split_by is None:
        np.copyto(row_index["split_key"], row_index["image_group"], where=row_index["image_group"] != 0)
    for index, source in enumerate(curation.sources):
        if index not in row_index["source"]:
            _check_empty_source(source, stats[index], rejections)
    return row_index, stats


def _join_image_groups(row_index: RowIndex, links: list[tuple[int, int]]) -> None:
    """Give all rows that are linked by images the same group: the least of those images' tokens."""
    if links:
        import networkx  # slow to import, and few datasets need it

        least: dict[int, int] = {}
        for group in networkx.connected_components(networkx.Graph(links)):
            least |= dict.fromkeys(group, min(group))
        row_index["image_group"][:] = [least.get(token, token) for token in row_index["image_group"].tolist()]


def _check_empty_source(source: Source, stats: SourceStats, rejections: Rejections) -> None:
    """Raise an error for a source that gave no record, unless it is a training source with no rows at all."""
    if stats.dropped[DropReason.rejected]:
        raise rejections.error(f"No row of {source.name} can be used. Fix it, or remove the source.")
    if stats.dropped[DropReason.filtered]:
        raise UserError(f"No row of {source.name} passes `where: {source.where}`. Check its values.")
    # Training rows may be yet to come. But without its held-out rows, a model would be judged on the wrong data.
    if source.into not in (None, "train"):
        raise no_rows_error(source)


def _chunks(curation: PrepareSettings, locate: Locate, images: ImageReader | None) -> Iterator[tuple[int, RawChunk]]:
    for index, source in enumerate(curation.sources):
        for chunk in read_chunks(source, *locate(source), images):
            yield index, chunk


@dataclass(frozen=True)
class _ChunkIngester:
    """The work done on each chunk in a worker process: parse its rows and compute their facts."""

    split_by: str | None
    max_length: int | None
    encoder: "Encoder | None"

    def __call__(self, item: tuple[int, RawChunk]) -> _IngestedChunk:
        source, chunk = item
        split_by = self.split_by if chunk.into is None else None
        records = []
        group_keys = []
        rejected = []
        notes: list[str] = []
        for row in parse_chunk(chunk):
            notes += row.notes
            try:
                if row.record is None:
                    raise BadRow(str(row.rejected))
                if split_by is not None:
                    group_keys.append(_group_key(split_by, row.fields | row.record))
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
        facts["split_key"] = facts["prompt_key"] if split_by is None else group_keys
        tokens = [list(map(image_token, images_of(record))) for record in records]
        facts["image_group"] = [row[0] if row else 0 for row in tokens]
        named = accounted_for(chunk.source)
        facts["prose_key"] = [_prose_key(record, named) for record in records]
        facts["content_key"] = np.array(list(map(_content_key, records, shapes)), np.int64) ^ facts["prose_key"]
        if Shape.pair in shapes:
            chosen_lengths, rejected_lengths = np.array(list(map(_side_lengths, records, shapes))).T
            facts["longer_side"] = np.sign(chosen_lengths - rejected_lengths)
            facts["is_rejected_side_empty"] = (chosen_lengths > 0) & (rejected_lengths == 0)
        if records and self.encoder is not None and self.max_length is not None:
            facts[["longest", "tokens", "supervised"]] = [length_of(record, self.encoder) for record in records]
            facts["drop_reason"][facts["longest"] > self.max_length] = DropReason.too_long
        filtered = len(chunk.rows) - len(records) - len(rejected)
        columns = {name for record in records for name in extra_columns(record)}
        links = [(row[0], other) for row in tokens for other in row[1:]]
        return _IngestedChunk(source, batch, facts, rejected, filtered, columns, notes, links)


def _group_key(name: str, columns: Record) -> int:
    """Return a hash of the row's value in the `split_by` column."""
    value = value_of(name, columns)
    group = "" if value is None else as_text(value).strip()
    if not group:
        raise BadRow(f"the row has no `{name}`, which `split_by` names. Fill it in, or correct the name.")
    return stable_hash(group.encode())


def _content_key(record: Record, shape: Shape) -> int:
    """Return the hash by which exact duplicates are found.

    The user's columns are left out, since an id or a date does not make a row new. For a prompt alone they do count,
    since they tell the rewards what is right.
    """
    names = record if shape is Shape.prompt else (*FIELDS[shape], "tools", "solution", TEMPLATE_ARGS)
    return stable_hash(orjson.dumps({name: record.get(name) for name in names}, option=orjson.OPT_SORT_KEYS))


def _prose_key(record: Record, named: dict[str, None]) -> int:
    """Return a hash of the sentences in unused columns, or 0. Rows that differ in them may be different problems."""
    prose = unused_prose(record, named) if len(record) > 1 else None
    return stable_hash(orjson.dumps(prose, option=orjson.OPT_SORT_KEYS)) if prose else 0


def _side_lengths(record: Record, shape: Shape) -> list[int]:
    """Return the characters in a pair's chosen and rejected completions, or zeros for any other shape."""
    if shape is not Shape.pair:
        return [0, 0]
    return [sum(len(turn_text(turn)) for turn in record[side]) for side in ("chosen", "rejected")]
