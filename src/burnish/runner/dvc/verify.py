"""The checks that need TRL or the user's code: in a process of their own, and once for given settings."""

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
    if fault := faults_of([graph], note)[0]:
        raise UserError(fault)


def faults_of(graphs: Sequence[Graph], note: Callable[[str], None]) -> list[str | None]:
    """For variants of one recipe, which share the process and so its imports."""
    pending = [_unverified(graph.recipe) for graph in graphs]
    if not any(pending):
        return [None] * len(graphs)
    note(f"Checking the settings of {', '.join(dict.fromkeys(name for one in pending for name in one))}.")
    recipe = graphs[0].recipe
    with tempfile.TemporaryDirectory() as folder:
        asked = [(graph.recipe.document.text, list(stages)) for graph, stages in zip(graphs, pending, strict=True)]
        write_json(exchange := Path(folder, "exchange.json"), asked)
        command = [sys.executable, "-P", "-m", __name__, str(exchange), str(recipe.file)]
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(
            command, cwd=recipe.workspace.root, env=environment, capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise BurnishError(f"The settings could not be checked:\n{redact(done.stderr[-2000:])}")
        faults = read_json(exchange)
    for passes, fault in zip(pending, faults, strict=True):
        for file in () if fault else passes.values():
            write_text(file, "")
    return faults


def _unverified(recipe: Recipe) -> dict[str, Path]:
    """Each such stage, with the file that will remember its pass."""
    root, versions, passes = recipe.workspace.root, library_versions(), {}
    for name, entry in recipe.entries.items():
        if entry.stage.needs_verifying():
            files = [root / file for file in (*entry.stage.files().values(), *recipe.plugins) if file.endswith(".py")]
            files += [root / module for module in imported_by(root, map(str, files))]
            code = [file.read_text(errors="replace") for file in files if file.is_file()]
            key = digest(entry.kind, entry.stage.model_dump(mode="json", exclude_defaults=True), code, versions)
            passes[name] = recipe.workspace.cache / "verified" / key
    return {name: file for name, file in passes.items() if not file.exists()}


def _fault(file: Path, text: str, stages: list[str]) -> str | None:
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
    write_json(exchange, [_fault(file, *asked) for asked in read_json(exchange)])
    # Tearing torch down takes a second or more.
    os._exit(0)


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
