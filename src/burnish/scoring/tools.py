"""Run the user's tools and environment when a model calls them during a rollout."""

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

__all__ = ["ToolError"]


class ToolError(Exception):
    """A tool raises this to tell the model what was wrong with its call. Any other error stops the stage."""


class Toolbox:
    """The tools that a model may call: the recipe's functions, and the public methods of its environment class."""

    def __init__(self, root: Path, tools: Sequence[str], environment: str | None, timeout: float) -> None:
        self.timeout = timeout
        self.functions = {}
        for index, reference in enumerate(tools):
            with under("tools", index):
                self.functions[reference.rpartition(":")[2]] = load_callable(root, reference)
        with under("environment"):
            self.environment = load_callable(root, environment) if environment else None
        members = inspect.getmembers(self.environment, inspect.isfunction) if self.environment else []
        self.methods = {name: method for name, method in members if name != "reset" and not name.startswith("_")}
        self.schemas = [_schema(name, function) for name, function in (self.functions | self.methods).items()]

    def open(self, row: Record) -> tuple[Any, str | None]:
        """Return a new environment for one rollout, and the text that its `reset` adds to the prompt."""
        if self.environment is None:
            return None, None
        instance = self._guarded(row, "__init__", self.environment)
        if not hasattr(instance, "reset"):
            return instance, None
        return instance, self._guarded(row, "reset", lambda: instance.reset(prompt=row["prompt"], **extra_columns(row)))

    def call(self, row: Record, environment: Any, name: str, arguments: Any) -> tuple[str, bool]:
        """Call a tool. Return the text that the model is given, and whether the call failed."""
        tools = self.functions | {method: getattr(environment, method) for method in self.methods}
        if name not in tools:
            return f"Error: there is no tool {name}.{suggest(name, tools)}", True
        try:
            arguments = _converted(tools[name], arguments)
        except TypeError as error:
            return f"Error: the arguments do not suit {name}: {error}", True

        def run_tool() -> tuple[str, bool]:
            try:
                result = tools[name](**arguments)
                result = asyncio.run(result) if inspect.iscoroutine(result) else result
            except (ToolError, AnswerTimeout) as error:
                return f"Error: {error}", True
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False), False

        return self._guarded(row, f"{name}({arguments!r:.120})", run_tool)

    def _guarded(self, row: Record, what: str, function: Callable[[], Any]) -> Any:
        try:
            return guarded(function, self.timeout, None)
        except CodeFault as fault:
            raise UserError(
                f"The tool or environment's {what} {fault}, for {describe(row)}. "
                "To tell the model of a bad call, raise `burnish.scoring.tools.ToolError`."
            ) from fault


def result_tokens(encoder: "Encoder", results: list[Message]) -> list[int]:
    """Return the tokens that the chat template writes from a tool call's stop token up to the next completion.

    They are cut out of a made-up conversation. Rendering the real one again could change the tokens that the model
    sampled.
    """
    from burnish.data.tokenization.encoder import Unencodable

    question = [{"role": "user", "content": "?"}]
    calls = [{"type": "function", "function": {"name": result["name"], "arguments": {}}} for result in results]
    call = [{"role": "assistant", "content": "", "tool_calls": calls}]
    try:
        prompt_ids, call_ids = encoder.completion({"prompt": question}, call)
        whole = encoder.prompt({"prompt": question + call + results})
        # Some templates write a call differently once its result follows, so find its end by counting stop tokens.
        stop_id = call_ids[-1]
        stops_until_result = (prompt_ids + call_ids).count(stop_id)
        stop_indices = [index for index, token in enumerate(whole) if token == stop_id]
        if len(stop_indices) < stops_until_result:
            raise Unencodable("it leaves out a call's stop token once its result follows")
    except Unencodable as error:
        raise UserError(f"The chat template cannot give the model a tool's result: {error}.") from error
    return whole[stop_indices[stops_until_result - 1] + 1 :]


def _converted(function: Callable[..., Any], arguments: Any) -> dict[str, Any]:
    """Convert the arguments to the types of the function's hints, or raise `TypeError`."""
    inspect.signature(function).bind(**arguments)
    hints = get_type_hints(function)
    converted = {}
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
