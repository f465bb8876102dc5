"""Find a workspace's recipes, and which of them read a given file."""

import os
from collections.abc import Collection
from pathlib import Path

from burnish.errors import UserError
from burnish.recipe.pins import lock_file
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.plan import read_graph
from burnish.tracking.history import History


def known_recipes(workspace: Workspace) -> list[Path]:
    """Return those in params/, and any other that has been planned or run. Some may have been deleted since."""
    planned = [workspace.root / "dvc.yaml", *workspace.root.glob("pipelines/*/dvc.yaml")]
    recipes = {*workspace.recipes(), *filter(None, map(workspace.recipe_behind, planned))}
    return sorted(recipes | {workspace.root / run.record.file for run in History(workspace.stores).runs()})


def other_readers(workspace: Workspace, paths: Collection[str], recipe: str) -> dict[str, list[str]]:
    """Map each of `paths` that recipes other than `recipe` read to those recipes."""
    readers: dict[str, list[str]] = {}
    for file in known_recipes(workspace) if paths else ():
        if (name := workspace.relative(file)) != recipe and file.is_file():
            for path in _read_by(workspace, file, paths):
                readers.setdefault(path, []).append(name)
    return readers


def _read_by(workspace: Workspace, file: Path, paths: Collection[str]) -> list[str]:
    try:
        graph = read_graph(workspace, file)
    except UserError:
        return _read_by_broken(workspace, file, paths)
    recipe = graph.recipe
    read = [str(lock_file(recipe)), *(document.name for document in recipe.document.chain()), *recipe.plugins]
    read += [path for job in graph.jobs.values() for path in job.spec.deps]
    places = {os.path.realpath(workspace.root / one) for one in read}
    return [path for path in paths if any(map((workspace.root / path).resolve().is_relative_to, places))]


def _read_by_broken(workspace: Workspace, file: Path, paths: Collection[str]) -> list[str]:
    """Go by the text and the last run of a recipe that does not load, as in the middle of an edit."""
    name, text = workspace.relative(file), file.read_text(encoding="utf-8", errors="replace")
    kept = [run.record.code for run in History(workspace.stores).runs() if run.record.file == name][-1:]
    return [path for path in paths if path == name or path in text or any(path in code for code in kept)]
