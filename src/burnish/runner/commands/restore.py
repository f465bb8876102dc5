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
    """If an output is gone, the user's work is in the way or the old recipe no longer loads, all stays as it is."""
    with exclusive_workspace(workspace, note):
        root, run, objects = workspace.root, History(workspace.stores).run(number), DvcCache(workspace.root)
        # A release is a fact about the registry, which only `promote` and `rollback` change.
        jobs = {name: one for name, one in run.record.jobs.items() if one.outs and one.product != Product.release.name}
        _require_outputs(run, jobs, objects, remote := Remote(workspace, note))
        files = _changed_files(run, root, note)
        readers = other_readers(workspace, files, run.record.file)
        if not reverts_shared:
            _require_unshared(run, readers)
        in_the_way = [path for path in files if _is_uncommitted(root, path)] + _edited_outputs(workspace, run, objects)
        if in_the_way and not sets_aside:
            raise UserError(
                f"Restoring run {number} would overwrite work that is not committed: {', '.join(in_the_way)}. "
                "Commit it, or add --set-aside to keep it beside the restored files."
            )
        with ExitStack() as undo:
            asides = {path: (_copy_aside if path in files else _set_aside)(root / path, undo) for path in in_the_way}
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
        entries = {
            name: _put_back(graph, graph.jobs[name], one, objects)
            for name, one in jobs.items()
            if name in graph.jobs and name not in graph.side_effect_jobs()
        }
        YAML().dump({"schema": "2.0", "stages": read_lock(dvc_path(graph)) | entries}, text := StringIO())
        write_text(dvc_path(graph).with_suffix(".lock"), text.getvalue())
        record_plan(graph)
    return graph


def _require_unshared(run: Run, readers: dict[str, list[str]]) -> None:
    """The run's own recipe and pins are what the user asked for, even if another recipe extends them."""
    own = run.record.file, Path(run.record.file).with_suffix(".lock").as_posix()
    if shared := [f"{path} (used by {', '.join(names)})" for path, names in readers.items() if path not in own]:
        raise UserError(
            f"Restoring run {run.record.number} would revert files that other recipes use: {'; '.join(shared)}. "
            "Add --shared to revert them for those recipes too."
        )


def _set_aside(path: Path, undo: ExitStack) -> Path:
    aside = path.rename(_aside_of(path))
    undo.callback(aside.rename, path)
    return aside


def _copy_aside(file: Path, undo: ExitStack) -> Path:
    shutil.copy2(file, aside := _aside_of(file))
    undo.callback(aside.unlink)
    return aside


def _aside_of(path: Path) -> Path:
    return next(one for n in count(1) if not (one := Path(f"{path}.aside-{n}")).exists())


def _overwrite(file: Path, content: bytes, undo: ExitStack) -> None:
    """Write through a symlink, and keep the file's mode, so that a script stays executable."""
    file = file.resolve()
    if file.exists():
        undo.callback(file.chmod, mode := file.stat().st_mode)
        undo.callback(write_bytes, file, file.read_bytes())
        write_bytes(file, content)
        file.chmod(mode)
    else:
        write_bytes(file, content)
        undo.callback(file.unlink)


def _require_outputs(run: Run, jobs: dict[str, JobRecord], objects: DvcCache, remote: Remote) -> None:
    outputs = [(md5, f"{job.folder}/{name}") for job in jobs.values() for name, md5 in job.outs.items()]
    remote.fetch(md5 for md5, path in outputs if not objects.has(md5, path))
    if gone := [path for md5, path in outputs if not objects.has(md5, path)]:
        raise UserError(
            f"Run {run.record.number} cannot be restored: {gone[0]} as it was then is neither in DVC's cache nor on a "
            "remote. `burnish clean` frees old results."
        )


def _changed_files(run: Run, root: Path, note: Callable[[str], None]) -> dict[str, bytes]:
    record, changed = run.record, {}
    kept = {path: run.history.kept(md5).read_bytes() for path, md5 in record.code.items()}
    for path, content in (kept | {record.file: record.text.encode()}).items():
        if (root / path).is_file() and (root / path).read_bytes() == content:
            continue
        if not (root / path).resolve().is_relative_to(root.resolve()):
            note(f"{path} has changed since, and stays as it is, since it is outside the workspace.")
        else:
            changed[path] = content
    return changed


def _is_uncommitted(root: Path, path: str) -> bool:
    return (root / path).exists() and git(root, "rev-parse", f"HEAD:./{path}") != git(root, "hash-object", path)


def _edited_outputs(workspace: Workspace, run: Run, objects: DvcCache) -> list[str]:
    """Those that DVC's cache could not give back."""
    lock = read_lock(workspace.dvc_file(workspace.root / run.record.file))
    outs = [out for name in run.record.jobs if name in lock for out in lock[name]["outs"]]
    found = {out["path"]: md5 for out in outs if (md5 := objects.hash_of(out["path"])) not in (None, out.get("md5"))}
    return [path for path, md5 in found.items() if not objects.is_cached(md5)]


def _put_back(graph: Graph, job: Job, record: JobRecord, objects: DvcCache) -> dict[str, Any]:
    """Its entry for dvc.lock. That holds the inputs as they were then, so that DVC sees what has changed since."""
    workspace = graph.recipe.workspace
    folder, is_moved = workspace.root / job.spec.folder, record.folder != job.spec.folder
    for name, md5 in record.outs.items():
        if objects.hash_of(folder / name) != md5:
            objects.fetch(md5, f"{record.folder}/{name}", folder / name)
    manifest = read_json(folder / "manifest.json")
    if is_moved:
        inputs = dict(zip(job.spec.deps, manifest["inputs"].values(), strict=False))
        manifest |= {"spec": job.spec.data() | {"revision": manifest["spec"]["revision"]}, "inputs": inputs}
        write_json(folder / "manifest.json", manifest)
        job.stage.moved(folder, job.spec.inputs)
    JobFiles(workspace, job.spec.recipe, job.name).unfinished.unlink(missing_ok=True)
    spec = hashlib.md5(Spec.model_validate(manifest["spec"]).text().encode(), usedforsecurity=False).hexdigest()
    hashes = {
        "deps": {job.spec_file: spec, **manifest["inputs"]},
        "outs": {path: objects.add(path) for path in job.outs if (workspace.root / path).exists()},
    }
    listed = {
        part: [{"path": path, "hash": "md5", "md5": md5} for path, md5 in sorted(found.items())]
        for part, found in hashes.items()
    }
    return {"cmd": dvc_stages(graph)[job.name]["cmd"].replace(r"\${", "${"), **listed}
