"""Where a step keeps its log, its lock and its unfinished work, and how its outputs appear whole."""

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
    workspace: Workspace
    recipe: str
    job: str

    def _under(self, area: str, suffix: str = "") -> Path:
        return self.workspace.state / area / self.recipe / f"{self.job}{suffix}"

    @property
    def log(self) -> Path:
        return self._under("logs", ".log")

    @property
    def lock(self) -> Path:
        """Held by the stage's process."""
        return self._under("locks", ".lock")

    @property
    def unfinished(self) -> Path:
        """Exists from just before DVC deletes the outputs until there are outputs again."""
        return self._under("locks", ".unfinished")

    @property
    def succeeded(self) -> Path:
        """Touched at each success."""
        return self._under("locks", ".succeeded")

    @property
    def kept_checkpoints(self) -> Path:
        return self._under("checkpoints")

    def work(self, fingerprint: str) -> "WorkFolder":
        return WorkFolder(self._under("work") / fingerprint[:16])

    def is_running(self) -> bool:
        return is_locked(self.lock)

    def mark_unfinished(self) -> None:
        self.unfinished.parent.mkdir(parents=True, exist_ok=True)
        self.unfinished.touch()

    def mark_succeeded(self) -> None:
        self.succeeded.touch()
        self.unfinished.unlink(missing_ok=True)


@dataclass(frozen=True)
class WorkFolder:
    """One fingerprint's work. It outlives the stage until DVC has recorded the outputs."""

    folder: Path

    @property
    def scratch(self) -> Path:
        return self.folder / "scratch"

    @property
    def draft(self) -> Path:
        return self.folder / "out"

    @property
    def run_uid(self) -> Path:
        return self.folder / "run-uid"

    @property
    def finished(self) -> Path:
        return self.folder / "finished"

    def publish(self, outputs: Iterable[str], folder: Path) -> None:
        """Each output appears in one rename, in the order given. Links cost neither time nor space."""
        folder.mkdir(parents=True, exist_ok=True)
        for name in outputs:
            source, arriving = self.draft / name, folder / f".{name}.arriving"
            remove(arriving)
            link_tree(source, arriving)
            remove(folder / name)
            arriving.rename(folder / name)


def all_work(workspace: Workspace) -> list[tuple[JobFiles, WorkFolder]]:
    folders = (workspace.state / "work").glob("*/*/*")
    return [(JobFiles(workspace, *folder.parts[-3:-1]), WorkFolder(folder)) for folder in folders]


def drop_recorded_work(workspace: Workspace) -> None:
    """Delete the finished work whose manifest is in a dvc.lock."""
    locks = [workspace.root / "dvc.lock", *workspace.root.glob("pipelines/*/dvc.lock")]
    recorded = "".join(lock.read_text(encoding="utf-8") for lock in locks if lock.exists())
    for _, work in all_work(workspace):
        try:
            manifest = (work.draft / "manifest.json").read_bytes()
        except FileNotFoundError:
            continue
        if hashlib.md5(manifest, usedforsecurity=False).hexdigest() in recorded:
            # The mark goes first, so that what a kill leaves of the rest cannot pass for finished.
            work.finished.unlink(missing_ok=True)
            shutil.rmtree(work.folder, ignore_errors=True)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link_tree(source: Path, target: Path) -> None:
    """A file or a folder."""
    if source.is_dir():
        shutil.copytree(source, target, copy_function=_link_or_copy)
    else:
        _link_or_copy(source, target)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(Path(source).resolve(), target)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)
