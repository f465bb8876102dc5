"""What a running stage says, and how that reaches `burnish run` through DVC's output."""

import json
import time
from contextlib import suppress
from typing import IO, Any, Protocol

# Set by `burnish run` for its stages: the uid of its MLflow run, and its process id.
PARENT_RUN, FLOW_PID = "BURNISH_PARENT_RUN", "BURNISH_FLOW_PID"
FORCED = "BURNISH_FORCED"  # set for a step that must be computed again
NO_REMOTE = "BURNISH_NO_REMOTE"  # set for the steps of a run that neither pulls nor pushes
_PREFIX = "@burnish "


class Listener(Protocol):
    def note(self, job: str, message: str) -> None: ...

    def progress(self, job: str, done: int, total: int, detail: str) -> None: ...


class EventWriter:
    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._last_progress = 0.0

    def note(self, job: str, message: str) -> None:
        self.send("note", message=message)

    def progress(self, job: str, done: int, total: int, detail: str) -> None:
        if done in (0, total) or time.monotonic() > self._last_progress + 0.25:
            self._last_progress = time.monotonic()
            self.send("progress", done=done, total=total, detail=detail)

    def send(self, event: str, **fields: Any) -> None:
        # If the reader has been killed, the stage still has a checkpoint to save.
        with suppress(OSError):
            self._stream.write(f"{_PREFIX}{json.dumps({'event': event, **fields})}\n")
            self._stream.flush()


def parse_event(line: str) -> dict[str, Any] | None:
    return json.loads(line.removeprefix(_PREFIX)) if line.startswith(_PREFIX) and line.endswith("\n") else None
