"""Store weights once, by hard-linking the safetensors files in out/ to their objects in DVC's cache.

DVC's own `cache.type` setting would link every file, including the user's data.

A hard link has one danger: writing to the file in out/ also changes the cached object. The file is read-only, but
root can still write to it, and DVC trusts a read-only object without hashing it. So each linked object has a stamp,
which records its size and modification time, and the stamps are checked before anything uses the cache. They hold no
paths, so they survive `mv` and `cp -a`.
"""

import hashlib
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from datetime import date
from pathlib import Path

from burnish.errors import BurnishError
from burnish.recipe import past_runs, variants
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.repo import DamagedLock, Hasher, has_dvc, lock_files, read_lock
from burnish.system.storage import read_json, try_lock, write_json
from burnish.tracking.champions import CHECKOUTS

_CACHE = Path(".dvc", "cache")
# Inside the cache, so that the stamps are copied and deleted with it.
_STAMPS = _CACHE / "shared-weights"


class DamagedCache(BurnishError):
    """The error for weights in out/ that were edited in place, which changed their object in DVC's cache too."""


def share_weights(workspace: Workspace, note: Callable[[str], None], within: Iterable[str] = ("out",)) -> None:
    """Replace the weights under the paths `within` by links to DVC's cache, if the cache has them.

    A job calls this for its inputs before it starts to watch them for edits. If a file were replaced later, the job
    would take that for an edit.
    """
    root = workspace.root
    files = [file for path in within if Path(path).parts[:1] == ("out",) for file in _weights_in(root / path)]
    if not files or not _is_sharing_wanted(root):
        return
    with _locked(root):
        objects = [_object(root, stamp.stem) for stamp in (root / _STAMPS).glob("*.json")]
        linked_inodes = {cached.stat().st_ino for cached in objects if cached.exists()}
        copies = [file for file in files if file.stat().st_ino not in linked_inodes]
        if not copies or _can_reflink(copies[0], root):
            return
        hasher = Hasher(root)
        for output in _outputs(root):
            for file in copies:
                if not file.is_relative_to(output):
                    continue
                try:
                    _link(file, output, hasher)
                except OSError as error:
                    note(
                        f"{workspace.relative(file)} is stored twice, since it cannot be linked to DVC's cache: "
                        f"{error.strerror}. `dvc config cache.type copy` accepts that."
                    )
                    return


def require_intact_cache(root: Path) -> None:
    """Raise `DamagedCache` if linked weights have been edited in place."""
    if _damaged_objects(root):
        raise DamagedCache(
            "Weights in out/ were edited in place, which also changed them in DVC's cache. "
            "Run `burnish run` (or `burnish plan`, before plain DVC) to set the edited files aside."
        )


def set_aside_damaged_weights(workspace: Workspace, note: Callable[[str], None]) -> None:
    """Move each damaged object, and the outputs that hold its bytes, to .burnish/edited/. No job may be running."""
    root = workspace.root
    for md5 in _damaged_objects(root):
        folder = workspace.state / "edited"
        folder.mkdir(parents=True, exist_ok=True)
        aside = Path(tempfile.mkdtemp(prefix=f"{date.today()}-", dir=folder))
        hasher = Hasher(root)
        outputs = [path for path in _outputs(root) if any(_is_damaged(file, md5, hasher) for file in _weights_in(path))]
        for output in outputs:
            target = aside / output.relative_to(root)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(output, target)
        # The object goes last, so that after a kill the next command still finds the damage.
        shutil.move(_object(root, md5), aside / f"{md5}.safetensors")
        _stamp_file(root, md5).unlink()
        place = ", ".join(map(workspace.relative, outputs)) or "an earlier output"
        note(
            f"Weights of {place} were edited in place, which also changed them in DVC's cache. The edited files "
            f"are now in {workspace.relative(aside)}. A run pulls the originals from a remote or makes them again."
        )


def _is_sharing_wanted(root: Path) -> bool:
    """Return whether DVC's cache is in its default place, and the user has not chosen how DVC links files."""
    if not has_dvc(root) or (root / _CACHE).is_symlink():
        return False
    from dvc.config import Config

    settings = Config(str(root / ".dvc"))["cache"]
    is_moved = Path(settings.get("dir") or root / _CACHE).resolve() != (root / _CACHE).resolve()
    return not (is_moved or settings.get("type") or settings.get("local"))


def _can_reflink(file: Path, root: Path) -> bool:
    """Return whether the file system has reflinks. DVC's copies then take no space, and are safe to edit."""
    from dvc_objects.fs.system import reflink

    probe = root / _STAMPS / "draft"
    probe.unlink(missing_ok=True)
    try:
        reflink(file, probe)
    except OSError:
        return False
    probe.unlink()
    return True


def _link(file: Path, output: Path, hasher: Hasher) -> None:
    """Replace `file`, which is part of `output`, by a hard link to its object, if the cache has that intact."""
    from dvc_data.hashfile.hash_info import HashInfo

    root = hasher.root
    md5 = _remembered_md5(file, hasher)
    cached = _object(root, md5)
    if not cached.exists():
        return
    if not _stamp_file(root, md5).exists():
        if _remembered_md5(cached, hasher) != md5:
            return
        write_json(_stamp_file(root, md5), _stamp(cached))
    if file.samefile(cached) or not _is_intact(root, md5):
        return
    draft = root / _STAMPS / "draft"
    draft.unlink(missing_ok=True)
    os.link(cached, draft)
    try:
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    with hasher.repo() as repo:
        repo.state.save(str(file), repo.fs, HashInfo("md5", md5))  # or DVC would read the file again
    # `dvc checkout` deletes the outputs of a removed stage only if their times are those that DVC has on record.
    if output in _recorded_outputs(root) and _object(root, str(hasher(output))).exists():
        with hasher.repo() as repo:
            repo.state.save_link(str(output), repo.fs)


def _damaged_objects(root: Path) -> list[str]:
    """Return the hashes of the linked objects whose content has changed."""
    stamps = root / _STAMPS
    if not stamps.is_dir():
        return []
    if not os.access(stamps, os.W_OK):  # a read-only workspace, where we can neither lock nor update stamps
        present = [stamp.stem for stamp in stamps.glob("*.json") if _object(root, stamp.stem).exists()]
        return [md5 for md5 in sorted(present) if not _is_intact(root, md5, renews_stamp=False)]
    with _locked(root):
        damaged = []
        for stamp in sorted(stamps.glob("*.json")):
            if not _object(root, stamp.stem).exists():  # freed by `burnish clean` or `dvc gc`
                stamp.unlink()
            elif not _is_intact(root, stamp.stem):
                damaged.append(stamp.stem)
        return damaged


def _is_intact(root: Path, md5: str, renews_stamp: bool = True) -> bool:
    """Return whether an object still has its hash. It is read only if its stamp has changed."""
    cached = _object(root, md5)
    stamp = _stamp(cached)
    if stamp != read_json(_stamp_file(root, md5)):
        if _md5(cached) != md5:
            return False
        if renews_stamp:
            write_json(_stamp_file(root, md5), stamp)
    return True


def _is_damaged(file: Path, md5: str, hasher: Hasher) -> bool:
    """Return whether a file is a link to the damaged object, or a copy of it that plain DVC has checked out."""
    if file.samefile(_object(hasher.root, md5)):
        return True
    return _remembered_md5(file, hasher) == md5 and _md5(file) != md5


def _outputs(root: Path) -> list[Path]:
    """Return the outputs of jobs, tries, past runs and released versions. Anything else in out/ is the user's."""
    outputs = [
        *_recorded_outputs(root),
        *root.glob(f"out/*/{variants.FOLDER}/*/*"),
        *(root / past_runs.FOLDER).glob("*"),
        *(root / CHECKOUTS).glob("*/*"),
    ]
    return list(dict.fromkeys(outputs))


def _recorded_outputs(root: Path) -> Iterator[Path]:
    """Yield the outputs of burnish's jobs in every dvc.lock."""
    for lock in lock_files(root):
        with suppress(DamagedLock):  # the recipe's next run makes it again
            jobs = [entry for entry in read_lock(lock).values() if str(entry.get("cmd")).startswith("burnish stage")]
            yield from (root / out["path"] for job in jobs for out in job["outs"])


def _weights_in(path: Path) -> list[Path]:
    return [file for file in (path, *path.rglob("*")) if _is_weights(file)]


def _is_weights(file: Path) -> bool:
    return file.suffix == ".safetensors" and file.is_file() and not file.is_symlink()


def _remembered_md5(file: Path, hasher: Hasher) -> str:
    """Return the hash that DVC has on record for a file, and compute it only if the file has changed since."""
    from dvc_data.hashfile.hash import hash_file

    with hasher.repo() as repo:
        return hash_file(str(file), repo.fs, "md5", repo.state)[1].value


def _md5(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _object(root: Path, md5: str) -> Path:
    return root / _CACHE / "files" / "md5" / md5[:2] / md5[2:]


def _stamp(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def _stamp_file(root: Path, md5: str) -> Path:
    return root / _STAMPS / f"{md5}.json"


def _locked(root: Path) -> AbstractContextManager[bool]:
    return try_lock(root / _STAMPS / "lock", patience=math.inf)
