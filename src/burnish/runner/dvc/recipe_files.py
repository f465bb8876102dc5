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
    """Return the recipes in params/, and any other that has been planned or run. Some may no longer exist."""
    planned = [workspace.root / "dvc.yaml", *workspace.root.glob("pipelines/*/dvc.yaml")]
    recipes = {*workspace.recipes(), *filter(None, map(workspace.recipe_behind, planned))}
    return sorted(recipes | {workspace.root / run.record.file for run in History(workspace.stores).runs()})


def other_readers(workspace: Workspace, paths: Collection[str], recipe: str) -> dict[str, list[str]]:
    """Return, for each of `paths`, the recipes other than `recipe` that read it. Paths without any are left out."""
    if not paths:
        return {}
    readers: dict[str, list[str]] = {}
    for file in known_recipes(workspace):
        name = workspace.relative(file)
        if name != recipe and file.is_file():
            for path in _read_by(workspace, file, paths):
                readers.setdefault(path, []).append(name)
    return readers


def _read_by(workspace: Workspace, file: Path, paths: Collection[str]) -> list[str]:
    """Return those of `paths` that the recipe in `file` reads."""
    try:
        graph = read_graph(workspace, file)
    except UserError:
        return _read_by_broken(workspace, file, paths)
    recipe = graph.recipe
    deps = [str(lock_file(recipe)), *(document.name for document in recipe.document.chain()), *recipe.plugins]
    deps += [path for job in graph.jobs.values() for path in job.spec.deps]
    places = {os.path.realpath(workspace.root / dep) for dep in deps}
    return [path for path in paths if any(map((workspace.root / path).resolve().is_relative_to, places))]


def _read_by_broken(workspace: Workspace, file: Path, paths: Collection[str]) -> list[str]:
    """Do as `_read_by` for a recipe that does not load, as in the middle of an edit.

    A path counts as read if the recipe's text mentions it, or if the recipe's last run used it.
    """
    name = workspace.relative(file)
    text = file.read_text(encoding="utf-8", errors="replace")
    runs = [run for run in History(workspace.stores).runs() if run.record.file == name]
    last_code = runs[-1].record.code if runs else {}
    return [path for path in paths if path == name or path in text or path in last_code]
