"""Find the tool calls in an answer, in the forms that chat templates write them."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Call = tuple[str, Any]  # a function's name and its arguments

_TAGGED = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>(.*?)</parameter>", re.DOTALL)


def calls_in(text: str) -> list[Call]:
    """JSON objects with `name` and `arguments` (or `parameters`), and `<function=NAME>` tags. Thinking is skipped."""
    text = text.rpartition("</think>")[2]
    tagged = [(name, _tagged_arguments(body)) for name, body in _TAGGED.findall(text)]
    return tagged or list(_json_calls(text))


def _json_calls(text: str) -> Iterator[Call]:
    start, decoder = 0, json.JSONDecoder()
    while (start := text.find("{", start)) >= 0:
        with suppress(ValueError, RecursionError):
            found, end = decoder.raw_decode(text, start)
            if isinstance(found.get("name"), str) and found.keys() & {"arguments", "parameters"}:
                arguments = found.get("arguments", found.get("parameters"))
                yield found["name"], _value(arguments) if isinstance(arguments, str) else arguments
                start = end - 1
        start += 1


def _tagged_arguments(body: str) -> Any:
    return {name: _value(text) for name, text in _PARAMETER.findall(body)} or _value(body.strip() or "{}")


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text.strip()
