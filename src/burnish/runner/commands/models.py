"""A stage's model or a released one, as a plain folder that can be talked to, served or copied."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from burnish.core.watch import Watch
from burnish.errors import SettingError, UserError
from burnish.kinds.context import Context
from burnish.kinds.stage import BASE
from burnish.recipe import past_runs
from burnish.recipe.graph import Graph, locate_model
from burnish.recipe.pins import read_pins
from burnish.recipe.workspace import Workspace
from burnish.runner.display import Display
from burnish.runner.dvc.cache import fetch_past_outputs
from burnish.runner.dvc.remote import Remote
from burnish.runner.dvc.repo import Hasher
from burnish.runner.dvc.shared_weights import require_intact_cache
from burnish.runner.job.execute import JobReporter
from burnish.runner.records.history import describe_run, record_run_outputs, whole_card
from burnish.runner.release.versions import find_version, is_version
from burnish.tracking.history import History
from burnish.tracking.versions import ADAPTER, CARD
from burnish.views.cards import model_card
from burnish.views.lineage import lineage_of


@dataclass(frozen=True)
class FinishedModel:
    name: str
    folder: Path
    card: str
    adapter: Path | None
    trust_remote_code: bool


@contextmanager
def finished_model(graph: Graph, model: str, name: str | None, display: Display) -> Iterator[FinishedModel]:
    """`name` is the registry's, where the recipe has several."""
    recipe = graph.recipe
    with tempfile.TemporaryDirectory(prefix="model-", dir=_scratch_space(recipe.workspace)) as scratch:
        if is_version(graph, model):
            registry, version = find_version(graph, model, name, display.say)
            folder, adapter = registry.download(version, Path(scratch)), registry.fetch(version, ADAPTER, Path(scratch))
            # MLflow keeps the card beside the model.
            file = registry.fetch(version, CARD, Path(scratch)) or folder.with_name(CARD)
            card = file.read_text(encoding="utf-8") if file.exists() else ""
            yield FinishedModel(model, folder, card, adapter, recipe.trust_remote_code)
        else:
            yield _from_recipe(graph, model, Path(scratch), display)


def _scratch_space(workspace: Workspace) -> Path | None:
    """Return a folder on the workspace's disk, which has room for weights, or None if that is read-only."""
    if workspace.is_read_only() or not os.access(workspace.root, os.W_OK):
        return None
    workspace.state.mkdir(exist_ok=True)
    return workspace.state


def _from_recipe(graph: Graph, model: str, scratch: Path, display: Display) -> FinishedModel:
    recipe, root = graph.recipe, graph.recipe.workspace.root
    require_intact_cache(root)
    try:
        pins = read_pins(recipe)
        if past_runs.is_past(model):
            pin = pins["run"][model] = pins["run"].get(model) or past_runs.pin_past(recipe.workspace, model)
            fetch_past_outputs(root, model, pin["objects"], Remote(recipe.workspace, display.say))
        location = locate_model(graph, model, pins)
    except SettingError as error:
        raise UserError(f"The model {error.problem}") from error
    if location.hub and model != BASE:
        raise UserError(
            f"{model} is not a stage of {recipe.document.name}, a folder, `base`, `champion` or a version such as v2."
        )
    if location.path and not (root / location.path).exists():
        raise UserError(f"{location.path} is missing. `burnish run --stage {location.stage}` makes it.")
    card = model_card(
        f"{recipe.name}: {model}",
        lineage_of(root, model, location.model_dump(exclude_defaults=True)),
        "",
        is_timed=True,
    )
    stage, _, number = model.partition("@")
    if past_runs.is_past(model) and int(number) in (history := History(recipe.workspace.stores)).numbers():
        if (
            stage in (run := history.run(int(number))).stages()
            and pin["objects"].keys() & run.record.jobs[stage].outs.values()
        ):
            card = whole_card(run, stage, root)
    elif model in recipe.entries:
        record_run_outputs(run := describe_run(graph, "", ""), graph, {})
        if model in run.stages():
            card = whole_card(run, model, root)
        else:
            display.note(model, "This is the model of its last run, and the stage is stale.")
    context = Context(recipe.name, root, scratch, scratch, recipe.workspace.cache, JobReporter(model, display))
    # An adapter knows its base by DVC's hash.
    watch = Watch([root / one.path for one in location.chain()[1:] if one.path], Hasher(root))
    context = replace(
        context, watch=watch, inputs={model: location}, chat=recipe.chat, trust_remote_code=recipe.trust_remote_code
    )
    return FinishedModel(model, context.served_folder(model), card, context.adapter(model), recipe.trust_remote_code)
