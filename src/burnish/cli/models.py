"""The commands that use a finished model."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from burnish.cli.app import RecipeArgument, RecipeOption, RegisteredName, load_graph, to_stderr
from burnish.errors import UserError

if TYPE_CHECKING:
    from burnish.recipe.graph import Graph

Model = Annotated[str, typer.Argument(help="A stage, STAGE@RUN, base, champion, or a version such as v2.")]


class Engine(StrEnum):
    auto = "auto"
    vllm = "vllm"
    transformers = "transformers"


class SourceOfTruth(StrEnum):
    record = "record"
    mlflow = "mlflow"


def _graph_of(recipe: Path | None) -> "Graph":
    """Read the recipe, and say which one that is if the command names none and there are several."""
    graph = load_graph(recipe)
    if recipe is None and len(graph.recipe.workspace.recipes()) > 1:
        to_stderr(f"Using {graph.recipe.document.name}. `--recipe` chooses another.")
    return graph


def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(help="In place of the model's own system prompt.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 512,
    recipe: RecipeOption = None,
    name: RegisteredName = None,
) -> None:
    """Talk to a model, a line at a time."""
    from burnish.runner.commands.models import finished_model
    from burnish.runner.display import Display

    with finished_model(_graph_of(recipe), model, name, Display(sys.stderr)) as found:
        from burnish.cli.chat import chat_loop

        chat_loop(found, system, temperature, max_new_tokens)


def serve(
    model: Model,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="On 127.0.0.1. By default, 8000.")] = None,
    engine: Annotated[
        Engine, typer.Option(help="auto takes vLLM if it is installed and there is a GPU.")
    ] = Engine.auto,
    recipe: RecipeOption = None,
    name: RegisteredName = None,
) -> None:
    """Serve a model with OpenAI's chat API."""
    from burnish.runner.commands.models import finished_model
    from burnish.runner.commands.serve import choose_engine, serve_model
    from burnish.runner.display import Display

    graph, chosen, display = _graph_of(recipe), choose_engine(engine.value), Display()
    with finished_model(graph, model, name, display) as found:
        serve_model(found, chosen, port, graph.recipe.workspace.state / "logs", display.say)


def export(
    model: Model,
    folder: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="A new or empty folder.")] = None,
    hub: Annotated[str | None, typer.Option(metavar="ID", help="Upload to this repository on the Hub.")] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Only the LoRA adapter and the tokenizer.")] = False,
    public: Annotated[bool, typer.Option("--public", help="Make a new repository public.")] = False,
    recipe: RecipeOption = None,
    name: RegisteredName = None,
) -> None:
    """Copy a model and its card to a folder or the Hub."""
    from burnish.runner.commands.export import adapter_base, export_to_folder, export_to_hub
    from burnish.runner.commands.models import finished_model
    from burnish.runner.display import Display

    if (folder is None) == (hub is None):
        raise UserError("Say where the model goes: give a folder or --hub ID, and not both.")
    target = folder and folder.absolute()
    with finished_model(_graph_of(recipe), model, name, Display(sys.stderr)) as found:
        if target:
            export_to_folder(found, target, adapter)
        where = folder or export_to_hub(found, str(hub), adapter, public, to_stderr)
        print(f"Exported {model} to {where}." + (f" It is an adapter for {adapter_base(found)}." if adapter else ""))


def rollback(
    recipe: RecipeArgument = None,
    to: Annotated[int | None, typer.Option(metavar="VERSION", help="By default, the champion before.")] = None,
    name: RegisteredName = None,
) -> None:
    """Make an earlier version the champion, and bar the present one."""
    from burnish.runner.release import versions

    rejected, champion = versions.rollback(load_graph(recipe), name, to, to_stderr)
    print(
        f"Version {champion.number} of {champion.name} is the champion. Version {rejected.number} will not be "
        "promoted again. Restart whatever serves the champion, and commit champions/."
    )


def reconcile(
    recipe: RecipeArgument = None,
    keep: Annotated[SourceOfTruth | None, typer.Option(help="Which is right, if they disagree.")] = None,
    name: RegisteredName = None,
) -> None:
    """Make the champion's record and MLflow's registry agree."""
    from burnish.runner.release import versions

    champion = versions.reconcile_release(load_graph(recipe), name, keep and keep.value, to_stderr)
    print(f"Version {champion.number} of {champion.name} is the champion." if champion else "There is no champion.")
