"""Copy a job's files to and from Ray nodes that cannot see the workspace, through `resources.storage`."""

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
_STATE = ("checkpoints", "kept")  # the parts of the scratch folder that a job resumes from
_SENT = "inputs-sent"  # a marker in the storage, written once all inputs are there


@dataclass(frozen=True)
class StagingArea:
    """The folder `base` in the storage `files`, which mirrors the folder `local` on this machine.

    The methods take paths inside `local`.
    """

    files: fs.FileSystem
    base: str
    local: Path

    def at(self, name: str, local: Path) -> "StagingArea":
        """Return the subfolder `name` of this area, as a mirror of another folder `local`."""
        return StagingArea(self.files, f"{self.base}/{name}", local)

    def has_inputs(self) -> bool:
        """Return whether `send_inputs` has finished filling this area."""
        return self.files.get_file_info(f"{self.base}/{_SENT}").type != fs.FileType.NotFound

    def upload(self, path: Path) -> None:
        """Copy a file or a folder to the storage, with any empty subfolders."""
        entries = [path, *path.rglob("*")]
        for file in entries:
            if file.is_file():
                self.files.create_dir(self._remote(file).rpartition("/")[0])
                fs.copy_files(str(file), self._remote(file), fs.LocalFileSystem(), self.files)
        for folder in entries:
            if folder.is_dir() and not any(folder.iterdir()):
                self.files.create_dir(self._remote(folder))

    def download(self, path: Path) -> None:
        """Copy a folder from the storage. Do nothing if the storage lacks it."""
        remote = self._remote(path)
        for entry in self.files.get_file_info(fs.FileSelector(remote, allow_not_found=True, recursive=True)):
            target = path / Path(entry.path).relative_to(remote)
            if entry.is_file:
                target.parent.mkdir(parents=True, exist_ok=True)
                fs.copy_files(entry.path, str(target), self.files, fs.LocalFileSystem())
            else:
                target.mkdir(parents=True, exist_ok=True)

    def remove(self, path: Path) -> None:
        """Delete a folder from the storage, if it is there."""
        with suppress(FileNotFoundError):
            self.files.delete_dir(self._remote(path))

    def _remote(self, path: Path) -> str:
        return "/".join([self.base, *path.relative_to(self.local).parts])


def send_inputs(order: WorkerArgs) -> StagingArea:
    """Upload the job's dependencies and checkpoints to `resources.storage`, and return their place there.

    The place is named after the work folder's uid. So only this workspace uses it, and only for these settings and
    inputs, and a job that is resumed uploads nothing again.
    """
    spec, context = order.spec, order.context
    storage = str(context.resources.storage)
    if outside := [path for path in spec.deps if ".." in Path(path).parts]:
        raise SettingError(
            _KEY, f"cannot carry {outside[0]}, which is outside the workspace. Name it by a path that nodes have."
        )
    try:
        files, base = fs.FileSystem.from_uri(storage if "://" in storage else str(context.root / storage))
        work = WorkFolder(context.scratch.parent)
        name = "/".join([spec.recipe, spec.name, work.run_uid.read_text()])
        staging = StagingArea(files, f"{base.rstrip('/')}/{name}", work.folder)
        if not staging.has_inputs():
            for path in spec.deps:
                if not Path(path).is_absolute():  # every node must have an absolute path itself
                    staging.at("workspace", context.root).upload(context.root / path)
            for name in _STATE:
                staging.upload(context.scratch / name)
            context.watch.start_working()  # raises if an input was edited during the upload
            files.open_output_stream(f"{staging.base}/{_SENT}").close()
        staging.remove(context.out)
    except (OSError, ArrowException) as error:
        raise SettingError(_KEY, redact(f"is {storage}, which cannot be written: {error}")) from error
    return staging


def on_node(order: WorkerArgs, sent: StagingArea, folder: Path) -> WorkerArgs:
    """Return a rank's arguments with the node's own `folder` in place of the workspace.

    The node's main process also downloads the inputs and the checkpoints into that folder.
    """
    original = order.context
    staging = replace(sent, local=folder)
    root = folder / "workspace"
    out = folder / original.out.name
    scratch = folder / original.scratch.name
    # The job's own process watches the inputs for edits. The rank needs only their hashes.
    watch = Watch()
    watch.hashes = {root / path: original.watch.hashes[original.root / path] for path in order.spec.deps}
    context = replace(original, root=root, cache=folder / "cache", watch=watch, out=out, scratch=scratch)
    if order.is_local_main_process:
        shutil.rmtree(folder, ignore_errors=True)
        for path in (root, out, scratch):
            path.mkdir(parents=True)
        for path in (root, *(scratch / name for name in _STATE)):
            staging.download(path)
    return replace(order, context=context, mirror=staging)
