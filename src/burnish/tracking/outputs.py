"""What MLflow shows of a stage's outputs."""

import json
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from burnish.metrics.measurement import SCORES
from burnish.system.markdown import without_front_matter
from burnish.system.storage import read_json, read_lines
from burnish.tracking.journal import Journal

_SAMPLE_ANSWERS = 200


def record_datasets(journal: Journal, datasets: Mapping[str, tuple[str, str]]) -> None:
    """Each dataset's path and digest, by name."""
    for name, (path, digest) in datasets.items():
        journal.write("dataset", name=name, path=path, digest=digest[:32])


def record_outputs(journal: Journal, folder: Path) -> None:
    journal.metrics(metrics := read_json(folder / "metrics.json"))
    if (folder / SCORES).exists() and "promoted" not in metrics and {len(models) for models in metrics.values()} == {1}:
        # Also without the model's name, so that the runs of several models line up.
        means = {
            split: {name: one["mean"] for found in models.values() for name, one in found.items()}
            for split, models in metrics.items()
        }
        journal.metrics(means)
    card = (folder / "README.md").read_text(encoding="utf-8")
    record_card(journal, card)
    journal.text("manifest.json", (folder / "manifest.json").read_text(encoding="utf-8"))
    if (answers := folder / "answers.jsonl").exists() and answers.stat().st_size:
        every = 1 + sum(1 for _ in read_lines(answers)) // _SAMPLE_ANSWERS
        rows = [_sample(row) for row in islice(read_lines(answers), 0, None, every)]
        journal.write("table", name="answers.json", columns={name: [row[name] for row in rows] for name in rows[0]})


def record_card(journal: Journal, card: str) -> None:
    journal.text("README.md", card)
    journal.write("tags", tags={"mlflow.note.content": without_front_matter(card)})


def record_curves(journal: Journal, folder: Path) -> None:
    """For a stage that came from the cache. One that runs logs each step as it goes."""
    if (folder / "curves.json").exists():
        for point in read_json(folder / "curves.json"):
            journal.metrics({name: value for name, value in point.items() if name != "step"}, point["step"])


def _sample(row: dict[str, Any]) -> dict[str, Any]:
    texts = {"prompt": row["prompt"][-1]["content"], "scores": json.dumps(row["scores"])}
    shown = {name: value for name, value in row.items() if name not in ("token_ids", "tools", "row")}
    return shown | texts | {"columns": json.dumps(row["columns"], ensure_ascii=False)}
