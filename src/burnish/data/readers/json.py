"""The rows of JSON and JSON Lines. The content decides which a file is, as each gets the other's name."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from burnish.data.readers.cells import MAX_ROW_CHARACTERS, TOO_DEEP, RawRow, as_raw_row, fold_name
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
from burnish.errors import suggest

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder()


def json_rows(path: Path, key: str | None) -> Iterator[RawRow]:
    """Rows are numbered by their line in JSON Lines, and otherwise by their place in the list."""
    head = read_head(path).lstrip()
    is_lines = _is_lines(head, named_so=format_suffix(path) != ".json")
    if key is not None and (is_lines or not head.startswith("{")):
        raise BadFile(f"the file has no parts, so `split: {key}` picks nothing. Remove it, or use `into:`.")
    with open_text(path) as file:
        if is_lines:
            for number, line in enumerate(bounded_lines(file), start=1):
                # Files that were joined with `cat` have a byte order mark at each seam.
                if not line.isspace():
                    yield number, line.removeprefix("\ufeff")
        elif head.startswith("["):
            yield from enumerate(_array_items(file), start=1)
        else:
            require_fits_in_memory(path, "Save it as JSON Lines, or as one list of rows.")
            for number, fields in enumerate(_rows_of_objects(file.read(), key), start=1):
                yield as_raw_row(number, fields)


def _is_lines(head: str, *, named_so: bool) -> bool:
    first, *others = [line.rstrip() for line in head.split("\n", 20)[:20] if line.strip()] or [""]
    if first.startswith("["):
        return bool(others) and _is_json(first)
    if first == "{" or first.endswith(("[", ",")):
        return False
    return named_so or any(line.startswith("{") and _is_json(line) for line in others)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _array_items(file: IO[str]) -> Iterator[str]:
    """The text of each item of a list, without holding the whole list in memory."""
    text, count = file.read(HEAD_CHARACTERS), 0
    position, lines_passed = text.index("[") + 1, 0
    while True:
        position = _skip_separators(text, position)
        if text.startswith("]", position):
            if (text[position + 1 :] + file.read(HEAD_CHARACTERS)).strip():
                raise BadFile("more follows the end of the list of rows. Put all the rows in one list.")
            return
        try:
            end = _DECODER.raw_decode(text, position)[1]
        except RecursionError:
            raise BadFile(f"at row {count + 1}, {TOO_DEEP}") from None
        except json.JSONDecodeError as error:
            pending = len(text) - position
            more = file.read(max(HEAD_CHARACTERS, pending)) if pending <= MAX_ROW_CHARACTERS else ""
            if not more:
                raise BadFile(
                    f"row {count + 1} is not valid JSON ({error.msg}: line {lines_passed + error.lineno}), "
                    f"or is longer than {MAX_ROW_CHARACTERS:,} characters. "
                    "Mend it, and check that the file is whole."
                ) from None
            lines_passed += text.count("\n", 0, position)
            text, position = text[position:] + more, 0
        else:
            yield text[position:end]
            position, count = end, count + 1


def _rows_of_objects(text: str, key: str | None) -> Iterator[Any]:
    """One object that holds the rows under a key, or objects in a row that are each a row."""
    values = _values(text)
    for first in values:
        yield from chain(_rows_under_key(first, key), values)


def _values(text: str) -> Iterator[Any]:
    position = 0
    while (position := _skip_separators(text, position)) < len(text):
        try:
            value, position = _DECODER.raw_decode(text, position)
        except RecursionError:
            raise BadFile(TOO_DEEP) from None
        except json.JSONDecodeError as error:
            raise BadFile(
                f"the file is not valid JSON ({error.msg}: line {error.lineno}, column {error.colno}). Mend it."
            ) from None
        yield value


def _rows_under_key(document: Any, key: str | None) -> list[Any]:
    if not isinstance(document, dict):
        return [document]
    lists = [
        name
        for name, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict | list) and not holds_messages(value)
    ]
    if key is not None:
        if key not in lists:
            raise BadFile(f"no rows are under the key `{key}`.{suggest(key, lists)}")
        return document[key]
    is_a_row = any(fold_name(name) in KNOWN_NAMES - {"system"} for name in document if name not in lists)
    if is_a_row or not lists:
        return [document]
    if len(lists) > 1:
        raise BadFile(f"rows are under several keys ({', '.join(lists)}). Pick one with `split:`.")
    return document[lists[0]]


def _skip_separators(text: str, position: int) -> int:
    match = _BETWEEN_VALUES.match(text, position)
    return match.end() if match else position
