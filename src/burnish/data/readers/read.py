"""From a source to records.

Reading has two halves, so that the second can run on many cores: `chunks_of` cuts a source's files into
chunks of raw rows, and `rows_of` makes a chunk's records.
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
    """A row's record, or the reason why it has none."""

    file: str
    number: int
    record: Record | None = None
    rejected: str | None = None
    # The columns as the file has them.
    fields: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True)
class RawChunk:
    source: Source
    file: str
    is_prepared: bool
    into: str | None
    shape: Shape | None
    rows: list[RawRow]


def read_source(source: Source, root: Path, commit: str | None = None) -> Iterator[ParsedRow]:
    """The rows that pass `where`, in file order. `limit` and `weight` are for `prepare` to apply."""
    chunk = None
    for chunk in read_chunks(source, root, commit):
        yield from parse_chunk(chunk)
    if chunk is None:
        raise no_rows_error(source)


def no_rows_error(source: Source) -> UserError:
    return UserError(f"{source.name} holds no rows. Add some, or remove the source.")


def read_chunks(source: Source, root: Path, commit: str | None) -> Iterator[RawChunk]:
    for file in source_files(source, root, commit):
        if file.is_prepared and (source.columns or source.roles):
            raise UserError(f"{file.name} holds records already. Remove the source's `columns` and `roles`.")
        shape = None
        for rows in _cut(file.rows):
            if shape is None and not file.is_prepared:
                shape = _detect_shape(file, rows, source)
            yield RawChunk(source, file.name, file.is_prepared, file.into, shape, rows)


def parse_chunk(chunk: RawChunk) -> Iterator[ParsedRow]:
    shaper = RowNormalizer(chunk.source, chunk.shape)
    where = chunk.source.where
    for number, raw in chunk.rows:
        try:
            fields = _fields(raw, chunk.source)
            if not where or _passes(fields, where):
                record = fields if chunk.is_prepared else shaper.record(fields)
                yield ParsedRow(chunk.file, number, record, None, fields)
        except BadRow as error:
            yield ParsedRow(chunk.file, number, None, str(error))


def _cut(rows: Iterator[RawRow]) -> Iterator[list[RawRow]]:
    chunk: list[RawRow] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += 0 if isinstance(row[1], BadRow) else len(row[1])
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _fields(raw: str | bytes | BadRow, source: Source) -> dict[str, Any]:
    fields = _parsed(raw)
    if source.shape is None:
        return fields
    try:
        shaped = plugins.added("shape")[source.shape](fields)
    except Exception as error:
        raise BadRow(f"the shape {source.shape} raised {located(error, None)}. Mend the row or the plugin.") from error
    if not isinstance(shaped, dict):
        raise BadRow(f"the shape {source.shape} gave {shaped!r:.40} instead of a mapping of columns.")
    return shaped


def _parsed(raw: str | bytes | BadRow) -> dict[str, Any]:
    if isinstance(raw, BadRow):
        raise raw
    value = parse_json(raw, "the row")
    if isinstance(value, dict):
        return value
    if isinstance(value, list):
        return {"messages": value}
    raise BadRow(f"the row is {quote_value(value)}, which has no columns. Make it a JSON object.")


def _detect_shape(file: SourceFile, rows: list[RawRow], source: Source) -> Shape | None:
    """The commonest shape of the first rows.

    Were each row to decide for itself, one that had lost its answer or its label would pass as another shape.
    """
    shaper = RowNormalizer(source)
    shapes: Counter[Shape] = Counter()
    columns: dict[str, None] = {}
    for _, raw in rows:
        with suppress(BadRow):
            fields = _fields(raw, source)
            columns.update(dict.fromkeys(fields))
            if _passes(fields, source.where):
                shapes[shape_of(shaper.record(fields))] += 1
    if columns:
        _check_columns(file.name, columns, source, has_records=bool(shapes))
    # A tie goes to the shape that has more parts.
    richest_first = (Shape.pair, Shape.steps, Shape.unpaired, Shape.demonstration, Shape.prompt, Shape.text)
    return max(richest_first, key=shapes.__getitem__) if shapes else None


def _check_columns(file: str, columns: dict[str, None], source: Source, *, has_records: bool) -> None:
    for setting, names in (("columns", source.columns.values()), ("where", source.where)):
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


def _passes(fields: dict[str, Any], where: dict[str, Scalar | list[Scalar]]) -> bool:
    for name, wanted in where.items():
        column = find_column(name, fields)
        value = None if column is None else fields[column]
        if not any(_equal(value, one) for one in (wanted if isinstance(wanted, list) else [wanted])):
            return False
    return True


def _equal(value: Any, wanted: Scalar) -> bool:
    """Every cell of a table is text, so `where: {stars: 5}` also matches "5"."""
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
