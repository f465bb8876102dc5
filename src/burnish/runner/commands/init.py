"""`burnish init`: make a new workspace, from a recipe that ships with burnish or for the user's data file."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import chdir
from importlib.resources import files
from pathlib import Path

from burnish.data.readers.files import source_files
from burnish.data.readers.image_folders import written_paths
from burnish.data.sources import Source
from burnish.errors import UserError, suggest
from burnish.recipe.starter import starter_recipe
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc import repo
from burnish.runner.dvc.plan import read_graph, write_dvc_file
from burnish.system.storage import write_bytes, write_text

_SCHEMA = "recipe.schema.json"


def make_workspace(folder: Path, recipe: str, note: Callable[[str], None] = print) -> str:
    """Set up git, DVC and a shipped recipe with its data in `folder`. Return the recipe's path in the workspace."""
    shipped = Path(str(files("burnish.params")))
    names = [file.stem for file in shipped.glob("*.yaml")]
    if recipe not in names:
        raise UserError(f"--recipe {recipe}: burnish ships no such recipe.{suggest(recipe, names)}")
    sources = [file for file in (*shipped.glob(f"{recipe}.*"), *shipped.glob(f"{recipe}/*")) if file.is_file()]
    copies = {Path("params", source.relative_to(shipped)): source for source in sources}
    _require_room(folder, copies)
    return _set_up(folder, recipe, copies, note)


def make_starter(
    folder: Path, data: Path, model: str | None, columns: Mapping[str, str | None], note: Callable[[str], None] = print
) -> str:
    """Set up git and DVC in `folder`, with the file `data` and a recipe that trains on it. Return the recipe's path."""
    if not data.is_file():
        raise UserError(f"--data {data} is not a file.")
    root = folder.resolve()
    recipe = re.sub(r"[^\w-]+", "-", data.name.partition(".")[0]).strip("-_") or "model"
    # A file that is in the workspace already stays where it is.
    is_inside = data.resolve().is_relative_to(root)
    path = data.resolve().relative_to(root) if is_inside else Path("data", data.name)
    copies = {} if is_inside else {path: data}
    file = Path("params", f"{recipe}.yaml")
    _require_room(folder, [file, *copies])
    if model and Path(model).is_dir():
        model = os.path.relpath(model, root)
    elif model and model.startswith((".", "/", "~")):
        raise UserError(f"--model {model} is not a folder.")
    text = starter_recipe(data, path.as_posix(), model, columns, note)
    if not is_inside:
        copies |= (images := _images_of(data, columns))
        _require_room(folder, images)
    write_text(root / file, text)
    return _set_up(folder, recipe, copies, note)


def _images_of(data: Path, columns: Mapping[str, str | None]) -> dict[Path, Path]:
    """Return the images that a data file names by relative paths, each under its path in the workspace."""
    source = Source(path=data.name, columns=dict(columns))
    [file] = source_files(source, data.parent.absolute(), None)
    images = {
        Path(os.path.normpath("data" / path)): data.parent / path for path in written_paths(file, source, columns)
    }
    return {to: image for to, image in images.items() if image.is_file() and to.parts[0] not in ("/", "..")}


def _require_room(folder: Path, paths: Iterable[Path]) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder for the workspace.")
    for path in paths:
        if (folder / path).exists():
            raise UserError(f"{folder / path} exists already. Name another folder.")


def _set_up(folder: Path, recipe: str, copies: Mapping[Path, Path], note: Callable[[str], None]) -> str:
    """Copy each source in `copies` to its path in the workspace, and add the files of git, DVC and Prefect."""
    root = folder.resolve()
    for path, source in copies.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, root / path)
    write_bytes(root / "params" / _SCHEMA, (files("burnish.params") / _SCHEMA).read_bytes())
    if not (root / "prefect.yaml").exists():
        deployment = (files("burnish") / "flows" / "prefect.yaml").read_text(encoding="utf-8")
        write_text(root / "prefect.yaml", deployment.replace("quickstart", recipe))
    repo.set_up(root)
    file = root / "params" / f"{recipe}.yaml"
    try:
        with chdir(root):
            write_dvc_file(read_graph(Workspace(root), file))
    except UserError as error:
        note(f"The recipe cannot run yet, so mend this first: {error}")
    return file.relative_to(root).as_posix()
