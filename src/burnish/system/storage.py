"""Write small files atomically, read them back, and take file locks that are released when their process ends."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout


def write_text(path: Path, text: str) -> None:
    """Write `text` as UTF-8, in the way of `write_bytes`."""
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Replace a file atomically, so that a reader sees the old content or the new.

    A file that already holds `content` is left untouched, since running stages watch their inputs for writes.
    """
    if path.is_file() and path.read_bytes() == content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def as_json(value: Any) -> str:
    """Return `value` as indented JSON with a final newline. NaN and infinity are errors."""
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    """Write `value` to a JSON file, atomically."""
    write_text(path, as_json(value))


def read_json(path: Path) -> Any:
    """Return the content of a JSON file."""
    return json.loads(path.read_bytes())


def write_lines(path: Path, rows: Iterable[Any]) -> None:
    """Write `rows` to a JSON Lines file, atomically."""
    write_text(path, "".join(json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n" for row in rows))


def read_lines(path: Path) -> Iterator[Any]:
    """Yield the rows of a JSON Lines file."""
    with path.open("rb") as file:
        yield from map(json.loads, file)


def digest(*parts: Any) -> str:
    """Return the SHA-256 of JSON values, as hex. The order of a mapping's keys does not matter."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@contextmanager
def try_lock(path: Path, patience: float = 0.5) -> Iterator[bool]:
    """Wait up to `patience` seconds for the lock on `path`, and yield whether we hold it for the block.

    The default is long enough to outlast another process's `is_locked`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Only a real `flock` is released by a kill, and seen by `is_locked`.
    lock = FileLock(path, timeout=patience, thread_local=False, fallback_to_soft=False)
    with suppress(Timeout):
        lock.acquire()
    try:
        yield lock.is_locked
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    """Return whether the lock on `path` is held, without creating the file or needing to write to it.

    This takes a shared lock, which filelock does not offer. Otherwise two callers would take each other for a holder.
    """
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False
