"""Put a workspace right after a failure or a kill."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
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
    """Whether a stage is running, under whichever command."""
    return is_dvc_at_work(workspace.root) or any(map(is_locked, workspace.state.glob("locks/*/*.lock")))


@contextmanager
def exclusive_workspace(workspace: Workspace, note: Callable[[str], None], waits: bool = False) -> Iterator[None]:
    """Hold the workspace for one command. It finds DVC's cache intact, and leaves each set of weights stored once."""
    if is_locked(lock := workspace.state / "locks" / "run.lock") and waits:
        note("Waiting for another burnish command in this workspace.")
    with try_lock(lock, patience=math.inf if waits else 2) as is_ours:
        if not is_ours:
            raise BurnishError(
                "Another burnish command is at work in this workspace. `burnish status` shows a run's progress."
            )
        if is_busy(workspace):
            note("Waiting for a stage that is running under `dvc repro`, or saving its work after a kill.")
            # Twice in a row, since `dvc repro` lets go for a moment between two stages.
            idle = 0
            while idle < 2:
                idle = 0 if is_busy(workspace) else idle + 1
                time.sleep(0.5)
        set_aside_damaged_weights(workspace, note)
        yield
        drop_recorded_work(workspace)
        share_weights(workspace, note)


@contextmanager
def unless_busy(workspace: Workspace) -> Iterator[bool]:
    """Whether we have the workspace to ourselves, without waiting for it."""
    with try_lock(workspace.state / "locks" / "run.lock", patience=0) as is_ours:
        yield is_ours and not is_busy(workspace)


def set_aside_damaged_lock(graph: Graph, note: Callable[[str], None]) -> None:
    """A kill can cut dvc.lock short. The run cache holds the same facts, and DVC writes them back."""
    workspace = graph.recipe.workspace
    try:
        read_lock(dvc_path(graph))
    except DamagedLock:
        aside = dvc_path(graph).with_suffix(".lock").replace(workspace.state / f"{graph.recipe.name}.damaged.lock")
        note(f"dvc.lock was damaged, and is now {workspace.relative(aside)}. Results come back from DVC's run cache.")


def restore_outputs(graph: Graph, jobs: Iterable[Job], note: Callable[[str], None]) -> None:
    """DVC deletes a stage's outputs before it runs the stage. Bring back those of the last good run."""
    freshness, workspace = Freshness(graph), graph.recipe.workspace
    drop_torn_files(workspace.root)
    if _reports_damage(workspace, note):
        return
    marks = {job.name: JobFiles(workspace, graph.recipe.name, job.name).unfinished for job in jobs}
    lost = [
        name
        for name, mark in marks.items()
        if name in freshness.lock and (mark.exists() or freshness.missing_outputs(graph.jobs[name]))
    ]

    def check_out(*names: str) -> bool:
        try:
            run_dvc(dvc_path(graph).parent, "checkout", "--force", "--quiet", *(f"dvc.yaml:{name}" for name in names))
        except BurnishError:
            return False
        return True

    are_all_back = len(lost) > 1 and check_out(*lost)
    for name in lost:
        if are_all_back or check_out(name):
            note(f"{name}: the outputs of its last good run are back.")
        else:
            note(f"{name}: DVC's cache does not have the outputs of its last run.")
    for mark in marks.values():
        mark.unlink(missing_ok=True)
    # The champion may have changed since a receipt's last good run.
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
    """For commands that run nothing: clear up after a run that died, and leave a live one alone."""
    workspace = graph.recipe.workspace
    if not (has_dvc(workspace.root) and workspace.state.exists()) or workspace.is_read_only():
        return
    ship_leftovers(Outbox(workspace.stores), note)
    if not is_busy(workspace):
        drop_torn_files(workspace.root)
    if _reports_damage(workspace, note):
        return
    hit = [job for job in graph.jobs.values() if JobFiles(workspace, graph.recipe.name, job.name).unfinished.exists()]
    if hit and dvc_path(graph).exists():
        with unless_busy(workspace) as is_idle:
            if is_idle:
                set_aside_damaged_lock(graph, note)
                restore_outputs(graph, hit, note)
                drop_recorded_work(workspace)


def drop_torn_files(root: Path) -> None:
    """Each under DVC's own lock on it, so that a write in progress is not taken for a torn one."""
    folder = root / ".dvc" / "tmp"
    for name, drop in (("rwlock.lock", _drop_torn_claims), ("lock", _drop_torn_runs)):
        # With `core.hardlink_lock`, making the file would lock DVC out.
        if (folder / name).exists():
            with try_lock(folder / name, patience=1) as is_ours:
                if is_ours:
                    drop(root)


def _drop_torn_claims(root: Path) -> None:
    """DVC rewrites its list of who holds which files in place, and leaves a stopped stage's claims there."""
    claims = root / ".dvc" / "tmp" / "rwlock"
    try:
        held = read_json(claims)
    except (ValueError, FileNotFoundError):
        claims.unlink(missing_ok=True)
        return
    written = {path: holder for path, holder in held.get("write", {}).items() if still_claims(holder)}
    read = {path: list(filter(still_claims, holders)) for path, holders in held.get("read", {}).items()}
    write_json(claims, {"write": written, "read": {path: holders for path, holders in read.items() if holders}})


def _drop_torn_runs(root: Path) -> None:
    """In the run cache DVC makes a folder, writes a draft into it, and renames the draft."""
    from dvc.config import Config

    cache = Config(str(root / ".dvc"))["cache"].get("dir") or root / ".dvc" / "cache"
    for folder in Path(cache, "runs").glob("*/*"):
        for draft in folder.glob("*.tmp"):
            draft.unlink()
        if not any(folder.iterdir()):
            folder.rmdir()
