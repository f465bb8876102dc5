"""Clear what a killed DVC leaves half written, and then fails on for ever."""

from pathlib import Path

from burnish.runner.repository import still_claims
from burnish.storage import read_json, try_lock, write_json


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
