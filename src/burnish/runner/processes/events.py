"""The events that a running job sends to `burnish run`.

DVC starts the job, so the job's only channel is DVC's standard output. Each event is one line of JSON behind a prefix
that sets it apart from DVC's own lines.
"""

import json
import threading
import time
from contextlib import suppress
from typing import IO, Any, Protocol

# Environment variables that `burnish run` sets for a job.
PARENT_RUN = "BURNISH_PARENT_RUN"  # the uid of the pipeline's MLflow run
FLOW_PID = "BURNISH_FLOW_PID"  # the process id of `burnish run`
FORCED = "BURNISH_FORCED"  # set if the job must be computed again
RUN_TITLE = "BURNISH_RUN_TITLE"  # the pipeline run's name for people, such as "support #12"
JOB_LABEL = "BURNISH_JOB_LABEL"  # the job's name for people
NO_REMOTE = "BURNISH_NO_REMOTE"  # set if the run neither pulls nor pushes

_PREFIX = "@burnish "


class Listener(Protocol):
    """The receiver of a job's messages and progress: the terminal display, or an `EventWriter`."""

    def note(self, job: str, message: str) -> None:
        """Show a message from `job`."""

    def progress(self, job: str, done: int, total: int, detail: str) -> None:
        """Show that `job` has done `done` of `total` items."""


class EventWriter:
    """A `Listener` that writes events to a stream, for `parse_event` to read."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._last_progress = 0.0
        self._lock = threading.Lock()

    def note(self, job: str, message: str) -> None:
        """Send a message for the user."""
        self.send("note", message=message)

    def progress(self, job: str, done: int, total: int, detail: str) -> None:
        """Send the progress at its start and end, and at most four times a second in between."""
        if done in (0, total) or time.monotonic() > self._last_progress + 0.25:
            self._last_progress = time.monotonic()
            self.send("progress", done=done, total=total, detail=detail)

    def send(self, event: str, **fields: Any) -> None:
        """Write one event."""
        # A killed reader must not crash the job, which still has a checkpoint to save.
        with self._lock, suppress(OSError):
            self._stream.write(f"{_PREFIX}{json.dumps({'event': event, **fields})}\n")
            self._stream.flush()


def parse_event(line: str) -> dict[str, Any] | None:
    """Return the event in a line of DVC's output, or None if the line is DVC's own or was cut short."""
    if line.startswith(_PREFIX) and line.endswith("\n"):
        return json.loads(line.removeprefix(_PREFIX))
    return None
