"""The options and helpers that several commands share."""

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

_RECIPE_HELP = "The recipe: a YAML file, or the name of one in params/. Leave it out for the default recipe."

RecipeArgument = Annotated[Path | None, typer.Argument(help=_RECIPE_HELP, show_default=False)]
RecipeOption = Annotated[Path | None, typer.Option("--recipe", help=_RECIPE_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
RegisteredName = Annotated[
    str | None,
    typer.Option("--name", help="The registered model's name. Needed only if the recipe promotes several."),
]
OnFailure = Annotated[
    list[str] | None,
    typer.Option(
        metavar="HOOK",
        help="Call HOOK if the run fails. A hook is a URL to post to, a shell command, or '$NAME' for an environment "
        "variable that holds either. Repeatable.",
    ),
]
OnPromotion = Annotated[
    list[str] | None, typer.Option(metavar="HOOK", help="Call HOOK when a model becomes the champion. Repeatable.")
]
OnRefusal = Annotated[
    list[str] | None, typer.Option(metavar="HOOK", help="Call HOOK when a promote stage refuses a model. Repeatable.")
]
UsesRemote = Annotated[bool, typer.Option(help="Pull from and push to DVC's default remote, if there is one.")]


def enter_workspace(recipe: Path | None) -> "tuple[Workspace, Path]":
    """Change into the recipe's workspace, and return that workspace and the recipe's file.

    The paths in a recipe are relative to its workspace.
    """
    from burnish.recipe.workspace import Workspace

    workspace, file = Workspace.of_recipe(recipe)
    os.chdir(workspace.root)
    return workspace, file


def load_graph(recipe: Path | None) -> "Graph":
    """Change into the recipe's workspace, and return the recipe's graph of jobs."""
    from burnish.runner.dvc.plan import read_graph

    return read_graph(*enter_workspace(recipe))


def in_prefect(runner: "JobRunner") -> None:
    """Run the runner's jobs as a Prefect flow."""
    from burnish.flows import pipeline  # Prefect is slow to import, and often there is nothing to run

    pipeline.schedule(runner)


def to_stderr(message: str) -> None:
    """Print a message to standard error, with secrets masked."""
    print(redact(message), file=sys.stderr)
