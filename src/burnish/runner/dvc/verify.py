"""Run the checks of a recipe that import TRL or the user's code.

Those imports are slow, so the checks run in a subprocess, and a stage that has passed is not checked again until its
settings, its code or the libraries change.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from burnish.errors import BurnishError, UserError
from burnish.recipe.document import Document
from burnish.recipe.graph import Graph
from burnish.recipe.loading import Recipe, load_recipe
from burnish.recipe.workspace import Workspace
from burnish.runner.manifest import library_versions
from burnish.system.secrets import redact
from burnish.system.storage import digest, read_json, write_json, write_text
from burnish.user_code.imports import imported_by


def verify_stages(graph: Graph, note: Callable[[str], None]) -> None:
    """Raise a `UserError` if a stage of the graph fails its `Stage.verify`."""
    if fault := faults_of([graph], note)[0]:
        raise UserError(fault)


def faults_of(graphs: Sequence[Graph], note: Callable[[str], None]) -> list[str | None]:
    """Return the first error message of each graph, or None if it passes.

    The graphs must be variants of one recipe. One subprocess checks them all, so the imports are paid for once.
    """
    pending = [_unverified(graph.recipe) for graph in graphs]
    if not any(pending):
        return [None] * len(graphs)
    names = dict.fromkeys(name for stages in pending for name in stages)
    note(f"Checking the settings of {', '.join(names)}.")
    recipe = graphs[0].recipe
    with tempfile.TemporaryDirectory() as folder:
        # The subprocess reads its requests from this file, and overwrites it with the faults.
        exchange = Path(folder, "exchange.json")
        requests = [(graph.recipe.document.text, list(stages)) for graph, stages in zip(graphs, pending, strict=True)]
        write_json(exchange, requests)
        command = [sys.executable, "-P", "-m", __name__, str(exchange), str(recipe.file)]
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(
            command, cwd=recipe.workspace.root, env=environment, capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise BurnishError(f"The settings could not be checked:\n{redact(done.stderr[-2000:])}")
        faults = read_json(exchange)
    for markers, fault in zip(pending, faults, strict=True):
        if not fault:
            for marker in markers.values():
                write_text(marker, "")
    return faults


def _unverified(recipe: Recipe) -> dict[str, Path]:
    """Return the stages that have yet to pass, each with the marker file that will record its pass."""
    root = recipe.workspace.root
    versions = library_versions()
    markers = {}
    for name, entry in recipe.entries.items():
        if entry.stage.needs_verifying():
            files = [root / file for file in (*entry.stage.files().values(), *recipe.plugins) if file.endswith(".py")]
            files += [root / module for module in imported_by(root, map(str, files))]
            code = [file.read_text(errors="replace") for file in files if file.is_file()]
            key = digest(entry.kind, entry.stage.model_dump(mode="json", exclude_defaults=True), code, versions)
            markers[name] = recipe.workspace.cache / "verified" / key
    return {name: file for name, file in markers.items() if not file.exists()}


def _fault(file: Path, text: str, stages: list[str]) -> str | None:
    """Verify `stages` of the recipe with this `text`, and return the first error message, if any."""
    workspace = Workspace(Path.cwd())
    try:
        recipe = load_recipe(workspace, file, Document(workspace.relative(file), text))
        for name in stages:
            with recipe.placing(name):
                recipe.entries[name].stage.verify(workspace.root)
    except UserError as error:
        return str(error)
    return None


def _main(exchange: Path, file: Path) -> None:
    write_json(exchange, [_fault(file, *request) for request in read_json(exchange)])
    # Skip Python's shutdown, in which torch takes a second or more.
    os._exit(0)


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
