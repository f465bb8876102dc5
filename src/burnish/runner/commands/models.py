"""Find the model that a command such as `chat` is given, and provide it as a plain Transformers folder."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from burnish.core.watch import Watch
from burnish.errors import SettingError, UserError
from burnish.evaluation.lookup import evaluation_of
from burnish.kinds import constraints
from burnish.kinds.context import Context, Location
from burnish.kinds.stage import BASE, Product
from burnish.models.source import ModelSource
from burnish.recipe import past_runs
from burnish.recipe.graph import Graph, locate_model
from burnish.recipe.pins import Pins, read_pins
from burnish.recipe.references import stage_folder
from burnish.recipe.workspace import Workspace
from burnish.runner.display import Display
from burnish.runner.dvc.cache import fetch_past_outputs
from burnish.runner.dvc.remote import Remote
from burnish.runner.dvc.repo import Hasher
from burnish.runner.dvc.shared_weights import require_intact_cache
from burnish.runner.job.execute import JobReporter
from burnish.runner.records.history import describe_run, record_run_outputs, whole_card
from burnish.runner.release.versions import find_version, is_version
from burnish.sampling.generation import Generation
from burnish.tracking.history import History
from burnish.tracking.versions import ADAPTER, CARD
from burnish.views.cards import model_card
from burnish.views.lineage import lineage_of

if TYPE_CHECKING:
    from burnish.scoring.episodes import EpisodeRunner


@dataclass(frozen=True)
class FinishedModel:
    """A model that is ready to load."""

    name: str  # as the user gave it
    folder: Path  # with any LoRA adapter merged in
    card: str
    adapter: Path | None
    trust_remote_code: bool
    generation: Generation = field(default_factory=Generation)  # with which it was measured, constraint and all
    content: str | None = None  # an id of its weights for caches, if one is known without hashing them
    stage: str | None = None  # for a released version, the gate that releases under its name

    @property
    def is_gguf(self) -> bool:
        """Whether its weights are in llama.cpp's format."""
        return ModelSource(str(self.folder)).gguf is not None


@contextmanager
def finished_model(graph: Graph, model: str, name: str | None, display: Display) -> Iterator[FinishedModel]:
    """Yield a stage's model, a past run's, the base model or a released version. Its files may be temporary.

    `name` is the registered model's, where the recipe has several.
    """
    with tempfile.TemporaryDirectory(prefix="model-", dir=scratch_space(graph.recipe.workspace)) as scratch:
        if is_version(graph, model):
            yield _from_registry(graph, model, name, Path(scratch), display)
        else:
            yield _from_recipe(graph, model, Path(scratch), display)


@contextmanager
def tools_of(graph: Graph, model: FinishedModel) -> "Iterator[EpisodeRunner | None]":
    """Yield the tools with which the recipe evaluates a model, ready to play, or None if it has none."""
    recipe = graph.recipe
    evaluation = evaluation_of(model.stage or model.name, {name: entry.stage for name, entry in recipe.entries.items()})
    if not (evaluation and evaluation.is_multi_turn):
        yield None
        return
    from burnish.scoring.episodes import EpisodeRunner

    with closing(EpisodeRunner(evaluation, recipe.workspace.root, recipe.resources)) as runner:
        yield runner


def scratch_space(workspace: Workspace) -> Path | None:
    """Return a folder on the workspace's disk, which has room for weights, or None if that is read-only."""
    if workspace.is_read_only() or not os.access(workspace.root, os.W_OK):
        return None
    workspace.state.mkdir(exist_ok=True)
    return workspace.state


def _from_registry(graph: Graph, model: str, name: str | None, scratch: Path, display: Display) -> FinishedModel:
    registry, version = find_version(graph, model, name, display.say)
    folder = registry.download(version, scratch)
    adapter = registry.fetch(version, ADAPTER, scratch)
    # MLflow keeps the card beside the model.
    card_file = registry.fetch(version, CARD, scratch) or folder.with_name(CARD)
    card = card_file.read_text(encoding="utf-8") if card_file.exists() else ""
    recipe = graph.recipe
    gates = [job.name for job in graph.gates() if (job.stage.registered_name() or recipe.name) == version.name]
    gate = gates[0] if gates else None
    return FinishedModel(
        model, folder, card, adapter, recipe.trust_remote_code, version.generation, version.content, gate
    )


def _from_recipe(graph: Graph, model: str, scratch: Path, display: Display) -> FinishedModel:
    recipe = graph.recipe
    root = recipe.workspace.root
    require_intact_cache(root)
    location, pins = _locate(graph, model, display)
    lineage = lineage_of(root, model, location.model_dump(exclude_defaults=True))
    card = _card_with_results(graph, model, pins, display)
    if card is None:
        card = model_card(f"{recipe.name}: {model}", lineage, "", is_timed=True)
    context = Context(recipe.name, root, scratch, scratch, recipe.workspace.cache, JobReporter(model, display))
    # An adapter knows its base model by DVC's hash.
    watch = Watch([root / base.path for base in location.chain()[1:] if base.path], Hasher(root))
    context = replace(
        context, watch=watch, inputs={model: location}, chat=recipe.chat, trust_remote_code=recipe.trust_remote_code
    )
    folder = context.served_folder(model)
    generation = _generation_of(graph, model, location)
    return FinishedModel(model, folder, card, context.adapter(model), recipe.trust_remote_code, generation)


def _generation_of(graph: Graph, model: str, location: Location) -> Generation:
    """Return the settings that the model's folder holds, or else those of its evaluation. `base` has neither."""
    recipe = graph.recipe
    root = recipe.workspace.root
    if location.path and (saved := Generation.saved_in(root / location.path)):
        return saved
    evaluation = evaluation_of(model, {name: entry.stage for name, entry in recipe.entries.items()})
    if evaluation is None or model == BASE:
        return Generation()
    dataset = root / stage_folder(recipe, evaluation.data) / Product.dataset.output
    return constraints.resolved(evaluation.generation, root, dataset)


def _locate(graph: Graph, model: str, display: Display) -> tuple[Location, Pins]:
    """Return where the model is, and the recipe's pins. A past run's model is pinned in memory, and fetched."""
    recipe = graph.recipe
    root = recipe.workspace.root
    try:
        pins = read_pins(recipe)
        if past_runs.is_past(model):
            if not pins["run"].get(model):
                pins["run"][model] = past_runs.pin_past(recipe.workspace, model)
            fetch_past_outputs(root, model, pins["run"][model]["objects"], Remote(recipe.workspace, display.say))
        location = locate_model(graph, model, pins)
    except SettingError as error:
        raise UserError(f"The model {error.problem}") from error
    if location.hub and model != BASE:
        raise UserError(
            f"{model} is not a stage of {recipe.document.name}, a folder, `base`, `champion` or a version such as v2."
        )
    if location.path and not (root / location.path).exists():
        raise UserError(f"{location.path} is missing. `burnish run --stage {location.stage}` makes it.")
    return location, pins


def _card_with_results(graph: Graph, model: str, pins: Pins, display: Display) -> str | None:
    """Return the model's card with its evaluations' results, or None if no known run made this very model."""
    workspace = graph.recipe.workspace
    if past_runs.is_past(model):
        stage, _, number = model.partition("@")
        history = History(workspace.stores)
        if int(number) not in history.numbers():
            return None
        run = history.run(int(number))
        # In a clone, the pinned number may belong to another run.
        pinned_hashes = pins["run"][model]["objects"].keys()
        if stage in run.stages() and pinned_hashes & run.record.jobs[stage].outs.values():
            return whole_card(run, stage, workspace.root)
    elif model in graph.recipe.entries:
        run = describe_run(graph, "", "")
        record_run_outputs(run, graph, {})
        if model in run.stages():
            return whole_card(run, model, workspace.root)
        display.note(model, "The stage is stale, so this is the model from its last run. `burnish run` updates it.")
    return None
