"""`resources.storage`: how a stage's files reach nodes that do not see the workspace, and come back."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pyarrow import ArrowException, fs

from burnish.core.watch import Watch
from burnish.errors import SettingError
from burnish.runner.job_files import WorkFolder
from burnish.runner.launch.worker import WorkerArgs
from burnish.system.secrets import redact

_KEY = ("resources", "storage")
_STATE = ("checkpoints", "kept")  # of the scratch folder, what a stage resumes from
_SENT = "inputs-sent"


@dataclass(frozen=True)
class StagingArea:
    """`local` on this machine, and `base` in the storage."""

    files: fs.FileSystem
    base: str
    local: Path

    def at(self, name: str, local: Path) -> "StagingArea":
        return StagingArea(self.files, f"{self.base}/{name}", local)

    def has_inputs(self) -> bool:
        return self.files.get_file_info(f"{self.base}/{_SENT}").type != fs.FileType.NotFound

    def upload(self, path: Path) -> None:
        for file in (one for one in (path, *path.rglob("*")) if one.is_file()):
            self.files.create_dir(self._remote(file).rpartition("/")[0])
            fs.copy_files(str(file), self._remote(file), fs.LocalFileSystem(), self.files)
        for folder in (one for one in (path, *path.rglob("*")) if one.is_dir() and not any(one.iterdir())):
            self.files.create_dir(self._remote(folder))

    def download(self, path: Path) -> None:
        """A folder, if the storage has it."""
        for found in self.files.get_file_info(fs.FileSelector(self._remote(path), True, True)):
            target = path / Path(found.path).relative_to(self._remote(path))
            (target.parent if found.is_file else target).mkdir(parents=True, exist_ok=True)
            if found.is_file:
                fs.copy_files(found.path, str(target), self.files, fs.LocalFileSystem())

    def remove(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            self.files.delete_dir(self._remote(path))

    def _remote(self, path: Path) -> str:
        return "/".join([self.base, *path.relative_to(self.local).parts])


def send_inputs(order: WorkerArgs) -> StagingArea:
    """To a folder of the storage that only this workspace's runs of these settings on these inputs use."""
    context, place = order.context, str(order.context.resources.storage)
    for path in (path for path in order.spec.deps if ".." in Path(path).parts):
        raise SettingError(
            _KEY, f"cannot carry {path}, which is outside the workspace. Name it by a path that nodes have."
        )
    try:
        files, base = fs.FileSystem.from_uri(place if "://" in place else str(context.root / place))
        work = WorkFolder(context.scratch.parent)
        name = "/".join([order.spec.recipe, order.spec.name, work.run_uid.read_text()])
        mirror = StagingArea(files, f"{base.rstrip('/')}/{name}", work.folder)
        if not mirror.has_inputs():
            for path in (path for path in order.spec.deps if not Path(path).is_absolute()):
                mirror.at("workspace", context.root).upload(context.root / path)
            for name in _STATE:
                mirror.upload(context.scratch / name)
            context.watch.start_working()
            files.open_output_stream(f"{mirror.base}/{_SENT}").close()
        mirror.remove(context.out)
    except (OSError, ArrowException) as error:
        raise SettingError(_KEY, redact(f"is {place}, which cannot be written: {error}")) from error
    return mirror


def on_node(order: WorkerArgs, sent: StagingArea, folder: Path) -> WorkerArgs:
    """The order with the node's own `folder` in place of the workspace. The node's first rank fills that."""
    old, mirror, watch = order.context, replace(sent, local=folder), Watch()
    root = folder / "workspace"
    watch.hashes = {root / path: old.watch.hashes[old.root / path] for path in order.spec.deps}
    paths = {"out": folder / old.out.name, "scratch": folder / old.scratch.name}
    context = replace(old, root=root, cache=folder / "cache", watch=watch, out=paths["out"], scratch=paths["scratch"])
    if order.is_local_main_process:
        shutil.rmtree(folder, ignore_errors=True)
        for path in (root, *paths.values()):
            path.mkdir(parents=True)
        for path in (root, *(context.scratch / name for name in _STATE)):
            mirror.download(path)
    return replace(order, context=context, mirror=mirror)
