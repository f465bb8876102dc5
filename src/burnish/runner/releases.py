"""A recipe's model in the registry."""

from collections.abc import Callable, Iterable

from burnish.errors import UserError
from burnish.kinds.stage import Product
from burnish.recipe.graph import Graph
from burnish.runner.recovery import alone_in
from burnish.tracking.registry import MlflowRegistry
from burnish.tracking.rollback import roll_back
from burnish.tracking.store import require_supported_registry
from burnish.tracking.versions import ALIAS, Version


def check_registry(graph: Graph, steps: Iterable[str]) -> None:
    """Refuse an unsupported registry before any training, if one of `steps` would release a model to it."""
    if any(graph.steps[name].stage.product() is Product.release for name in steps):
        require_supported_registry()


def registered_name(graph: Graph, asked: str | None = None) -> str:
    names = sorted(set(_releases(graph).values())) or [graph.recipe.name]
    if asked is None and len(names) > 1:
        raise UserError(f"{graph.recipe.document.name} releases {' and '.join(names)}. Say which with --name.")
    return asked or names[0]


def is_version(graph: Graph, model: str) -> bool:
    """`champion` or `v3`, unless a stage has that name."""
    return model not in graph.recipe.entries and (model == ALIAS or (model[:1] == "v" and model[1:].isdecimal()))


def find_version(graph: Graph, model: str, name: str | None) -> tuple[MlflowRegistry, Version]:
    registry, name = MlflowRegistry(graph.recipe.workspace.stores), registered_name(graph, name)
    if (version := registry.version(name, ALIAS if model == ALIAS else int(model[1:]))) is None:
        raise UserError(
            f"The registry has no {model} of {name}. A `promote` stage registers a model that passes its gate."
        )
    return registry, version


def rollback(graph: Graph, name: str | None, to: int | None, note: Callable[[str], None]) -> tuple[Version, Version]:
    workspace, name = graph.recipe.workspace, registered_name(graph, name)
    with alone_in(workspace, note):
        versions = roll_back(MlflowRegistry(workspace.stores), name, to)
        # The receipt names a champion that is no more. Without it the stage is stale, and the next run says so.
        for stage in (stage for stage, released in _releases(graph).items() if released == name):
            (workspace.root / graph.steps[stage].spec.folder / Product.release.output).unlink(missing_ok=True)
    return versions


def _releases(graph: Graph) -> dict[str, str]:
    stages = {
        name: entry.stage for name, entry in graph.recipe.entries.items() if entry.stage.product() is Product.release
    }
    return {name: getattr(stage, "name", None) or graph.recipe.name for name, stage in stages.items()}
