"""Fetch what a run lacks from DVC's default remote, and push what it has made.

This uses DVC as a library, because `dvc push` and `dvc pull` copy the whole run cache each time, and the run cache
grows with every run.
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
    """The workspace's default DVC remote.

    If there is none, or `is_wanted` is false, `name` is None and the methods do nothing. A failed fetch is reported
    once, and the run then computes what is missing.
    """

    def __init__(self, workspace: Workspace, note: Callable[[str], None], is_wanted: bool = True) -> None:
        self.workspace = workspace
        self.note = note
        self._hasher = Hasher(workspace.root)
        self.name = None
        if is_wanted and has_dvc(workspace.root):
            from dvc.config import Config

            self._config = Config(str(workspace.root / ".dvc"))
            self.name = self._config["core"].get("remote")
        self.pulled: set[str] = set()  # the hashes that have been downloaded
        self._can_pull = self.name is not None
        self._has_run_cache = False

    def pull_sources(self) -> None:
        """Pull the missing files that `dvc add` tracks. A file that differs is left alone, since it may be an edit."""
        if not self.name:
            return
        root = self.workspace.root
        listed = git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.dvc") or ""
        for name in listed.split("\0"):
            file = root / name
            # A released version is pulled only when it is needed.
            if not file.is_file() or file.parent == root / champions.FOLDER:
                continue
            if not all((file.parent / out["path"]).exists() for out in parse_yaml(file.read_text())["outs"]):
                self.note(f"Pulling {self.workspace.relative(file.with_suffix(''))} from {self.name}.")
                run_dvc(root, "pull", "--quiet", str(file))

    def fetch(self, hashes: Iterable[str]) -> None:
        """Download into DVC's cache those of the outputs `hashes` that the remote has."""
        if not self._can_pull:
            return
        hashes = list(hashes)
        if not hashes:
            return
        before = len(self.pulled)
        with self._pulling() as repo:
            # The first pass gets each folder's listing, and the second gets the files that it lists.
            for _ in range(2):
                if missing := [md5 for md5 in _with_files(repo, hashes) if not _object_path(repo, md5).exists()]:
                    self.pulled.update(info.value for info in repo.cloud.pull(_hash_infos(missing)).transferred)
        if pulled := len(self.pulled) - before:
            self.note(f"Pulled {pulled} {'file' if pulled == 1 else 'files'} from {self.name}.")

    def fetch_result(self, dvc_file: Path, job: str) -> None:
        """Fetch the job's result, if any clone has run it on the same inputs. `dvc repro` then restores it."""
        from dvc.stage.cache import RunCacheNotSupported, _can_hash

        if not self._can_pull:
            return
        entry = None  # of the run cache
        with self._pulling() as repo, suppress(RunCacheNotSupported):
            if not self._has_run_cache:
                repo.stage_cache.transfer(_run_cache_store(repo), repo.cache.legacy, force=False)
                self._has_run_cache = True
            stage = repo.stage.load_one(str(dvc_file), job)
            stage.save_deps(allow_missing=True)
            if _can_hash(stage):
                entry = repo.stage_cache._load(stage)
        if entry:
            self.fetch(out["md5"] for out in entry.get("outs", ()))

    def push(self, dvc_file: Path, further: Iterable[str] = ()) -> str | None:
        """Push the outputs in dvc.lock, all released versions, the hashes in `further`, and the run cache.

        Return a message if that failed, or else None. A later run pushes what is left.
        """
        if self.name is None:
            return None
        hashes = sorted(out["md5"] for entry in read_lock(dvc_file).values() for out in entry["outs"] if "md5" in out)
        released = {md5 for record in champions.read_records(self.workspace.root) for md5 in record.hashes()}
        hashes += sorted({*further, *released})
        # The remote is not contacted if the last push sent the same hashes to the same URL.
        last_push = self.workspace.state / "pushed" / digest(self.workspace.relative(dvc_file))[:16]
        state = digest(hashes, self._config["remote"].get(self.name, {}).get("url"))
        if last_push.exists() and last_push.read_text() == state:
            return None
        try:
            require_intact_cache(self.workspace.root)
            with self._repo() as repo:
                cached = [md5 for md5 in _with_files(repo, hashes) if _object_path(repo, md5).exists()]
                sent = repo.cloud.push(_hash_infos(cached))
                if sent.failed:
                    raise BurnishError(f"{len(sent.failed)} files were not taken")
                _push_run_cache(repo)
        except Exception as error:  # noqa: BLE001 (each kind of remote has errors of its own)
            return f"Could not push to {self.name}: {_cause(error)}. The results are kept; the next run pushes them."
        write_text(last_push, state)
        if sent.transferred:
            self.note(f"Pushed {len(sent.transferred)} files to {self.name}.")
        return None

    @contextmanager
    def _pulling(self) -> Iterator[Any]:
        """Yield DVC's `Repo` for a download. If the block fails, tell the user and try no further downloads."""
        try:
            with self._repo() as repo:
                yield repo
        except Exception as error:  # noqa: BLE001 (as above)
            self._can_pull = False
            self.note(f"Could not pull from {self.name}: {_cause(error)}. What is missing will be computed here.")

    @contextmanager
    def _repo(self) -> Iterator[Any]:
        """Yield DVC's `Repo` with its logging silenced, since we report its errors ourselves."""
        with self._hasher.repo() as repo:
            for name in ("dvc", "dvc_data", "dvc_objects"):
                logging.getLogger(name).setLevel(logging.CRITICAL)
            yield repo


def _push_run_cache(repo: Any) -> None:
    """Upload the entries of the run cache that the remote lacks."""
    store = _run_cache_store(repo)
    if store.fs.protocol in ("http", "https"):  # DVC keeps no run cache there
        return
    folder = store.fs.join(store.path, "runs")
    # An entry is identified by the last three parts of its path.
    uploaded = {store.fs.parts(path)[-3:] for path in store.fs.find(folder)} if store.fs.exists(folder) else set()
    for file in Path(repo.stage_cache.cache_dir).glob("*/*/*"):
        entry = file.parts[-3:]
        if entry not in uploaded:
            store.fs.makedirs(store.fs.join(folder, *entry[:-1]), exist_ok=True)
            store.fs.put_file(str(file), store.fs.join(folder, *entry))


def _run_cache_store(repo: Any) -> Any:
    """Return the remote's legacy object store, which is where DVC keeps the run cache."""
    return repo.cloud.get_remote_odb(None, hash_name="md5-dos2unix")


def _with_files(repo: Any, hashes: Iterable[str]) -> set[str]:
    """Return `hashes`, and the hashes of the files in each folder among them whose listing is in the cache."""
    listings = [_object_path(repo, md5) for md5 in hashes if md5.endswith(".dir")]
    return {*hashes, *(entry["md5"] for file in listings if file.exists() for entry in read_json(file))}


def _object_path(repo: Any, md5: str) -> Path:
    return Path(repo.cache.local.oid_to_path(md5))


def _hash_infos(hashes: Iterable[str]) -> list[Any]:
    from dvc_data.hashfile.hash_info import HashInfo

    return [HashInfo("md5", md5) for md5 in hashes]


def _cause(error: Exception) -> str:
    return (str(error) or type(error).__name__).splitlines()[0][:300].rstrip(".")
