"""Open MLflow runs: a parent run for each run of a pipeline, and a child run for each of its jobs."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from typing import Any

from burnish.core.settings import flatten
from burnish.kinds.stage import Stage
from burnish.recipe.loading import Recipe
from burnish.recipe.spec import Spec
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.repo import git_tags
from burnish.runner.manifest import settings_of
from burnish.system.storage import digest, read_json
from burnish.tracking.history import Run
from burnish.tracking.journal import Journal, Outbox, open_run
from burnish.tracking.outputs import record_curves, record_datasets, record_outputs
from burnish.tracking.tags import CHANGED, STAGE


def recipe_params(recipe: Recipe) -> dict[str, Any]:
    """Return a recipe as MLflow params. Defaults are included, so that two runs have the same names to compare."""
    stages = {name: {"kind": entry.kind, **_with_defaults(entry.stage)} for name, entry in recipe.entries.items()}
    return {"seed": recipe.seed, **flatten({"stages": stages}), **flatten(recipe.document.whole)}


def run_params(run: Run) -> dict[str, str]:
    """Return the params that say what a run changed, and which code and data it read."""
    record = run.record
    hashes = {f"file.{path}": md5[:10] for path, md5 in (record.data | record.code).items()}
    return {CHANGED: record.changed, **hashes}


def _with_defaults(stage: Stage) -> dict[str, Any]:
    settings = flatten(stage.model_dump(mode="json"))
    return {name: value for name, value in settings.items() if isinstance(value, str | int | float) and value != ""}


def restored_uid(parent: str, job: str) -> str:
    """Return the uid of the MLflow run that stands for `job` if the run `parent` restores it from DVC's cache."""
    return digest(parent, job)[:32]


def open_pipeline_run(
    workspace: Workspace,
    recipe: str,
    uid: str,
    params: Mapping[str, Any],
    command: str,
    title: str = "",
    parent: str | None = None,
) -> AbstractContextManager[Journal]:
    """Open the parent run of a pipeline, as a context manager that yields its journal."""
    name = f"{title or recipe} {datetime.now():%Y-%m-%d %H:%M:%S}"
    tags = {"burnish.recipe": recipe, "mlflow.source.name": command, **git_tags(workspace.root)}
    return open_run(Outbox(workspace.stores), uid, recipe, name, parent, params, tags)


@contextmanager
def open_job_run(
    workspace: Workspace, spec: Spec, uid: str, parent: str, hashes: Mapping[str, str | None], label: str = ""
) -> Iterator[Journal]:
    """Open a job's run under `parent`, log its settings and datasets, and yield its journal. `label` is its name."""
    experiment = f"{spec.recipe} smoke" if spec.is_smoke else spec.recipe
    commits = {f"commit.{name}": location.commit for name, location in spec.inputs.items() if location.commit}
    params = _with_defaults(spec.load_stage()) | settings_of(spec) | commits
    tags = {"burnish.recipe": spec.recipe, STAGE: spec.stage, "burnish.kind": spec.kind}
    tags |= git_tags(workspace.root)
    with open_run(Outbox(workspace.stores), uid, experiment, label or spec.job, parent, params, tags) as journal:
        input_names = {location.path: name for name, location in (spec.inputs | spec.training_data).items()}
        # MLflow shows as datasets the data from other stages, and the user's own files that are not models.
        datasets = {
            input_names.get(path, path): (path, str(md5))
            for path, md5 in hashes.items()
            if path.endswith("/data") or not (path in input_names or path.startswith("out/"))
        }
        record_datasets(journal, datasets)
        yield journal


def record_restored(workspace: Workspace, spec: Spec, parent: str) -> str | None:
    """Log an MLflow run for a job that DVC restored from its run cache, and return its id unless MLflow is down.

    No job process ran, and this MLflow store may never have seen the run that made the outputs.
    """
    folder = workspace.root / spec.folder
    manifest = read_json(folder / "manifest.json")
    with open_job_run(workspace, spec, restored_uid(parent, spec.job), parent, manifest["inputs"]) as journal:
        journal.write("tags", tags={"burnish.restored_from": manifest["mlflow_run_id"] or manifest["run_uid"]})
        record_curves(journal, folder)
        record_outputs(journal, folder)
        return journal.run_id()
