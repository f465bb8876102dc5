"""Write the few numbers that DVC shows as a recipe's metrics: each model's mean of the main metric, by split."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from burnish.system.storage import read_json, write_json


def write_summary(out: Path, evaluations: Sequence[Path], metrics: Sequence[str]) -> None:
    """Write {MODEL: {SPLIT: {METRIC: MEAN}}} from the evaluations' metrics.json files, with the last model first.

    Of an evaluation that has none of `metrics`, the first metric is kept. With several evaluations, each one's name
    comes in front.
    """
    summaries = {file.parent.name: _means(read_json(file), metrics) for file in evaluations}
    write_json(out, summaries if len(summaries) > 1 else next(iter(summaries.values())))


def _means(by_split: dict[str, Any], metrics: Sequence[str]) -> dict[str, Any]:
    means: dict[str, Any] = {}
    for split, models in by_split.items():
        for model, scores in reversed(models.items()):
            names = [name for name in metrics if name in scores] or list(scores)[:1]
            means.setdefault(model, {})[split] = {name: scores[name]["mean"] for name in names}
    return means
