"""Put two models' completions of the same prompts side by side."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from burnish.data.records import images_of, questions
from burnish.metrics.measurement import Measurement


@dataclass(frozen=True)
class SideBySide:
    """One row, with the completions and the score of the model before and of the model after."""

    prompt: str  # the last user message
    solution: str | None
    answers: tuple[list[str], list[str]]
    scores: tuple[float | None, float | None]
    gain: float  # below 0 for a regression, and 0 if either side has no score
    images: Sequence[str] = ()  # their names


def side_by_side(before: Measurement, after: Measurement, split: str, metric: str) -> list[SideBySide]:
    """Return the rows whose completions differ: regressions, then gains, each with the largest first, then ties."""
    old_series = before.scores.get(split, {}).get(metric)
    new_series = after.scores.get(split, {}).get(metric)
    old_scores = old_series.by_row() if old_series else {}
    new_scores = new_series.by_row() if new_series else {}
    sign = -1 if old_series and old_series.is_cost else 1
    old_lines = _lines_by_row(before, split)

    changed = []
    for row, lines in _lines_by_row(after, split).items():
        if row not in old_lines:
            continue
        old_texts = list(map(_text_of, old_lines[row]))
        new_texts = list(map(_text_of, lines))
        if old_texts == new_texts:
            continue
        old_score, new_score = old_scores.get(row), new_scores.get(row)
        gain = 0.0 if old_score is None or new_score is None else sign * (new_score - old_score)
        prompt = questions({"prompt": lines[0]["prompt"]})[-1]
        solution = lines[0]["columns"].get("solution")
        images = images_of({"prompt": lines[0]["prompt"]})
        changed.append(SideBySide(prompt, solution, (old_texts, new_texts), (old_score, new_score), gain, images))
    return sorted(changed, key=lambda pair: (pair.gain == 0, pair.gain > 0, -abs(pair.gain)))


def _text_of(line: dict[str, Any]) -> str:
    """Return a completion or, for an episode, a line for each turn and each tool call."""
    if "episode" not in line:
        return line["answer"]
    lines = []
    for turn in line["episode"]["messages"]:
        if turn["content"].strip():
            lines.append(f"{turn.get('name') or turn['role']}: {turn['content'].strip()}")
        for call in turn.get("tool_calls", ()):
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            lines.append(f"assistant calls {call['function']['name']} {arguments}")
    return "\n".join([*lines, *filter(None, [line["episode"]["fault"]])])


def _lines_by_row(measurement: Measurement, split: str) -> dict[str, list[dict[str, Any]]]:
    """Return a split's lines of answers.jsonl, by row id."""
    rows = defaultdict(list)
    for line in measurement.answers:
        if line["split"] == split:
            rows[line["row"]].append(line)
    return rows
