"""The rows of CSV, TSV and Excel files. Every cell stays text."""

import csv
import datetime
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from burnish.data.readers.cells import MAX_ROW_CHARACTERS, BadRow, RawRow, as_raw_row, fold_name
from burnish.data.readers.columns import KNOWN_NAMES, unknown_columns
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
from burnish.data.sources import Source
from burnish.errors import suggest

_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 30

Cells = list[str]


def delimited_rows(path: Path, source: Source) -> Iterator[RawRow]:
    """Rows are numbered as a spreadsheet shows them."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    head = read_head(path)
    if not head.strip():
        return
    delimiters = "\t" + _DELIMITERS if format_suffix(path) == ".tsv" else _DELIMITERS
    tops = {delimiter: _top_rows(head, delimiter) for delimiter in delimiters}
    headers = {delimiter: _find_header(top, source) for delimiter, top in tops.items()}
    delimiter = max(headers, key=lambda each: (headers[each][0], -headers[each][1]))
    known, index = headers[delimiter]
    if not known:
        raise BadFile(_no_header(cells for top in tops.values() for cells in top[:3]))
    header = tops[delimiter][index]
    # Someone who types `prompt, completion` puts a space after every other comma too.
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    with open_text(path) as file:
        yield from _rows_under(index, _split_lines(bounded_lines(file), delimiter, is_spaced, index))


def _top_rows(head: str, delimiter: str) -> list[Cells]:
    return list(islice(csv.reader(io.StringIO(head), delimiter=delimiter), _ROWS_ABOVE_HEADER))


def _split_lines(lines: Iterator[str], delimiter: str, is_spaced: bool, titles: int) -> Iterator[Cells | BadRow]:
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    yield from islice(csv.reader(lines, delimiter=delimiter), titles)
    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        taken.clear()
        try:
            yield next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            mend = 'Put the cell in quotes, and write each quote inside it as "".'
            if len(taken) > 1:
                # The open quote has swallowed the rows after it, so they cannot be counted one by one.
                line = titles + reader.line_num - len(taken) + 1
                raise BadFile(f"a quote on line {line} is not closed properly ({error}). {mend}") from None
            if delimiter == "\t":
                # Many programs write TSV without quoting, and then a quote is only a character.
                yield taken[0].removesuffix("\n").split("\t")
            else:
                yield BadRow(f"the row cannot be split into cells ({error}). {mend}")


def workbook_rows(path: Path, source: Source) -> Iterator[RawRow]:
    import openpyxl

    with zipfile.ZipFile(file := seekable(path)) as archive:
        # Only the sheets are streamed, and the cells' texts are stored apart from them.
        if sum(part.file_size for part in archive.infolist() if "worksheets/" not in part.filename) > MAX_WHOLE_BYTES:
            raise too_large_error("Save it as CSV.")
    try:
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
    except KeyError:
        raise BadFile("the file is not an Excel workbook. Save it again as .xlsx or CSV.") from None
    with closing(workbook):
        sheets = {sheet.title: sheet for sheet in workbook.worksheets}
        if source.split is not None:
            if source.split not in sheets:
                raise BadFile(f"there is no sheet `{source.split}`.{suggest(source.split, sheets)}")
            sheets = {source.split: sheets[source.split]}
        else:
            sheets = {name: sheet for name, sheet in sheets.items() if sheet.sheet_state == "visible"}
        tops = {
            name: [[] if isinstance(row, BadRow) else row for row in islice(_cells(sheet), _ROWS_ABOVE_HEADER)]
            for name, sheet in sheets.items()
        }
        headers = {name: _find_header(top, source) for name, top in tops.items()}
        with_rows = [name for name, (known, _) in headers.items() if known]
        if not with_rows:
            raise BadFile(_no_header(cells for top in tops.values() for cells in top[:3]))
        if len(with_rows) > 1:
            raise BadFile(f"several sheets hold rows ({', '.join(with_rows)}). Pick one with `split:`.")
        yield from _rows_under(headers[with_rows[0]][1], _cells(sheets[with_rows[0]]))


def _cells(sheet: Any) -> Iterator[Cells | BadRow]:
    # Some programs record a wrong size for the sheet, and rows past it would be lost.
    sheet.reset_dimensions()
    for row in sheet.iter_rows():
        if errors := [cell.value for cell in row if cell.data_type == "e"]:
            yield BadRow(f"a cell holds the error {errors[0]}. Mend its formula.")
        else:
            yield [_shown(cell.value, cell.number_format) for cell in row]


def _shown(value: Any, number_format: str | None) -> str:
    """A cell as text. What was typed as 007 or 15% is stored as a number with a format."""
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
        width = len(whole) + len(decimals) + bool(decimals)
        return f"{value * 100 if percent else value:0{width}.{len(decimals)}f}{percent}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _find_header(top: list[Cells], source: Source) -> tuple[int, int]:
    """How sure the header is (0, 1 or 2 known names) and its index. Titles may stand above it."""
    known = KNOWN_NAMES | {fold_name(name) for name in source.columns.values() if name is not None}
    scores = [min(2, len({fold_name(cell[:100].strip(' "')) for cell in cells} & known)) for cells in top] or [0]
    return max(scores), scores.index(max(scores))


def _no_header(rows: Iterable[Cells]) -> str:
    widest = max(rows, key=lambda cells: sum(map(bool, cells)), default=[])
    return f"{unknown_columns(widest)} A table needs a header row."


def _rows_under(header_index: int, rows: Iterator[Cells | BadRow]) -> Iterator[RawRow]:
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
            yield (
                number,
                BadRow("the row has more cells than the header. Quote cells that hold the separator."),
            )
        else:
            # A column without a name is a margin or an index that pandas wrote.
            fields = {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name}
            yield as_raw_row(number, fields)
