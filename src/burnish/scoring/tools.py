"""The user's tools and environment, as a model calls them in the course of an answer."""

import asyncio
import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from burnish.data.records import Message, Record, extra_columns
from burnish.errors import AnswerTimeout, CodeFault, SettingError, UserError, suggest, under
from burnish.scoring.functions import describe, guarded
from burnish.user_code.loading import load_callable

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder


class ToolError(Exception):
    """A tool raises this to tell the model what was wrong with its call. Any other error stops the stage."""


class Toolbox:
    def __init__(self, root: Path, tools: Sequence[str], environment: str | None, timeout: float) -> None:
        self.timeout, self.functions = timeout, {}
        for index, reference in enumerate(tools):
            with under("tools", index):
                self.functions[reference.rpartition(":")[2]] = load_callable(root, reference)
        with under("environment"):
            self.environment = load_callable(root, environment) if environment else None
        members = inspect.getmembers(self.environment, inspect.isfunction) if self.environment else []
        self.methods = {name: one for name, one in members if name != "reset" and not name.startswith("_")}
        self.schemas = [_schema(name, function) for name, function in (self.functions | self.methods).items()]

    def open(self, row: Record) -> tuple[Any, str | None]:
        """A fresh environment for one answer, and what its `reset` adds to the prompt."""
        if self.environment is None:
            return None, None
        made = self._guarded(row, "__init__", self.environment)
        if not hasattr(made, "reset"):
            return made, None
        return made, self._guarded(row, "reset", lambda: made.reset(prompt=row["prompt"], **extra_columns(row)))

    def call(self, row: Record, environment: Any, name: str, arguments: Any) -> tuple[str, bool]:
        """What the model is told, and whether its call failed."""
        known = self.functions | {one: getattr(environment, one) for one in self.methods}
        if name not in known:
            return f"Error: there is no tool {name}.{suggest(name, known)}", True
        try:
            arguments = _converted(known[name], arguments)
        except TypeError as error:
            return f"Error: the arguments do not suit {name}: {error}", True

        def called() -> tuple[str, bool]:
            try:
                result = known[name](**arguments)
                result = asyncio.run(result) if inspect.iscoroutine(result) else result
            except (ToolError, AnswerTimeout) as error:
                return f"Error: {error}", True
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False), False

        return self._guarded(row, f"{name}({arguments!r:.120})", called)

    def _guarded(self, row: Record, what: str, function: Callable[[], Any]) -> Any:
        try:
            return guarded(function, self.timeout, None)
        except CodeFault as fault:
            raise UserError(
                f"The tool or environment's {what} {fault}, for {describe(row)}. "
                "To tell the model of a bad call, raise `burnish.scoring.tools.ToolError`."
            ) from fault


def result_tokens(encoder: "Encoder", results: list[Message]) -> list[int]:
    """What the chat template writes from a call's stop token up to the next answer.

    The model's own tokens stay as sampled: rendered again, they would not be those that it chose.
    """
    from burnish.data.tokenization.encoder import Unencodable

    question = [{"role": "user", "content": "?"}]
    calls = [{"type": "function", "function": {"name": one["name"], "arguments": {}}} for one in results]
    call = [{"role": "assistant", "content": "", "tool_calls": calls}]
    try:
        prompt_ids, call_ids = encoder.completion({"prompt": question}, call)
        whole = encoder.prompt({"prompt": question + call + results})
        # Some write a call differently once its result follows, so count the stop tokens.
        stops = [index for index, token in enumerate(whole) if token == call_ids[-1]]
        if len(stops) < (count := (prompt_ids + call_ids).count(call_ids[-1])):
            raise Unencodable("it leaves out a call's stop token once its result follows")
    except Unencodable as error:
        raise UserError(f"The chat template cannot give the model a tool's result: {error}.") from error
    return whole[stops[count - 1] + 1 :]


def _converted(function: Callable[..., Any], arguments: Any) -> dict[str, Any]:
    """To the types of its hints, or a `TypeError`."""
    inspect.signature(function).bind(**arguments)
    hints, converted = get_type_hints(function), {}
    for name, value in arguments.items():
        try:
            converted[name] = TypeAdapter(hints.get(name, Any)).validate_python(value)
        except ValidationError as error:
            raise TypeError(f"{name}: {error.errors()[0]['msg']}") from error
    return converted


def _schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise SettingError((), f"has the tool {name}, which cannot be described to the model: {error}") from error
