"""Single values as users write them: JSON text, truth values and names, and the limits on a row."""

import ast
import datetime
import json
import re
from decimal import Decimal
from typing import Any

import orjson

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 100

TOO_LARGE = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters. Cut it into smaller rows."
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep. Flatten it."
NOT_UNICODE = "the row holds bytes that are not valid text. Mend them, and save the file as UTF-8."

_PYTHON_LIST = re.compile(r"\s*\[[\s\[{]*(?:'|True|False)")
_TRUE = {"true", "t", "yes", "y", "1", "1.0", "+", "+1", "good", "correct", "desirable"}
_FALSE = {"false", "f", "no", "n", "0", "0.0", "-", "-1", "bad", "incorrect", "undesirable"}


class BadRow(Exception):
    """One row cannot be used. The message follows `FILE row N: ` and gives the cause and the mend."""


# A row on its way from a file to a record: its number, and its JSON text or what is wrong with it.
RawRow = tuple[int, str | bytes | BadRow]


def parse_json(text: str | bytes, what: str) -> Any:
    if len(text) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LARGE)
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        value = _parse_python_json(text if isinstance(text, str) else text.decode(), what, error)
    brackets = text.count("[") + text.count("{") if isinstance(text, str) else len(text)
    if brackets > MAX_DEPTH and _is_too_deep(value):
        raise BadRow(TOO_DEEP)
    return value


def parse_cell(text: str, what: str) -> Any:
    """A list that was saved in a table's cell: as JSON, or as pandas writes it, in Python's spelling."""
    if _PYTHON_LIST.match(text):
        try:
            text = orjson.dumps(ast.literal_eval(text.strip())).decode()
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise BadRow(f"{what} is neither JSON nor a Python list. Write it as JSON.") from None
    return parse_json(text, what)


def _parse_python_json(text: str, what: str, error: orjson.JSONDecodeError) -> Any:
    """Python and pandas write a missing number as NaN, which is not JSON. It becomes null."""
    try:
        return orjson.loads(orjson.dumps(json.loads(text)))
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except orjson.JSONEncodeError as failure:
        raise BadRow(_why_not_json(failure)) from None
    except ValueError:
        raise BadRow(f"{what} is not valid JSON ({error.msg}, at character {error.pos + 1}). Mend it.") from None


def as_raw_row(number: int, fields: Any) -> RawRow:
    try:
        return number, orjson.dumps(fields, default=_as_json_text)
    except orjson.JSONEncodeError as error:
        return number, BadRow(_why_not_json(error))


def _as_json_text(value: Any) -> str:
    """Arrow's values that orjson does not know, such as the timestamps that pandas wrote."""
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, Decimal | datetime.timedelta):
        return str(value)
    raise TypeError


def _why_not_json(error: orjson.JSONEncodeError) -> str:
    if "surrogates" in str(error):
        return NOT_UNICODE
    if "Recursion" in str(error):
        return TOO_DEEP
    return f"the row holds a value that JSON cannot ({error}). Remove that column, or make it text."


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return False
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return True


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON writes it."""
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def parse_bool(value: Any) -> bool | None:
    """What a label such as `yes`, `TRUE` or `0` says; None if it says neither."""
    word = as_text(value).strip().casefold()
    return True if word in _TRUE else False if word in _FALSE else None


def fold_name(name: str) -> str:
    """A column's or a role's name, whatever its case and spacing."""
    return "_".join(re.findall(r"[^\s_\-\ufeff\u200b]+", name.casefold()))


def quote_value(value: Any) -> str:
    """The start of a user's value, on one line, for a message."""
    text = as_text(value)
    return json.dumps(text if len(text) <= 40 else text[:40] + "...", ensure_ascii=False)
