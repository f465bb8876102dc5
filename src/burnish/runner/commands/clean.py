"""`burnish clean`: find and delete what this workspace made and no longer needs. Released versions stay."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from burnish.recipe import past_runs, variants
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.old_results import old_results
from burnish.runner.dvc.recipe_files import known_recipes
from burnish.runner.dvc.recovery import exclusive_workspace
from burnish.runner.dvc.repo import Hasher
from burnish.runner.job_files import JobFiles, WorkFolder, all_work, drop_recorded_work, remove
from burnish.system.storage import read_json
from burnish.tracking.champions import read_records
from burnish.tracking.history import History
from burnish.tracking.journal import Outbox
from burnish.tracking.shipping import ship_leftovers

# Not "endpoints", whose replies were paid for.
_CACHES = (
    *("answers", "benchmarks", "image_features", "image_folders", "predictions"),
    *("reference", "suspects", "tokens", "verdicts", "verified"),
)
_SCRATCH = re.compile(r"(check|snapshot)-\w{8}")  # as `tempfile` names them


@dataclass(frozen=True)
class Garbage:
    """One group of files that can be deleted."""

    what: str  # its description, for the user
    paths: list[Path]
    size: int  # the bytes that deleting it frees


def clean_workspace(workspace: Workspace, keep: int, delete: bool, note: Callable[[str], None]) -> list[Garbage]:
    """Return what can be deleted, keeping the last `keep` results and tries. Delete it only if `delete` is set."""
    with exclusive_workspace(workspace, note):
        ship_leftovers(Outbox(workspace.stores), note)
        drop_recorded_work(workspace)
        scratch_folders = [path for path in workspace.state.iterdir() if _SCRATCH.fullmatch(path.name)]
        pinned = _pinned_hashes(workspace)
        for record in read_records(workspace.root):
            pinned.update(record.hashes())
        groups = {
            f"results older than each stage's last {keep}": list(old_results(workspace, keep, pinned, note)),
            f"outputs of tries older than the last {keep}": _old_tries(workspace, keep),
            "copies of past runs' outputs that no recipe names": _unpinned_copies(workspace, pinned),
            "unfinished work that a later run has replaced": [*_replaced_work(workspace), *scratch_folders],
            "caches of tokens, log-probabilities, completions and verdicts, which are rebuilt when needed": [
                path for path in workspace.cache.glob("*") if path.name in _CACHES
            ],
        }
        links: Counter[tuple[int, int]] = Counter()
        garbage = [Garbage(what, paths, _freed_bytes(paths, links)) for what, paths in groups.items()]
        if delete:
            for group in garbage:
                for path in group.paths:
                    remove(path)
    return garbage


def _old_tries(workspace: Workspace, keep: int) -> list[Path]:
    """Return the outputs and unfinished work that none of the last `keep` tries uses. A sweep counts as one try."""
    tries = [run.record for run in History(workspace.stores).runs() if run.record.is_try]
    latest = list(dict.fromkeys(record.sweep or record.uid for record in tries))[-keep:]
    recorded_folders: set[str] = set()
    kept_folders: set[str] = set()
    for record in tries:
        folders = {job.folder for job in record.jobs.values()}
        recorded_folders |= folders
        if (record.sweep or record.uid) in latest:
            kept_folders |= folders

    old = []
    for folder in workspace.root.glob(f"out/*/{variants.FOLDER}/*"):
        name = workspace.relative(folder)
        if name in kept_folders:
            continue
        # Take only what burnish made. A smoke run is not in the history, but each job that it started left a lock file.
        recipe = folder.parts[-3]
        if name in recorded_folders or JobFiles(workspace, recipe, folder.name).lock.exists():
            old.append(folder)
    for area in ("work", "checkpoints"):
        for folder in workspace.state.glob(f"{area}/*/*~*"):
            if f"out/{folder.parent.name}/{variants.FOLDER}/{folder.name}" not in kept_folders:
                old.append(folder)
    return old


def _unpinned_copies(workspace: Workspace, pinned: set[str]) -> list[Path]:
    """Return the copies of past runs' outputs that nothing pins.

    A copy is named by its hash. If it no longer has that hash, the user has edited it, so it stays.
    """
    hash_of = Hasher(workspace.root)
    copies = (workspace.root / past_runs.FOLDER).glob("*")
    return [copy for copy in copies if copy.name not in pinned and hash_of(copy) == copy.name]


def _pinned_hashes(workspace: Workspace) -> set[str]:
    """Return the hashes of the outputs behind every `STAGE@RUN` that a recipe has named."""
    hashes: set[str] = set()
    for recipe in known_recipes(workspace):
        lock_file = recipe.with_suffix(".lock")
        if lock_file.exists():
            for pin in read_json(lock_file).get("run", {}).values():
                hashes.update(pin["objects"])
    return hashes


def _replaced_work(workspace: Workspace) -> Iterator[Path]:
    """Yield the work folders from which no run would resume.

    A job's next run resumes from its newest work, unless the job has succeeded since.
    """
    by_job: dict[Path, list[WorkFolder]] = defaultdict(list)
    for files, work in all_work(workspace):
        by_job[files.succeeded].append(work)
    for success_marker, works in by_job.items():
        *older, newest = sorted((work.folder for work in works), key=lambda folder: folder.stat().st_mtime)
        yield from older
        has_succeeded_since = success_marker.exists() and success_marker.stat().st_mtime > newest.stat().st_mtime
        if has_succeeded_since and not WorkFolder(newest).finished.exists():
            yield newest


def _freed_bytes(paths: list[Path], links: Counter[tuple[int, int]]) -> int:
    """Add up the files whose last hard link is among `paths`. `links` counts those seen so far, by inode."""
    freed = 0
    for file in {file for path in paths for file in (path, *path.rglob("*")) if file.is_file()}:
        status = file.lstat()
        inode = status.st_dev, status.st_ino
        links[inode] += 1
        if links[inode] == status.st_nlink:
            freed += status.st_size
    return freed
