"""`burnish clean`: find and free what this workspace made and nothing refers to. Released versions stay."""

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

_CACHES = ("answers", "benchmarks", "reference", "tokens", "verdicts", "verified")
_SCRATCH = re.compile(r"(check|snapshot)-\w{8}")  # as `tempfile` names them


@dataclass(frozen=True)
class Garbage:
    what: str
    paths: list[Path]
    size: int


def clean_workspace(workspace: Workspace, keep: int, delete: bool, note: Callable[[str], None]) -> list[Garbage]:
    with exclusive_workspace(workspace, note):
        ship_leftovers(Outbox(workspace.stores), note)
        drop_recorded_work(workspace)
        leftovers = [one for one in workspace.state.iterdir() if _SCRATCH.fullmatch(one.name)]
        pinned = _pinned(workspace) | {md5 for record in read_records(workspace.root) for md5 in record.hashes()}
        groups = {
            f"results older than each stage's last {keep}": list(old_results(workspace, keep, pinned, note)),
            f"outputs of tries before the last {keep}": _old_tries(workspace, keep),
            "copies of past runs' outputs that no recipe names": _unpinned_past(workspace, pinned),
            "unfinished work that a later run has replaced": [*_replaced_work(workspace), *leftovers],
            "cached tokens, log-probabilities, answers and verdicts, made again when needed": [
                one for one in workspace.cache.glob("*") if one.name in _CACHES
            ],
        }
        links: Counter[tuple[int, int]] = Counter()
        litter = [Garbage(what, paths, _freed_bytes(paths, links)) for what, paths in groups.items()]
        for path in (path for one in litter for path in one.paths if delete):
            remove(path)
    return litter


def _old_tries(workspace: Workspace, keep: int) -> list[Path]:
    """A sweep counts as one."""
    tries = [run.record for run in History(workspace.stores).runs() if run.record.is_try]
    latest = list(dict.fromkeys(record.sweep or record.uid for record in tries))[-keep:]
    used = {job.folder for record in tries if (record.sweep or record.uid) in latest for job in record.jobs.values()}
    planned = {job.folder for record in tries for job in record.jobs.values()}
    outputs = [
        one
        for one in workspace.root.glob(f"out/*/{variants.FOLDER}/*")
        if workspace.relative(one) not in used
        # A smoke run is in no history, but each step that it started has left its lock's file.
        and (workspace.relative(one) in planned or JobFiles(workspace, one.parts[-3], one.name).lock.exists())
    ]
    work = [one for area in ("work", "checkpoints") for one in workspace.state.glob(f"{area}/*/*~*")]
    return outputs + [one for one in work if f"out/{one.parent.name}/{variants.FOLDER}/{one.name}" not in used]


def _unpinned_past(workspace: Workspace, pinned: set[str]) -> list[Path]:
    """A copy is named by its hash. One that no longer has that hash was edited, and is the user's."""
    hash_of = Hasher(workspace.root)
    copies = (workspace.root / past_runs.FOLDER).glob("*")
    return [one for one in copies if one.name not in pinned and hash_of(one) == one.name]


def _pinned(workspace: Workspace) -> set[str]:
    """The hashes of the outputs behind every `STAGE@RUN` that a recipe has named."""
    locks = [read_json(file) for recipe in known_recipes(workspace) if (file := recipe.with_suffix(".lock")).exists()]
    return {md5 for lock in locks for pin in lock.get("run", {}).values() for md5 in pin["objects"]}


def _replaced_work(workspace: Workspace) -> Iterator[Path]:
    """A step's newest work is what its next run resumes, unless the step has succeeded since."""
    by_job: dict[Path, list[WorkFolder]] = defaultdict(list)
    for files, work in all_work(workspace):
        by_job[files.succeeded].append(work)
    for succeeded, works in by_job.items():
        *older, newest = sorted((work.folder for work in works), key=lambda folder: folder.stat().st_mtime)
        yield from older
        if (
            succeeded.exists()
            and succeeded.stat().st_mtime > newest.stat().st_mtime
            and not WorkFolder(newest).finished.exists()
        ):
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
