"""Load a reward function, and call it so that no fault of its can pass for a score."""

import asyncio
import inspect
import math
import re
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.data.records import Message, Record, extra_columns, questions
from burnish.errors import AnswerTimeout, CodeFault, Interrupted, SettingError, UserError, suggest
from burnish.scoring.builtin import BUILTINS
from burnish.scoring.settings import Reward, named_rewards
from burnish.user_code.loading import load_callable, located

_JUNK = "purple monkey dishwasher"
_SELF_TEST_ROWS = 16


class _Hung(BaseException):
    """Not an `Exception`, which a reward's own handlers might swallow."""


@dataclass(frozen=True)
class Rollout:
    """One answer to one prompt."""

    row: Record
    text: str
    token_ids: Sequence[int]
    turns: Sequence[Message] = ()  # with tools: the model's and theirs. `text` is the last.
    environment: Any = None

    @property
    def completion(self) -> list[Message]:
        return [dict(turn) for turn in self.turns] or [{"role": "assistant", "content": self.text}]


def load_function(reward: Reward, root: Path) -> Callable[..., Any]:
    function = load_callable(root, str(reward.name)) if reward.file else named_rewards()[reward.function]
    named = _named_parameters(function)
    for name in reward.args:
        if name not in named:
            raise SettingError(("args", name), f"is not an argument of {reward.name}.{suggest(name, named)}")
    if reward.name in BUILTINS and reward.args:
        try:
            function(completions=[], completion_ids=[], solution=[], **reward.args)
        except (ValueError, TypeError, OSError, re.error) as error:
            raise SettingError(("args",), f"do not suit {reward.name}: {error}") from error
    return function


class FunctionReward:
    def __init__(self, reward: Reward, root: Path, columns: Sequence[str], timeout: float) -> None:
        self.reward, self.columns, self.timeout = reward, columns, timeout
        self.function = load_function(reward, root)
        self.timeouts = 0
        self._parameters = inspect.signature(self.function).parameters
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())

    def __call__(self, rollouts: Sequence[Rollout], extras: dict[str, Any]) -> list[float | None]:
        try:
            return self._call(rollouts, extras)
        except AnswerTimeout:
            return [self._alone(rollout, extras) for rollout in rollouts]
        except CodeFault as fault:
            for rollout in rollouts:
                self._alone(rollout, extras)
            raise UserError(
                f"The reward {self.reward.name} {fault}, on {len(rollouts)} answers together, "
                f"the first of them to {describe(rollouts[0].row)}."
            ) from fault

    def self_test(self, rows: Sequence[Record], tokens: Callable[[str], list[int]], extras: dict[str, Any]) -> None:
        """A reward that reads `solution` must score it above junk."""
        constants = getattr(getattr(self.function, "__code__", None), "co_consts", ())
        if not self.reward.self_test or not ("solution" in self._parameters or "solution" in constants):
            return
        rows = [row for row in rows if isinstance(row.get("solution"), str | int | float)][:_SELF_TEST_ROWS]
        if not rows or "environments" in self._parameters:
            return
        reads_calls = "solution_calls" in self._parameters
        texts = [str((reads_calls and row.get("solution_calls")) or row["solution"]) for row in rows]
        right = self([Rollout(row, text, tokens(text)) for row, text in zip(rows, texts, strict=True)], extras)
        junk = self([Rollout(row, _JUNK, tokens(_JUNK)) for row in rows], extras)
        if not any(a is not None and (b is None or a > b) for a, b in zip(right, junk, strict=True)):
            raise UserError(
                f"The reward {self.reward.name} does not score a row's own solution above junk, in any of "
                f"{len(rows)} rows. For {describe(rows[0])} the solution {rows[0]['solution']!r:.80} scores "
                f"{right[0]} and junk {junk[0]}. Mend the reward or the solutions' format. If an answer must "
                "look unlike its solution, give the reward `self_test: false`."
            )

    def _alone(self, rollout: Rollout, extras: dict[str, Any]) -> float | None:
        try:
            return self._call([rollout], extras)[0]
        except AnswerTimeout:
            self.timeouts += 1
            return 0.0
        except CodeFault as fault:
            raise UserError(
                f"The reward {self.reward.name} {fault}, on the answer {rollout.text!r:.120} "
                f"to {describe(rollout.row)}."
            ) from fault

    def _call(self, rollouts: Sequence[Rollout], extras: dict[str, Any]) -> list[float | None]:
        arguments: dict[str, Any] = {name: [rollout.row.get(name) for rollout in rollouts] for name in self.columns}
        arguments |= extras | self.reward.args
        arguments["prompts"] = [[dict(turn) for turn in rollout.row["prompt"]] for rollout in rollouts]
        arguments["completions"] = [rollout.completion for rollout in rollouts]
        arguments["completion_ids"] = [list(rollout.token_ids) for rollout in rollouts]
        if any(rollout.environment is not None for rollout in rollouts):
            arguments["environments"] = [rollout.environment for rollout in rollouts]
        for name in _named_parameters(self.function):
            if name not in arguments and self._parameters[name].default is inspect.Parameter.empty:
                raise UserError(
                    f"The reward {self.reward.name} needs the column `{name}`, which the data lacks. "
                    f"Its other columns are: {', '.join(self.columns) or 'none'}."
                )
        if not self._takes_any:
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        return _numbers(guarded(lambda: self.function(**arguments), self.timeout, self.reward.file), len(rollouts))


def guarded(function: Callable[[], Any], timeout: float, file: str | None) -> Any:
    """What the user's code gives. If it fails or hangs, a `CodeFault`."""
    try:
        with _time_limit(timeout):
            result = function()
            return asyncio.run(result) if inspect.iscoroutine(result) else result
    except _Hung:
        raise CodeFault(f"gave no result within resources.reward_timeout ({timeout:g} s)") from None
    except (AnswerTimeout, Interrupted):
        raise
    except (Exception, SystemExit) as error:
        raise CodeFault(f"raised {located(error, file)}") from error


def describe(row: Record) -> str:
    """A row in a message. Splitting and sampling have lost its number, so give the words to search for."""
    return f"the prompt {questions(row)[-1]!r:.120}"


def columns_of(rows: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in [*extra_columns(row), *row.keys() & {"tools"}]))


def _numbers(scores: Any, count: int) -> list[float | None]:
    scores = scores.tolist() if hasattr(scores, "tolist") else scores
    if not isinstance(scores, list | tuple):
        raise CodeFault(f"returned {scores!r:.40} instead of a list of scores")
    if len(scores) != count:
        raise CodeFault(f"returned {len(scores)} scores for {count} answers")
    for score in scores:
        if score is not None and not (hasattr(score, "__float__") and math.isfinite(score)):
            raise CodeFault(f"returned {score!r:.40}, which is neither a finite number nor None")
    return [None if score is None else float(score) for score in scores]


def _named_parameters(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Verifiers use SIGALRM for their own limits, and need the main thread for it. So leave them both."""

    def expire(*_: object) -> None:
        raise _Hung

    previous = signal.signal(signal.SIGUSR1, expire)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGUSR1, previous)
