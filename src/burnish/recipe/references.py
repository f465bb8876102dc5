"""What the names and paths in a recipe refer to."""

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
    return f"out/{recipe.name}/{stage}"


def resolve(recipe: Recipe, wanted: Input) -> Location:
    """For a model on the Hub, `hub` is as the recipe wrote it and `commit` is not yet set. Nor is a past run's path."""
    name = wanted.name
    if name == BASE:
        if Product.model not in wanted.accepts:
            raise SettingError(wanted.key, f"is base, which is a model. {_choices(recipe, wanted)}")
        with recipe.document.placing():
            if recipe.model == BASE:
                raise SettingError(("model",), "is base, which is the name for this very model. Give a Hub id.")
            return resolve(recipe, Input(("model",), recipe.model, (Product.model,)))
    stage, _, kept = name.partition("/") if _KEPT_STEP.fullmatch(name) else (name, "", "")
    if entry := recipe.entries.get(stage):
        product = entry.stage.product()
        if product not in wanted.accepts:
            raise SettingError(wanted.key, f"is {name}, which makes {_a(product)}. {_choices(recipe, wanted)}")
        if kept and "checkpoints" not in entry.stage.outputs():
            raise SettingError(wanted.key, f"is {name}, and {stage} keeps no steps. Give it `keep_checkpoints`.")
        # A smoke run stops long before that step.
        output = f"checkpoints/{kept}" if kept and not recipe.is_smoke else entry.stage.main_output()
        is_foreign = product in _MODELS and not entry.stage.uses_chat
        return Location(stage=stage, path=f"{stage_folder(recipe, stage)}/{output}", is_foreign=is_foreign)
    if past_runs.is_past(name) and set(wanted.accepts) & set(_MODELS):
        return Location(path=f"{past_runs.FOLDER}/{name}")
    known = [*recipe.entries, BASE]
    if not set(wanted.accepts) <= set(_MODELS):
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
    watched = _watchable(recipe, key, path)
    unhashed = (path / one.relative_to(root / path) for one in unhashed_paths(root, root / path, files))
    return [watched, *(_watchable(recipe, key, one) for one in unhashed)]


def template_deps(recipe: Recipe) -> list[str]:
    """Return the path of the recipe's own chat template, if it has one."""
    file = recipe.chat.template_file()
    return dependencies(recipe, ("chat_template",), str(file)) if file else []


def _outside_model(recipe: Recipe, wanted: Input, stages: list[str]) -> Location:
    name, root = wanted.name, recipe.workspace.root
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
    root = recipe.workspace.root
    whole = Path(os.path.normpath(root / path))
    if (root / "out" / recipe.name).resolve().is_relative_to(whole.resolve()):
        raise SettingError(
            key,
            "makes DVC watch a folder that holds this recipe's outputs. Put the files in a folder such as data/.",
        )
    if recipe.file.is_relative_to(whole):
        raise SettingError(key, "makes DVC watch the recipe's own folder. Put the files in a folder such as data/.")
    if whole.is_relative_to(root / "out" / recipe.name):
        raise SettingError(key, "is among this recipe's own outputs. Name the stage that makes it instead.")
    return recipe.workspace.relative(whole) if whole.is_relative_to(root) else os.path.normpath(path)


def _choices(recipe: Recipe, wanted: Input) -> str:
    fitting = [name for name, entry in recipe.entries.items() if entry.stage.product() in wanted.accepts]
    needs = f"It must be {' or '.join(map(_a, wanted.accepts))}"
    return f"{needs}: {', '.join(fitting)}." if fitting else f"{needs}, and no stage of this recipe makes one."


def _a(product: Product) -> str:
    return f"{'an' if product[0] in 'aeiou' else 'a'} {product}"
