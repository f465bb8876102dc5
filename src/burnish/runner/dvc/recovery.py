"""Repair a workspace after a failure or a kill, and keep two commands from changing it at once.

A kill can leave three kinds of damage, which the next command repairs:

- outputs that DVC deleted before it ran a job (`restore_outputs`);
- a half-written dvc.lock (`set_aside_damaged_lock`);
- half-written or outdated files in DVC's own bookkeeping (`drop_torn_files`).
"""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from burnish.errors import BurnishError
from burnish.recipe.dvc_file import dvc_path
from burnish.recipe.graph import Graph, Job
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.receipts import point_receipts
from burnish.runner.dvc.repo import DamagedLock, has_dvc, is_dvc_at_work, read_lock, run_dvc, still_claims
from burnish.runner.dvc.shared_weights import (
    DamagedCache,
    require_intact_cache,
    set_aside_damaged_weights,
    share_weights,
)
from burnish.runner.dvc.status import Freshness
from burnish.runner.job_files import JobFiles, drop_recorded_work
from burnish.system.storage import is_locked, read_json, try_lock, write_json
from burnish.tracking.journal import Outbox
from burnish.tracking.shipping import ship_leftovers


def is_busy(workspace: Workspace) -> bool:
    """Return whether a job or a DVC command is running in the workspace, whoever started it."""
    return is_dvc_at_work(workspace.root) or any(map(is_locked, workspace.state.glob("locks/*/*.lock")))


@contextmanager
def exclusive_workspace(workspace: Workspace, note: Callable[[str], None], waits: bool = False) -> Iterator[None]:
    """Hold the workspace for one command. If another burnish command has it, raise, or wait if `waits` is set.

    Before the block, damaged weights are moved out of DVC's cache. After it, work that DVC has recorded is deleted,
    and weights are linked to the cache so that they are stored once.
    """
    lock = workspace.state / "locks" / "run.lock"
    if is_locked(lock) and waits:
        note("Waiting for another burnish command in this workspace.")
    with try_lock(lock, patience=math.inf if waits else 2) as is_ours:
        if not is_ours:
            raise BurnishError(
                "Another burnish command is at work in this workspace. `burnish status` shows a run's progress."
            )
        if is_busy(workspace):
            note("Waiting for a stage that is running under `dvc repro`, or saving its work after a kill.")
            _wait_until_idle(workspace)
        set_aside_damaged_weights(workspace, note)
        yield
        drop_recorded_work(workspace)
        share_weights(workspace, note)


def _wait_until_idle(workspace: Workspace) -> None:
    """Wait until two checks in a row find nothing running. `dvc repro` looks idle for a moment between two jobs."""
    idle_checks = 0
    while idle_checks < 2:
        idle_checks = 0 if is_busy(workspace) else idle_checks + 1
        time.sleep(0.5)


@contextmanager
def unless_busy(workspace: Workspace) -> Iterator[bool]:
    """Try to hold the workspace without waiting, and yield whether we have it to ourselves."""
    with try_lock(workspace.state / "locks" / "run.lock", patience=0) as is_ours:
        yield is_ours and not is_busy(workspace)


def set_aside_damaged_lock(graph: Graph, note: Callable[[str], None]) -> None:
    """Move dvc.lock away if a kill has cut it short. DVC writes it again from its run cache."""
    workspace = graph.recipe.workspace
    try:
        read_lock(dvc_path(graph))
    except DamagedLock:
        aside = dvc_path(graph).with_suffix(".lock").replace(workspace.state / f"{graph.recipe.name}.damaged.lock")
        note(f"dvc.lock was damaged, and is now {workspace.relative(aside)}. Results come back from DVC's run cache.")


def restore_outputs(
    graph: Graph,
    jobs: Iterable[Job],
    note: Callable[[str], None],
    pulled: Collection[str] = (),
    superseded: Collection[str] = (),
) -> None:
    """Bring back the outputs of the last good run, for each of `jobs` that was interrupted or lacks an output.

    DVC deletes a job's outputs before it runs the job, so a failure or a kill leaves the job without any.
    `pulled` has the hashes that came from a remote just now. The `superseded` jobs are marked as interrupted only
    because dvc.lock names another result.
    """
    workspace = graph.recipe.workspace
    freshness = Freshness(graph)
    drop_torn_files(workspace.root)
    if _reports_damage(workspace, note):
        return
    markers = {job.name: JobFiles(workspace, graph.recipe.name, job.name).unfinished for job in jobs}
    lost = [
        name
        for name, marker in markers.items()
        if name in freshness.lock and (marker.exists() or freshness.missing_outputs(graph.jobs[name]))
    ]

    def check_out(*names: str) -> bool:
        try:
            run_dvc(dvc_path(graph).parent, "checkout", "--force", "--quiet", *(f"dvc.yaml:{name}" for name in names))
        except BurnishError:
            return False
        return True

    # One call for all is quicker. If it fails, a call for each job shows which ones the cache lacks.
    are_all_back = len(lost) > 1 and check_out(*lost)
    for name in lost:
        if not (are_all_back or check_out(name)):
            note(f"{name}: DVC's cache does not have the outputs of its last run.")
        elif any(out.get("md5") in pulled for out in freshness.lock[name]["outs"]):
            note(f"{name}: pulled.")
        elif name in superseded or not markers[name].exists():
            note(f"{name}: cached.")
        else:
            note(f"{name}: the outputs of its last good run are back.")
    for marker in markers.values():
        marker.unlink(missing_ok=True)
    # A restored receipt may name an earlier champion.
    point_receipts(workspace.root)


def _reports_damage(workspace: Workspace, note: Callable[[str], None]) -> bool:
    """Tell the user if DVC's cache is damaged, and return whether it is. Nothing may then be checked out."""
    try:
        require_intact_cache(workspace.root)
    except DamagedCache as error:
        note(str(error))
        return True
    return False


def recover_if_idle(graph: Graph, note: Callable[[str], None]) -> None:
    """Clean up after a run that died, and leave a live run alone. Commands that run no jobs call this first."""
    workspace = graph.recipe.workspace
    if not (has_dvc(workspace.root) and workspace.state.exists()) or workspace.is_read_only():
        return
    ship_leftovers(Outbox(workspace.stores), note)
    if not is_busy(workspace):
        drop_torn_files(workspace.root)
    if _reports_damage(workspace, note):
        return
    interrupted = [
        job for job in graph.jobs.values() if JobFiles(workspace, graph.recipe.name, job.name).unfinished.exists()
    ]
    if interrupted and dvc_path(graph).exists():
        with unless_busy(workspace) as is_idle:
            if is_idle:
                set_aside_damaged_lock(graph, note)
                restore_outputs(graph, interrupted, note)
                drop_recorded_work(workspace)


def drop_torn_files(root: Path) -> None:
    """Repair what a killed DVC process left in DVC's own bookkeeping.

    Each repair holds the lock that DVC takes for the same files, so that a write in progress is not mistaken for a
    half-written ("torn") file. If DVC has the lock, that repair is skipped.
    """
    folder = root / ".dvc" / "tmp"
    for name, drop in (("rwlock.lock", _drop_torn_claims), ("lock", _drop_torn_runs)):
        # Never create the file: with `core.hardlink_lock`, DVC takes its mere existence for a held lock.
        if (folder / name).exists():
            with try_lock(folder / name, patience=1) as is_ours:
                if is_ours:
                    drop(root)


def _drop_torn_claims(root: Path) -> None:
    """Repair .dvc/tmp/rwlock, DVC's list of the paths that each process is reading or writing.

    DVC rewrites the file in place, so a kill can leave it unreadable. A killed process's claims also stay in it.
    """
    file = root / ".dvc" / "tmp" / "rwlock"
    try:
        claims = read_json(file)
    except (ValueError, FileNotFoundError):
        file.unlink(missing_ok=True)
        return
    writers = {path: holder for path, holder in claims.get("write", {}).items() if still_claims(holder)}
    readers = {}
    for path, holders in claims.get("read", {}).items():
        if alive := [holder for holder in holders if still_claims(holder)]:
            readers[path] = alive
    write_json(file, {"write": writers, "read": readers})


def _drop_torn_runs(root: Path) -> None:
    """Delete the temporary files and empty folders that a kill has left in DVC's run cache.

    To add an entry, DVC makes a folder, writes a temporary file into it, and renames that file.
    """
    from dvc.config import Config

    cache = Config(str(root / ".dvc"))["cache"].get("dir") or root / ".dvc" / "cache"
    for folder in Path(cache, "runs").glob("*/*"):
        for draft in folder.glob("*.tmp"):
            draft.unlink()
        if not any(folder.iterdir()):
            folder.rmdir()
