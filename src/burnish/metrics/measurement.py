"""What an evaluation found of a model, row by row, so that two models can be compared on the same rows."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from math import comb
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from burnish.data.hashing import stable_hash
from burnish.data.records import Record
from burnish.system.storage import digest, read_json, read_lines, write_lines, write_text

SCORES, ANSWERS = "scores.json", "answers.jsonl"
BENCHMARKS = "benchmarks"  # stands beside the splits
MetricSummary = dict[str, Any]  # mean, low, high and n


def row_id(row: Record) -> str:
    return digest(row)[:16]


@dataclass
class Series:
    """One metric's values. A row with several answers comes several times."""

    rows: list[str] = field(default_factory=list)
    prompts: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    is_cost: bool = False  # lower is better

    def add(self, row: str, prompt: int, value: float) -> None:
        self.rows.append(row)
        self.prompts.append(prompt)
        self.values.append(float(value))

    def at(self, indices: Collection[int]) -> "Series":
        rows, prompts, values = self.rows, self.prompts, self.values
        return Series(
            [rows[i] for i in indices], [prompts[i] for i in indices], [values[i] for i in indices], self.is_cost
        )

    def figure(self) -> MetricSummary:
        from burnish.metrics.intervals import estimate

        return estimate(self.values, self.prompts, self.is_cost)

    def by_row(self) -> dict[str, float]:
        values = defaultdict(list)
        for row, value in zip(self.rows, self.values, strict=True):
            values[row].append(value)
        return {row: fmean(many) for row, many in values.items()}

    def minus(self, other: "Series") -> MetricSummary | None:
        """The paired difference, on the rows that both have."""
        from burnish.metrics.intervals import paired

        ours, theirs, prompts = self.by_row(), other.by_row(), dict(zip(self.rows, self.prompts, strict=True))
        if not (rows := [row for row in ours if row in theirs]):
            return None
        return paired(
            [ours[row] for row in rows], [theirs[row] for row in rows], [prompts[row] for row in rows], self.is_cost
        )


@dataclass
class GateSeries(Series):
    """A metric as the gate sees it. An unscored answer counts against its model, or giving none would pay."""

    unscored: list[str] = field(default_factory=list)  # the row of each such answer

    def worst_mean(self, rival: Series | None, is_high_bad: bool) -> float:
        """Return the mean with each unscored answer at the bad end of the scale."""
        return fmean(_filled(self, rival or Series(), is_high_bad, needs_rivals_rows=True).values)

    def minus(self, other: Series) -> MetricSummary | None:
        """Return the paired difference on the rival's rows, with either side's unscored answers at the worst score."""
        ours = _filled(self, other, self.is_cost, needs_rivals_rows=True)
        return ours.minus(_filled(other, self, self.is_cost, needs_rivals_rows=False))


def _filled(series: Series, rival: Series, is_high_bad: bool, needs_rivals_rows: bool) -> Series:
    """Return a copy in which what is missing has the worst score: 0 or 1, unless either side has a worse one."""
    seen = [*series.values, *rival.values]
    worst = max(1, *seen) if is_high_bad else min(0, *seen)
    prompts = dict(zip(rival.rows + series.rows, rival.prompts + series.prompts, strict=True))
    missing = list(series.unscored) if isinstance(series, GateSeries) else []
    if needs_rivals_rows:  # such as those that are too long for this model
        answered = {*series.rows, *missing}
        missing += [row for row in rival.rows if row not in answered]
    filled = series.at(range(len(series.rows)))
    for row in missing:
        filled.add(row, _prompt_of(row, prompts), worst)
    return filled


def _prompt_of(row: str, prompts: Mapping[str, int]) -> int:
    """An answer's line does not hold its prompt's key, so a row that nobody scored is a cluster of its own."""
    return prompts[row] if row in prompts else stable_hash(row.encode())


def pass_at(k: int, failed: Sequence[bool]) -> float:
    """Return the chance that one of `k` answers passes, estimated without bias."""
    return 1 - comb(sum(failed), k) / comb(len(failed), k)


@dataclass
class Measurement:
    scores: dict[str, dict[str, Series]] = field(default_factory=dict)  # by split, then by metric
    answers: list[dict[str, Any]] = field(default_factory=list)
    groups: dict[str, dict[str, str]] = field(default_factory=dict)  # for each column under `by`, each row's value

    def series(self, split: str, metric: str, is_cost: bool = False) -> Series:
        return self.scores.setdefault(split, {}).setdefault(metric, Series(is_cost=is_cost))

    def figures(self) -> dict[str, dict[str, MetricSummary]]:
        return {split: {name: one.figure() for name, one in found.items()} for split, found in self.scores.items()}

    def on(self, split: str) -> dict[str, GateSeries]:
        """Return a split's metrics and the benchmarks, for the gate."""
        own = self.scores.get(split, {})
        answers = [answer for answer in self.answers if answer["split"] == split]
        found = {}
        for name, one in (own | self.scores.get(BENCHMARKS, {})).items():
            unscored = [answer["row"] for answer in answers if answer["scores"].get(name, 0) is None]
            found[name] = GateSeries(one.rows, one.prompts, one.values, one.is_cost, unscored)
        # The evaluation takes pass@k from the scored answers of the first reward, which is listed first.
        for name in (name for name in own if re.fullmatch(r"pass@\d+", name)):
            if (reward := found[next(iter(own))]).unscored:
                found[name] = _passes(int(name.removeprefix("pass@")), reward)
        return found

    def only(self, split: str) -> "Measurement":
        scores = {name: found for name, found in self.scores.items() if name in (split, BENCHMARKS)}
        return Measurement(scores, [answer for answer in self.answers if answer["split"] == split])

    def breakdown(self, split: str, column: str) -> dict[str, dict[str, MetricSummary]]:
        """By the column's value, then by metric."""
        found: dict[str, dict[str, MetricSummary]] = defaultdict(dict)
        for metric, series in self.scores.get(split, {}).items():
            indices = defaultdict(list)
            for index, row in enumerate(series.rows):
                indices[self.groups[column][row]].append(index)
            for value, chosen in indices.items():
                found[value][metric] = series.at(chosen).figure()
        return dict(sorted(found.items()))

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        scores = {
            split: {name: Series(**one) for name, one in found.items()} for split, found in data["scores"].items()
        }
        return cls(scores, data["answers"], data["groups"])


def _passes(k: int, reward: GateSeries) -> GateSeries:
    """Return pass@k with each unscored answer as a failure."""
    filled = _filled(reward, Series(), is_high_bad=False, needs_rivals_rows=False)
    failed, found = defaultdict(list), GateSeries()
    for row, prompt, value in zip(filled.rows, filled.prompts, filled.values, strict=True):
        failed[row, prompt].append(value < 1)
    for (row, prompt), answers in failed.items():
        if len(answers) >= k:  # a row that is left out of the comparison keeps only its unscored answers
            found.add(row, prompt, pass_at(k, answers))
    return found


def write_measurements(folder: Path, models: Mapping[str, Measurement]) -> None:
    write_lines(folder / ANSWERS, (answer | {"model": name} for name, one in models.items() for answer in one.answers))
    scores = {name: asdict(Measurement(one.scores, [], one.groups)) for name, one in models.items()}
    write_text(folder / SCORES, json.dumps({"format": 1, "models": scores}, allow_nan=False) + "\n")


def read_measurements(scores: Path, answers: Path) -> dict[str, Measurement]:
    models = {name: Measurement.from_data(data) for name, data in read_json(scores)["models"].items()}
    for answer in read_lines(answers):
        models[answer["model"]].answers.append(answer)
    return models
