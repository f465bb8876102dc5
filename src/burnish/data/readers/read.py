"""Read a source into records.

Reading has two phases, so that the second can run on many cores: `read_chunks` cuts a source's files into chunks of
raw rows, and `parse_chunk` turns a chunk's rows into records. `read_source` does both in one process.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish import plugins
from burnish.data.readers.cells import BadRow, RawRow, as_text, parse_bool, parse_json, quote_value
from burnish.data.readers.columns import unknown_columns
from burnish.data.readers.expressions import columns_in, is_template, value_of
from burnish.data.readers.files import SourceFile, source_files
from burnish.data.readers.hints import notes_on, suggested_columns
from burnish.data.readers.images import ImageReader, UnreadImages, has_image_column
from burnish.data.readers.normalize import RowNormalizer
from burnish.data.records import Record, Shape, shape_of
from burnish.data.row_template import find_column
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
    # Warnings about the row's file, each given with the first row that shows it.
    notes: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class RawChunk:
    """Consecutive raw rows of one file, with all that a worker process needs to parse them."""

    source: Source
    file: str
    is_prepared: bool
    into: str | None
    shape: Shape | None  # that every row must have; None if it is not known
    rows: list[RawRow]
    notes: tuple[str, ...] = ()
    images: ImageReader = field(default_factory=ImageReader)
    has_images: bool = False  # in its column `image`


def read_source(
    source: Source, root: Path, commit: str | None = None, images: ImageReader | None = None
) -> Iterator[ParsedRow]:
    """Yield the rows that pass `where`, in file order. `limit` and `weight` are left for `prepare` to apply."""
    chunk = None
    for chunk in read_chunks(source, root, commit, images):
        yield from parse_chunk(chunk)
    if chunk is None:
        raise no_rows_error(source)


def no_rows_error(source: Source) -> UserError:
    """Return the error for a source without any rows."""
    return UserError(f"{source.name} holds no rows. Add some, or remove the source.")


def read_chunks(
    source: Source, root: Path, commit: str | None, images: ImageReader | None = None
) -> Iterator[RawChunk]:
    """Yield a source's raw rows in chunks. The first chunk of each file decides that file's shape."""
    images = images or ImageReader((root,))
    for file in source_files(source, root, commit):
        if file.is_prepared and (source.columns or source.roles):
            raise UserError(
                f"{file.name} was written by a prepare stage, so it needs no mapping. "
                "Remove the source's `columns` and `roles`."
            )
        shape, has_images = None, False
        for rows in _batched(file.rows):
            notes: list[str] = []
            if shape is None and not file.is_prepared:
                shape, has_images, notes = _survey(file, rows, source)
            reader = images.beside(file.path)
            yield RawChunk(
                source, file.name, file.is_prepared, file.into, shape, rows, tuple(notes), reader, has_images
            )


def parse_chunk(chunk: RawChunk) -> Iterator[ParsedRow]:
    """Yield a record or a rejection for each row of a chunk, leaving out the rows that `where` filters."""
    normalizer = RowNormalizer(chunk.source, chunk.shape, chunk.images, chunk.has_images)
    where = chunk.source.where
    notes = chunk.notes
    reported: set[str] = set()
    for number, raw in chunk.rows:
        try:
            fields = row_fields(raw, chunk.source)
            if not where or _passes_where(fields, where):
                record = chunk.images.copy_stored(fields) if chunk.is_prepared else normalizer.record(fields)
                if _has_base64(raw) and not chunk.is_prepared:
                    normalizer.refuse_unread_media(record)
                if len(normalizer.unread_keys) > len(reported):
                    notes += tuple(_unread_note(chunk.file, key) for key in sorted(normalizer.unread_keys - reported))
                    reported |= normalizer.unread_keys
                yield ParsedRow(chunk.file, number, record, None, fields, notes)
                notes = ()
        except BadRow as error:
            yield ParsedRow(chunk.file, number, None, str(error))


def _has_base64(raw: str | bytes | BadRow) -> bool:
    return b";base64," in raw if isinstance(raw, bytes) else ";base64," in str(raw)


def _unread_note(file: str, key: str) -> str:
    return (
        f"{file}: messages have the key {quote_value(key)}, which burnish does not read. If it marks turns that are "
        "not to be trained on, give those `weight: 0`."
    )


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


def row_fields(raw: str | bytes | BadRow, source: Source) -> dict[str, Any]:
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
        is_conversation = all(isinstance(item, dict) or str(item).startswith("{") for item in value)
        return {"messages": value} if is_conversation else {str(index): item for index, item in enumerate(value)}
    raise BadRow(f"the row is {quote_value(value)}, which has no columns. Make it a JSON object.")


def _survey(file: SourceFile, rows: list[RawRow], source: Source) -> tuple[Shape | None, bool, list[str]]:
    """Check a file's first rows. Return their commonest shape, whether they have images, and warnings about columns.

    If each row had a shape of its own, a row that has lost its completion or its label would pass as another shape.
    """
    normalizer = RowNormalizer(source, images=UnreadImages())
    parsed = []
    by_shape: dict[Shape, list[tuple[dict[str, Any], Record]]] = {}
    for _, raw in rows:
        with suppress(BadRow):
            parsed.append(fields := row_fields(raw, source))
            if _passes_where(fields, source.where):
                record = normalizer.record(fields)
                by_shape.setdefault(shape_of(record), []).append((fields, record))
    if parsed:
        check_named_columns(file.name, parsed, source)
    if not by_shape:
        if parsed:
            _check_any_part(file.name, parsed, normalizer)
        return None, False, []
    # A tie goes to the shape that has more parts.
    richest_first = (Shape.pair, Shape.steps, Shape.unpaired, Shape.demonstration, Shape.prompt, Shape.text)
    shape = max(richest_first, key=lambda shape: len(by_shape.get(shape, ())))
    usable, records = zip(*by_shape[shape], strict=True)
    parts = normalizer.layout(normalizer.columns(usable[0])).parts
    notes = [f"{file.name}: {note}" for note in notes_on(usable, records, parts, accounted_for(source))]
    return shape, has_image_column(parsed), notes


def accounted_for(source: Source) -> dict[str, None]:
    """Return the columns that a source's settings name, as an ordered set. Leaving one unused is no oversight."""
    read = [name for expression in source.columns.values() if expression for name in columns_in(expression)]
    return dict.fromkeys([*source.columns, *read, *source.where])


def check_named_columns(file: str, rows: list[dict[str, Any]], source: Source) -> None:
    """Refuse a file that lacks a column that the source names."""
    columns = dict.fromkeys(name for row in rows for name in row)
    for setting, expressions in (("columns", source.columns.values()), ("where", source.where)):
        for expression in expressions:
            if expression is None or find_column(expression, columns) is not None:
                continue
            if is_template(expression):
                missing = [name for name in columns_in(expression) if find_column(name, columns) is None]
            else:
                missing = [] if any(_has_value(expression, row) for row in rows) else [expression]
            if missing:
                hint = suggest(missing[0], columns)
                if setting == "columns" and " " in expression and not is_template(expression):
                    hint += f' If it is the same text for every row, write "{{{{ {expression!r} }}}}".'
                raise UserError(
                    f"{file}: `{setting}` names the column `{missing[0]}`, which the first rows lack.{hint}"
                )


def _has_value(path: str, row: dict[str, Any]) -> bool:
    with suppress(BadRow):
        return value_of(path, row) is not None
    return False


def _check_any_part(file: str, rows: list[dict[str, Any]], normalizer: RowNormalizer) -> None:
    """Refuse a file whose columns cannot make any record."""
    columns: dict[str, Any] = {}
    for row in rows:
        try:
            columns |= normalizer.columns(row)
        except BadRow:
            return  # the rows' own rejections say more
    try:
        parts = normalizer.layout(columns).parts
    except BadRow as error:
        raise UserError(f"{file}: {error}") from None
    if not parts.keys() & {"messages", "prompt", "chosen", "text"}:
        raise UserError(f"{file}: {unknown_columns(columns, suggested_columns(rows))}")


def _passes_where(fields: dict[str, Any], where: dict[str, Scalar | list[Scalar]]) -> bool:
    for name, wanted in where.items():
        value = value_of(name, fields)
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
