"""Stop a running stage when it gets a signal, or when one of its inputs is edited."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from burnish.errors import Interrupted

_QUICK_CHECK = 0.05  # seconds


class Watch:
    """Watch a stage for a request to stop and for edits of its inputs.

    DVC hashes a stage's inputs after it has run. It would record an input that was edited meanwhile as the one used.
    """

    def __init__(self, paths: Iterable[Path] = (), hash_of: Callable[[Path], str | None] = str) -> None:
        self._hash_of = hash_of
        self._stamps = {path: stamp_of(path) for path in paths}
        self.hashes = {path: hash_of(path) for path in self._stamps}
        # A stage sets this once it has read everything. No edit can alter its result then, so it is left to finish.
        self.has_read_all = False
        self._stop_reason: str | None = None
        self._deferring = False
        self._is_loaded = False
        self._next_check = 0.0
        self.on_working: Callable[[], None] | None = None

    def start_working(self) -> None:
        """Mark the inputs as loaded. Call this before saving any work."""
        self._next_check = 0
        self.check()
        self._is_loaded = True
        if self.on_working:
            self.on_working()

    def stop(self, reason: str) -> None:
        """Raise `Interrupted`: at once, or at the next `check` if the stage has work to save first."""
        if self._stop_reason is None:
            self._stop_reason = reason
            if not (self._deferring or self.has_read_all):
                raise Interrupted(reason)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Make `stop` wait for the next `check`. Use this around a loop that calls `check` wherever it could resume."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    def check(self) -> None:
        """Raise `Interrupted` if the stage was asked to stop, or if an input was edited."""
        if self._stop_reason is not None:
            raise Interrupted(self._stop_reason)
        if (started := time.monotonic()) >= self._next_check:
            self.check_inputs()
            # A folder of many images takes long to list. An edit is then noticed some steps later.
            if (seconds := time.monotonic() - started) > _QUICK_CHECK:
                self._next_check = started + 50 * seconds

    def check_inputs(self) -> None:
        """Raise `Interrupted` if an input was edited. Only files whose size or time has changed are hashed again."""
        for path, stamp in self._stamps.items():
            current = stamp_of(path)
            if current == stamp:
                continue
            # While inputs are being read, even an edit that has been undone may have got in.
            if not self._is_loaded or self._hash_of(path) != self.hashes[path]:
                raise Interrupted(
                    f"{path} was edited while the stage ran, so its result was not recorded. "
                    "Run again to use the edit, or undo the edit and run again to go on from where it stopped."
                )
            self._stamps[path] = current


def stamp_of(path: Path) -> list[tuple[str, int, int]]:
    """Return the name, size and modification time of each file at or under `path`."""
    files = [str(path)]
    if path.is_dir():
        files = [f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names]
    stamps = []
    for file in sorted(name for name in files if "/__pycache__/" not in name):
        try:
            status = Path(file).stat()
        except FileNotFoundError:
            continue
        stamps.append((file, status.st_size, status.st_mtime_ns))
    return stamps
