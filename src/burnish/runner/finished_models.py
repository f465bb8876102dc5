"""A stage's model or a released one, as a plain folder that can be talked to, served or copied."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from burnish.errors import SettingError, UserError
from burnish.kinds.context import Context
from burnish.kinds.stage import BASE
from burnish.recipe.graph import Graph, locate_model
from burnish.runner.display import Display
from burnish.runner.execution import StepReporter
from burnish.runner.recording import describe_run, note_outputs, whole_card
from burnish.runner.releases import find_version, is_version
from burnish.tracking.versions import ADAPTER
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
    recipe.workspace.state.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="model-", dir=recipe.workspace.state) as scratch:
        if is_version(graph, model):
            registry, version = find_version(graph, model, name)
            folder, adapter = registry.download(version, Path(scratch)), registry.fetch(version, ADAPTER, Path(scratch))
            card = file.read_text(encoding="utf-8") if (file := folder.with_name("model_card.md")).exists() else ""
            yield FinishedModel(model, folder, card, adapter, recipe.trust_remote_code)
        else:
            yield _from_recipe(graph, model, Path(scratch), display)


def _from_recipe(graph: Graph, model: str, scratch: Path, display: Display) -> FinishedModel:
    recipe, root = graph.recipe, graph.recipe.workspace.root
    try:
        location = locate_model(graph, model)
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
    if model in recipe.entries:
        note_outputs(run := describe_run(graph, "", ""), graph, {})
        if model in run.stages():
            card = whole_card(run, model, root)
        else:
            display.note(model, "This is the model of its last run, and the stage is stale.")
    context = Context(recipe.name, root, scratch, scratch, recipe.workspace.cache, StepReporter(model, display))
    context = replace(context, inputs={model: location}, chat=recipe.chat, trust_remote_code=recipe.trust_remote_code)
    return FinishedModel(model, context.served_folder(model), card, context.adapter(model), recipe.trust_remote_code)
