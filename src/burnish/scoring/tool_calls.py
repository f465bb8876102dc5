"""Find the tool calls in a completion, in the forms in which chat templates write them."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Call = tuple[str, Any]  # a function's name and its arguments

_TAGGED = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>(.*?)</parameter>", re.DOTALL)


def calls_in(text: str) -> list[Call]:
    """Return the tool calls in `text`, ignoring any in its reasoning.

    A call is a `<function=NAME>` tag or, if there is no such tag, a JSON object with `name` and `arguments` (or
    `parameters`).
    """
    text = text.rpartition("</think>")[2]
    tagged = [(name, _tagged_arguments(body)) for name, body in _TAGGED.findall(text)]
    return tagged or list(_json_calls(text))


def _json_calls(text: str) -> Iterator[Call]:
    """Yield each JSON object in `text` that is a call, also one that is nested in another object."""
    decoder = json.JSONDecoder()
    start = 0
    while (start := text.find("{", start)) >= 0:
        with suppress(ValueError, RecursionError):
            candidate, end = decoder.raw_decode(text, start)
            if isinstance(candidate.get("name"), str) and candidate.keys() & {"arguments", "parameters"}:
                arguments = candidate.get("arguments", candidate.get("parameters"))
                yield candidate["name"], _json_or_text(arguments) if isinstance(arguments, str) else arguments
                start = end - 1
        start += 1


def _tagged_arguments(body: str) -> Any:
    return {name: _json_or_text(text) for name, text in _PARAMETER.findall(body)} or _json_or_text(body.strip() or "{}")


def _json_or_text(text: str) -> Any:
    """Return `text` parsed as JSON, or as plain text if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text.strip()
