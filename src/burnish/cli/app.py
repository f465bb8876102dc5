"""What the commands share. They import the rest only when they run, so that --help is quick."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from burnish.system.secrets import redact

if TYPE_CHECKING:
    from burnish.recipe.graph import Graph
    from burnish.recipe.workspace import Workspace
    from burnish.runner.pipeline.scheduler import JobRunner

RecipeArgument = Annotated[
    Path | None, typer.Argument(help="A recipe's file. By default, the workspace's own.", show_default=False)
]
RecipeOption = Annotated[Path | None, typer.Option("--recipe", help="By default, the workspace's own.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RegisteredName = Annotated[str | None, typer.Option("--name", help="The registered model, if the recipe has several.")]
_HOOK = "A URL to post to, a command, or $NAME of a variable that holds one."
OnFailure = Annotated[list[str] | None, typer.Option(metavar="HOOK", help=_HOOK)]
OnPromotion = Annotated[list[str] | None, typer.Option(metavar="HOOK", help="The same, for a new champion.")]
OnRefusal = Annotated[list[str] | None, typer.Option(metavar="HOOK", help="The same, for a refusal by the gate.")]
UsesRemote = Annotated[bool, typer.Option(help="Pull from and push to DVC's default remote, if there is one.")]


def enter_workspace(recipe: Path | None) -> "tuple[Workspace, Path]":
    """A recipe's paths count from its workspace."""
    from burnish.recipe.workspace import Workspace

    workspace, file = Workspace.of_recipe(recipe)
    os.chdir(workspace.root)
    return workspace, file


def load_graph(recipe: Path | None) -> "Graph":
    from burnish.runner.dvc.plan import read_graph

    return read_graph(*enter_workspace(recipe))


def in_prefect(runner: "JobRunner") -> None:
    from burnish.flows import pipeline  # Prefect is slow to import, and often there is nothing to run

    pipeline.schedule(runner)


def to_stderr(message: str) -> None:
    print(redact(message), file=sys.stderr)
