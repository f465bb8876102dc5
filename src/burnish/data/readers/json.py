"""Read the rows of JSON and JSON Lines files.

A file has one of three layouts: JSON Lines, one array of rows, or objects that span lines (a wrapper with the rows
under a key, or pretty-printed rows). The content decides, since `.json` and `.jsonl` are often swapped.

The standard library's decoder does all of the parsing here. A streaming parser such as ijson cannot replace this
module: it stops at the first bad line of JSON Lines, and refuses the `NaN` that Python and pandas write.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from burnish.data.readers.cells import MAX_ROW_CHARACTERS, TOO_DEEP, RawRow, as_raw_row
from burnish.data.readers.columns import KNOWN_NAMES
from burnish.data.readers.messages import holds_messages
from burnish.data.readers.text import (
    HEAD_CHARACTERS,
    BadFile,
    bounded_lines,
    format_suffix,
    open_text,
    read_head,
    require_fits_in_memory,
)
from burnish.data.row_template import fold_name
from burnish.errors import suggest

_SEPARATORS = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder()
_LINES_COMPARED = 20


def json_rows(path: Path, key: str | None, encoding: str | None = None) -> Iterator[RawRow]:
    """Yield a file's rows, numbered by line in JSON Lines and otherwise by position. `key` is the source's `split`."""
    head = read_head(path, encoding).lstrip()
    is_lines = _is_json_lines(head, format_suffix(path))
    if key is not None and (is_lines or not head.startswith("{")):
        raise BadFile(f"the file has no parts, so `split: {key}` picks nothing. Remove it, or use `into:`.")
    with open_text(path, encoding) as file:
        if is_lines:
            for number, line in enumerate(bounded_lines(file), start=1):
                if not line.isspace():
                    # Files that were joined with `cat` have a byte order mark at each seam.
                    yield number, line.removeprefix("\ufeff")
        elif head.startswith("["):
            yield from enumerate(_array_items(file), start=1)
        else:
            require_fits_in_memory(path, "Save it as JSON Lines, or as one list of rows.")
            for number, fields in enumerate(_rows_of_objects(file.read(), key), start=1):
                yield as_raw_row(number, fields)


def _is_json_lines(head: str, suffix: str) -> bool:
    """Return whether each line is a row. Parsing the first line cannot tell, since it may be a broken row."""
    lines = [line.rstrip() for line in head.split("\n", _LINES_COMPARED)[:_LINES_COMPARED] if line.strip()]
    first, *others = lines or [""]
    if first.startswith("["):  # a conversation on each line, or else the array of all rows
        return bool(others) and _is_json(first)
    if first == "{" or first.endswith(("[", ",")):  # a value that goes on in the next line
        return False
    return suffix != ".json" or any(line.startswith("{") and _is_json(line) for line in others)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _array_items(file: IO[str]) -> Iterator[str]:
    """Yield the text of each item of a JSON array, without holding the whole array in memory."""
    buffer = file.read(HEAD_CHARACTERS)
    position = buffer.index("[") + 1
    number = 1
    lines_before_buffer = 0
    while True:
        position = _skip_separators(buffer, position)
        if buffer.startswith("]", position):
            if (buffer[position + 1 :] + file.read(HEAD_CHARACTERS)).strip():
                raise BadFile("there is more text after the list of rows. Put all the rows in one list.")
            return
        try:
            _, end = _DECODER.raw_decode(buffer, position)
        except RecursionError:
            raise BadFile(f"at row {number}, {TOO_DEEP}") from None
        except json.JSONDecodeError as error:
            # The item may only be cut off by the end of the buffer, so read on and try again.
            pending = len(buffer) - position
            more = file.read(max(HEAD_CHARACTERS, pending)) if pending <= MAX_ROW_CHARACTERS else ""
            if not more:
                raise BadFile(
                    f"row {number} is not valid JSON ({error.msg}: line {lines_before_buffer + error.lineno}), "
                    f"or is longer than {MAX_ROW_CHARACTERS:,} characters. "
                    "Fix it, and check that the file is complete."
                ) from None
            lines_before_buffer += buffer.count("\n", 0, position)
            buffer = buffer[position:] + more
            position = 0
        else:
            yield buffer[position:end]
            position = end
            number += 1


def _rows_of_objects(text: str, key: str | None) -> Iterator[Any]:
    """Yield the rows of a series of JSON values. The first may be a wrapper that holds rows under a key."""
    for index, value in enumerate(_values(text)):
        if index == 0:
            yield from _unwrap(value, key)
        else:
            yield value


def _values(text: str) -> Iterator[Any]:
    """Yield the JSON values that follow one another in a text."""
    position = _skip_separators(text, 0)
    while position < len(text):
        try:
            value, end = _DECODER.raw_decode(text, position)
        except RecursionError:
            raise BadFile(TOO_DEEP) from None
        except json.JSONDecodeError as error:
            raise BadFile(
                f"the file is not valid JSON ({error.msg}: line {error.lineno}, column {error.colno}). Fix it."
            ) from None
        yield value
        position = _skip_separators(text, end)


def _unwrap(document: Any, key: str | None) -> list[Any]:
    """Return the rows that a wrapper such as `{"data": [...]}` holds, or the document alone if it is itself a row."""
    if not isinstance(document, dict):
        return [document]
    keys_with_rows = [name for name, value in document.items() if _is_list_of_rows(value)]
    if key is not None:
        if key not in keys_with_rows:
            raise BadFile(f"no rows are under the key `{key}`.{suggest(key, keys_with_rows)}")
        return document[key]
    other_keys = {fold_name(name) for name in document if name not in keys_with_rows}
    # A `system` key alone does not make a row: a wrapper may have one too.
    is_row = not other_keys.isdisjoint(KNOWN_NAMES - {"system"})
    if is_row or not keys_with_rows:
        return [document]
    if len(keys_with_rows) > 1:
        raise BadFile(f"rows are under several keys ({', '.join(keys_with_rows)}). Pick one with `split:`.")
    return document[keys_with_rows[0]]


def _is_list_of_rows(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], dict | list) and not holds_messages(value)


def _skip_separators(text: str, position: int) -> int:
    match = _SEPARATORS.match(text, position)
    return match.end() if match else position
