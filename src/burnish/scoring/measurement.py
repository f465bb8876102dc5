"""What an evaluation found of a model, row by row, so that two models can be compared on the same rows."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from burnish.data.records import Record
from burnish.storage import digest, read_json, read_lines, write_lines, write_text

SCORES, ANSWERS = "scores.json", "answers.jsonl"
BENCHMARKS = "benchmarks"  # stands beside the splits
Figure = dict[str, Any]  # mean, low, high and n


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

    def figure(self) -> Figure:
        from burnish.scoring.intervals import estimate

        return estimate(self.values, self.prompts, self.is_cost)

    def by_row(self) -> dict[str, float]:
        values = defaultdict(list)
        for row, value in zip(self.rows, self.values, strict=True):
            values[row].append(value)
        return {row: fmean(many) for row, many in values.items()}

    def minus(self, other: "Series") -> Figure | None:
        """The paired difference, on the rows that both have."""
        from burnish.scoring.intervals import paired

        ours, theirs, prompts = self.by_row(), other.by_row(), dict(zip(self.rows, self.prompts, strict=True))
        if not (rows := [row for row in ours if row in theirs]):
            return None
        return paired(
            [ours[row] for row in rows], [theirs[row] for row in rows], [prompts[row] for row in rows], self.is_cost
        )


@dataclass
class Measurement:
    scores: dict[str, dict[str, Series]] = field(default_factory=dict)  # by split, then by metric
    answers: list[dict[str, Any]] = field(default_factory=list)
    groups: dict[str, dict[str, str]] = field(default_factory=dict)  # for each column under `by`, each row's value

    def series(self, split: str, metric: str, is_cost: bool = False) -> Series:
        return self.scores.setdefault(split, {}).setdefault(metric, Series(is_cost=is_cost))

    def figures(self) -> dict[str, dict[str, Figure]]:
        return {split: {name: one.figure() for name, one in found.items()} for split, found in self.scores.items()}

    def on(self, split: str) -> dict[str, Series]:
        """A split's metrics, and the benchmarks."""
        return self.scores.get(split, {}) | self.scores.get(BENCHMARKS, {})

    def only(self, split: str) -> "Measurement":
        scores = {name: found for name, found in self.scores.items() if name in (split, BENCHMARKS)}
        return Measurement(scores, [answer for answer in self.answers if answer["split"] == split])

    def breakdown(self, split: str, column: str) -> dict[str, dict[str, Figure]]:
        """By the column's value, then by metric."""
        found: dict[str, dict[str, Figure]] = defaultdict(dict)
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


def write_measurements(folder: Path, models: Mapping[str, Measurement]) -> None:
    write_lines(folder / ANSWERS, (answer | {"model": name} for name, one in models.items() for answer in one.answers))
    scores = {name: asdict(Measurement(one.scores, [], one.groups)) for name, one in models.items()}
    write_text(folder / SCORES, json.dumps({"format": 1, "models": scores}, allow_nan=False) + "\n")


def read_measurements(scores: Path, answers: Path) -> dict[str, Measurement]:
    models = {name: Measurement.from_data(data) for name, data in read_json(scores)["models"].items()}
    for answer in read_lines(answers):
        models[answer["model"]].answers.append(answer)
    return models
