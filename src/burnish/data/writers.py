"""Write rows as CSV, JSON Lines or Parquet, a chunk at a time."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

Format = Literal["csv", "jsonl", "parquet"]
Rows = Sequence[Mapping[str, Any]]

# A spreadsheet runs a cell that starts with one of these, unless it is a plain number.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?%?")


class _LongInt(int):
    """The type of an integer that a float cannot hold."""


_ARROW_TYPES = {
    frozenset({_LongInt}): pa.int64(),
    frozenset({int, _LongInt}): pa.int64(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({bool}): pa.bool_(),
}


class Columns:
    """The names and types of some rows' columns, which a table needs before its first row."""

    def __init__(self) -> None:
        self.types: dict[str, set[type]] = {}

    def add(self, row: Mapping[str, Any]) -> None:
        """Take note of a row's columns."""
        for name, value in row.items():
            types = self.types.setdefault(name, set())
            if value is not None:
                size = abs(value) if isinstance(value, int) else 0
                types.add(str if size >= 2**63 else _LongInt if size > 2**53 else type(value))

    def schema(self) -> pa.Schema:
        """Return the Parquet types. A column that is nested, or mixes types, holds text or JSON."""
        return pa.schema({name: _ARROW_TYPES.get(frozenset(types), pa.string()) for name, types in self.types.items()})


def write_rows(file: Path, file_format: Format, columns: Columns, chunks: Iterable[Rows]) -> None:
    """Write the rows as their chunks arrive."""
    {"csv": _write_csv, "jsonl": _write_json_lines, "parquet": _write_parquet}[file_format](file, columns, chunks)


def _write_json_lines(file: Path, _columns: Columns, chunks: Iterable[Rows]) -> None:
    with file.open("w", encoding="utf-8") as lines:
        for chunk in chunks:
            lines.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in chunk)


def _write_csv(file: Path, columns: Columns, chunks: Iterable[Rows]) -> None:
    # Without the byte order mark, Excel does not read it as UTF-8.
    with file.open("w", encoding="utf-8-sig", newline="") as table:
        writer = csv.writer(table)
        writer.writerow(map(_cell, columns.types))
        for chunk in chunks:
            writer.writerows([_cell(row.get(name)) for name in columns.types] for row in chunk)


def _write_parquet(file: Path, columns: Columns, chunks: Iterable[Rows]) -> None:
    schema = columns.schema()
    with pq.ParquetWriter(file, schema) as writer:
        for chunk in chunks:
            cells = {name: [row.get(name) for row in chunk] for name in schema.names}
            cells |= {one.name: list(map(_text, cells[one.name])) for one in schema if one.type == pa.string()}
            writer.write_table(pa.table(cells, schema))


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cell(value: Any) -> str:
    """Return a value as a CSV cell. An apostrophe in front keeps a spreadsheet from running it as a formula."""
    text = _text(value) or ""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text.strip(" ")) else text
