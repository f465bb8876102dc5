"""Run a kind once on a finished model, outside the pipeline: `burnish predict`, and `export --format gguf`."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from transformers.utils import logging

from burnish.data.writers import Format
from burnish.errors import SettingError, UserError
from burnish.kinds.context import Context, Location
from burnish.kinds.registry import load_kind
from burnish.kinds.stage import Result
from burnish.recipe.graph import Graph, locate_input
from burnish.recipe.pins import read_pins
from burnish.recipe.validation import validated
from burnish.runner.commands.models import FinishedModel, scratch_space
from burnish.runner.display import Display
from burnish.runner.job.execute import JobReporter
from burnish.runner.launch import devices


def predict_file(graph: Graph, model: FinishedModel, source: dict[str, Any], out: Path, display: Display) -> Result:
    """Write the predictions for a source's rows to `out`, which appears whole or not at all."""
    file_format = out.suffix.lower().removeprefix(".")
    if file_format not in get_args(Format):
        raise UserError(f"--out is {out.name}, which does not say the format. End it in .csv, .jsonl or .parquet.")
    if out.is_dir() or out.resolve() == Path(source["path"]).resolve():
        raise UserError(f"--out is {'a folder' if out.is_dir() else 'the input itself'}. Name another file.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with _ran(graph, "predict", model, {"source": source, "format": file_format}, display) as (folder, result):
        draft = out.with_name(f".{out.name}.{os.getpid()}")
        shutil.move(folder / "files" / f"predictions.{file_format}", draft)
        draft.replace(out)
    return result


@contextmanager
def as_gguf(graph: Graph, model: FinishedModel, quantization: str | None, display: Display) -> Iterator[FinishedModel]:
    """Yield the model converted to GGUF and checked, with the check's results added to its card."""
    settings = {"quantization": quantization.lower()} if quantization else {}
    with _ran(graph, "gguf", model, settings, display) as (folder, result):
        display.note("gguf", result.summary)
        card = model.card.replace('library_name: "transformers"', 'library_name: "gguf"', 1)
        yield replace(model, folder=folder / "model", card=f"{card}\n## GGUF\n\n{result.card}\n", adapter=None)


@contextmanager
def _ran(
    graph: Graph, kind: str, model: FinishedModel, settings: dict[str, Any], display: Display
) -> Iterator[tuple[Path, Result]]:
    """Run a kind as if it were a stage of the recipe, and yield its temporary output folder with its result."""
    logging.disable_progress_bar()
    recipe, workspace = graph.recipe, graph.recipe.workspace
    name = model.stage or model.name
    settings = settings | {"model": name, "generation": model.generation}
    stages = {name: entry.stage for name, entry in recipe.entries.items()}
    stage = validated(load_kind(kind), settings, kind).wired("", stages)
    resources = devices.resources_of(stage, recipe.resources).model_copy(
        update={"sampler_devices": 0, "tensor_parallel": 1}
    )
    device = devices.find_devices(resources.device)[0].type
    stage.check_resources(resources, device)

    pins = read_pins(recipe)
    inputs = {wanted.name: locate_input(graph, wanted, pins) for wanted in stage.inputs() if wanted.name != name}
    inputs[name] = Location(path=str(model.folder), content=model.content, has_own_format=True)
    space = scratch_space(workspace)
    with tempfile.TemporaryDirectory(prefix=f"{kind}-", dir=space) as temporary:
        out, scratch = Path(temporary, "out"), Path(temporary)
        out.mkdir()
        context = Context(
            recipe.name,
            workspace.root,
            out,
            scratch,
            workspace.cache if space else scratch / "cache",
            JobReporter(kind, display),
            inputs=inputs,
            seed=recipe.seed,
            chat=recipe.chat,
            trust_remote_code=recipe.trust_remote_code,
            resources=resources,
            device=device,
        )
        try:
            result = stage.run(context)
        except SettingError as error:
            raise UserError(f"{model.name}: {error}") from error
        yield out, result
