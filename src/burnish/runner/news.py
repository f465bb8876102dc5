"""What a run has to tell its hooks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish.kinds.stage import Product
from burnish.recipe.graph import Graph
from burnish.recipe.workspace import Workspace
from burnish.runner.hooks import Hooks
from burnish.storage import read_json, write_text

_EVENTS = {"promoted": "promotion", "refused": "refusal"}


@dataclass(frozen=True)
class News:
    event: str
    text: str
    facts: dict[str, Any] = field(default_factory=dict)
    untold: Path | None = None  # deleted once the hooks have heard


def mark_untold(workspace: Workspace, run_uid: str) -> None:
    """Note that a verdict was reached here. One that was pulled from another clone has been announced there."""
    write_text(_untold(workspace, run_uid), "")


def _untold(workspace: Workspace, run_uid: str) -> Path:
    return workspace.state / "untold" / run_uid


def untold_verdicts(graph: Graph) -> Iterator[News]:
    """From the receipts, so that one which a kill kept from the hooks reaches them with the next run."""
    workspace = graph.recipe.workspace
    for step in (step for step in graph.steps.values() if step.stage.product() is Product.release):
        if all((workspace.root / path).exists() for path in step.outs):
            receipt, manifest = (
                read_json(workspace.root / step.spec.folder / name)
                for name in (Product.release.output, "manifest.json")
            )
            untold = _untold(workspace, manifest["run_uid"])
            if receipt.get("outcome") in _EVENTS and untold.exists():
                facts = {name: receipt[name] for name in ("name", "version", "candidate")}
                yield News(_EVENTS[receipt["outcome"]], f"{graph.recipe.name}: {receipt['summary']}", facts, untold)


def tell(news: list[News], hooks: Hooks, workspace: Workspace, recipe: str, say: Callable[[str], None]) -> bool:
    """Whether a hook failed. That is news too."""
    has_failed = False
    for one in news:
        for fault in hooks.call(one.event, {"recipe": recipe, "text": one.text, **one.facts}, workspace.root, say):
            say(fault)
            has_failed = True
            if one.event != "failure":
                news.append(News("failure", f"{recipe}: {fault}"))
        if one.untold:
            one.untold.unlink(missing_ok=True)
    return has_failed
