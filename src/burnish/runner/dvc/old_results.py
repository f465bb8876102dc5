"""Find the old results in DVC's cache that this workspace made, and that nothing names any more.

The cache also holds the user's data, and other projects may use it. So a file goes only on evidence: burnish's own
records name it as an output. `dvc gc` deletes whatever it does not recognise, and keeps the whole run cache or none.
"""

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

# The files in which DVC and burnish name objects, anywhere in the git repository.
_POINTERS = (":(top)*.dvc", ":(top)*.lock")
_COMMITS_PER_CALL = 1000


def old_results(workspace: Workspace, keep: int, pinned: set[str], note: Callable[[str], None]) -> Iterator[Path]:
    """Yield run-cache records and objects, apart from each stage's last `keep` results."""
    if not has_dvc(workspace.root):
        return
    with Hasher(workspace.root).repo() as repo:
        objects, runs = Path(repo.cache.local.path).resolve(), Path(repo.stage_cache.cache_dir).resolve()
    if not all(folder.is_relative_to(workspace.root.resolve()) for folder in (objects, runs)):
        note("DVC's cache is outside the workspace and may be shared, so it is left to `dvc gc`.")
        return
    files = {file.parent.name + file.name: file for file in objects.glob("*/*")}
    made, wanted = _made_here(workspace), _named_in_git(workspace.root) | pinned
    seen: Counter[str] = Counter()
    for record in sorted(runs.glob("*/*/*"), key=lambda file: -file.stat().st_mtime):
        if record.suffix == ".tmp":  # a draft, which may be torn
            continue
        run = parse_yaml(record.read_text(encoding="utf-8"))
        hashes = {out["md5"] for out in run.get("outs", ()) if "md5" in out}
        # A manifest is unique to its run, so another workspace's record fails this even if its weights are ours.
        is_ours = str(run["cmd"]).startswith("burnish stage") and hashes <= made
        seen[command := str(run["cmd"])] += is_ours
        if not is_ours or seen[command] <= keep or hashes <= wanted:
            wanted |= hashes
        else:
            yield record
    # Equal files are stored once, so someone else's folder may hold one that a stage also wrote.
    wanted |= {name for name in files if name.endswith(".dir")} - made
    yield from (files[name] for name in (_with_files(made, files) - _with_files(wanted, files)) & files.keys())


def _made_here(workspace: Workspace) -> set[str]:
    """Return the hashes of all outputs in the history, and in the notes that each step makes as it ends."""
    outs = [job.outs for run in History(workspace.stores).runs() for job in run.record.jobs.values()]
    outs += [read_json(file)["outs"] for file in (workspace.stores / "results").glob("*.json")]
    return {md5 for one in outs for md5 in one.values()}


def _named_in_git(root: Path) -> set[str]:
    """Return the hashes that the working tree, the index, a commit, a stash or the reflog names.

    DVC's `used_objs` sees no stash and no index, and fails on any commit whose dvc.yaml does not load.
    """
    commits = _git_lines(root, "rev-list", "--all", "--reflog")
    batches = (commits[start : start + _COMMITS_PER_CALL] for start in range(0, len(commits), _COMMITS_PER_CALL))
    grep = ("grep", "--no-color", "--no-line-number", "--no-column", "-ahoE", "-e", r"[0-9a-f]{32}(\.dir)?")
    return {
        line
        for where in (["--untracked", "--no-exclude-standard"], ["--cached"], *batches)
        for line in _git_lines(root, *grep, *where, "--", *_POINTERS)
    }


def _git_lines(root: Path, *arguments: str) -> list[str]:
    done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, check=False)
    # `git grep` ends with 1 when nothing matches, and with 0 after a file that it could not read.
    if done.returncode > 1 or "error:" in done.stderr:
        raise BurnishError(f"Nothing was deleted, since git cannot say which results it names: {done.stderr.strip()}")
    return done.stdout.splitlines()


def _with_files(hashes: Iterable[str], files: Mapping[str, Path]) -> set[str]:
    """Add the hashes of the files in each folder."""
    listings = [files[md5] for md5 in hashes if md5.endswith(".dir") and md5 in files]
    return {*hashes, *(entry["md5"] for listing in listings for entry in read_json(listing))}
