"""The commands that make a workspace, choose its default recipe, and draw a recipe's graph."""

from pathlib import Path
from typing import Annotated

import typer

from burnish.cli.app import RecipeArgument, enter_workspace, load_graph, to_stderr
from burnish.errors import UserError


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to make the workspace in.")],
    recipe: Annotated[
        str | None, typer.Option(help="The example recipe to start from: quickstart by default, or the tiny smoke.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Start from your own data file, with a recipe that suits it.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="With --data, the model to train. By default SmolLM2-135M, or SmolVLM-256M for images."),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(
            "--column", metavar="ROLE=NAME", help="With --data, name a column, as in prompt=text. Repeatable."
        ),
    ] = None,
) -> None:
    """Make a workspace with git, DVC, and a recipe for your data or an example.

    For example: burnish init support --data tickets.csv
    """
    from burnish.runner.commands.init import make_starter, make_workspace

    if data is None:
        if model or columns:
            raise UserError("--model and --column go with --data.")
        file = make_workspace(folder, recipe or "quickstart")
    elif recipe:
        raise UserError("--data writes a recipe of its own, so it does not go with --recipe.")
    else:
        file = make_starter(folder, data, model, dict(map(role_and_name, columns or ())))
    print(f"Made {folder}, with the recipe {file}. Next:\n\n  cd {folder}\n  burnish run")


def role_and_name(column: str) -> tuple[str, str | None]:
    """Split a value of --column. The name `null` says that no column has the role."""
    role, _, name = column.partition("=")
    if not (role and name):
        raise UserError(f"--column {column}: write ROLE=NAME, such as prompt=text.")
    return role, None if name == "null" else name


def default(
    recipe: Annotated[
        Path | None, typer.Argument(help="The new default recipe. Leave it out to print the present one.")
    ] = None,
) -> None:
    """Show or choose the recipe that commands and `dvc repro` use by default."""
    from burnish.runner.commands.default import make_default

    workspace, file = enter_workspace(recipe)
    if recipe is None:
        print(workspace.relative(file))
        return
    make_default(workspace, file, to_stderr)
    print(f"{workspace.relative(file)} is the default recipe. Commit dvc.yaml, dvc.lock and pipelines/.")


def dag(
    recipe: RecipeArgument = None,
    mermaid: Annotated[bool, typer.Option("--mermaid", help="Print a Mermaid flowchart, for Markdown.")] = False,
    all_edges: Annotated[
        bool, typer.Option("--all-edges", help="Also draw the edges that a longer path implies.")
    ] = False,
) -> None:
    """Draw the recipe's stages, and what each comes after."""
    from rich.console import Console

    from burnish.cli.printing import print_table
    from burnish.views.dag import as_mermaid, as_text, stage_graph

    graph = load_graph(recipe)
    stages = stage_graph({name: (job.spec.stage, job.needs) for name, job in graph.jobs.items()}, all_edges)
    kinds = {name: entry.kind for name, entry in graph.recipe.entries.items()}
    if mermaid:
        print(as_mermaid(stages, {name: name if name == kind else f"{name} ({kind})" for name, kind in kinds.items()}))
        return
    rows = [(drawing, name, kinds[name], ", ".join(stages.predecessors(name))) for name, drawing in as_text(stages)]
    print_table(Console(), ("", "stage", "kind", "after"), rows)
