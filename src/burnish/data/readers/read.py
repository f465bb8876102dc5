"""Read a source into records.

Reading has two phases, so that the second can run on many cores: `read_chunks` cuts a source's files into chunks of
raw rows, and `parse_chunk` turns a chunk's rows into records. `read_source` does both in one process.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish import plugins
from burnish.data.readers.cells import BadRow, RawRow, as_text, parse_bool, parse_json, quote_value
from burnish.data.readers.columns import find_column, unknown_columns
from burnish.data.readers.files import SourceFile, source_files
from burnish.data.readers.normalize import RowNormalizer
from burnish.data.records import Record, Shape, shape_of
from burnish.data.sources import Scalar, Source
from burnish.errors import UserError, suggest
from burnish.user_code.loading import located

_CHUNK_ROWS = 1024
_CHUNK_CHARACTERS = 4_000_000


@dataclass(frozen=True, slots=True)
class ParsedRow:
    """A row's record or, in `rejected`, the reason why it has none."""

    file: str
    number: int
    record: Record | None = None
    rejected: str | None = None
    # The row's columns before normalising, from which `split_by` may take its value.
    fields: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True)
class RawChunk:
    """Consecutive raw rows of one file, with all that a worker process needs to parse them."""

    source: Source
    file: str
    is_prepared: bool
    into: str | None
    shape: Shape | None  # that every row must have; None if it is not known
    rows: list[RawRow]


def read_source(source: Source, root: Path, commit: str | None = None) -> Iterator[ParsedRow]:
    """Yield the rows that pass `where`, in file order. `limit` and `weight` are left for `prepare` to apply."""
    chunk = None
    for chunk in read_chunks(source, root, commit):
        yield from parse_chunk(chunk)
    if chunk is None:
        raise no_rows_error(source)


def no_rows_error(source: Source) -> UserError:
    """Return the error for a source without any rows."""
    return UserError(f"{source.name} holds no rows. Add some, or remove the source.")


def read_chunks(source: Source, root: Path, commit: str | None) -> Iterator[RawChunk]:
    """Yield a source's raw rows in chunks. The first chunk of each file decides that file's shape."""
    for file in source_files(source, root, commit):
        if file.is_prepared and (source.columns or source.roles):
            raise UserError(
                f"{file.name} was written by a prepare stage, so it needs no mapping. "
                "Remove the source's `columns` and `roles`."
            )
        shape = None
        for rows in _batched(file.rows):
            if shape is None and not file.is_prepared:
                shape = _detect_shape(file, rows, source)
            yield RawChunk(source, file.name, file.is_prepared, file.into, shape, rows)


def parse_chunk(chunk: RawChunk) -> Iterator[ParsedRow]:
    """Yield a record or a rejection for each row of a chunk, leaving out the rows that `where` filters."""
    normalizer = RowNormalizer(chunk.source, chunk.shape)
    where = chunk.source.where
    for number, raw in chunk.rows:
        try:
            fields = _row_fields(raw, chunk.source)
            if not where or _passes_where(fields, where):
                record = fields if chunk.is_prepared else normalizer.record(fields)
                yield ParsedRow(chunk.file, number, record, None, fields)
        except BadRow as error:
            yield ParsedRow(chunk.file, number, None, str(error))


def _batched(rows: Iterator[RawRow]) -> Iterator[list[RawRow]]:
    chunk: list[RawRow] = []
    size = 0
    for row in rows:
        chunk.append(row)
        _, raw = row
        if not isinstance(raw, BadRow):
            size += len(raw)
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def _row_fields(raw: str | bytes | BadRow, source: Source) -> dict[str, Any]:
    """Return a row's columns, after the source's `shape` plugin, if any, has rewritten them."""
    fields = _parse_row(raw)
    if source.shape is None:
        return fields
    try:
        reshaped = plugins.added("shape")[source.shape](fields)
    except Exception as error:
        raise BadRow(f"the shape {source.shape} raised {located(error, None)}. Fix the row or the plugin.") from error
    if not isinstance(reshaped, dict):
        raise BadRow(f"the shape {source.shape} gave {reshaped!r:.40} instead of a mapping of columns.")
    return reshaped


def _parse_row(raw: str | bytes | BadRow) -> dict[str, Any]:
    if isinstance(raw, BadRow):
        raise raw
    value = parse_json(raw, "the row")
    if isinstance(value, dict):
        return value
    if isinstance(value, list):
        return {"messages": value}
    raise BadRow(f"the row is {quote_value(value)}, which has no columns. Make it a JSON object.")


def _detect_shape(file: SourceFile, rows: list[RawRow], source: Source) -> Shape | None:
    """Return the commonest shape among a file's first rows, and check their columns.

    If each row had a shape of its own, a row that has lost its completion or its label would pass as another shape.
    """
    normalizer = RowNormalizer(source)
    shapes: Counter[Shape] = Counter()
    columns: dict[str, None] = {}  # an ordered set
    for _, raw in rows:
        with suppress(BadRow):
            fields = _row_fields(raw, source)
            columns.update(dict.fromkeys(fields))
            if _passes_where(fields, source.where):
                shapes[shape_of(normalizer.record(fields))] += 1
    if columns:
        _check_columns(file.name, columns, source, has_records=bool(shapes))
    # A tie goes to the shape that has more parts.
    richest_first = (Shape.pair, Shape.steps, Shape.unpaired, Shape.demonstration, Shape.prompt, Shape.text)
    return max(richest_first, key=shapes.__getitem__) if shapes else None


def _check_columns(file: str, columns: dict[str, None], source: Source, *, has_records: bool) -> None:
    """Refuse a file that lacks a column that the source names, or whose columns cannot make any record."""
    named_by_setting: dict[str, list[str | None]] = {
        "columns": list(source.columns.values()),
        "where": list(source.where),
    }
    for setting, names in named_by_setting.items():
        for name in names:
            if name is not None and find_column(name, columns) is None:
                raise UserError(
                    f"{file}: `{setting}` names the column `{name}`, which the first rows lack.{suggest(name, columns)}"
                )
    if not has_records:
        try:
            parts = RowNormalizer(source).layout(columns).parts
        except BadRow as error:
            raise UserError(f"{file}: {error}") from None
        if not parts.keys() & {"messages", "prompt", "chosen", "text"}:
            raise UserError(f"{file}: {unknown_columns(columns)}")


def _passes_where(fields: dict[str, Any], where: dict[str, Scalar | list[Scalar]]) -> bool:
    for name, wanted in where.items():
        column = find_column(name, fields)
        value = None if column is None else fields[column]
        choices = wanted if isinstance(wanted, list) else [wanted]
        if not any(_matches(value, choice) for choice in choices):
            return False
    return True


def _matches(value: Any, wanted: Scalar) -> bool:
    """Return whether a value matches one of `where`. Every cell of a table is text, so 5 also matches "5"."""
    if wanted is None or value is None:
        return wanted is None and value in (None, "")
    if isinstance(wanted, bool):
        return parse_bool(value) is wanted
    if isinstance(wanted, str):
        return as_text(value).strip() == wanted.strip()
    try:
        return float(as_text(value)) == wanted if isinstance(value, str) else value == wanted
    except ValueError:
        return False
