"""`burnish default`: choose the recipe that commands and a bare `dvc repro` use."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from burnish.errors import UserError
from burnish.recipe.workspace import GENERATED, Workspace
from burnish.runner.dvc.plan import read_graph, write_dvc_file
from burnish.runner.dvc.recovery import exclusive_workspace
from burnish.system.storage import write_text


def make_default(workspace: Workspace, file: Path, note: Callable[[str], None]) -> None:
    """Give the root dvc.yaml and dvc.lock to the recipe in `file`, and move those of the old default to pipelines/.

    The paths in a dvc.lock count from the workspace wherever it lies, so every result stays fresh.
    """
    root_file = workspace.root / "dvc.yaml"
    with exclusive_workspace(workspace, note):
        graph = read_graph(workspace, file)
        old = workspace.recipe_behind(root_file)
        if old is None and root_file.exists():
            raise UserError("The workspace's dvc.yaml was not written by burnish. Move it, and try again.")
        if old is not None and old != file:
            _move_lock(root_file, workspace.in_pipelines(old))
        # From here on the recipe is the default one, so after a kill this command can be repeated.
        write_text(root_file, GENERATED.format(graph.recipe.document.name) + "\n")
        own_file = workspace.in_pipelines(file)
        _move_lock(own_file, root_file)
        own_file.unlink(missing_ok=True)
        with suppress(OSError):  # it may hold files of the user's
            own_file.parent.rmdir()
        write_dvc_file(graph)
        if old is not None and old != file and old.exists():
            try:
                write_dvc_file(read_graph(workspace, old))
            except UserError as error:
                note(f"{workspace.relative(old)} keeps its results, and gets a dvc.yaml when it next runs. {error}")


def _move_lock(source_dvc_file: Path, target_dvc_file: Path) -> None:
    lock = source_dvc_file.with_suffix(".lock")
    if lock.exists():
        target_dvc_file.parent.mkdir(parents=True, exist_ok=True)
        lock.replace(target_dvc_file.with_suffix(".lock"))
