"""Read the rows of CSV, TSV and Excel files. Every cell stays text."""

import csv
import datetime
import io
import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from burnish.data.readers.cells import MAX_ROW_CHARACTERS, BadRow, RawRow, as_raw_row
from burnish.data.readers.columns import KNOWN_NAMES, unknown_columns
from burnish.data.readers.expressions import columns_in
from burnish.data.readers.hints import suggested_columns
from burnish.data.readers.text import (
    MAX_WHOLE_BYTES,
    BadFile,
    bounded_lines,
    format_suffix,
    open_text,
    read_head,
    seekable,
    too_large_error,
)
from burnish.data.row_template import fold_name
from burnish.data.sources import Source
from burnish.errors import suggest

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 30
_QUOTING_ADVICE = 'Put the cell in quotes, and write each quote inside it as "".'

Cells = list[str]


class _Header(NamedTuple):
    """The row of a table that is most like a header."""

    known_names: int  # how many of its cells are known column names, counted up to 2
    rows_above: int


def delimited_rows(path: Path, source: Source) -> Iterator[RawRow]:
    """Yield the rows of a CSV or TSV file, numbered as a spreadsheet shows them.

    Unless the source sets it, the delimiter is the one that yields the best header. `csv.Sniffer` cannot do this job:
    it goes by how regularly characters occur, and so misreads tables of prose and tables with one column.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    head = read_head(path, source.encoding)
    if not head.strip():
        return
    # The first of these wins a tie, as in a table with one column.
    usual_delimiters = "\t" + _DELIMITERS if format_suffix(path) == ".tsv" else _DELIMITERS
    top_rows = {delimiter: _top_rows(head, delimiter) for delimiter in source.delimiter or usual_delimiters}
    headers = {delimiter: _find_header(rows, source) for delimiter, rows in top_rows.items()}
    delimiter = max(headers, key=lambda candidate: (headers[candidate].known_names, -headers[candidate].rows_above))
    header = headers[delimiter]
    if not header.known_names:
        tried = ", ".join(map(repr, top_rows))
        raise BadFile(
            f"{_no_header(top_rows.values(), source)} If its cells are not separated by {tried}, set `delimiter:`."
        )

    names = top_rows[delimiter][header.rows_above]
    # Someone who types `prompt, completion` also puts a space after the commas of the other rows.
    is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    with open_text(path, source.encoding) as file:
        rows = _split_lines(bounded_lines(file), delimiter, is_spaced, header.rows_above)
        yield from _rows_under_header(rows, header.rows_above)


def _top_rows(head: str, delimiter: str) -> list[Cells]:
    return list(islice(csv.reader(io.StringIO(head), delimiter=delimiter), _HEADER_SEARCH_ROWS))


def _split_lines(lines: Iterator[str], delimiter: str, is_spaced: bool, title_rows: int) -> Iterator[Cells | BadRow]:
    """Yield each row's cells. Quoting is checked strictly, except in the titles above the header."""
    lines_of_row: list[str] = []

    def recorded_lines() -> Iterator[str]:
        for line in lines:
            lines_of_row.append(line)
            yield line

    yield from islice(csv.reader(lines, delimiter=delimiter), title_rows)
    reader = csv.reader(recorded_lines(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        lines_of_row.clear()
        try:
            yield next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(lines_of_row) > 1:
                # The open quote has swallowed the rows after it, so they cannot be rejected one by one.
                line = title_rows + reader.line_num - len(lines_of_row) + 1
                raise BadFile(f"a quote on line {line} is not closed properly ({error}). {_QUOTING_ADVICE}") from None
            if delimiter == "\t":
                # Many programs write TSV without quoting, and then a quote is an ordinary character.
                yield lines_of_row[0].removesuffix("\n").split("\t")
            else:
                yield BadRow(f"the row cannot be split into cells ({error}). {_QUOTING_ADVICE}")


def workbook_rows(path: Path, source: Source) -> Iterator[RawRow]:
    """Yield the rows of an Excel sheet: the one that `split` names, or else the only visible one with a header."""
    import openpyxl

    file = seekable(path)
    with zipfile.ZipFile(file) as archive:
        # Only the sheets are streamed. The rest, which includes the cells' texts, is loaded whole.
        loaded_bytes = sum(entry.file_size for entry in archive.infolist() if "worksheets/" not in entry.filename)
    if loaded_bytes > MAX_WHOLE_BYTES:
        raise too_large_error("Save it as CSV.")
    try:
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
    except KeyError:
        raise BadFile("the file is not an Excel workbook. Save it again as .xlsx or CSV.") from None
    with closing(workbook):
        sheets = _candidate_sheets(workbook, source.split)
        top_rows = {name: _top_rows_of_sheet(sheet) for name, sheet in sheets.items()}
        headers = {name: _find_header(rows, source) for name, rows in top_rows.items()}
        with_header = [name for name, header in headers.items() if header.known_names]
        if not with_header:
            raise BadFile(_no_header(top_rows.values(), source))
        if len(with_header) > 1:
            raise BadFile(f"several sheets hold rows ({', '.join(with_header)}). Pick one with `split:`.")
        name = with_header[0]
        yield from _rows_under_header(_sheet_cells(sheets[name]), headers[name].rows_above)


def _candidate_sheets(workbook: Any, wanted: str | None) -> dict[str, Any]:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if wanted is None:
        return {name: sheet for name, sheet in sheets.items() if sheet.sheet_state == "visible"}
    if wanted not in sheets:
        raise BadFile(f"there is no sheet `{wanted}`.{suggest(wanted, sheets)}")
    return {wanted: sheets[wanted]}


def _top_rows_of_sheet(sheet: Any) -> list[Cells]:
    return [[] if isinstance(row, BadRow) else row for row in islice(_sheet_cells(sheet), _HEADER_SEARCH_ROWS)]


def _sheet_cells(sheet: Any) -> Iterator[Cells | BadRow]:
    # Some programs record a wrong size for the sheet, and rows past it would be lost.
    sheet.reset_dimensions()
    for row in sheet.iter_rows():
        if errors := [cell.value for cell in row if cell.data_type == "e"]:
            yield BadRow(f"a cell holds the error {errors[0]}. Fix its formula.")
        else:
            yield [_cell_text(cell.value, cell.number_format) for cell in row]


def _cell_text(value: Any, number_format: str | None) -> str:
    """Return a cell as Excel shows it. What was typed as 007 or 15% is stored as a number with a format."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_\n", "\n").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    if match := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", number_format or ""):
        whole, decimals, percent = match.groups(default="")
        width = len(f"{whole}.{decimals}" if decimals else whole)
        number = value * 100 if percent else value
        return f"{number:0{width}.{len(decimals)}f}{percent}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _find_header(top_rows: list[Cells], source: Source) -> _Header:
    """Return the first row with two known column names, or else the first with one. Titles may stand above it."""
    named = [name for value in source.columns.values() if value is not None for name in (value, *columns_in(value))]
    known = KNOWN_NAMES | set(map(fold_name, named))
    best = _Header(known_names=0, rows_above=0)
    for index, cells in enumerate(top_rows):
        names = {fold_name(cell[:100].strip(' "')) for cell in cells}
        known_names = min(2, len(names & known))
        if known_names > best.known_names:
            best = _Header(known_names, rows_above=index)
    return best


def _no_header(tables: Collection[list[Cells]], source: Source) -> str:
    """Return the message for a file without a header. It lists the fullest of the tables' first three rows."""
    first_rows = [cells for rows in tables for cells in rows[:3]]
    fullest = max(first_rows, key=lambda cells: sum(map(bool, cells)), default=[])
    if named := [name for value in source.columns.values() if value for name in columns_in(value)]:
        found = ", ".join(f"`{name[:40]}`" for name in fullest[:12])
        return f"`columns` names `{named[-1]}`, which the header lacks (found: {found}).{suggest(named[-1], fullest)}"
    table = next((rows for rows in tables if fullest in rows[:3]), [])
    below = table[table.index(fullest) + 1 :] if table else []
    setting = suggested_columns([dict(zip(map(str.strip, fullest), cells, strict=False)) for cells in below])
    return f"{unknown_columns(fullest, setting)} A table needs a header row."


def _rows_under_header(rows: Iterator[Cells | BadRow], header_index: int) -> Iterator[RawRow]:
    """Yield the rows below the header with their column names, skipping blank rows and repeats of the header."""
    header = next(islice(rows, header_index, None))
    if isinstance(header, BadRow):
        raise BadFile(f"in the header, {header}")
    names = [name.strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise BadFile(f"two columns are named `{repeated[0]}`. Rename one.")
    while not names[-1]:
        names.pop()
    for number, cells in enumerate(rows, start=header_index + 2):
        if isinstance(cells, BadRow):
            yield number, cells
        elif cells == header or not any(map(str.strip, cells)):
            continue
        elif any(map(str.strip, cells[len(names) :])):
            problem = "the row has more cells than the header. Quote the cells that hold the delimiter."
            yield number, BadRow(problem, {name: cell for name, cell in zip(names, cells, strict=False) if name})
        else:
            # A column without a name is a margin, or an index that pandas wrote.
            fields = {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name}
            yield as_raw_row(number, fields)
