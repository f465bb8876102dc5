"""Two models' answers to the same prompts, side by side."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from burnish.data.records import questions
from burnish.metrics.measurement import Measurement


@dataclass(frozen=True)
class SideBySide:
    prompt: str
    solution: str | None
    answers: tuple[list[str], list[str]]
    scores: tuple[float | None, float | None]
    gain: float  # below 0 for a regression


def side_by_side(before: Measurement, after: Measurement, split: str, metric: str) -> list[SideBySide]:
    """The rows whose answers differ: regressions first, the worst of them on top; then gains; then the rest."""
    series = [side.scores.get(split, {}).get(metric) for side in (before, after)]
    old_scores, new_scores = (one.by_row() if one else {} for one in series)
    sign = -1 if series[0] and series[0].is_cost else 1
    old, new, found = _by_row(before, split), _by_row(after, split), []
    for row in (row for row in new if row in old):
        texts = [one["answer"] for one in old[row]], [one["answer"] for one in new[row]]
        if texts[0] != texts[1]:
            a, b, first = old_scores.get(row), new_scores.get(row), new[row][0]
            gain = 0.0 if a is None or b is None else sign * (b - a)
            prompt = questions({"prompt": first["prompt"]})[-1]
            found.append(SideBySide(prompt, first["columns"].get("solution"), texts, (a, b), gain))
    return sorted(found, key=lambda one: (one.gain == 0, one.gain > 0, -abs(one.gain)))


def _by_row(measurement: Measurement, split: str) -> dict[str, list[dict[str, Any]]]:
    rows = defaultdict(list)
    for answer in (answer for answer in measurement.answers if answer["split"] == split):
        rows[answer["row"]].append(answer)
    return rows
