"""Parse single values as users write them (JSON, booleans, names), and enforce the limits on a row."""

import ast
import base64
import datetime
import json
import re
from decimal import Decimal
from typing import Any

import orjson

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 100
# A row is JSON text, so bytes from a Parquet file become a data URL that starts like this.
BYTES = "data:application/octet-stream;base64,"

TOO_LARGE = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters. Cut it into smaller rows."
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep. Flatten it."
NOT_UNICODE = (
    "the row holds bytes that are not valid text. If the file is in another encoding, set `encoding:`. "
    "Otherwise fix those bytes, and save the file as UTF-8."
)

_PYTHON_LIST = re.compile(r"\s*\[[\s\[{]*(?:'|True|False)")
_TRUE = {"true", "t", "yes", "y", "1", "1.0", "+", "+1", "good", "correct", "desirable"}
_FALSE = {"false", "f", "no", "n", "0", "0.0", "-", "-1", "bad", "incorrect", "undesirable"}


class BadRow(Exception):
    """One row cannot be used. The message follows `FILE row N: ` and gives the cause and the fix."""

    def __init__(self, message: str, fields: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.fields = fields or {}  # as far as they could be read


# A row as a reader yields it: its number, and either its JSON text or the reason why it is rejected.
RawRow = tuple[int, str | bytes | BadRow]


def parse_json(text: str | bytes, what: str) -> Any:
    """Parse JSON text, or raise `BadRow`. `what` names the text in the message, as in "the row"."""
    if len(text) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LARGE)
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        value = _parse_python_json(text if isinstance(text, str) else text.decode(), what, error)
    # Text with few brackets cannot be deep, which spares most rows the walk.
    brackets = text.count("[") + text.count("{") if isinstance(text, str) else len(text)
    if brackets > MAX_DEPTH and _is_too_deep(value):
        raise BadRow(TOO_DEEP)
    return value


def parse_cell(text: str, what: str) -> Any:
    """Parse a list that was saved in a table's cell, either as JSON or as the Python literal that pandas writes."""
    if _PYTHON_LIST.match(text):
        try:
            text = orjson.dumps(ast.literal_eval(text.strip())).decode()
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise BadRow(f"{what} is neither JSON nor a Python list. Write it as JSON.") from None
    return parse_json(text, what)


def _parse_python_json(text: str, what: str, error: orjson.JSONDecodeError) -> Any:
    """Parse JSON in which Python or pandas wrote a missing number as NaN. It becomes null."""
    try:
        return orjson.loads(orjson.dumps(json.loads(text)))
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except orjson.JSONEncodeError as failure:
        raise BadRow(_why_not_json(failure)) from None
    except ValueError:
        raise BadRow(f"{what} is not valid JSON ({error.msg}, at character {error.pos + 1}). Fix it.") from None


def as_raw_row(number: int, fields: Any) -> RawRow:
    """Return a row's columns as JSON text, or a `BadRow` in its place if they cannot be written as JSON."""
    try:
        return number, orjson.dumps(fields, default=_as_json_text)
    except orjson.JSONEncodeError as error:
        return number, BadRow(_why_not_json(error))


def _as_json_text(value: Any) -> str:
    """Convert the Arrow values that orjson does not know, such as the timestamps that pandas writes."""
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, Decimal | datetime.timedelta):
        return str(value)
    if isinstance(value, bytes):
        return BYTES + base64.b64encode(value).decode()
    raise TypeError


def _why_not_json(error: orjson.JSONEncodeError) -> str:
    if "surrogates" in str(error):
        return NOT_UNICODE
    if "Recursion" in str(error):
        return TOO_DEEP
    return f"the row holds a value that cannot be written as JSON ({error}). Remove that column, or make it text."


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return True


def as_text(value: Any) -> str:
    """Return a string unchanged, and any other value as JSON text."""
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def parse_bool(value: Any) -> bool | None:
    """Return the truth value of a label such as `yes`, `TRUE` or `0`, or None if it has none."""
    word = as_text(value).strip().casefold()
    if word in _TRUE:
        return True
    if word in _FALSE:
        return False
    return None


def quote_value(value: Any) -> str:
    """Return the start of a user's value, quoted and on one line, for use in a message."""
    text = as_text(value)
    return json.dumps(text if len(text) <= 40 else text[:40] + "...", ensure_ascii=False)
