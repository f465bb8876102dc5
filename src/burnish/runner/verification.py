"""The checks that need TRL or the user's code: in a process of their own, and once for given settings."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from burnish.errors import BurnishError, UserError
from burnish.recipe.graph import Graph
from burnish.recipe.loading import load_recipe
from burnish.recipe.workspace import Workspace
from burnish.runner.manifest import library_versions
from burnish.secrets import redact
from burnish.storage import digest, write_text


def verify_stages(graph: Graph, note: Callable[[str], None]) -> None:
    recipe = graph.recipe
    root, versions = recipe.workspace.root, library_versions()
    passes = {}
    for name, entry in recipe.entries.items():
        if entry.stage.needs_verifying():
            code = [
                (root / file).read_text(errors="replace")
                for file in entry.stage.files().values()
                if file.endswith(".py") and (root / file).is_file()
            ]
            key = digest(entry.kind, entry.stage.model_dump(mode="json", exclude_defaults=True), code, versions)
            passes[name] = recipe.workspace.cache / "verified" / key
    pending = [name for name, file in passes.items() if not file.exists()]
    if not pending:
        return
    note(f"Checking the settings of {', '.join(pending)}.")
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as verdict:
        command = [sys.executable, "-P", "-m", __name__, verdict.name, str(recipe.file), *pending]
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)
        if message := verdict.read():
            raise UserError(message)
    if done.returncode:
        raise BurnishError(f"The settings could not be checked:\n{redact(done.stderr[-2000:])}")
    for name in pending:
        write_text(passes[name], "")


def _main(verdict: str, file: str, *stages: str) -> None:
    try:
        recipe = load_recipe(Workspace(Path.cwd()), Path(file))
        for name in stages:
            with recipe.placing(name):
                recipe.entries[name].stage.verify(recipe.workspace.root)
    except UserError as error:
        Path(verdict).write_text(str(error), encoding="utf-8")
    # Tearing torch down takes a second or more.
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
