"""The commands that use a trained model, and those that change the champion."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from burnish.cli.app import RecipeArgument, RecipeOption, RegisteredName, load_graph, to_stderr
from burnish.errors import UserError

if TYPE_CHECKING:
    from burnish.recipe.graph import Graph

Model = Annotated[
    str,
    typer.Argument(
        help="A stage's name, STAGE@RUN for a past run's model, base, champion, or a released version such as v2."
    ),
]


class ServeBackend(StrEnum):
    """The choices of `serve --engine`."""

    auto = "auto"
    vllm = "vllm"
    transformers = "transformers"


class SourceOfTruth(StrEnum):
    """The choices of `reconcile --keep`."""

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
    system: Annotated[str | None, typer.Option(help="A system prompt to use instead of the model's own.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="The sampling temperature. 0 is greedy decoding.")] = 0,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest reply, in tokens.")] = 512,
    recipe: RecipeOption = None,
    name: RegisteredName = None,
) -> None:
    """Chat with a model in the terminal.

    With piped input, it replies to each line.
    """
    from burnish.runner.commands.models import finished_model
    from burnish.runner.display import Display

    with finished_model(_graph_of(recipe), model, name, Display(sys.stderr)) as finished:
        from burnish.cli.chat import chat_loop

        chat_loop(finished, system, temperature, max_new_tokens)


def serve(
    model: Model,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The port on 127.0.0.1. By default, 8000.")] = None,
    engine: Annotated[
        ServeBackend, typer.Option(help="The server to use. auto picks vLLM if it is installed and there is a GPU.")
    ] = ServeBackend.auto,
    recipe: RecipeOption = None,
    name: RegisteredName = None,
) -> None:
    """Serve a model through an OpenAI-compatible API, until Ctrl-C.

    It listens only on 127.0.0.1, and has no authentication.
    """
    from burnish.runner.commands.models import finished_model
    from burnish.runner.commands.serve import choose_engine, serve_model
    from burnish.runner.display import Display

    graph = _graph_of(recipe)
    chosen_engine = choose_engine(engine.value)
    display = Display()
    with finished_model(graph, model, name, display) as finished:
        serve_model(finished, chosen_engine, port, graph.recipe.workspace.state / "logs", display.say)


def export(
    model: Model,
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="The folder to write. It must be new or empty.")
    ] = None,
    hub: Annotated[
        str | None, typer.Option(metavar="ID", help="Upload to this Hub repository (ORG/NAME) instead of a folder.")
    ] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Export only the LoRA adapter and the tokenizer.")] = False,
    public: Annotated[bool, typer.Option("--public", help="If --hub creates the repository, make it public.")] = False,
    recipe: RecipeOption = None,
    name: RegisteredName = None,
) -> None:
    """Copy a model and its card to a folder or the Hugging Face Hub."""
    from burnish.runner.commands.export import adapter_base, export_to_folder, export_to_hub
    from burnish.runner.commands.models import finished_model
    from burnish.runner.display import Display
    from burnish.runner.dvc.repo import git

    if (folder is None) == (hub is None):
        raise UserError("Say where to export the model: give either a folder or --hub ID.")
    target = folder.absolute() if folder else None  # before `_graph_of` changes the current folder
    with finished_model(_graph_of(recipe), model, name, Display(sys.stderr)) as finished:
        if target:
            export_to_folder(finished, target, adapter)
            destination = str(folder)
            if git(target, "ls-files", "--others", "--exclude-standard"):
                to_stderr(f"git does not ignore {folder}. Add it to .gitignore, or `git add .` will take the weights.")
        else:
            destination = export_to_hub(finished, str(hub), adapter, public, to_stderr)
        message = f"Exported {model} to {destination}."
        if adapter:
            message += f" It is an adapter for {adapter_base(finished)}."
        print(message)


def rollback(
    recipe: RecipeArgument = None,
    to: Annotated[
        int | None, typer.Option(metavar="VERSION", help="The version's number. By default, the previous champion.")
    ] = None,
    name: RegisteredName = None,
) -> None:
    """Make an earlier version the champion (the released model) again.

    The current champion is marked as rejected, so no run promotes it again.
    """
    from burnish.runner.release import versions

    rejected, champion = versions.rollback(load_graph(recipe), name, to, to_stderr)
    print(
        f"Version {champion.number} of {champion.name} is the champion. Version {rejected.number} will not be "
        "promoted again. Restart whatever serves the champion, or let `burnish run` deploy it. "
        "Then commit champions/ together with dvc.lock."
    )


def reconcile(
    recipe: RecipeArgument = None,
    keep: Annotated[
        SourceOfTruth | None,
        typer.Option(help="Which side to keep if they disagree: the record in champions/, or MLflow."),
    ] = None,
    name: RegisteredName = None,
) -> None:
    """Make champions/ and MLflow's model registry agree on the champion."""
    from burnish.runner.release import versions

    champion = versions.reconcile_release(load_graph(recipe), name, keep.value if keep else None, to_stderr)
    print(f"Version {champion.number} of {champion.name} is the champion." if champion else "There is no champion.")
