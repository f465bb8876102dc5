"""All of a stage's rewards, applied to answers."""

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


class RewardFunction(Protocol):
    timeouts: int

    def __call__(self, rollouts: Sequence[Rollout], extras: dict[str, Any]) -> list[float | None]: ...


class Score(NamedTuple):
    """`parts` has each reward that applies to the row. `total` is None if one gave None, or none applies."""

    total: float | None
    parts: dict[str, float | None]


class Scorer:
    def __init__(
        self,
        rewards: Sequence[Reward],
        rows: Sequence[Record],
        root: Path,
        timeout: float,
        reward_model: Callable[[str], RewardFunction],
        world: World | None = None,
    ) -> None:
        self._world = world or World()
        self.rewards, self._rows, self._setting = rewards, rows, (root, timeout)
        columns = columns_of(rows)
        for reward in rewards:
            for column in reward.when.keys() - set(columns):
                raise UserError(
                    f"The reward {reward.metric} has `when` on the column `{column}`, which the data lacks."
                    f"{suggest(column, columns)}"
                )
            if not any(applies(reward, row) for row in rows):
                raise UserError(f"The reward {reward.metric} applies to no row: none has {reward.when}.")
        self._judges: list[RewardFunction] = [
            reward_model(reward.model) if reward.model else FunctionReward(reward, root, columns, timeout)
            for reward in rewards
        ]
        self._unscored: Counter[str] = Counter()
        self._logged: defaultdict[str, list[float]] = defaultdict(list)
        # What TRL gives a reward besides the data. A trainer puts its own in.
        self.extras: dict[str, Any] = {
            "trainer_state": None,
            "log_metric": lambda name, value: self._logged[name].append(value),
            "log_extra": lambda _column, _values: None,
        }

    def on_rows(self, rows: Sequence[Record]) -> "Scorer":
        """One with counts of its own, and the same reward models in memory."""
        models = {reward.model: judge for reward, judge in zip(self.rewards, self._judges, strict=True)}
        return Scorer(self.rewards, [*self._rows, *rows], *self._setting, models.__getitem__, self._world)

    def self_test(self, tokens: Callable[[str], list[int]]) -> None:
        for reward, judge in zip(self.rewards, self._judges, strict=True):
            if isinstance(judge, FunctionReward) and self._world.is_main_process:
                judge.self_test([row for row in self._rows if applies(reward, row)], tokens, self.extras)
        self._logged.clear()

    def __call__(self, rollouts: Sequence[Rollout]) -> list[Score]:
        parts: list[dict[str, float | None]] = [{} for _ in rollouts]
        for reward, judge in zip(self.rewards, self._judges, strict=True):
            chosen = [index for index, rollout in enumerate(rollouts) if applies(reward, rollout.row)]
            if chosen:
                score_all = partial(judge, [rollouts[index] for index in chosen], self.extras)
                # A function may compare the answers or have effects, so it gets them all, once, on any hardware.
                scores = score_all() if reward.model else self._world.broadcast(score_all)
                for index, score in zip(chosen, scores, strict=True):
                    parts[index][reward.metric] = score
                self._unscored[f"{reward.metric} gave no score"] += scores.count(None)
        self._unscored["no reward applies to their row"] += parts.count({})
        return [Score(self._total(scores), scores) for scores in parts]

    @property
    def timeouts(self) -> int:
        return sum(judge.timeouts for judge in self._judges)

    def report(self, reporter: Reporter) -> dict[str, float]:
        """Say what went unscored or timed out, and give the counts with what the rewards logged."""
        for reason, count in (+self._unscored).items():
            reporter.note(f"{count} answers are unscored, since {reason}.")
        if timeouts := self.timeouts:
            reporter.note(f"{timeouts} answers scored 0, since a verifier reached its time limit on them.")
        logged = {name: fmean(values) for name, values in self._logged.items()}
        return {**logged, "unscored": self._unscored.total(), "verifier_timeouts": timeouts}

    def _total(self, parts: dict[str, float | None]) -> float | None:
        if not parts or None in parts.values():
            return None
        return sum(reward.weight * (parts.get(reward.metric) or 0.0) for reward in self.rewards)


def applies(reward: Reward, row: Record) -> bool:
    # As text, since every cell of a CSV file is text.
    return all(
        str(row.get(column)) in map(str, wanted if isinstance(wanted, list) else [wanted])
        for column, wanted in reward.when.items()
    )
