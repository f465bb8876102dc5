"""How pipelines and their steps appear in MLflow."""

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
from burnish.tracking.journal import Journal, Outbox, open_run
from burnish.tracking.outputs import record_curves, record_datasets, record_outputs


def recipe_params(recipe: Recipe) -> dict[str, Any]:
    """With the defaults spelt out, so that two runs have the same names to compare."""
    stages = {name: {"kind": entry.kind, **_with_defaults(entry.stage)} for name, entry in recipe.entries.items()}
    return {"seed": recipe.seed, **flatten({"stages": stages}), **flatten(recipe.document.whole)}


def _with_defaults(stage: Stage) -> dict[str, Any]:
    every = flatten(stage.model_dump(mode="json"))
    return {name: value for name, value in every.items() if isinstance(value, str | int | float) and value != ""}


def restored_uid(parent: str, job: str) -> str:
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
    name = f"{title or recipe} {datetime.now():%Y-%m-%d %H:%M:%S}"
    tags = {"burnish.recipe": recipe, "mlflow.source.name": command, **git_tags(workspace.root)}
    return open_run(Outbox(workspace.stores), uid, recipe, name, parent, params, tags)


@contextmanager
def open_job_run(
    workspace: Workspace, spec: Spec, uid: str, parent: str, hashes: Mapping[str, str | None]
) -> Iterator[Journal]:
    tags = {"burnish.recipe": spec.recipe, "burnish.stage": spec.stage, "burnish.kind": spec.kind}
    pinned = {f"commit.{name}": found.commit for name, found in spec.inputs.items() if found.commit}
    params = _with_defaults(spec.load_stage()) | settings_of(spec) | pinned
    with open_run(
        Outbox(workspace.stores),
        uid,
        spec.recipe + " smoke" * spec.is_smoke,
        spec.job,
        parent,
        params,
        tags | git_tags(workspace.root),
    ) as journal:
        produced = {found.path: name for name, found in (spec.inputs | spec.training_data).items()}
        datasets = {
            produced.get(path, path): (path, str(digest))
            for path, digest in hashes.items()
            if path.endswith("/data") or not (path in produced or path.startswith("out/"))
        }
        record_datasets(journal, datasets)
        yield journal


def record_restored(workspace: Workspace, spec: Spec, parent: str) -> None:
    """A hit in DVC's run cache runs nothing, and the store may never have seen the run that did."""
    folder = workspace.root / spec.folder
    manifest = read_json(folder / "manifest.json")
    with open_job_run(workspace, spec, restored_uid(parent, spec.job), parent, manifest["inputs"]) as journal:
        journal.write("tags", tags={"burnish.restored_from": manifest["mlflow_run_id"] or manifest["run_uid"]})
        record_curves(journal, folder)
        record_outputs(journal, folder)
