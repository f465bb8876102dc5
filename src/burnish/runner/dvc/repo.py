"""git and DVC, as a workspace needs them."""

import os
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
from ruamel.yaml import YAMLError

from burnish.errors import BurnishError, UserError
from burnish.recipe.document import parse_yaml
from burnish.recipe.workspace import Workspace
from burnish.system.storage import read_json, write_text

_IGNORED = ("/out/", "/.burnish/", "__pycache__/")


def dvc_command(*arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", "dvc", "--wait-for-lock", *arguments]


def dvc_environment(**extra: str) -> dict[str, str]:
    """DVC must find this `burnish`, and run it with a shell whose quoting we know."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    return {**os.environ, "PATH": path, "SHELL": "/bin/sh", **extra}


def run_dvc(folder: Path, *arguments: str) -> None:
    _run(dvc_command(*arguments), folder, f"dvc {arguments[0]}")


def git(root: Path, *arguments: str) -> str | None:
    """What git prints, or None if it says no."""
    try:
        done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, check=False)
    except FileNotFoundError as error:
        raise BurnishError("burnish needs git, which is not on the PATH.") from error
    return None if done.returncode else done.stdout.strip()


def git_state(root: Path) -> dict[str, Any] | None:
    if (commit := git(root, "rev-parse", "--verify", "HEAD")) is None:
        return None
    is_dirty = bool(git(root, "status", "--porcelain", "--untracked-files=no", "--", ".", ":!*dvc.lock", ":!champions"))
    return {"commit": commit, "is_dirty": is_dirty}


def git_tags(root: Path) -> dict[str, str]:
    if (state := git_state(root)) is None:
        return {}
    return {"mlflow.source.git.commit": state["commit"], "burnish.git.dirty": str(state["is_dirty"]).lower()}


def has_dvc(root: Path) -> bool:
    return (root / ".dvc").is_dir()


def set_up(root: Path) -> None:
    """Give a workspace git and DVC, unless it has them."""
    is_ignored = not has_dvc(root) and git(root, "check-ignore", "params") is not None
    if is_ignored or git(root, "rev-parse", "--show-toplevel") is None:
        _run(["git", "init", "--quiet"], root, "git init")
    for name, patterns in (
        (".gitignore", _IGNORED),
        (".dvcignore", ("/.burnish/", "/.venv/", "__pycache__/")),
    ):
        lines = (root / name).read_text(encoding="utf-8").splitlines() if (root / name).exists() else []
        if missing := [pattern for pattern in patterns if pattern not in lines]:
            write_text(root / name, "\n".join([*lines, *missing]) + "\n")
    if not has_dvc(root):
        run_dvc(root, "init", "--quiet", *([] if (root / ".git").exists() else ["--subdir"]))


class DamagedLock(UserError):
    """dvc.lock cannot be read."""


def lock_files(root: Path) -> list[Path]:
    """Return the dvc.lock of every recipe that has run."""
    return [file for file in (root / "dvc.lock", *root.glob("pipelines/*/dvc.lock")) if file.exists()]


def read_lock(dvc_file: Path) -> dict[str, Any]:
    """dvc.lock's entry for each stage. DVC writes the file in place, so a reader may have to look again."""
    lock = dvc_file.with_suffix(".lock")
    for _ in range(20):
        if not lock.exists():
            return {}
        with suppress(YAMLError, ValueError, LookupError, TypeError, AttributeError):
            stages = parse_yaml(text := lock.read_text(encoding="utf-8"))["stages"]
            if text.endswith("\n") and all(out["path"] for entry in stages.values() for out in entry.get("outs", ())):
                return {name: {"outs": [], **entry} for name, entry in stages.items()}
        time.sleep(0.1)
    raise DamagedLock(f"{lock} is damaged. `burnish run` makes it again from DVC's run cache.")


def is_dvc_at_work(root: Path) -> bool:
    """Whether a DVC command holds some of the workspace's files."""
    try:
        held = read_json(root / ".dvc" / "tmp" / "rwlock")
    except (FileNotFoundError, ValueError):
        return False
    holders = [
        *held.get("write", {}).values(),
        *(one for many in held.get("read", {}).values() for one in many),
    ]
    return any(map(still_claims, holders))


def still_claims(holder: dict[str, Any]) -> bool:
    """DVC goes by the process id alone, which in a new container or on another node is some other program's."""
    try:
        arguments = " ".join(psutil.Process(holder["pid"]).cmdline())
    except psutil.AccessDenied:
        return True
    except psutil.NoSuchProcess:
        return False
    return bool(arguments) and arguments.endswith(holder["cmd"].partition(" ")[2].rpartition("/")[2])


class Hasher:
    """DVC's own hash of a path, through its memory of files that have not changed, and without its locks."""

    # DVC's objects are not made for threads.
    _lock = threading.Lock()

    def __init__(self, root: Path) -> None:
        self.root = root

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Hasher, (self.root,)

    def __call__(self, path: Path | str) -> str | None:
        from dvc_data.hashfile.build import build

        whole = os.path.normpath(self.root / path)
        if not Path(whole).exists():
            return None
        if self._is_locked_out:
            return self._hash_afresh(whole)
        with self.repo() as repo:
            *_, found = build(repo.cache.local, whole, repo.fs, "md5", ignore=repo.dvcignore, dry_run=True)
            return found.hash_info.value

    def object_path(self, md5: str) -> Path:
        """Return where DVC's cache has, or would have, an object."""
        if self._is_locked_out:
            from dvc.config import Config

            cache = Config(str(self.root / ".dvc"))["cache"].get("dir") or self.root / ".dvc" / "cache"
            return Path(cache, "files", "md5", md5[:2], md5[2:])
        with self.repo() as repo:
            return Path(repo.cache.local.oid_to_path(md5))

    @contextmanager
    def repo(self) -> Iterator[Any]:
        with self._lock:
            yield self._repo

    @cached_property
    def _repo(self) -> Any:
        from dvc.repo import Repo

        return Repo(str(self.root))

    @cached_property
    def _is_locked_out(self) -> bool:
        """Whether the workspace is read-only and DVC cannot open it, for want of folders that it would make."""
        if not Workspace(self.root).is_read_only():
            return False
        try:
            with self.repo():
                return False
        except (OSError, sqlite3.OperationalError):
            return True

    def _hash_afresh(self, path: str) -> str:
        from dvc.fs import localfs
        from dvc.ignore import DvcIgnoreFilter
        from dvc_data.hashfile.build import build
        from dvc_data.hashfile.db import HashFileDB

        store, ignore = HashFileDB(localfs, str(self.root / ".dvc" / "cache")), DvcIgnoreFilter(localfs, str(self.root))
        with self._lock:
            return build(store, path, localfs, "md5", ignore=ignore, dry_run=True)[-1].hash_info.value


def _run(command: Sequence[str], folder: Path, what: str) -> None:
    done = subprocess.run(command, cwd=folder, env=dvc_environment(), capture_output=True, text=True, check=False)
    if done.returncode:
        raise BurnishError(f"`{what}` failed: {(done.stderr or done.stdout).strip()}")
