"""Find the old results in DVC's cache that this workspace made and that nothing refers to any more.

The cache also holds the user's data, and other projects may share it. So a file is offered for deletion only if
burnish's own records name it as an output. `dvc gc` cannot do this job: it deletes whatever it does not recognise,
and keeps either the whole run cache or none of it.
"""

import os
import subprocess
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from burnish.errors import BurnishError
from burnish.recipe.document import parse_yaml
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.repo import Hasher, has_dvc
from burnish.system.storage import read_json
from burnish.tracking.history import History

# Git pathspecs for the files in which DVC and burnish refer to cached objects, anywhere in the repository.
_POINTERS = (":(top)*.dvc", ":(top)*.lock")
_COMMITS_PER_CALL = 1000


def old_results(workspace: Workspace, keep: int, pinned: set[str], note: Callable[[str], None]) -> Iterator[Path]:
    """Yield the run-cache records and the cached objects that can be deleted.

    Each job's last `keep` results stay. So do the hashes in `pinned`, and those that git refers to.
    """
    if not has_dvc(workspace.root):
        return
    with Hasher(workspace.root).repo() as repo:
        object_folder = Path(repo.cache.local.path).resolve()
        run_cache = Path(repo.stage_cache.cache_dir).resolve()
    if not all(folder.is_relative_to(workspace.root.resolve()) for folder in (object_folder, run_cache)):
        note("DVC's cache is outside the workspace and may be shared, so it is left to `dvc gc`.")
        return
    objects = {file.parent.name + file.name: file for file in object_folder.glob("*/*")}  # by hash
    made_here = _made_here(workspace)
    wanted = _named_in_git(workspace.root) | pinned
    results_seen: Counter[str] = Counter()  # by the job's command
    newest_first = sorted(run_cache.glob("*/*/*"), key=lambda file: -file.stat().st_mtime)
    for record in newest_first:
        if record.suffix == ".tmp":  # DVC's temporary file, which may be half written
            continue
        run = parse_yaml(record.read_text(encoding="utf-8"))
        command = str(run["cmd"])
        hashes = {out["md5"] for out in run.get("outs", ()) if "md5" in out}
        # Every run has a different manifest, so another workspace's record is not ours even if its weights are equal.
        is_ours = command.startswith("burnish stage") and hashes <= made_here
        if is_ours:
            results_seen[command] += 1
        if not is_ours or results_seen[command] <= keep or hashes <= wanted:
            wanted |= hashes
        else:
            yield record
    # Equal files are stored once, so a folder that we did not make may share a file with one that we did.
    wanted |= {md5 for md5 in objects if md5.endswith(".dir")} - made_here
    unwanted = _with_files(made_here, objects) - _with_files(wanted, objects)
    yield from (objects[md5] for md5 in unwanted & objects.keys())


def _made_here(workspace: Workspace) -> set[str]:
    """Return the hashes of all outputs that the run history or the index of shared results records."""
    outs = [job.outs for run in History(workspace.stores).runs() for job in run.record.jobs.values()]
    outs += [read_json(file)["outs"] for file in (workspace.stores / "results").glob("*.json")]
    return {md5 for hashes in outs for md5 in hashes.values()}


def _named_in_git(root: Path) -> set[str]:
    """Return the hashes that the working tree, the index, a commit, a stash or the reflog refers to.

    DVC's `used_objs` sees no stash and no index, and fails on any commit whose dvc.yaml does not load.
    """
    commits = _git_lines(root, "rev-list", "--all", "--reflog")
    places = [["--untracked", "--no-exclude-standard"], ["--cached"]]  # the working tree, and the index
    places += [commits[start : start + _COMMITS_PER_CALL] for start in range(0, len(commits), _COMMITS_PER_CALL)]
    grep = ("grep", "--no-color", "--no-line-number", "--no-column", "-ahoE", "-e", r"[0-9a-f]{32}(\.dir)?")
    hashes: set[str] = set()
    for place in places:
        hashes.update(_git_lines(root, *grep, *place, "--", *_POINTERS))
    return hashes


def _git_lines(root: Path, *arguments: str) -> list[str]:
    in_english = os.environ | {"LC_ALL": "C"}
    done = subprocess.run(["git", *arguments], cwd=root, env=in_english, capture_output=True, text=True, check=False)
    # `git grep` exits with 1 when nothing matches, and with 0 even if it could not read a file.
    if done.returncode > 1 or "error:" in done.stderr:
        raise BurnishError(f"Nothing was deleted, since git cannot say which results it names: {done.stderr.strip()}")
    return done.stdout.splitlines()


def _with_files(hashes: Iterable[str], files: Mapping[str, Path]) -> set[str]:
    """Return `hashes`, and the hashes of the files in each folder among them."""
    listings = [files[md5] for md5 in hashes if md5.endswith(".dir") and md5 in files]
    return {*hashes, *(entry["md5"] for listing in listings for entry in read_json(listing))}
