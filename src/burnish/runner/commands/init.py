"""`burnish init`: make a new workspace from a recipe that ships with burnish."""

import shutil
from collections.abc import Callable
from contextlib import chdir
from importlib.resources import files
from pathlib import Path

from burnish.errors import UserError, suggest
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
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder for the workspace.")
    root = folder.resolve()
    sources = [file for file in (*shipped.glob(f"{recipe}.*"), *shipped.glob(f"{recipe}/*")) if file.is_file()]
    targets = {root / "params" / source.relative_to(shipped): source for source in sources}
    for target in targets:
        if target.exists():
            raise UserError(f"{folder / target.relative_to(root)} exists already. Name another folder.")
    for target, source in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    write_bytes(root / "params" / _SCHEMA, (shipped / _SCHEMA).read_bytes())
    if not (root / "prefect.yaml").exists():
        deployment = (files("burnish") / "flows" / "prefect.yaml").read_text(encoding="utf-8")
        write_text(root / "prefect.yaml", deployment.replace("quickstart", recipe))
    repo.set_up(root)
    file = root / "params" / f"{recipe}.yaml"
    try:
        with chdir(root):
            write_dvc_file(read_graph(Workspace(root), file))
    except UserError as error:
        note(f"The recipe needs your data before it can run. {error}")
    return file.relative_to(root).as_posix()
