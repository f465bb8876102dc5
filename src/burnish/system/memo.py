"""Keep costly results on disk: completions, an endpoint's replies, verdicts and benchmark scores."""

import json
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

from diskcache import Cache, JSONDisk
from tenacity import retry, retry_if_exception, stop_after_delay, wait_random

# Other processes wait for a transaction, so a long file is imported in several.
_LINES_PER_TRANSACTION = 1000


class Memo:
    """JSON values by key, which survive a kill and can be shared between processes. Read them from `known`.

    They are stored in a folder beside `file`, with the suffix `.cache`. `file` itself is where the first release kept
    them, as JSON Lines. If it exists it is imported, and left as it is.
    """

    def __init__(self, file: Path) -> None:
        self.known = _open_cache(file.with_suffix(".cache"), disk=JSONDisk, eviction_policy="none")
        if file.exists():
            self._import_json_lines(file)

    def add(self, key: str, value: Any) -> None:
        """Store `value`, unless `key` has one already."""
        self.known.add(key, value, retry=True)

    def _import_json_lines(self, file: Path) -> None:
        # The file only ever grows, so its size tells whether there is anything new.
        marker = f"imported {file.stat().st_size} bytes"
        if marker in self.known:
            return
        lines = file.read_bytes().splitlines()
        for start in range(0, len(lines), _LINES_PER_TRANSACTION):
            with self.known.transact(retry=True):
                for line in lines[start : start + _LINES_PER_TRANSACTION]:
                    # The first line is empty, and a kill can have left any line unfinished.
                    with suppress(ValueError):
                        key, value = json.loads(line)
                        self.add(key, value)
        self.add(marker, True)


def bounded_cache(folder: Path, size: int) -> Cache:
    """Open a cache for bytes that processes can share. Beyond `size` bytes, it drops what it stored first."""
    return _open_cache(folder, size_limit=size, eviction_policy="least-recently-stored", cull_limit=2)


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, sqlite3.OperationalError) and "database is locked" in str(error)


# One statement in diskcache's constructor does not wait for another process's write, as all the others do.
@retry(retry=retry_if_exception(_is_busy), wait=wait_random(0, 0.05), stop=stop_after_delay(120), reraise=True)
def _open_cache(folder: Path, **settings: Any) -> Cache:
    # SQLite's write-ahead log and memory mapping do not work on a volume that several machines share.
    return Cache(folder, sqlite_journal_mode="truncate", sqlite_mmap_size=0, **settings)
