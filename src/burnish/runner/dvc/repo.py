"""Run git and DVC in a workspace, read and write dvc.lock, and hash paths as DVC does."""

import os
import sqlite3
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from io import StringIO
from pathlib import Path
from typing import Any

import psutil
from ruamel.yaml import YAML, YAMLError
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_fixed

from burnish.errors import BurnishError, UserError
from burnish.recipe.document import parse_yaml
from burnish.recipe.workspace import Workspace
from burnish.system.storage import read_json, write_text

_IGNORED = ("/out/", "/.burnish/", "__pycache__/")


def dvc_command(*arguments: str) -> list[str]:
    """Return the command line for DVC. It waits for DVC's lock instead of failing, so that jobs can run in parallel."""
    return [sys.executable, "-P", "-m", "dvc", "--wait-for-lock", *arguments]


def dvc_environment(**extra: str) -> dict[str, str]:
    """Return an environment in which DVC finds this `burnish`, and runs it in a shell whose quoting we know."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    return {**os.environ, "PATH": path, "SHELL": "/bin/sh", **extra}


def run_dvc(folder: Path, *arguments: str) -> None:
    """Run a DVC command in `folder`. If it fails, raise a `BurnishError` with its output."""
    _run(dvc_command(*arguments), folder, f"dvc {arguments[0]}")


def git(root: Path, *arguments: str) -> str | None:
    """Run a git command in `root`, and return its output, or None if it fails."""
    try:
        done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, check=False)
    except FileNotFoundError as error:
        raise BurnishError("burnish needs git, which is not on the PATH.") from error
    return None if done.returncode else done.stdout.strip()


def git_state(root: Path) -> dict[str, Any] | None:
    """Return the current commit and whether tracked files differ from it, or None before the first commit.

    Changes to dvc.lock and champions/ do not count, since runs make them.
    """
    if (commit := git(root, "rev-parse", "--verify", "HEAD")) is None:
        return None
    is_dirty = bool(git(root, "status", "--porcelain", "--untracked-files=no", "--", ".", ":!*dvc.lock", ":!champions"))
    return {"commit": commit, "is_dirty": is_dirty}


def git_tags(root: Path) -> dict[str, str]:
    """Return `git_state` as tags for an MLflow run."""
    if (state := git_state(root)) is None:
        return {}
    return {"mlflow.source.git.commit": state["commit"], "burnish.git.dirty": str(state["is_dirty"]).lower()}


def has_dvc(root: Path) -> bool:
    """Return whether `dvc init` has been run in the workspace."""
    return (root / ".dvc").is_dir()


def set_up(root: Path) -> None:
    """Initialise git and DVC in the workspace, and add burnish's ignore patterns. What is already there is kept."""
    # A workspace that the repository around it ignores needs a repository of its own.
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
        options = [] if (root / ".git").exists() else ["--subdir"]
        run_dvc(root, "init", "--quiet", *options)


class DamagedLock(UserError):
    """The error for a dvc.lock that cannot be read."""


def lock_files(root: Path) -> list[Path]:
    """Return the dvc.lock of every recipe that has run."""
    return [file for file in (root / "dvc.lock", *root.glob("pipelines/*/dvc.lock")) if file.exists()]


def read_lock(dvc_file: Path) -> dict[str, Any]:
    """Return each job's entry in the dvc.lock beside `dvc_file`, or nothing if there is no dvc.lock.

    DVC rewrites the file in place, so it may be half written. `DamagedLock` is raised if it still is after 2 seconds.
    """
    return _read_whole_lock(dvc_file.with_suffix(".lock"))


@retry(retry=retry_if_exception_type(DamagedLock), stop=stop_after_attempt(20), wait=wait_fixed(0.1), reraise=True)
def _read_whole_lock(lock: Path) -> dict[str, Any]:
    if not lock.exists():
        return {}
    # A file that is cut short may fail to parse, or parse to anything.
    with suppress(YAMLError, ValueError, LookupError, TypeError, AttributeError):
        text = lock.read_text(encoding="utf-8")
        entries = parse_yaml(text)["stages"]
        if text.endswith("\n") and all(out["path"] for entry in entries.values() for out in entry.get("outs", ())):
            return {name: {"outs": [], **entry} for name, entry in entries.items()}
    raise DamagedLock(f"{lock} is damaged. `burnish run` makes it again from DVC's run cache.")


def write_lock(dvc_file: Path, entries: dict[str, Any]) -> None:
    """Replace the dvc.lock beside `dvc_file` with `entries`, which have the form that `read_lock` returns."""
    text = StringIO()
    YAML().dump({"schema": "2.0", "stages": entries}, text)
    write_text(dvc_file.with_suffix(".lock"), text.getvalue())


def is_dvc_at_work(root: Path) -> bool:
    """Return whether a running DVC command has claimed some of the workspace's files, in .dvc/tmp/rwlock."""
    try:
        claims = read_json(root / ".dvc" / "tmp" / "rwlock")
    except (FileNotFoundError, ValueError):
        return False
    writers = list(claims.get("write", {}).values())
    readers = [holder for holders in claims.get("read", {}).values() for holder in holders]
    return any(map(still_claims, writers + readers))


def still_claims(holder: dict[str, Any]) -> bool:
    """Return whether the process behind an entry of .dvc/tmp/rwlock is still running.

    DVC checks only the process id. In a new container or on another node, that id may belong to some other program,
    so this compares the command line too.
    """
    try:
        arguments = " ".join(psutil.Process(holder["pid"]).cmdline())
    except psutil.AccessDenied:
        return True
    except psutil.NoSuchProcess:
        return False
    # DVC spells the program differently from the system, so compare only the arguments after the last slash.
    claimed_arguments = holder["cmd"].partition(" ")[2].rpartition("/")[2]
    return bool(arguments) and arguments.endswith(claimed_arguments)


class Hasher:
    """A function that returns DVC's hash of a file or folder.

    It uses DVC's database of known hashes, so a file that has not changed is not read again. It takes none of DVC's
    locks, so it works while a job is running.
    """

    # DVC's objects are not thread-safe.
    _lock = threading.Lock()

    def __init__(self, root: Path) -> None:
        self.root = root

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        # DVC's `Repo` is left out of a pickle. The other process opens its own.
        return Hasher, (self.root,)

    def __call__(self, path: Path | str) -> str | None:
        """Return the hash of `path`, which may be relative to the workspace, or None if it does not exist."""
        from dvc_data.hashfile.build import build

        absolute = os.path.normpath(self.root / path)
        if not Path(absolute).exists():
            return None
        if self._cannot_open_repo:
            return self._hash_without_repo(absolute)
        with self.repo() as repo:
            *_, built = build(repo.cache.local, absolute, repo.fs, "md5", ignore=repo.dvcignore, dry_run=True)
            return built.hash_info.value

    def object_path(self, md5: str) -> Path:
        """Return where DVC's cache has, or would have, an object."""
        if self._cannot_open_repo:
            from dvc.config import Config

            cache = Config(str(self.root / ".dvc"))["cache"].get("dir") or self.root / ".dvc" / "cache"
            return Path(cache, "files", "md5", md5[:2], md5[2:])
        with self.repo() as repo:
            return Path(repo.cache.local.oid_to_path(md5))

    @contextmanager
    def repo(self) -> Iterator[Any]:
        """Yield DVC's `Repo` for the workspace, to one thread at a time. Do not nest calls."""
        with self._lock:
            yield self._repo

    @cached_property
    def _repo(self) -> Any:
        from dvc.repo import Repo

        return Repo(str(self.root))

    @cached_property
    def _cannot_open_repo(self) -> bool:
        """Whether DVC cannot open the workspace, because it is read-only and lacks folders that DVC would create."""
        if not Workspace(self.root).is_read_only():
            return False
        try:
            with self.repo():
                return False
        except (OSError, sqlite3.OperationalError):
            return True

    def _hash_without_repo(self, path: str) -> str:
        """Hash `path` without a `Repo`, by reading all of its files."""
        from dvc.fs import localfs
        from dvc.ignore import DvcIgnoreFilter
        from dvc_data.hashfile.build import build
        from dvc_data.hashfile.db import HashFileDB

        store = HashFileDB(localfs, str(self.root / ".dvc" / "cache"))
        ignore = DvcIgnoreFilter(localfs, str(self.root))
        with self._lock:
            return build(store, path, localfs, "md5", ignore=ignore, dry_run=True)[-1].hash_info.value


def _run(command: Sequence[str], folder: Path, what: str) -> None:
    done = subprocess.run(command, cwd=folder, env=dvc_environment(), capture_output=True, text=True, check=False)
    if done.returncode:
        raise BurnishError(f"`{what}` failed: {(done.stderr or done.stdout).strip()}")
