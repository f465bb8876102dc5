"""Let a command finish its work after the reader of its output has gone, as in `burnish run | head`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any


class _Stream:
    """A standard stream that writes to the null device once its pipe is closed."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._discarding():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _discarding(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, self._stream.fileno())
            os.close(null)


@contextmanager
def surviving_closed_pipes() -> Iterator[None]:
    """Discard what is written to a closed stdout or stderr inside the block, instead of raising an error."""
    originals = sys.stdout, sys.stderr
    # Python has None for a stream that was closed from the start.
    streams = [stream and _Stream(stream) for stream in originals]
    sys.stdout, sys.stderr = streams
    try:
        yield
    finally:
        sys.stdout, sys.stderr = originals
        # Flush here, or Python's own flush at exit would fail and change the exit status.
        for stream in filter(None, streams):
            stream.flush()
