"""Keep results fresh that an earlier release of burnish made with fewer tracked dependencies.

Earlier releases did not track imported modules, linked folders, ignored files or most scripts. Tracking them now
would make every such result stale. So a result stays fresh if those files have not changed since it was made.
"""

import hashlib
from datetime import datetime
from typing import Any

from burnish.data.sources import matching_files
from burnish.recipe.dvc_file import dvc_path
from burnish.recipe.graph import Graph, Job
from burnish.runner.dvc.cache import DvcCache
from burnish.runner.dvc.repo import git, read_lock, write_lock
from burnish.runner.manifest import TRACKS_ALL_READS
from burnish.system.storage import read_json, write_json


def newly_tracked(graph: Graph, job: Job, entry: dict[str, Any]) -> list[str]:
    """Return the dependencies that can be added to the job's `entry` in dvc.lock without running the job again.

    Return nothing unless an earlier release made the result, the spec differs only in these dependencies, and none
    of them has changed since.
    """
    root = graph.recipe.workspace.root
    recorded = {item["path"]: item.get("md5") for item in (*entry.get("deps", ()), *entry["outs"])}
    added = [path for path in job.spec.deps if path not in recorded]
    # `prepare`, which runs in `burnish check`, has to run again, since earlier releases skipped linked folders when
    # they read rows. It is cheap, and if its rows come out the same, nothing after it runs.
    if not added or job.stage.runs_in_check:
        return []
    manifest_path = f"{job.spec.folder}/manifest.json"
    file = root / manifest_path
    if not file.exists() or _md5(file.read_bytes()) != recorded.get(manifest_path):
        return []
    manifest = read_json(file)
    old_spec, new_spec = manifest["spec"], job.spec.data()
    old_with_added = old_spec | {"deps": sorted(old_spec.get("deps", []) + added)}
    if manifest.get(TRACKS_ALL_READS) or old_with_added != new_spec | {"deps": sorted(new_spec["deps"])}:
        return []
    finished = datetime.fromisoformat(manifest["finished"]).timestamp()

    def is_unchanged(path: str) -> bool:
        modified = max((root / path).lstat().st_mtime, *(match.stat().st_mtime for match in matching_files(root, path)))
        if modified <= finished:
            return True
        # In a clone every file is newer than the run. If it is older than the pulled outputs, git can tell.
        return modified <= file.stat().st_mtime and _is_as_committed(graph, path, str(recorded[manifest_path]))

    return added if all(map(is_unchanged, added)) else []


def record_newly_tracked(graph: Graph) -> None:
    """Add each job's `newly_tracked` dependencies to its manifest and to dvc.lock, as if it had always had them."""
    root = graph.recipe.workspace.root
    lock = read_lock(dvc_path(graph))
    cache = DvcCache(root)
    for job in graph.jobs.values():
        if job.name not in lock or job.is_frozen:
            continue
        entry = lock[job.name]
        added = newly_tracked(graph, job, entry)
        if not added:
            continue
        hashes = {item["path"]: item.get("md5") for item in entry["deps"]}
        hashes |= {path: cache.hash_of(path) for path in added}
        hashes[job.spec_file] = _md5(job.spec.text().encode())

        manifest_path = f"{job.spec.folder}/manifest.json"
        inputs = {path: hashes[path] for path in job.spec.deps}
        changes = {"spec": job.spec.data(), "inputs": inputs, TRACKS_ALL_READS: True}
        write_json(root / manifest_path, read_json(root / manifest_path) | changes)

        manifest_item = _lock_item(manifest_path, cache.add(manifest_path))
        entry["deps"] = [_lock_item(path, md5) for path, md5 in sorted(hashes.items())]
        entry["outs"] = [manifest_item if out["path"] == manifest_path else out for out in entry["outs"]]
        write_lock(dvc_path(graph), lock)


def _is_as_committed(graph: Graph, path: str, manifest_md5: str) -> bool:
    """Return whether a file is as it was in the commit that added the result to dvc.lock."""
    root = graph.recipe.workspace.root
    lock = dvc_path(graph).with_suffix(".lock")
    commit = git(root, "log", "-1", "--format=%H", f"-S{manifest_md5}", "--", str(lock))
    if not commit:
        return False
    committed = git(root, "rev-parse", f"{commit}:./{path}")
    return bool(committed) and committed == git(root, "hash-object", "--", path)


def _lock_item(path: str, md5: str | None) -> dict[str, Any]:
    return {"path": path, "hash": "md5", "md5": md5}


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()
