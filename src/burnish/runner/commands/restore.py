"""`burnish restore`: bring back a run's recipe, code and outputs, without training."""

import hashlib
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from io import StringIO
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from burnish.errors import UserError
from burnish.kinds.stage import Product
from burnish.recipe.dvc_file import dvc_path, dvc_stages
from burnish.recipe.graph import Graph, Job
from burnish.recipe.spec import Spec
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.cache import DvcCache
from burnish.runner.dvc.plan import checked_graph
from burnish.runner.dvc.recipe_files import other_readers
from burnish.runner.dvc.recovery import exclusive_workspace
from burnish.runner.dvc.remote import Remote
from burnish.runner.dvc.repo import git, read_lock
from burnish.runner.job_files import JobFiles
from burnish.runner.pipeline.run import record_plan, write_plan_files
from burnish.runner.release.versions import check_champions
from burnish.system.storage import read_json, write_bytes, write_json, write_text
from burnish.tracking.history import History, JobRecord, Run


def restore(
    workspace: Workspace, number: int, sets_aside: bool, note: Callable[[str], None], reverts_shared: bool = False
) -> Graph:
    """Bring back run `number`, and return the graph of its recipe.

    Nothing changes if an output is gone, if the user's work is in the way, or if the old recipe no longer loads.
    `sets_aside` keeps work that is in the way under another name. `reverts_shared` allows reverting files that other
    recipes use.
    """
    root = workspace.root
    with exclusive_workspace(workspace, note):
        run = History(workspace.stores).run(number)
        cache = DvcCache(root)
        remote = Remote(workspace, note)
        # A release is a fact about the registry, which only `promote` and `rollback` change.
        jobs = {name: job for name, job in run.record.jobs.items() if job.outs and job.product != Product.release.name}
        _require_outputs(run, jobs, cache, remote)
        files = _changed_files(run, root, note)
        readers = other_readers(workspace, files, run.record.file)
        if not reverts_shared:
            _require_unshared(run, readers)
        in_the_way = [path for path in files if _is_uncommitted(root, path)] + _edited_outputs(workspace, run, cache)
        if in_the_way and not sets_aside:
            raise UserError(
                f"Restoring run {number} would overwrite work that is not committed: {', '.join(in_the_way)}. "
                "Commit it, or add --set-aside to keep it beside the restored files."
            )

        asides = {}
        with ExitStack() as undo:
            for path in in_the_way:
                # A file that is about to be overwritten stays in place, so that it keeps its mode and any symlink.
                put_aside = _copy_aside if path in files else _move_aside
                asides[path] = put_aside(root / path, undo)
            for path, content in files.items():
                _overwrite(root / path, content, undo)
            graph = checked_graph(workspace, root / run.record.file, note)
            undo.pop_all()
        for path, aside in asides.items():
            note(f"{path} is now {workspace.relative(aside)}.")
        for path in files:
            also = f" This also changes {', '.join(readers[path])}." if path in readers else ""
            note(f"Restored {path}.{also}")

        write_plan_files(graph, note)
        check_champions(graph, (), remote, note)
        _restore_outputs(graph, jobs, cache)
        record_plan(graph)
    return graph


def _require_outputs(run: Run, jobs: dict[str, JobRecord], cache: DvcCache, remote: Remote) -> None:
    """Pull the run's outputs that DVC's cache lacks, and raise an error if any is still missing."""
    outputs = [(md5, f"{job.folder}/{name}") for job in jobs.values() for name, md5 in job.outs.items()]
    remote.fetch(md5 for md5, path in outputs if not cache.has(md5, path))
    gone = [path for md5, path in outputs if not cache.has(md5, path)]
    if gone:
        raise UserError(
            f"Run {run.record.number} cannot be restored: its {gone[0]} is neither in DVC's cache nor on a remote. "
            "`burnish clean` may have deleted it."
        )


def _changed_files(run: Run, root: Path, note: Callable[[str], None]) -> dict[str, bytes]:
    """Return the run's version of each recipe and code file in the workspace that has changed since."""
    record = run.record
    contents = {path: run.history.kept(md5).read_bytes() for path, md5 in record.code.items()}
    contents[record.file] = record.text.encode()
    changed = {}
    for path, content in contents.items():
        file = root / path
        if file.is_file() and file.read_bytes() == content:
            continue
        if file.resolve().is_relative_to(root.resolve()):
            changed[path] = content
        else:
            note(f"{path} has changed since that run. It is outside the workspace, so it is not restored.")
    return changed


def _require_unshared(run: Run, readers: dict[str, list[str]]) -> None:
    """Raise an error if other recipes use a file that would be reverted.

    The run's own recipe and pins do not count, even if another recipe extends them: they are what the user asked for.
    """
    recipe_files = run.record.file, Path(run.record.file).with_suffix(".lock").as_posix()
    shared = [f"{path} (used by {', '.join(names)})" for path, names in readers.items() if path not in recipe_files]
    if shared:
        raise UserError(
            f"Restoring run {run.record.number} would revert files that other recipes use: {'; '.join(shared)}. "
            "Add --shared to revert them for those recipes too."
        )


def _is_uncommitted(root: Path, path: str) -> bool:
    return (root / path).exists() and git(root, "rev-parse", f"HEAD:./{path}") != git(root, "hash-object", path)


def _edited_outputs(workspace: Workspace, run: Run, cache: DvcCache) -> list[str]:
    """Return the outputs that differ from dvc.lock, and that DVC's cache could not give back."""
    lock = read_lock(workspace.dvc_file(workspace.root / run.record.file))
    outs = [out for name in run.record.jobs if name in lock for out in lock[name]["outs"]]
    differing = {}
    for out in outs:
        md5 = cache.hash_of(out["path"])
        if md5 is not None and md5 != out.get("md5"):
            differing[out["path"]] = md5
    return [path for path, md5 in differing.items() if not cache.is_cached(md5)]


def _move_aside(path: Path, undo: ExitStack) -> Path:
    aside = path.rename(_unused_aside(path))
    undo.callback(aside.rename, path)
    return aside


def _copy_aside(file: Path, undo: ExitStack) -> Path:
    aside = _unused_aside(file)
    shutil.copy2(file, aside)
    undo.callback(aside.unlink)
    return aside


def _unused_aside(path: Path) -> Path:
    """Return the first `PATH.aside-N` that does not exist."""
    candidates = (Path(f"{path}.aside-{number}") for number in count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def _overwrite(file: Path, content: bytes, undo: ExitStack) -> None:
    """Write through a symlink, and keep the file's mode, so that a script stays executable."""
    file = file.resolve()
    if file.exists():
        mode = file.stat().st_mode
        undo.callback(file.chmod, mode)
        undo.callback(write_bytes, file, file.read_bytes())
        write_bytes(file, content)
        file.chmod(mode)
    else:
        write_bytes(file, content)
        undo.callback(file.unlink)


def _restore_outputs(graph: Graph, jobs: dict[str, JobRecord], cache: DvcCache) -> None:
    """Put the jobs' outputs back, and record them in dvc.lock. Jobs with side effects are left alone."""
    entries = {}
    for name, record in jobs.items():
        if name in graph.jobs and name not in graph.side_effect_jobs():
            manifest = _put_back(graph.recipe.workspace, graph.jobs[name], record, cache)
            entries[name] = _lock_entry(graph, graph.jobs[name], manifest, cache)
    text = StringIO()
    YAML().dump({"schema": "2.0", "stages": read_lock(dvc_path(graph)) | entries}, text)
    write_text(dvc_path(graph).with_suffix(".lock"), text.getvalue())


def _put_back(workspace: Workspace, job: Job, record: JobRecord, cache: DvcCache) -> dict[str, Any]:
    """Put one job's outputs back from DVC's cache, and return its manifest."""
    folder = workspace.root / job.spec.folder
    for name, md5 in record.outs.items():
        if cache.hash_of(folder / name) != md5:
            cache.fetch(md5, f"{record.folder}/{name}", folder / name)
    manifest = read_json(folder / "manifest.json")
    if record.folder != job.spec.folder:  # a try's outputs, which name the try's paths
        manifest["inputs"] = dict(zip(job.spec.deps, manifest["inputs"].values(), strict=False))
        as_made = {"revision": manifest["spec"]["revision"], "defaults": manifest["spec"].get("defaults", {})}
        manifest["spec"] = job.spec.model_copy(update=as_made).data()
        write_json(folder / "manifest.json", manifest)
        job.stage.fix_reused_paths(folder, job.spec.inputs)
    JobFiles(workspace, job.spec.recipe, job.name).unfinished.unlink(missing_ok=True)
    return manifest


def _lock_entry(graph: Graph, job: Job, manifest: dict[str, Any], cache: DvcCache) -> dict[str, Any]:
    """Return a job's entry for dvc.lock. It has the inputs as they were then, so that DVC sees what has changed."""
    root = graph.recipe.workspace.root
    spec_text = Spec.model_validate(manifest["spec"]).text()
    deps = {job.spec_file: hashlib.md5(spec_text.encode(), usedforsecurity=False).hexdigest(), **manifest["inputs"]}
    outs = {path: cache.add(path) for path in job.outs if (root / path).exists()}
    command = dvc_stages(graph)[job.name]["cmd"].replace(r"\${", "${")  # dvc.lock has it without the escapes
    return {"cmd": command, "deps": _lock_files(deps), "outs": _lock_files(outs)}


def _lock_files(hashes: dict[str, str]) -> list[dict[str, str]]:
    return [{"path": path, "hash": "md5", "md5": md5} for path, md5 in sorted(hashes.items())]
