"""Keep a result fresh that was made before burnish tracked all that its stage reads.

Earlier releases did not track imported modules, linked folders, ignored files or most scripts. Such a result stays
fresh if those files have not changed since it was made.
"""

import hashlib
from datetime import datetime
from io import StringIO
from typing import Any

from ruamel.yaml import YAML

from burnish.data.sources import matching_files
from burnish.recipe.dvc_file import dvc_path
from burnish.recipe.graph import Graph, Job
from burnish.runner.dvc.cache import DvcCache
from burnish.runner.dvc.repo import git, read_lock
from burnish.runner.manifest import TRACKS_ALL_READS
from burnish.system.storage import read_json, write_json, write_text


def newly_tracked(graph: Graph, job: Job, entry: dict[str, Any]) -> list[str]:
    """Return the deps that the step's entry in dvc.lock lacks, if nothing else differs and none has changed."""
    root = graph.recipe.workspace.root
    recorded = {item["path"]: item.get("md5") for item in (*entry.get("deps", ()), *entry["outs"])}
    added = [path for path in job.spec.deps if path not in recorded]
    file = root / (name := f"{job.spec.folder}/manifest.json")
    # `prepare` used to skip linked folders. It is cheap, and if its rows come out the same, nothing else runs.
    if not added or job.stage.runs_in_check or not file.exists() or _md5(file.read_bytes()) != recorded.get(name):
        return []
    manifest, spec = read_json(file), job.spec.data()
    old_deps = manifest["spec"].get("deps", [])
    is_same = {**manifest["spec"], "deps": sorted(old_deps + added)} == {**spec, "deps": sorted(spec["deps"])}
    if manifest.get(TRACKS_ALL_READS) or not is_same:
        return []
    finished = datetime.fromisoformat(manifest["finished"]).timestamp()

    def is_unchanged(path: str) -> bool:
        modified = max((root / path).lstat().st_mtime, *(one.stat().st_mtime for one in matching_files(root, path)))
        # In a clone every file is new, but the outputs were pulled after the checkout.
        is_checkout = modified <= file.stat().st_mtime
        return modified <= finished or (is_checkout and _is_as_committed(graph, path, str(recorded[name])))

    return added if all(map(is_unchanged, added)) else []


def record_newly_tracked(graph: Graph) -> None:
    """Add those deps to the manifests and to dvc.lock, as if the steps had always had them."""
    root, lock = graph.recipe.workspace.root, read_lock(dvc_path(graph))
    objects, jobs = DvcCache(root), (job for job in graph.jobs.values() if job.name in lock and not job.is_frozen)
    for job in jobs:
        if not (added := newly_tracked(graph, job, entry := lock[job.name])):
            continue
        hashes = {item["path"]: item.get("md5") for item in entry["deps"]}
        hashes |= {path: objects.hash_of(path) for path in added}
        hashes[job.spec_file] = _md5(job.spec.text().encode())
        manifest = read_json(root / (name := f"{job.spec.folder}/manifest.json"))
        inputs = {path: hashes[path] for path in job.spec.deps}
        write_json(root / name, manifest | {"spec": job.spec.data(), "inputs": inputs, TRACKS_ALL_READS: True})
        entry["deps"] = [_item(path, md5) for path, md5 in sorted(hashes.items())]
        entry["outs"] = [_item(name, objects.add(name)) if out["path"] == name else out for out in entry["outs"]]
        YAML().dump({"schema": "2.0", "stages": lock}, text := StringIO())
        write_text(dvc_path(graph).with_suffix(".lock"), text.getvalue())


def _is_as_committed(graph: Graph, path: str, manifest_md5: str) -> bool:
    """Return whether a file is as it was in the commit that added the result to dvc.lock."""
    root, lock = graph.recipe.workspace.root, dvc_path(graph).with_suffix(".lock")
    commit = git(root, "log", "-1", "--format=%H", f"-S{manifest_md5}", "--", str(lock))
    then = commit and git(root, "rev-parse", f"{commit}:./{path}")
    return bool(then) and then == git(root, "hash-object", "--", path)


def _item(path: str, md5: str | None) -> dict[str, Any]:
    return {"path": path, "hash": "md5", "md5": md5}


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()
