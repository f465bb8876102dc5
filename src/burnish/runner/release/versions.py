"""Find, check, roll back and reconcile the released models of a recipe."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from burnish.errors import UserError
from burnish.kinds.stage import Stage
from burnish.recipe.graph import Graph
from burnish.recipe.spec import Spec
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc import repo
from burnish.runner.dvc.receipts import lock_receipts, point_receipts, read_receipt
from burnish.runner.dvc.recovery import exclusive_workspace
from burnish.runner.dvc.remote import Remote
from burnish.runner.release.reconcile import (
    adopt_registry,
    overrule_registry,
    read_or_adopt,
    reconcile,
    refresh_receipts,
    require_current,
)
from burnish.runner.release.registry import ProjectRegistry
from burnish.tracking.champions import WEIGHTS, read_record
from burnish.tracking.registry import MlflowRegistry
from burnish.tracking.store import MlflowUnavailable, has_store, require_supported_registry
from burnish.tracking.versions import ALIAS, Version

Registry = ProjectRegistry | MlflowRegistry


def check_registry(graph: Graph, jobs: Iterable[str]) -> None:
    """Refuse an unsupported registry before any training, if one of `jobs` would release a model to it."""
    if any(graph.jobs[name].stage.needs_registry() for name in jobs):
        require_supported_registry()


def check_champions(graph: Graph, jobs: Collection[str], remote: Remote, note: Callable[[str], None]) -> None:
    """Reconcile the gates among `jobs` before any training, and refresh the receipts of the other gates.

    If MLflow is down the run goes on, since each gate reconciles again when it runs.
    """
    workspace = graph.recipe.workspace
    registry = ProjectRegistry(workspace, graph.recipe.name, note, remote)
    for job in graph.gates():
        if job.name in jobs:
            try:
                reconcile_stage(registry, job.spec, job.stage)
            except MlflowUnavailable as error:
                note(str(error))
        else:
            receipt = read_receipt(workspace.root / job.receipt)
            if receipt and receipt["version"]:
                refresh_receipts(registry, receipt["name"])


def reconcile_stage(registry: ProjectRegistry, spec: Spec, stage: Stage) -> None:
    """Reconcile the model that the gate `stage` releases, before it judges a candidate."""
    name = stage.registered_name()
    reconcile(registry, name or spec.recipe, for_gate=True, is_named=name is not None)


def registered_name(graph: Graph, asked: str | None = None) -> str:
    """Return `asked`, or else the name under which the recipe releases models. Raise if it has several."""
    names = sorted({job.stage.registered_name() or graph.recipe.name for job in graph.gates()}) or [graph.recipe.name]
    if asked is None and len(names) > 1:
        raise UserError(f"{graph.recipe.document.name} releases {' and '.join(names)}. Say which with --name.")
    return asked or names[0]


def is_version(graph: Graph, model: str) -> bool:
    """Return whether `model` names a released version, as `champion` or `v3` do. A stage of that name comes first."""
    if model in graph.recipe.entries:
        return False
    return model == ALIAS or (model.startswith("v") and model[1:].isdecimal())


def find_version(graph: Graph, model: str, name: str | None, note: Callable[[str], None]) -> tuple[Registry, Version]:
    """Return the version that `model` names, and the registry that holds it.

    That is the record, or MLflow if the workspace has no record. Neither is changed.
    """
    workspace = graph.recipe.workspace
    name = registered_name(graph, name)
    project = ProjectRegistry(workspace, graph.recipe.name, note)
    registry: Registry = project.mlflow
    if record := read_record(project.root, name):
        registry = project
        require_current(record, project.workspace)
        try:
            if has_store(workspace.stores):
                project.require_agreement(record)
        except MlflowUnavailable as error:
            note(f"The record was not checked against the registry. {error}")
    version = registry.version(name, ALIAS if model == ALIAS else int(model[1:]))
    if version is None:
        raise UserError(f"There is no {model} of {name}. A `promote` stage releases a model that passes its gate.")
    return registry, version


def rollback(graph: Graph, name: str | None, to: int | None, note: Callable[[str], None]) -> tuple[Version, Version]:
    """Reject the champion and go back to version `to`, by default the previous champion.

    Return the rejected version and the new champion.
    """
    registry = ProjectRegistry(graph.recipe.workspace, graph.recipe.name, note)
    return roll_back_record(registry, registered_name(graph, name), to)


def roll_back_record(registry: ProjectRegistry, name: str, to: int | None) -> tuple[Version, Version]:
    """Roll the model `name` back in its record, and then in the receipts and MLflow."""
    workspace, note = registry.workspace, registry.note
    with exclusive_workspace(workspace, note):
        # Not `reconcile`, which needs the present champion's weights. A rollback must work even if they are lost.
        read_or_adopt(registry, name)
        with registry.editing(name) as record:
            require_current(record, workspace)
            registry.require_agreement(record)
            before = record.champion
            record.roll_back(to)
            rejected = record.version(before)
            champion = record.version(record.champion)
            assert rejected is not None and champion is not None
            registry.check_out(record, champion.number, WEIGHTS)
        locks = lock_receipts(workspace.root, point_receipts(workspace.root))
        registry.publish(name)
        _push_receipts(workspace, locks, note)
    return rejected, champion


def reconcile_release(graph: Graph, name: str | None, keep: str | None, note: Callable[[str], None]) -> Version | None:
    """Make the record and MLflow agree, and return the champion.

    `keep` is "record" or "mlflow", whichever is right. With None, a contradiction between them is an error.
    """
    workspace = graph.recipe.workspace
    name = registered_name(graph, name)
    with exclusive_workspace(workspace, note):
        repo.set_up(workspace.root)
        registry = ProjectRegistry(workspace, graph.recipe.name, note)
        if keep == "record":
            overrule_registry(registry, name)
        elif keep == "mlflow":
            if not registry.mlflow.versions(name):
                raise UserError(f"--keep mlflow: MLflow at {registry.mlflow.address} has no version of {name}.")
            adopt_registry(registry, name)
        locks = lock_receipts(workspace.root, point_receipts(workspace.root, overrule=name if keep else None))
        reconcile(registry, name)
        _push_receipts(workspace, locks, note)
    return registry.version(name, ALIAS)


def _push_receipts(workspace: Workspace, locks: list[Path], note: Callable[[str], None]) -> None:
    """Push the outputs in lock files whose receipts were rewritten, or `dvc pull` would fail in a clone."""
    remote = Remote(workspace, note)
    for lock in locks:
        if fault := remote.push(lock.with_suffix(".yaml")):
            note(fault)
