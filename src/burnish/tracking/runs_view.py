"""Save a view of an experiment in MLflow: its pipeline runs, with the main metric and the settings that differ."""

import json
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.tracking.links import RUNS_VIEW, remember_experiment
from burnish.tracking.store import experiment_id
from burnish.tracking.tags import CHANGED, STAGE

if TYPE_CHECKING:
    from mlflow import MlflowClient

# Without this tag, MLflow's UI opens an experiment on its traces.
_KIND = "mlflow.experimentKind"
# The UI keeps each shared view in a tag. tests/views/test_browser.py checks that it still reads this form.
_VIEW = f"mlflow.sharedViewState.{RUNS_VIEW}"
_PIPELINE_RUNS = f"tags.`{STAGE}` IS NULL"
_RUNS_READ = 20
_MOST_SETTINGS = 5


def save_runs_view(client: "MlflowClient", experiment: str, stores: Path) -> None:
    """Choose the columns from the experiment's latest runs, and save the view that `links.runs_link` opens."""
    its_id = experiment_id(client, experiment, stores)
    runs = client.search_runs([its_id], _PIPELINE_RUNS, max_results=_RUNS_READ, order_by=["start_time DESC"])
    columns = [f"metrics.`{name}`" for name in _main_metrics(runs)]
    columns += [f"params.`{name}`" for name in (CHANGED, *_differing_settings(runs))]
    view = {"searchFilter": _PIPELINE_RUNS, "selectedColumns": columns}
    client.set_experiment_tag(its_id, _VIEW, json.dumps(view))
    if _KIND not in client.get_experiment(its_id).tags:
        client.set_experiment_tag(its_id, _KIND, "custom_model_development")
    remember_experiment(stores, experiment, its_id)


def _main_metrics(runs: list[Any]) -> list[str]:
    """Return the names of the main metric on each split or, if nothing was evaluated, of the validation losses."""
    names = list(dict.fromkeys(name for run in runs for name in run.data.metrics))
    main = [name for name in names if name.startswith("candidate/")]
    losses = [name for name in names if name.endswith("/validation/loss") and not name.startswith("curves/")]
    return (main or losses)[:4]


def _differing_settings(runs: list[Any]) -> list[str]:
    """Return the params whose values differ between the runs, those that changed last first."""
    params = [run.data.params for run in runs if run.data.params]
    names = [
        name
        for newer, older in pairwise(params)
        for name in sorted(newer)
        if newer[name] != older.get(name, newer[name])
    ]
    settings = [name for name in dict.fromkeys(names) if name != CHANGED and not name.startswith("file.")]
    return settings[:_MOST_SETTINGS]
