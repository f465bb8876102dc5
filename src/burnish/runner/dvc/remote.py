"""DVC's default remote: fetch what a run lacks, and push what it has made.

Through DVC's library, since its commands copy the whole run cache each time, and that grows with every night.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError
from burnish.recipe.document import parse_yaml
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.repo import Hasher, git, has_dvc, read_lock, run_dvc
from burnish.runner.dvc.shared_weights import require_intact_cache
from burnish.system.storage import digest, read_json, write_text
from burnish.tracking import champions


class Remote:
    def __init__(self, workspace: Workspace, note: Callable[[str], None], is_wanted: bool = True) -> None:
        self.workspace, self.note, self._hasher = workspace, note, Hasher(workspace.root)
        self.name = None
        if is_wanted and has_dvc(workspace.root):
            from dvc.config import Config

            self._config = Config(str(workspace.root / ".dvc"))
            self.name = self._config["core"].get("remote")
        self._can_pull, self._has_runs = self.name is not None, False

    def pull_sources(self) -> None:
        """Files that `dvc add` tracks and that are missing. One that differs may have been edited, and stays."""
        root = self.workspace.root
        listed = git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.dvc") if self.name else ""
        for file in (root / name for name in (listed or "").split("\0") if (root / name).is_file()):
            if file.parent == root / champions.FOLDER:  # a version is pulled when it is needed
                continue
            if not all((file.parent / out["path"]).exists() for out in parse_yaml(file.read_text())["outs"]):
                self.note(f"Pulling {self.workspace.relative(file.with_suffix(''))} from {self.name}.")
                run_dvc(root, "pull", "--quiet", str(file))

    def fetch(self, hashes: Iterable[str]) -> None:
        """Into DVC's cache, as far as the remote has them."""
        if self._can_pull and (hashes := list(hashes)):
            with self._pulling() as repo:
                # A folder's listing first, then its files.
                for _ in range(2):
                    if wanted := [one for one in _with_files(repo, hashes) if not _path(repo, one).exists()]:
                        repo.cloud.pull(_infos(wanted))

    def fetch_result(self, dvc_file: Path, job: str) -> None:
        """If any clone has run this step on these very inputs, DVC's run cache will then have the result."""
        from dvc.stage.cache import RunCacheNotSupported, _can_hash

        found = None
        if self._can_pull:
            with self._pulling() as repo, suppress(RunCacheNotSupported):
                if not self._has_runs:
                    repo.stage_cache.transfer(_runs_store(repo), repo.cache.legacy, force=False)
                    self._has_runs = True
                stage = repo.stage.load_one(str(dvc_file), job)
                stage.save_deps(allow_missing=True)
                found = repo.stage_cache._load(stage) if _can_hash(stage) else None
        self.fetch(out["md5"] for out in (found or {}).get("outs", ()))

    def push(self, dvc_file: Path, further: Iterable[str] = ()) -> str | None:
        """What went wrong, if anything. A later run pushes what is left."""
        if self.name is None:
            return None
        hashes = sorted(out["md5"] for entry in read_lock(dvc_file).values() for out in entry["outs"] if "md5" in out)
        hashes += sorted(
            {*further, *(md5 for one in champions.read_records(self.workspace.root) for md5 in one.hashes())}
        )
        pushed = self.workspace.state / "pushed" / digest(self.workspace.relative(dvc_file))[:16]
        state = digest(hashes, self._config["remote"].get(self.name, {}).get("url"))
        if pushed.exists() and pushed.read_text() == state:
            return None
        try:
            require_intact_cache(self.workspace.root)
            with self._repo() as repo:
                sent = repo.cloud.push(_infos(one for one in _with_files(repo, hashes) if _path(repo, one).exists()))
                if sent.failed:
                    raise BurnishError(f"{len(sent.failed)} files were not taken")
                _push_runs(repo)
        except Exception as error:  # noqa: BLE001 (each kind of remote has errors of its own)
            return f"Could not push to {self.name}: {_cause(error)}. The results are kept; the next run pushes them."
        write_text(pushed, state)
        if sent.transferred:
            self.note(f"Pushed {len(sent.transferred)} files to {self.name}.")
        return None

    @contextmanager
    def _pulling(self) -> Iterator[Any]:
        try:
            with self._repo() as repo:
                yield repo
        except Exception as error:  # noqa: BLE001 (as above)
            self._can_pull = False
            self.note(f"Could not pull from {self.name}: {_cause(error)}. What is missing will be computed here.")

    @contextmanager
    def _repo(self) -> Iterator[Any]:
        with self._hasher.repo() as repo:
            for name in ("dvc", "dvc_data", "dvc_objects"):
                logging.getLogger(name).setLevel(logging.CRITICAL)
            yield repo


def _push_runs(repo: Any) -> None:
    store, local = _runs_store(repo), Path(repo.stage_cache.cache_dir)
    if store.fs.protocol in ("http", "https"):  # DVC keeps no run cache there
        return
    folder = store.fs.join(store.path, "runs")
    there = {store.fs.parts(path)[-3:] for path in store.fs.find(folder)} if store.fs.exists(folder) else set()
    for file in (file for file in local.glob("*/*/*") if file.parts[-3:] not in there):
        store.fs.makedirs(store.fs.join(folder, *file.parts[-3:-1]), exist_ok=True)
        store.fs.put_file(str(file), store.fs.join(folder, *file.parts[-3:]))


def _runs_store(repo: Any) -> Any:
    return repo.cloud.get_remote_odb(None, hash_name="md5-dos2unix")


def _with_files(repo: Any, hashes: Iterable[str]) -> set[str]:
    listings = [_path(repo, one) for one in hashes if one.endswith(".dir")]
    return {*hashes, *(entry["md5"] for file in listings if file.exists() for entry in read_json(file))}


def _path(repo: Any, md5: str) -> Path:
    return Path(repo.cache.local.oid_to_path(md5))


def _infos(hashes: Iterable[str]) -> list[Any]:
    from dvc_data.hashfile.hash_info import HashInfo

    return [HashInfo("md5", one) for one in hashes]


def _cause(error: Exception) -> str:
    return (str(error) or type(error).__name__).splitlines()[0][:300].rstrip(".")
