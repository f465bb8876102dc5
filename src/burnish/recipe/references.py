"""Resolve the names and paths in a recipe to stages, folders, Hub ids and the paths that DVC watches."""

import difflib
import glob
import os
import re
from pathlib import Path

from burnish.data.sources import matching_files
from burnish.errors import Key, SettingError, UserError, suggest
from burnish.kinds.context import Location
from burnish.kinds.stage import BASE, Input, Product
from burnish.recipe import past_runs
from burnish.recipe.loading import Recipe
from burnish.runner.dvc.ignore import unhashed_paths

_MODELS = (Product.model, Product.reward_model)
_KEPT_STEP = re.compile(r"[^/]+/step-\d+")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\S+)?")


def stage_folder(recipe: Recipe, stage: str) -> str:
    """Return the folder of a stage's outputs, from the workspace."""
    return f"out/{recipe.name}/{stage}"


def resolve(recipe: Recipe, wanted: Input) -> Location:
    """Return the location that an input's name refers to, before any pins are applied.

    So for a Hub model, `hub` is as the recipe wrote it and `commit` is not set. A past run gets a placeholder path.
    """
    name = wanted.name
    if name == BASE:
        if Product.model not in wanted.accepts:
            raise SettingError(wanted.key, f"is base, which is a model. {_choices(recipe, wanted)}")
        with recipe.document.placing():
            if recipe.model == BASE:
                raise SettingError(("model",), "is base, which is the name for this very model. Give a Hub id.")
            return resolve(recipe, Input(("model",), recipe.model, (Product.model,)))
    stage, kept_step = name.split("/") if _KEPT_STEP.fullmatch(name) else (name, "")
    if stage in recipe.entries:
        return _stage_output(recipe, wanted, stage, kept_step)
    if past_runs.is_past(name) and set(wanted.accepts) & set(_MODELS):
        return Location(path=f"{past_runs.FOLDER}/{name}")
    known = [*recipe.entries, BASE]
    # Only a model can come from outside the recipe. A release stands for its champion.
    if wanted.accepts == (Product.release,) or not set(wanted.accepts) <= {*_MODELS, Product.release}:
        hint = suggest(name, known) if difflib.get_close_matches(name, known) else f" {_choices(recipe, wanted)}"
        raise SettingError(wanted.key, f"is {name}, which is not a stage.{hint}")
    return _outside_model(recipe, wanted, known)


def dependencies(recipe: Recipe, key: Key, pattern: str) -> list[str]:
    """Return the paths that DVC must watch for a file, a folder or a glob."""
    root = recipe.workspace.root
    try:
        files = matching_files(root, pattern)
    except UserError as error:
        raise SettingError(key, f"names what cannot be read. {error}") from error
    path = Path(pattern).expanduser()
    # DVC takes no globs, and a list of today's matches would miss tomorrow's file.
    while not (root / path).exists() and glob.has_magic(str(path)):
        path = path.parent
    watched = [_watchable(recipe, key, path)]
    # DVC's hash of a folder skips linked folders and ignored files, so those are listed one by one.
    for skipped in unhashed_paths(root, root / path, files):
        watched.append(_watchable(recipe, key, path / skipped.relative_to(root / path)))
    return watched


def template_deps(recipe: Recipe) -> list[str]:
    """Return the path of the recipe's own chat template, if it has one."""
    file = recipe.chat.template_file()
    return dependencies(recipe, ("chat_template",), str(file)) if file else []


def _stage_output(recipe: Recipe, wanted: Input, name: str, kept_step: str) -> Location:
    """Return the location of the main output of the stage `name`, or of a step that it keeps, such as `step-40`."""
    stage = recipe.entries[name].stage
    product = stage.product()
    if product not in wanted.accepts:
        raise SettingError(
            wanted.key, f"is {wanted.name}, which makes {_with_article(product)}. {_choices(recipe, wanted)}"
        )
    if kept_step and "checkpoints" not in stage.outputs():
        raise SettingError(wanted.key, f"is {wanted.name}, and {name} keeps no steps. Give it `keep_checkpoints`.")
    # A smoke run stops long before that step.
    output = f"checkpoints/{kept_step}" if kept_step and not recipe.is_smoke else stage.main_output()
    is_foreign = product in _MODELS and not stage.uses_chat
    return Location(stage=name, path=f"{stage_folder(recipe, name)}/{output}", is_foreign=is_foreign)


def _outside_model(recipe: Recipe, wanted: Input, stages: list[str]) -> Location:
    """Return the location of a model that no stage makes, which is a folder or a Hub id."""
    name = wanted.name
    root = recipe.workspace.root
    folder = Path(name).expanduser()
    if (root / folder).is_dir():
        if not (root / folder / "config.json").is_file():
            raise SettingError(wanted.key, f"is the folder {name}, which holds no config.json and so no model.")
        return Location(path=_watchable(recipe, wanted.key, folder))
    looks_like_stage = "/" not in name and difflib.get_close_matches(name, stages)
    if looks_like_stage or not _HUB_ID.fullmatch(name):
        hint = suggest(name, stages) if looks_like_stage else ""
        raise SettingError(wanted.key, f"is {name}, which is not a stage, a folder or a Hub id.{hint}")
    return Location(hub=name)


def _watchable(recipe: Recipe, key: Key, path: Path) -> str:
    """Return a path as DVC is given it. Refuse one that holds the recipe or overlaps its outputs."""
    root = recipe.workspace.root
    full_path = Path(os.path.normpath(root / path))
    if (root / "out" / recipe.name).resolve().is_relative_to(full_path.resolve()):
        raise SettingError(
            key,
            "makes DVC watch a folder that holds this recipe's outputs. Put the files in a folder such as data/.",
        )
    if recipe.file.is_relative_to(full_path):
        raise SettingError(key, "makes DVC watch the recipe's own folder. Put the files in a folder such as data/.")
    if full_path.is_relative_to(root / "out" / recipe.name):
        raise SettingError(key, "is among this recipe's own outputs. Name the stage that makes it instead.")
    return recipe.workspace.relative(full_path) if full_path.is_relative_to(root) else os.path.normpath(path)


def _choices(recipe: Recipe, wanted: Input) -> str:
    """Return a sentence that says what an input must be, and which stages would do."""
    fitting = [name for name, entry in recipe.entries.items() if entry.stage.product() in wanted.accepts]
    needs = f"It must be {' or '.join(map(_with_article, wanted.accepts))}"
    return f"{needs}: {', '.join(fitting)}." if fitting else f"{needs}, and no stage of this recipe makes one."


def _with_article(product: Product) -> str:
    return f"{'an' if product[0] in 'aeiou' else 'a'} {product}"
