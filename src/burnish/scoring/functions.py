"""Load a reward function and call it, so that a crash, a hang or a bad result is an error and never a score."""

import asyncio
import inspect
import math
import re
import signal
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from burnish.data.records import Message, Record, extra_columns, questions
from burnish.errors import AnswerTimeout, CodeFault, Interrupted, SettingError, UserError, suggest
from burnish.scoring.builtin import BUILTINS
from burnish.scoring.responses import Response
from burnish.scoring.settings import Reward, named_rewards
from burnish.user_code.loading import load_callable, located

__all__ = ["AnswerTimeout"]

_JUNK = "purple monkey dishwasher"
_SELF_TEST_ROWS = 16


class _Hung(BaseException):
    """Raised in user code that has run out of time. It is no `Exception`, which that code might catch."""


@dataclass
class EpisodeFacts:
    """What is known of an episode besides its text and its tokens."""

    prompt_ids: list[int] = field(default_factory=list)  # with what the environment has added to the prompt
    loss_mask: list[int] = field(default_factory=list)  # 1 for each of the model's tokens, and 0 for the others
    log_probs: list[float] = field(default_factory=list)  # vLLM's, and otherwise 0
    messages: list[Message] = field(default_factory=list)  # its turns, with the tool calls parsed
    turns: int = 0  # of the model's
    tool_calls: int = 0
    tool_errors: int = 0
    reward: float | None = None  # the environment's own
    fault: str | None = None  # why its tools' process was lost. Such an episode has no score.
    unread: list[Message] = field(default_factory=list)  # the answer to its last turn, which the model never saw
    is_out_of_tokens: bool = False  # whether it ended because that answer did not fit


@dataclass(frozen=True)
class Rollout:
    """One completion of one prompt."""

    row: Record
    text: str
    token_ids: Sequence[int]
    turns: Sequence[Message] = ()  # with tools: the model's turns and the tools' results. `text` is the last.
    environment: Any = None
    parsed: Response | None = None  # the last turn, as parsed with the model's chat template
    refusal: str | None = None  # why an endpoint gave no completion. Such a rollout has no text, tokens or score.
    episode: EpisodeFacts | None = None

    @property
    def fault(self) -> str | None:
        """Why the episode's tools were lost, if they were."""
        return self.episode.fault if self.episode else None

    def has_stopped(self, stop_ids: Collection[int]) -> bool:
        """Return whether it came to an end by itself, and not for want of tokens."""
        return self.token_ids[-1] in stop_ids and not (self.episode and self.episode.is_out_of_tokens)

    @cached_property
    def response(self) -> Response:
        """The last turn's reasoning, content and tool calls."""
        return self.parsed or Response.of_text(self.text, self.row.get("tools"))

    @property
    def completion(self) -> list[Message]:
        """The completion as chat messages, which is how reward functions receive it."""
        return [dict(turn) for turn in self.turns] or [{"role": "assistant", "content": self.text}]


def load_function(reward: Reward, root: Path) -> Callable[..., Any]:
    """Return a reward's function, and check that the recipe's `args` suit it."""
    function = load_callable(root, str(reward.name)) if reward.file else named_rewards()[reward.function]
    named = _named_parameters(function)
    for name in reward.args:
        if name not in named:
            raise SettingError(("args", name), f"is not an argument of {reward.name}.{suggest(name, named)}")
    if reward.name in BUILTINS and reward.args:
        # A call with no completions makes a built-in check its arguments.
        try:
            function(completions=[], completion_ids=[], solution=[], **reward.args)
        except (ValueError, TypeError, OSError, re.error) as error:
            raise SettingError(("args",), f"do not suit {reward.name}: {error}") from error
    return function


class FunctionReward:
    """A reward that is a Python function: a built-in, a plugin's or the user's."""

    def __init__(self, reward: Reward, root: Path, columns: Sequence[str], timeout: float) -> None:
        self.reward = reward
        self.columns = columns
        self.timeout = timeout
        self.function = load_function(reward, root)
        self.timeouts = 0
        self._parameters = inspect.signature(self.function).parameters
        self._takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())

    def __call__(self, rollouts: Sequence[Rollout], extras: dict[str, Any]) -> list[float | None]:
        """Score the rollouts in one call. If that fails, score each alone to find the one at fault."""
        try:
            return self._call(rollouts, extras)
        except AnswerTimeout:
            return [self._score_alone(rollout, extras) for rollout in rollouts]
        except CodeFault as fault:
            for rollout in rollouts:
                self._score_alone(rollout, extras)
            # No rollout fails alone.
            raise UserError(
                f"The reward {self.reward.name} {fault}, on {len(rollouts)} completions together, "
                f"the first of them for {describe(rollouts[0].row)}."
            ) from fault

    def self_test(self, rows: Sequence[Record], tokens: Callable[[str], list[int]], extras: dict[str, Any]) -> None:
        """Check that a reward that reads `solution` scores it above junk, on at least one of the first rows."""
        if not self.reward.self_test or not self._reads_solution():
            return
        rows = [row for row in rows if isinstance(row.get("solution"), str | int | float)][:_SELF_TEST_ROWS]
        if not rows or "environments" in self._parameters:
            return
        texts = [self._solution_text(row) for row in rows]
        solution_scores = self(
            [Rollout(row, text, tokens(text)) for row, text in zip(rows, texts, strict=True)], extras
        )
        junk_scores = self([Rollout(row, _JUNK, tokens(_JUNK)) for row in rows], extras)
        for solution_score, junk_score in zip(solution_scores, junk_scores, strict=True):
            if solution_score is not None and (junk_score is None or solution_score > junk_score):
                return
        raise UserError(
            f"The reward {self.reward.name} does not score a row's own solution above junk, in any of "
            f"{len(rows)} rows. For {describe(rows[0])} the solution {rows[0]['solution']!r:.80} scores "
            f"{solution_scores[0]} and junk {junk_scores[0]}. Fix the reward or the solutions' format. If a good "
            "completion must look unlike its solution, give the reward `self_test: false`."
        )

    def _reads_solution(self) -> bool:
        # The constants of its code reveal `kwargs["solution"]`.
        constants = getattr(getattr(self.function, "__code__", None), "co_consts", ())
        return "solution" in self._parameters or "solution" in constants

    def _solution_text(self, row: Record) -> str:
        if "solution_calls" in self._parameters and row.get("solution_calls"):
            return str(row["solution_calls"])
        return str(row["solution"])

    def _score_alone(self, rollout: Rollout, extras: dict[str, Any]) -> float | None:
        """Score a single rollout. A verifier's timeout scores 0, and any other fault is an error that names the row."""
        try:
            return self._call([rollout], extras)[0]
        except AnswerTimeout:
            self.timeouts += 1
            return 0.0
        except CodeFault as fault:
            raise UserError(
                f"The reward {self.reward.name} {fault}, on the completion {rollout.text!r:.120} "
                f"for {describe(rollout.row)}."
            ) from fault

    def _call(self, rollouts: Sequence[Rollout], extras: dict[str, Any]) -> list[float | None]:
        """Call the function once, with TRL's keyword arguments, and check what it returns."""
        arguments: dict[str, Any] = {name: [rollout.row.get(name) for rollout in rollouts] for name in self.columns}
        arguments |= extras | self.reward.args
        arguments["prompts"] = [[dict(turn) for turn in rollout.row["prompt"]] for rollout in rollouts]
        arguments["completions"] = [rollout.completion for rollout in rollouts]
        arguments["completion_ids"] = [list(rollout.token_ids) for rollout in rollouts]
        if "parsed_completions" in self._parameters:
            arguments["parsed_completions"] = [rollout.response for rollout in rollouts]
        if any(rollout.environment is not None for rollout in rollouts):
            arguments["environments"] = [rollout.environment for rollout in rollouts]
        if any(rollout.episode and rollout.episode.reward is not None for rollout in rollouts):
            arguments["environment_rewards"] = [one.episode and one.episode.reward for one in rollouts]
        elif self.reward.name == "environment":
            raise UserError("The reward `environment` needs an `environment` whose `get_reward` returns a number.")
        for name in _named_parameters(self.function):
            if name not in arguments and self._parameters[name].default is inspect.Parameter.empty:
                raise UserError(
                    f"The reward {self.reward.name} needs the column `{name}`, which the data lacks. "
                    f"Its other columns are: {', '.join(self.columns) or 'none'}."
                )
        if not self._takes_kwargs:
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        scores = guarded(lambda: self.function(**arguments), self.timeout, self.reward.file)
        return _checked_scores(scores, len(rollouts))


def guarded(function: Callable[[], Any], timeout: float, file: str | None) -> Any:
    """Run user code, awaiting it if it is async, and return its result. Raise `CodeFault` if it fails or hangs."""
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
    """Name a row in a message by its prompt, which the user can search for. Its row number is lost by now."""
    return f"the prompt {questions(row)[-1]!r:.120}"


def columns_of(rows: Sequence[Record]) -> list[str]:
    """Return the names of the columns that rewards receive, in order of first appearance."""
    names: list[str] = []
    for row in rows:
        names += extra_columns(row)
        if "tools" in row:
            names.append("tools")
    return list(dict.fromkeys(names))


def _checked_scores(scores: Any, count: int) -> list[float | None]:
    """Return what a reward gave as `count` floats or Nones, or raise `CodeFault`."""
    scores = scores.tolist() if hasattr(scores, "tolist") else scores
    if not isinstance(scores, list | tuple):
        raise CodeFault(f"returned {scores!r:.40} instead of a list of scores")
    if len(scores) != count:
        raise CodeFault(f"returned {len(scores)} scores for {count} completions")
    for score in scores:
        if score is not None and not (hasattr(score, "__float__") and math.isfinite(score)):
            raise CodeFault(f"returned {score!r:.40}, which is neither a finite number nor None")
    return [None if score is None else float(score) for score in scores]


def _named_parameters(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [
        parameter.name
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise `_Hung` in the block after `seconds`.

    Verifiers set their own limits with SIGALRM, which needs the main thread. So the block stays on this thread, and a
    timer interrupts it with SIGUSR1.
    """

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
