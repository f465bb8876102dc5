"""Apply all of a stage's rewards to rollouts, and sum them by weight."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from burnish.core.reporter import Reporter
from burnish.core.world import World
from burnish.data.records import Record
from burnish.errors import UserError, suggest
from burnish.scoring.functions import FunctionReward, Rollout, columns_of
from burnish.scoring.settings import Reward

__all__ = ["Score", "Scorer"]

_REASONS_SHOWN = 8


class RewardFunction(Protocol):
    """A loaded reward, either a function or a model. It returns a score or None for each rollout."""

    timeouts: int

    def __call__(self, rollouts: Sequence[Rollout], extras: dict[str, Any]) -> list[float | None]: ...


class Score(NamedTuple):
    """One rollout's scores.

    `parts` has the score of each reward that applies to the row. `total` is their weighted sum, or None if one of them
    gave None or none applies.
    """

    total: float | None
    parts: dict[str, float | None]


def check_references(rewards: Sequence[Reward], rows: Sequence[Record]) -> None:
    """Raise if a rubric's `reference` names no column of the rows."""
    columns = columns_of(rows)
    for reward in rewards:
        if reward.reference and reward.reference not in columns:
            raise UserError(
                f"The reward {reward.metric} has `reference: {reward.reference}`, which the data lacks."
                f"{suggest(reward.reference, columns)}"
            )


class Scorer:
    """A stage's rewards, loaded and checked against the rows that they will score.

    `reward_model` loads a reward model by its name, and `load_grader` loads a classifier or a rubric's judge.
    """

    def __init__(
        self,
        rewards: Sequence[Reward],
        rows: Sequence[Record],
        root: Path,
        timeout: float,
        reward_model: Callable[[str], RewardFunction],
        world: World | None = None,
        load_grader: Callable[[Reward], RewardFunction] | None = None,
    ) -> None:
        self._world = world or World()
        self.rewards = rewards
        self._rows = rows
        self._root = root
        self._timeout = timeout
        columns = columns_of(rows)
        for reward in rewards:
            unknown = [column for column in reward.when if column not in columns]
            if unknown:
                raise UserError(
                    f"The reward {reward.metric} has `when` on the column `{unknown[0]}`, which the data lacks."
                    f"{suggest(unknown[0], columns)}"
                )
            if not any(applies(reward, row) for row in rows):
                raise UserError(f"The reward {reward.metric} applies to no row: none has {reward.when}.")
        self._functions: list[Any] = []  # each a `RewardFunction`, or None for `all_of`
        for reward in rewards:
            if reward.all_of:
                self._functions.append(None)
            elif reward.probability_of or reward.rubric:
                assert load_grader is not None, "this scorer cannot load classifiers or judges"
                self._functions.append(load_grader(reward))
            elif reward.model:
                self._functions.append(reward_model(reward.model))
            else:
                self._functions.append(FunctionReward(reward, root, columns, timeout))
        self._unscored: Counter[str] = Counter()
        # For each rubric that has labelled rows, its agreement with them: a mean with its interval.
        self.agreement: dict[str, dict[str, Any]] = {}
        self._logged: defaultdict[str, list[float]] = defaultdict(list)
        # The arguments that TRL gives a reward besides the data. A trainer replaces them with its own.
        self.extras: dict[str, Any] = {
            "trainer_state": None,
            "log_metric": lambda name, value: self._logged[name].append(value),
            "log_extra": lambda _column, _values: None,
        }

    def on_rows(self, rows: Sequence[Record]) -> "Scorer":
        """Return a scorer that also covers `rows`. It has counts of its own, and shares the loaded reward models."""
        loaded = list(zip(self.rewards, self._functions, strict=True))
        models = {reward.model: function for reward, function in loaded if not reward.probability_of}
        by_metric = {reward.metric: function for reward, function in loaded}
        return Scorer(
            self.rewards,
            [*self._rows, *rows],
            self._root,
            self._timeout,
            models.__getitem__,
            self._world,
            lambda reward: by_metric[reward.metric],
        )

    def self_test(self, tokens: Callable[[str], list[int]]) -> None:
        """Check that each reward function scores the rows' solutions above junk. `tokens` tokenises a text."""
        for reward, function in zip(self.rewards, self._functions, strict=True):
            if isinstance(function, FunctionReward) and self._world.is_main_process:
                function.self_test([row for row in self._rows if applies(reward, row)], tokens, self.extras)
        self._logged.clear()

    def __call__(self, rollouts: Sequence[Rollout]) -> list[Score]:
        """Return each rollout's score. Every rank makes this call with the same rollouts."""
        parts: list[dict[str, float | None]] = [{} for _ in rollouts]
        for reward, function in zip(self.rewards, self._functions, strict=True):
            indices = [index for index, rollout in enumerate(rollouts) if applies(reward, rollout.row)]
            for index in indices:
                parts[index][reward.metric] = None
            indices = [index for index in indices if not (rollouts[index].refusal or rollouts[index].fault)]
            if reward.all_of:
                for index in indices:
                    parts[index][reward.metric] = _all_hold(reward.all_of, parts[index])
            elif indices:
                score_all = partial(function, [rollouts[index] for index in indices], self.extras)
                # A model divides the work among the ranks itself. A function may compare the completions or have
                # side effects, so only the main process calls it, once, with all of them.
                scores = score_all() if reward.model else self._world.broadcast(score_all)
                for index, score in zip(indices, scores, strict=True):
                    parts[index][reward.metric] = score
                self._unscored[f"{reward.metric} gave no score"] += scores.count(None)
        self._unscored.update(
            f"their tools' process was lost. {one.fault[:300].rstrip('.')}" for one in rollouts if one.fault
        )
        self._unscored["no reward applies to their row"] += parts.count({})
        return [Score(self._total(scores), scores) for scores in parts]

    @property
    def timeouts(self) -> int:
        """How many completions have scored 0 because a verifier ran out of time."""
        return sum(function.timeouts for function in self._functions if function)

    def report(self, reporter: Reporter) -> dict[str, float]:
        """Note what went unscored or timed out. Return those counts, and the means of what the rewards logged."""
        for reason, count in self._unscored.most_common(_REASONS_SHOWN):
            if count:
                reporter.note(f"{count} completions are unscored, since {reason}.")
        if timeouts := self.timeouts:
            reporter.note(f"{timeouts} completions scored 0, since a verifier reached its time limit on them.")
        logged = {name: fmean(values) for name, values in self._logged.items()}
        logged |= {f"{name}/agreement": summary["mean"] for name, summary in self.agreement.items()}
        return {**logged, "unscored": self._unscored.total(), "verifier_timeouts": timeouts}

    def _total(self, parts: dict[str, float | None]) -> float | None:
        if not parts or None in parts.values():
            return None
        return sum(reward.weight * (parts.get(reward.metric) or 0.0) for reward in self.rewards)


def _all_hold(least: dict[str, float], scores: dict[str, float | None]) -> float | None:
    """Return 1 if each named score reaches its least. A reward that does not apply to the row sets no constraint."""
    named = [(scores[name], bound) for name, bound in least.items() if name in scores]
    if any(score is None for score, _ in named):
        return None
    return float(all(score is not None and score >= bound for score, bound in named))


def applies(reward: Reward, row: Record) -> bool:
    """Return whether the row meets the reward's `when`. Values are compared as text, since CSV cells are text."""
    for column, wanted in reward.when.items():
        allowed = wanted if isinstance(wanted, list) else [wanted]
        if str(row.get(column)) not in map(str, allowed):
            return False
    return True
