"""A model's scores, kept row by row so that two models can be compared on the same rows."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from math import comb
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from burnish.data.hashing import stable_hash
from burnish.data.records import Record
from burnish.system.storage import digest, read_json, read_lines, write_lines, write_text

SCORES = "scores.json"
ANSWERS = "answers.jsonl"  # the completions, one on each line
BENCHMARKS = "benchmarks"  # takes the place of a split's name for the benchmarks' scores
MetricSummary = dict[str, Any]  # mean, low, high and n


def is_by_class(metric: str) -> bool:
    """Return whether a metric is one class's, such as `recall/billing`. Tables show those apart from the rest."""
    return metric.startswith(("precision/", "recall/"))


def row_id(row: Record) -> str:
    """Return the id by which a dataset's row is matched between two models. It depends only on the row's content."""
    return digest(row)[:16]


@dataclass
class Series:
    """One metric's values, in three lists of equal length. A row with several completions comes several times."""

    rows: list[str] = field(default_factory=list)  # row ids
    prompts: list[int] = field(default_factory=list)  # prompt keys, by which the intervals are clustered
    values: list[float] = field(default_factory=list)
    is_cost: bool = False  # lower is better
    # For a metric that is not a mean over fixed rows: its name in `metrics.statistics`, and what it reads of a row.
    statistic: str | None = field(default=None, kw_only=True)
    outcomes: list[Any] = field(default_factory=list, kw_only=True)

    def add(self, row: str, prompt: int, value: float, outcome: Any = None) -> None:
        """Append one value."""
        if self.statistic:
            self.outcomes.append(outcome)
        self.rows.append(row)
        self.prompts.append(prompt)
        self.values.append(float(value))

    def at(self, indices: Collection[int]) -> "Series":
        """Return a new series of the values at these indices."""
        return Series(
            rows=[self.rows[index] for index in indices],
            prompts=[self.prompts[index] for index in indices],
            values=[self.values[index] for index in indices],
            is_cost=self.is_cost,
            statistic=self.statistic,
            outcomes=[self.outcomes[index] for index in indices] if self.statistic else [],
        )

    def mean(self) -> float:
        """Return the metric's value over all rows."""
        from burnish.metrics import statistics

        return statistics.value(self) if self.statistic else fmean(self.values)

    def summary(self) -> MetricSummary:
        """Return the mean with its 95% interval."""
        from burnish.metrics import statistics  # SciPy is slow to import
        from burnish.metrics.intervals import estimate

        if self.statistic:
            return statistics.summary(self)
        return estimate(self.values, self.prompts, self.is_cost)

    def by_row(self) -> dict[str, float]:
        """Return each row's mean value."""
        values_by_row = defaultdict(list)
        for row, value in zip(self.rows, self.values, strict=True):
            values_by_row[row].append(value)
        return {row: fmean(values) for row, values in values_by_row.items()}

    def minus(self, other: "Series") -> MetricSummary | None:
        """Return the paired difference on the rows that both series have, or None if they have none in common."""
        from burnish.metrics import statistics
        from burnish.metrics.intervals import paired

        if self.statistic == "subset":
            return statistics.difference(self, other)
        if self.statistic:
            return statistics.difference(self._on_rows_of(other), other._on_rows_of(self))
        ours, theirs = self.by_row(), other.by_row()
        rows = [row for row in ours if row in theirs]
        if not rows:
            return None
        prompts = dict(zip(self.rows, self.prompts, strict=True))
        return paired(
            [ours[row] for row in rows], [theirs[row] for row in rows], [prompts[row] for row in rows], self.is_cost
        )

    def _on_rows_of(self, other: "Series") -> "Series":
        rows = set(other.rows)
        return self.at([index for index, row in enumerate(self.rows) if row in rows])


@dataclass
class GateSeries(Series):
    """A metric as the gate sees it, where an unscored completion counts as the worst score.

    Otherwise a model could raise its mean by giving completions that cannot be scored.
    """

    unscored: list[str] = field(default_factory=list)  # the row of each unscored completion

    def worst_mean(self, rival: Series | None, is_high_bad: bool) -> float:
        """Return the mean with each unscored completion at the bad end of the scale."""
        return _filled(self, rival or Series(), is_high_bad, needs_rivals_rows=True).mean()

    def minus(self, other: Series) -> MetricSummary | None:
        """Return the paired difference on the rival's rows, with both sides' unscored completions at their worst."""
        ours = _filled(self, other, self.is_cost, needs_rivals_rows=True)
        theirs = _filled(other, self, self.is_cost, needs_rivals_rows=False)
        return ours.minus(theirs)


def with_unscored_at_worst(contenders: Sequence[GateSeries]) -> list[Series]:
    """Return copies to rank by, in which each unscored completion has the worst score of any contender."""
    everyone = Series()
    for series in contenders:
        everyone.rows += series.rows
        everyone.prompts += series.prompts
        everyone.values += series.values
    return [_filled(series, everyone, series.is_cost, needs_rivals_rows=False) for series in contenders]


def _filled(series: Series, rival: Series, is_high_bad: bool, needs_rivals_rows: bool) -> Series:
    """Return a copy in which what is missing has the worst score: 0 or 1, unless either side has a worse one.

    With `needs_rivals_rows`, a row that only the rival has is missing too, such as one too long for this model.
    """
    if series.statistic:
        return _with_missing_as_wrong(series, rival if needs_rivals_rows else Series())
    seen = [*series.values, *rival.values]
    worst = max(1, *seen) if is_high_bad else min(0, *seen)
    prompts = dict(zip(rival.rows + series.rows, rival.prompts + series.prompts, strict=True))
    missing = list(series.unscored) if isinstance(series, GateSeries) else []
    if needs_rivals_rows:
        attempted = {*series.rows, *missing}
        missing += [row for row in rival.rows if row not in attempted]
    filled = series.at(range(len(series.rows)))
    for row in missing:
        filled.add(row, _prompt_of(row, prompts), worst)
    return filled


def _with_missing_as_wrong(series: Series, rival: Series) -> Series:
    """Return a copy of a statistic in which, for macro-F1, each row that only the rival has is predicted wrongly."""
    filled, attempted = series.at(range(len(series.rows))), set(series.rows)
    if series.statistic == rival.statistic == "macro_f1":
        for row, prompt, (label, _) in zip(rival.rows, rival.prompts, rival.outcomes, strict=True):
            if row not in attempted:
                filled.add(row, prompt, 0, [label, None])
    return filled


def _prompt_of(row: str, prompts: Mapping[str, int]) -> int:
    """Return a row's prompt key. Only scores store that, so a row that has no score is a cluster of its own."""
    return prompts[row] if row in prompts else stable_hash(row.encode())


def pass_at(k: int, failed: Sequence[bool]) -> float:
    """Return the unbiased estimate of the chance that at least one of `k` completions passes."""
    return 1 - comb(sum(failed), k) / comb(len(failed), k)


@dataclass
class Measurement:
    """What an evaluation found for one model: its scores and its completions. The fields' names are stored."""

    scores: dict[str, dict[str, Series]] = field(default_factory=dict)  # by split, then by metric
    answers: list[dict[str, Any]] = field(default_factory=list)  # the lines of answers.jsonl
    groups: dict[str, dict[str, str]] = field(default_factory=dict)  # for each column under `by`, each row's value
    # Further findings for cards and the report. docs/reference/outputs.md lists the keys.
    details: dict[str, Any] = field(default_factory=dict)

    def series(self, split: str, metric: str, is_cost: bool = False) -> Series:
        """Return a metric's series on a split, adding an empty one if there is none yet."""
        return self.scores.setdefault(split, {}).setdefault(metric, Series(is_cost=is_cost))

    def summaries(self) -> dict[str, dict[str, MetricSummary]]:
        """Return each mean with its interval, by split and then by metric."""
        summaries = {}
        for split, metrics in self.scores.items():
            summaries[split] = {metric: series.summary() for metric, series in metrics.items()}
        return summaries

    def for_gate(self, split: str) -> dict[str, GateSeries]:
        """Return a split's metrics and the benchmarks, as the gate sees them."""
        split_metrics = self.scores.get(split, {})
        lines = [line for line in self.answers if line["split"] == split]
        metrics = {}
        for name, series in (split_metrics | self.scores.get(BENCHMARKS, {})).items():
            unscored = [line["row"] for line in lines if line["scores"].get(name, 0) is None]
            metrics[name] = GateSeries(**vars(series), unscored=unscored)
        # The evaluation took pass@k from the first reward's scored completions only, so count the unscored ones now.
        for name in split_metrics:
            if re.fullmatch(r"pass@\d+", name):
                first_reward = metrics[next(iter(split_metrics))]
                if first_reward.unscored:
                    metrics[name] = _pass_at_series(int(name.removeprefix("pass@")), first_reward)
        return metrics

    def only(self, split: str) -> "Measurement":
        """Return a measurement of just this split and the benchmarks."""
        scores = {name: metrics for name, metrics in self.scores.items() if name in (split, BENCHMARKS)}
        return Measurement(scores, [line for line in self.answers if line["split"] == split])

    def breakdown(self, split: str, column: str) -> dict[str, dict[str, MetricSummary]]:
        """Return each metric's summary for each value of a column, by that value and then by metric."""
        summaries: dict[str, dict[str, MetricSummary]] = defaultdict(dict)
        for metric, series in self.scores.get(split, {}).items():
            indices_by_value = defaultdict(list)
            for index, row in enumerate(series.rows):
                indices_by_value[self.groups[column][row]].append(index)
            for value, indices in indices_by_value.items():
                summaries[value][metric] = series.at(indices).summary()
        return dict(sorted(summaries.items()))

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        """Rebuild a measurement from its JSON form."""
        scores = {}
        for split, metrics in data["scores"].items():
            scores[split] = {metric: Series(**fields) for metric, fields in metrics.items()}
        return cls(scores, data["answers"], data["groups"], data.get("details", {}))

    def as_data(self) -> dict[str, Any]:
        """Return the JSON form. It has the fields that the first release lacked only where they are set."""
        newer = ("statistic", "outcomes", "details")
        return asdict(
            self, dict_factory=lambda items: {key: value for key, value in items if value or key not in newer}
        )


def _pass_at_series(k: int, reward: GateSeries) -> GateSeries:
    """Return each row's pass@k, with each unscored completion as a failure."""
    filled = _filled(reward, Series(), is_high_bad=False, needs_rivals_rows=False)
    failures_by_row = defaultdict(list)
    for row, prompt, value in zip(filled.rows, filled.prompts, filled.values, strict=True):
        failures_by_row[row, prompt].append(value < 1)
    passes = GateSeries()
    for (row, prompt), failed in failures_by_row.items():
        passes.add(row, prompt, pass_at(k, failed))
    return passes


def write_measurements(folder: Path, models: Mapping[str, Measurement]) -> None:
    """Write the models' completions to answers.jsonl, and their scores to scores.json."""
    lines = (line | {"model": name} for name, model in models.items() for line in model.answers)
    write_lines(folder / ANSWERS, lines)
    scores = {name: replace(model, answers=[]).as_data() for name, model in models.items()}
    write_text(folder / SCORES, json.dumps({"format": 1, "models": scores}, allow_nan=False) + "\n")


def read_measurements(scores: Path, answers: Path) -> dict[str, Measurement]:
    """Read the two files that `write_measurements` wrote, and return each model's measurement."""
    models = {name: Measurement.from_data(data) for name, data in read_json(scores)["models"].items()}
    for line in read_lines(answers):
        models[line["model"]].answers.append(line)
    return models
