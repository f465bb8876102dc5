"""Where a job keeps its log, its lock and its unfinished work, and how it publishes its outputs.

DVC deletes a job's outputs before it runs the job. So a job writes into a work folder under .burnish/, which survives
a kill, and moves its outputs to out/ only when they are complete.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from burnish.recipe.workspace import Workspace
from burnish.system.storage import is_locked


@dataclass(frozen=True)
class JobFiles:
    """The files of one job under .burnish/."""

    workspace: Workspace
    recipe: str
    job: str

    def _under(self, area: str, suffix: str = "") -> Path:
        return self.workspace.state / area / self.recipe / f"{self.job}{suffix}"

    @property
    def log(self) -> Path:
        """The file that receives everything the job prints."""
        return self._under("logs", ".log")

    @property
    def lock(self) -> Path:
        """The file that the job's process keeps locked while it runs."""
        return self._under("locks", ".lock")

    @property
    def unfinished(self) -> Path:
        """A marker that exists from just before DVC deletes the job's outputs until it has outputs again."""
        return self._under("locks", ".unfinished")

    @property
    def succeeded(self) -> Path:
        """A marker whose modification time is that of the job's last success."""
        return self._under("locks", ".succeeded")

    @property
    def kept_checkpoints(self) -> Path:
        """The folder that holds the checkpoints of the finished job, if `resources.keep_checkpoints` is set."""
        return self._under("checkpoints")

    def work(self, fingerprint: str) -> "WorkFolder":
        """Return the work folder for `fingerprint`, which is a hash of the job's settings and inputs."""
        return WorkFolder(self._under("work") / fingerprint[:16])

    def is_running(self) -> bool:
        """Return whether a process is running the job now."""
        return is_locked(self.lock)

    def mark_unfinished(self) -> None:
        """Note that the outputs may be gone or incomplete, so that recovery restores the last good ones."""
        self.unfinished.parent.mkdir(parents=True, exist_ok=True)
        self.unfinished.touch()

    def mark_succeeded(self) -> None:
        """Note the time of a success, and remove the `unfinished` marker."""
        self.succeeded.touch()
        self.unfinished.unlink(missing_ok=True)


@dataclass(frozen=True)
class WorkFolder:
    """Where a job works on one set of settings and inputs. It is kept until DVC has recorded the outputs."""

    folder: Path

    @property
    def scratch(self) -> Path:
        """The folder for checkpoints and whatever else the job resumes from."""
        return self.folder / "scratch"

    @property
    def draft(self) -> Path:
        """The folder into which the job writes its outputs, before they are published."""
        return self.folder / "out"

    @property
    def run_uid(self) -> Path:
        """The file with the uid of the job's MLflow run, so that a resumed job continues the same run."""
        return self.folder / "run-uid"

    @property
    def finished(self) -> Path:
        """A marker that the draft is complete."""
        return self.folder / "finished"

    def publish(self, outputs: Iterable[str], folder: Path) -> None:
        """Put the draft's `outputs` into `folder`, in the order given.

        Each output appears in one rename, so it is never seen half written. Its files are hard links, which cost
        neither time nor space.
        """
        folder.mkdir(parents=True, exist_ok=True)
        for name in outputs:
            arriving = folder / f".{name}.arriving"
            remove(arriving)
            link_tree(self.draft / name, arriving)
            remove(folder / name)
            arriving.rename(folder / name)


def all_work(workspace: Workspace) -> list[tuple[JobFiles, WorkFolder]]:
    """Return every work folder in the workspace, with the job that it belongs to."""
    work = []
    for folder in (workspace.state / "work").glob("*/*/*"):
        recipe, job = folder.parts[-3:-1]
        work.append((JobFiles(workspace, recipe, job), WorkFolder(folder)))
    return work


def drop_recorded_work(workspace: Workspace) -> None:
    """Delete the work folders whose outputs DVC has recorded, as shown by the manifest's hash in a dvc.lock."""
    locks = [workspace.root / "dvc.lock", *workspace.root.glob("pipelines/*/dvc.lock")]
    recorded = "".join(lock.read_text(encoding="utf-8") for lock in locks if lock.exists())
    for _, work in all_work(workspace):
        try:
            manifest = (work.draft / "manifest.json").read_bytes()
        except FileNotFoundError:
            continue
        if hashlib.md5(manifest, usedforsecurity=False).hexdigest() in recorded:
            # Remove the marker first, so that a folder which a kill leaves half deleted does not look finished.
            work.finished.unlink(missing_ok=True)
            shutil.rmtree(work.folder, ignore_errors=True)


def remove(path: Path) -> None:
    """Delete a file, a link or a folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link_tree(source: Path, target: Path) -> None:
    """Copy a file or a folder to `target`, with hard links where the file system allows them."""
    if source.is_dir():
        shutil.copytree(source, target, copy_function=_link_or_copy)
    else:
        _link_or_copy(source, target)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(Path(source).resolve(), target)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)
