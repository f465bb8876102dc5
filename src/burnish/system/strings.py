"""Make arbitrary text, such as a crashed program's output, fit to be sent or stored."""

import re
from collections.abc import Callable, Mapping
from typing import Any


def storable(text: str) -> str:
    """Replace NULs, which environments and PostgreSQL refuse, and lone surrogates, which UTF-8 cannot encode."""
    return re.sub("[\0\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a text longer than `limit`. An error's start says what failed, and its end says why."""
    gap = " [...] "
    half = (limit - len(gap)) // 2
    return text if len(text) <= limit else text[:half] + gap + text[-half:]


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Apply `change` to each string in JSON data, keys included."""
    if isinstance(value, Mapping):
        return {map_strings(change, key): map_strings(change, inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
