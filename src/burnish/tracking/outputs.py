"""What MLflow shows of a stage's outputs."""

import json
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from burnish.storage import read_json, read_lines
from burnish.tracking.journal import Journal

_SAMPLE_ANSWERS = 200


def record_datasets(journal: Journal, datasets: Mapping[str, tuple[str, str]]) -> None:
    """Each dataset's path and digest, by name."""
    for name, (path, digest) in datasets.items():
        journal.write("dataset", name=name, path=path, digest=digest[:32])


def record_outputs(journal: Journal, folder: Path) -> None:
    journal.metrics(read_json(folder / "metrics.json"))
    card = (folder / "README.md").read_text(encoding="utf-8")
    journal.write("text", name="README.md", text=card)
    journal.write("tags", tags={"mlflow.note.content": card})
    journal.write("text", name="manifest.json", text=(folder / "manifest.json").read_text(encoding="utf-8"))
    if (answers := folder / "answers.jsonl").exists():
        every = 1 + sum(1 for _ in read_lines(answers)) // _SAMPLE_ANSWERS
        rows = [_sample(row) for row in islice(read_lines(answers), 0, None, every)]
        journal.write("table", name="answers.json", columns={name: [row[name] for row in rows] for name in rows[0]})


def record_curves(journal: Journal, folder: Path) -> None:
    """For a stage that came from the cache. One that runs logs each step as it goes."""
    if (folder / "curves.json").exists():
        for point in read_json(folder / "curves.json"):
            journal.metrics({name: value for name, value in point.items() if name != "step"}, point["step"])


def _sample(row: dict[str, Any]) -> dict[str, Any]:
    texts = {"prompt": row["prompt"][-1]["content"], "scores": json.dumps(row["scores"])}
    return row | texts | {"columns": json.dumps(row["columns"], ensure_ascii=False)}
