"""Log a job's outputs to its MLflow run: metrics, card, manifest, training curves and sample completions."""

import json
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from burnish.core.settings import FROM_RECIPE, EffectiveSettings
from burnish.metrics.measurement import SCORES
from burnish.system.markdown import without_front_matter
from burnish.system.storage import read_json, read_lines
from burnish.tracking.journal import Journal, as_params
from burnish.tracking.tags import DESCRIPTION

_SAMPLE_COMPLETIONS = 200  # at most this many go into MLflow's table
_TRACED_EPISODES = 25


def record_datasets(journal: Journal, datasets: Mapping[str, tuple[str, str]]) -> None:
    """Log a run's input datasets. `datasets` maps each name to a path and a hash."""
    for name, (path, digest) in datasets.items():
        journal.write("dataset", name=name, path=path, digest=digest[:32])


def record_outputs(journal: Journal, folder: Path) -> None:
    """Log the metrics, the card, the manifest and an even sample of the completions in a job's output `folder`."""
    metrics = read_json(folder / "metrics.json")
    # The kept step's validation score belongs to that step of its curve, and not to step 0.
    on_curve = at_step_zero(metrics)
    journal.metrics({name: value for name, value in metrics.items() if name not in on_curve})
    is_evaluation = (folder / SCORES).exists() and "promoted" not in metrics
    if is_evaluation and {len(models) for models in metrics.values()} == {1}:
        # Log one model's metrics without its name too, so that the runs of several models line up in MLflow.
        means = {}
        for split, models in metrics.items():
            (scores,) = models.values()
            means[split] = {name: score["mean"] for name, score in scores.items()}
        journal.metrics(means)
    card = (folder / "README.md").read_text(encoding="utf-8")
    record_card(journal, card)
    manifest = (folder / "manifest.json").read_text(encoding="utf-8")
    journal.text("manifest.json", manifest)
    record_defaults(journal, json.loads(manifest).get("facts", {}).get("settings", {}))
    completions = folder / "answers.jsonl"
    if completions.exists() and completions.stat().st_size:
        stride = 1 + sum(1 for _ in read_lines(completions)) // _SAMPLE_COMPLETIONS
        rows = [_table_row(row) for row in islice(read_lines(completions), 0, None, stride)]
        names = [name for name in rows[0] if all(name in row for row in rows)]
        journal.write("table", name="answers.json", columns={name: [row[name] for row in rows] for name in names})
        episodes = (row for row in islice(read_lines(completions), 0, None, stride) if "episode" in row)
        # An evaluation's own job has the episodes of the jobs that measured each model.
        if len({row.get("model") for row in rows}) == 1:
            for row in islice(episodes, _TRACED_EPISODES):
                journal.write("trace", prompt=row["prompt"], scores=row["scores"], **row["episode"])


def record_defaults(journal: Journal, settings: EffectiveSettings) -> None:
    """Log the effective settings that the recipe left out as params, each with a tag that says where it comes from."""
    defaults = {name: setting for name, setting in settings.items() if setting["source"] != FROM_RECIPE}
    if defaults:
        journal.write("params", params=as_params({name: setting["value"] for name, setting in defaults.items()}))
        journal.write("tags", tags={f"source.{name}": setting["source"] for name, setting in defaults.items()})


def record_card(journal: Journal, card: str) -> None:
    """Log a card as the run's README.md, and as the description that MLflow shows on the run's page."""
    journal.text("README.md", card)
    journal.write("tags", tags={DESCRIPTION: without_front_matter(card)})


def at_step_zero(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the input model's validation score from a stage's metrics, under the name of its curve."""
    return {name.replace("initial_", ""): metrics[name] for name in metrics if name.startswith("validation/initial_")}


def record_curves(journal: Journal, folder: Path) -> None:
    """Log the training curves of a job that was restored or reused. A job that runs logs each step as it goes."""
    if (folder / "curves.json").exists():
        journal.metrics(at_step_zero(read_json(folder / "metrics.json")))
        for point in read_json(folder / "curves.json"):
            journal.metrics({name: value for name, value in point.items() if name != "step"}, point["step"])


def _table_row(row: dict[str, Any]) -> dict[str, Any]:
    texts = {"prompt": row["prompt"][-1]["content"], "scores": json.dumps(row["scores"])}
    shown = {
        name: value
        for name, value in row.items()
        if name not in ("token_ids", "tools", "row", "probabilities", "episode")
    }
    return shown | texts | {"columns": json.dumps(row["columns"], ensure_ascii=False)}
