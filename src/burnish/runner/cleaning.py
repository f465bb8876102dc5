"""`burnish clean`: find and free what nothing refers to. Registered models are MLflow's copies, and stay."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from burnish.recipe import past, variants
from burnish.recipe.document import parse_yaml
from burnish.recipe.workspace import Workspace
from burnish.runner.recovery import alone_in
from burnish.runner.repository import has_dvc
from burnish.runner.step_files import Work, all_work, drop_recorded_work, remove
from burnish.storage import read_json
from burnish.tracking.history import History
from burnish.tracking.journal import Outbox
from burnish.tracking.shipping import ship_leftovers


@dataclass(frozen=True)
class Litter:
    what: str
    paths: list[Path]
    size: int


def clean_workspace(workspace: Workspace, keep: int, delete: bool, note: Callable[[str], None]) -> list[Litter]:
    with alone_in(workspace, note):
        ship_leftovers(Outbox(workspace.stores), note)
        drop_recorded_work(workspace)
        leftovers = [*workspace.state.glob("check-*"), *workspace.state.glob("snapshot-*")]
        groups = {
            f"results older than each stage's last {keep}": list(_old_results(workspace, keep, note)),
            f"outputs of tries before the last {keep}": _old_tries(workspace, keep),
            "copies of past runs' outputs that no recipe names": _unpinned_past(workspace),
            "unfinished work that a later run has replaced": [*_replaced_work(workspace), *leftovers],
            "cached tokens, log-probabilities, answers and verdicts, made again when needed": list(
                workspace.cache.glob("*")
            ),
        }
        links: Counter[tuple[int, int]] = Counter()
        litter = [Litter(what, paths, _freed_bytes(paths, links)) for what, paths in groups.items()]
        for path in (path for one in litter for path in one.paths if delete):
            remove(path)
    return litter


def _old_tries(workspace: Workspace, keep: int) -> list[Path]:
    """A sweep counts as one."""
    tries = [run.record for run in History(workspace.stores).runs() if run.record.is_try]
    latest = list(dict.fromkeys(record.sweep or record.uid for record in tries))[-keep:]
    used = {step.folder for record in tries if (record.sweep or record.uid) in latest for step in record.steps.values()}
    outputs = [one for one in workspace.root.glob(f"out/*/{variants.FOLDER}/*") if workspace.relative(one) not in used]
    work = [one for area in ("work", "checkpoints") for one in workspace.state.glob(f"{area}/*/*~*")]
    return outputs + [one for one in work if f"out/{one.parent.name}/{variants.FOLDER}/{one.name}" not in used]


def _unpinned_past(workspace: Workspace) -> list[Path]:
    pinned = _pinned(workspace)
    return [one for one in (workspace.root / past.FOLDER).glob("*") if one.name not in pinned]


def _pinned(workspace: Workspace) -> set[str]:
    """The hashes of the outputs behind every `STAGE@RUN` that a recipe has named."""
    planned = [workspace.root / "dvc.yaml", *workspace.root.glob("pipelines/*/dvc.yaml")]
    recipes = {*workspace.recipes(), *filter(None, map(workspace.recipe_behind, planned))}
    recipes |= {workspace.root / run.record.file for run in History(workspace.stores).runs()}
    locks = [read_json(file) for recipe in recipes if (file := recipe.with_suffix(".lock")).exists()]
    return {md5 for lock in locks for pin in lock.get("run", {}).values() for md5 in pin["objects"]}


def _replaced_work(workspace: Workspace) -> Iterator[Path]:
    """A step's newest work is what its next run resumes, unless the step has succeeded since."""
    by_step: dict[Path, list[Work]] = defaultdict(list)
    for files, work in all_work(workspace):
        by_step[files.succeeded].append(work)
    for succeeded, works in by_step.items():
        *older, newest = sorted((work.folder for work in works), key=lambda folder: folder.stat().st_mtime)
        yield from older
        if (
            succeeded.exists()
            and succeeded.stat().st_mtime > newest.stat().st_mtime
            and not Work(newest).finished.exists()
        ):
            yield newest


def _old_results(workspace: Workspace, keep: int, note: Callable[[str], None]) -> Iterator[Path]:
    """`dvc gc` would keep the whole run cache or none of it."""
    if not has_dvc(workspace.root):
        return
    from dvc.repo import Repo

    with Repo(str(workspace.root)) as repo:
        objects = Path(repo.cache.local.path)
        if not objects.is_relative_to(workspace.root):
            note("DVC's cache is outside the workspace and may be shared, so it is left to `dvc gc`.")
            return
        used = repo.used_objs(all_commits=True, all_branches=True, all_tags=True, all_experiments=True, force=True)
        wanted = {one.value for hashes in used.values() for one in hashes} | _pinned(workspace)
        records = sorted(Path(repo.stage_cache.cache_dir).glob("*/*/*"), key=lambda file: -file.stat().st_mtime)
    seen: dict[str, int] = defaultdict(int)
    for record in records:
        run = parse_yaml(record.read_text(encoding="utf-8"))
        seen[command := str(run["cmd"])] += 1
        hashes = {out["md5"] for out in run.get("outs", ()) if "md5" in out}
        if seen[command] <= keep or hashes <= wanted or not command.startswith("burnish stage"):
            wanted |= hashes
        else:
            yield record
    files = {file.parent.name + file.name: file for file in objects.glob("*/*")}
    for name in [name for name in wanted & files.keys() if name.endswith(".dir")]:
        wanted |= {entry["md5"] for entry in read_json(files[name])}
    yield from (file for name, file in files.items() if name not in wanted)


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
