"""Run the user's tools and environment when a model calls them during a rollout."""

import asyncio
import inspect
import json
import math
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, get_type_hints

from pydantic import TypeAdapter, ValidationError

from burnish.data.records import Message, Record, extra_columns
from burnish.errors import AnswerTimeout, CodeFault, SettingError, UserError, suggest, under
from burnish.scoring import adapters
from burnish.scoring.agent_settings import ADAPTERS, AgentSettings
from burnish.scoring.functions import describe, guarded
from burnish.scoring.tool_calls import Call
from burnish.user_code.loading import load_callable, located

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder

__all__ = ["ToolError"]

# The methods of an environment that burnish calls, and that are therefore no tools.
_HOOKS = ("reset", "get_reward", "is_done", "user_reply")


class ToolError(Exception):
    """A tool raises this to tell the model what was wrong with its call."""


class Observation(NamedTuple):
    """What follows one of the model's turns."""

    messages: list[Message]  # the tools' results, or the user's answer. Without any, the episode ends.
    errors: int = 0  # calls that failed
    is_done: bool = False
    fault: str | None = None  # why an isolated episode's process was lost


class Outcome(NamedTuple):
    """What rewards can read of an episode's environment, once it has ended."""

    environment: Any = None
    reward: float | None = None
    fault: str | None = None


class Toolbox:
    """The tools that a model may call: the recipe's functions, and the public methods of its environment class."""

    def __init__(
        self,
        root: Path,
        tools: Sequence[str],
        environment: str | None,
        timeout: float,
        arguments: Mapping[str, Any] | None = None,
        tells_errors: bool = False,
    ) -> None:
        self.timeout = timeout
        self.arguments = arguments or {}
        self.told_errors = (Exception,) if tells_errors else (ToolError, AnswerTimeout)
        self.functions = {}
        for index, reference in enumerate(tools):
            with under("tools", index):
                self.functions[reference.rpartition(":")[2]] = load_callable(root, reference)
        with under("environment"):
            if environment in ADAPTERS:
                self.environment = getattr(adapters, ADAPTERS[environment])
            else:
                self.environment = load_callable(root, environment) if environment else None
        members = inspect.getmembers(self.environment, inspect.isfunction) if self.environment else []
        self.methods = {name: method for name, method in members if name not in _HOOKS and not name.startswith("_")}

    @classmethod
    def of(cls, settings: AgentSettings, root: Path, timeout: float) -> Self:
        """Load the tools that the settings name."""
        tells_errors = settings.tool_errors == "tell"
        return cls(root, settings.tools, settings.environment, timeout, settings.environment_args, tells_errors)

    @cached_property
    def schemas(self) -> list[dict[str, Any]]:
        """The tools as the model is told of them."""
        return [_schema(name, function) for name, function in (self.functions | self.methods).items()]

    def verify(self) -> None:
        """Raise a `SettingError` if a tool cannot be described, or the environment does not take its arguments."""
        _ = self.schemas
        try:
            if self.environment:
                inspect.signature(self.environment).bind(**self.arguments)
        except TypeError as error:
            raise SettingError(("environment_args",), f"do not suit the environment: {error}.") from error

    def open(self, row: Record) -> tuple[Any, str | None]:
        """Return a new environment for one episode, and the text that its `reset` adds to the prompt."""
        if self.environment is None:
            return None, None
        instance = self.start(row, "__init__", partial(self.environment, **self.arguments)).result()
        return instance, self.start_hook(row, instance, "reset", prompt=row["prompt"], **extra_columns(row)).result()

    def call(self, row: Record, environment: Any, name: str, arguments: Any) -> tuple[str, bool]:
        """Call a tool. Return the text that the model is given, and whether the call failed."""
        return self.start_call(row, environment, name, arguments).result()

    def start_call(self, row: Record, environment: Any, name: str, arguments: Any) -> Future[tuple[str, bool]]:
        """Do as `call` does, without waiting for a tool that is async."""
        tools = self.functions | {method: getattr(environment, method) for method in self.methods}
        if name not in tools:
            return _finished((f"Error: there is no tool {name}.{suggest(name, tools)}", True))
        try:
            arguments = _converted(tools[name], arguments)
        except TypeError as error:
            return _finished((f"Error: the arguments do not suit {name}: {error}", True))

        async def await_tool(result: Coroutine[Any, Any, Any]) -> tuple[str, bool]:
            try:
                return _as_text(await result), False
            except self.told_errors as error:
                return f"Error: {error}", True

        def run_tool() -> Any:
            try:
                result = tools[name](**arguments)
            except self.told_errors as error:
                return f"Error: {error}", True
            return await_tool(result) if inspect.iscoroutine(result) else (_as_text(result), False)

        advice = (
            " To tell the model of a bad call, raise `burnish.scoring.tools.ToolError`, or set `tool_errors: tell`."
        )
        return self.start(row, f"{name}({arguments!r:.120})", run_tool, advice)

    def start_hook(self, row: Record, environment: Any, name: str, /, *arguments: Any, **keywords: Any) -> Future[Any]:
        """Call one of the environment's methods. The result is None if it has no such method."""
        if not hasattr(environment, name):
            return _finished(None)
        return self.start(row, name, partial(getattr(environment, name), *arguments, **keywords))

    def start(self, row: Record, what: str, function: Callable[[], Any], advice: str = "") -> Future[Any]:
        """Run the user's code within the time limit. If it is async, it goes on in the background."""

        def fail(fault: object) -> UserError:
            return UserError(f"The tool or environment's {what} {fault}, for {describe(row)}.{advice}")

        async def awaited(coroutine: Coroutine[Any, Any, Any]) -> Any:
            try:
                async with asyncio.timeout(self.timeout) as limit:
                    return await coroutine
            except (Exception, SystemExit) as error:
                late = f"gave no result within resources.reward_timeout ({self.timeout:g} s)"
                raise fail(late if limit.expired() else f"raised {located(error, None)}") from error

        try:
            (result,) = guarded(lambda: [function()], self.timeout, None)  # in a list, which it does not await
        except CodeFault as fault:
            raise fail(fault) from fault
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(awaited(result), _event_loop())
        return _finished(result)


class Session:
    """One episode's environment and tool calls, in this process."""

    def __init__(self, toolbox: Toolbox, row: Record) -> None:
        self._toolbox = toolbox
        self._row = row
        self._environment, self.opening = toolbox.open(row)
        self._calls: Sequence[Call] = ()
        self.pending: list[Future[Any]] = []

    def act(self, calls: Sequence[Call], reply: str) -> None:
        """Start a turn's tool calls or, if it has none, have the environment answer its reply as the user."""
        self._calls = calls
        self.pending = [self._toolbox.start_call(self._row, self._environment, *call) for call in calls]
        self.pending = self.pending or [self._hook("user_reply", reply)]

    def observe(self) -> Observation:
        """Wait for what `act` has started, and return it."""
        results = [future.result() for future in self.pending]
        is_done = bool(self._hook("is_done").result())
        if not self._calls:
            messages = [] if results[0] is None else [{"role": "user", "content": _as_text(results[0])}]
            return Observation(messages, 0, is_done)
        named = zip(self._calls, results, strict=True)
        messages = [{"role": "tool", "name": name, "content": content} for (name, _), (content, _) in named]
        return Observation(messages, sum(has_failed for _, has_failed in results), is_done)

    def close(self) -> Outcome:
        """Ask the environment for its reward, and let it free what it holds."""
        try:
            reward = self._hook("get_reward").result()
        finally:
            self.release()
        if reward is not None and not (hasattr(reward, "__float__") and math.isfinite(reward)):
            raise UserError(f"The environment's reward is {reward!r:.40}, and no number, for {describe(self._row)}.")
        return Outcome(self._environment, None if reward is None else float(reward))

    def release(self) -> None:
        """Let the environment free what it holds."""
        self._hook("__aexit__" if hasattr(self._environment, "__aexit__") else "__exit__", None, None, None).result()

    def _hook(self, name: str, *arguments: Any) -> Future[Any]:
        return self._toolbox.start_hook(self._row, self._environment, name, *arguments)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the one loop on which all async tools run, so that an environment's connections outlast a call."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _as_text(result: Any) -> str:
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def result_tokens(encoder: "Encoder", results: list[Message]) -> list[int]:
    """Return the tokens that the chat template writes from a turn's stop token up to the next completion.

    `results` are those of the turn's tool calls, or else the user's answer to it.
    They are cut out of a made-up conversation. Rendering the real one again could change the tokens that the model
    sampled.
    """
    from burnish.data.tokenization.encoder import Unencodable

    question = [{"role": "user", "content": "?"}]
    names = [result["name"] for result in results if result["role"] == "tool"]
    calls = [{"type": "function", "function": {"name": name, "arguments": {}}} for name in names]
    call: list[Message] = [
        {"role": "assistant", **({"content": "", "tool_calls": calls} if calls else {"content": "!"})}
    ]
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
        raise SettingError(
            (),
            f"has the tool {name}, which cannot be described to the model: {error} Give it type hints and a docstring "
            "with `Args:`. If it is a method and no tool, start its name with `_`.",
        ) from error
