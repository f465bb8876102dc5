"""The commands that use a trained model, and those that change the champion."""

import sys
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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


class ExportFormat(StrEnum):
    """The choices of `export --format`."""

    transformers = "transformers"
    gguf = "gguf"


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

    With piped input, it replies to each line by itself.
    """
    from burnish.runner.commands.models import finished_model, tools_of
    from burnish.runner.display import Display

    graph = _graph_of(recipe)
    with finished_model(graph, model, name, Display(sys.stderr)) as finished, tools_of(graph, finished) as runner:
        from burnish.cli.chat import chat_loop

        chat_loop(finished, system, temperature, max_new_tokens, runner)


def predict(
    model: Model,
    file: Annotated[Path, typer.Argument(help="A file or folder of rows, in any format that `prepare` reads.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write: .csv, .jsonl or .parquet.")],
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", metavar="ROLE=NAME", help="Name a column, as in prompt=body. Repeatable."),
    ] = None,
    split: Annotated[str | None, typer.Option(help="The sheet, the split or the JSON key that holds the rows.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The file's encoding, if it is not UTF-8.")] = None,
    delimiter: Annotated[str | None, typer.Option(help="The character between a table's cells, or `tab`.")] = None,
    recipe: RecipeOption = None,
    name: RegisteredName = None,
) -> None:
    """Write each row of a file again, with a model's prediction and its confidence.

    It decodes as the model was measured. If it is stopped, the same command goes on from there.
    """
    from burnish.cli.workspace import role_and_name
    from burnish.runner.commands.models import finished_model
    from burnish.runner.commands.one_off import predict_file
    from burnish.runner.display import Display

    target = out.absolute()  # before `_graph_of` changes the current folder
    source: dict[str, Any] = {"path": str(file.absolute()), "columns": dict(map(role_and_name, columns or ()))}
    source |= {"split": split, "encoding": encoding, "delimiter": delimiter}
    graph, display = _graph_of(recipe), Display(sys.stderr)
    with finished_model(graph, model, name, display) as finished:
        try:
            result = predict_file(graph, finished, source, target, display)
        except UserError as error:
            hint = " With `predict`, name a column as in --column prompt=NAME." if "`columns" in str(error) else ""
            raise UserError(f"{error}{hint}") from error
    print(f"Wrote {out}: {result.summary}.")


def serve(
    model: Model,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The port on 127.0.0.1. By default, 8000.")] = None,
    engine: Annotated[
        ServeBackend,
        typer.Option(
            help="The server to use. auto picks vLLM on a GPU, if it is installed and the model has no constraint."
        ),
    ] = ServeBackend.auto,
    recipe: RecipeOption = None,
    name: RegisteredName = None,
) -> None:
    """Serve a model through an OpenAI-compatible API, until Ctrl-C.

    It listens only on 127.0.0.1, and has no authentication.
    """
    from burnish.runner.commands.models import finished_model
    from burnish.runner.commands.serve import choose_engine, needs_own_decoding, serve_model
    from burnish.runner.display import Display

    graph = _graph_of(recipe)
    display = Display()
    with finished_model(graph, model, name, display) as finished:
        chosen_engine = choose_engine(engine.value, allows_vllm=not needs_own_decoding(finished))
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
    file_format: Annotated[
        ExportFormat, typer.Option("--format", help="gguf converts it for llama.cpp and Ollama, and checks the result.")
    ] = ExportFormat.transformers,
    quantization: Annotated[
        str | None, typer.Option(metavar="TYPE", help="With --format gguf, a type such as q4_k_m. By default, q8_0.")
    ] = None,
    recipe: RecipeOption = None,
    name: RegisteredName = None,
) -> None:
    """Copy a model and its card to a folder or the Hugging Face Hub."""
    from burnish.runner.commands.export import adapter_base, export_to_folder, export_to_hub, require_free
    from burnish.runner.commands.models import finished_model
    from burnish.runner.commands.one_off import as_gguf
    from burnish.runner.display import Display
    from burnish.runner.dvc.repo import git

    if (folder is None) == (hub is None):
        raise UserError("Say where to export the model: give either a folder or --hub ID.")
    is_gguf = file_format is ExportFormat.gguf
    if quantization and not is_gguf:
        raise UserError("--quantization goes with --format gguf.")
    if adapter and is_gguf:
        raise UserError("--adapter does not go with --format gguf, which holds the whole model.")
    target = folder.absolute() if folder else None  # before `_graph_of` changes the current folder
    if target:
        require_free(target)
    graph, display = _graph_of(recipe), Display(sys.stderr)
    with ExitStack() as undo:
        finished = undo.enter_context(finished_model(graph, model, name, display))
        if is_gguf and (quantization or not finished.is_gguf):
            finished = undo.enter_context(as_gguf(graph, finished, quantization, display))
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
