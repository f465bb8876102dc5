"""Write an MLflow run's events to a file, its journal, instead of calling MLflow.

The shipper sends them on from another process, so a run is not held up when MLflow is down or slow. Each journal in
.burnish/journal/ has three files:

- NAME.jsonl has one event on each line.
- NAME.writer is locked for as long as the run may write more.
- NAME.state has the shipper's position in the journal, and MLflow's id for the run.
"""

import json
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from burnish.core.settings import flatten
from burnish.errors import Interrupted
from burnish.system.secrets import redact
from burnish.system.storage import try_lock
from burnish.system.strings import map_strings

# Seconds to wait for a run's id. It must cover the creation of MLflow's database, the shipper's slowest task.
_PATIENCE = 90


@dataclass(frozen=True)
class Outbox:
    """The folder of journals that have not been completely sent to MLflow."""

    stores: Path

    @property
    def folder(self) -> Path:
        """The folder's path."""
        return self.stores / "journal"

    @property
    def trouble(self) -> Path:
        """A file that exists while the shipper cannot reach MLflow, and says why."""
        return self.folder / "trouble.txt"

    @property
    def refusal(self) -> Path:
        """A file that says what the shipper had to drop for good. It is deleted once the user has been told."""
        return self.folder / "refusal.txt"

    def journals(self) -> list[Path]:
        """Return the journals, oldest first."""
        return sorted(self.folder.glob("*.jsonl"))


def new_uid() -> str:
    """Return a new id of our own for a run, which becomes its tag `burnish.uid`.

    A run needs an id at once, and only MLflow can create MLflow's run ids.
    """
    return uuid.uuid4().hex


def now() -> int:
    """Return the time in milliseconds since the epoch, as MLflow counts it."""
    return time.time_ns() // 10**6


def as_params(values: Mapping[str, Any]) -> dict[str, str]:
    """Return nested values as MLflow's params, which are texts under dotted names."""
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in flatten(values).items()}


def as_metrics(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the numbers among nested values as MLflow's metrics, under names that are joined with slashes."""
    # MLflow refuses most punctuation in a name (as in "pass@1"), and a path segment that starts with . or /.
    return {
        re.sub(r"[^\w./ -]|(?<![^/])[./]", "_", name): value
        for name, value in flatten(values, "/").items()
        if isinstance(value, int | float)
    }


class Journal:
    """The open journal of one MLflow run."""

    def __init__(self, outbox: Outbox, uid: str, path: Path, file: IO[str]) -> None:
        self.uid = uid
        self._outbox = outbox
        self._path = path
        self._file = file
        self._opened = time.monotonic()

    def write(self, event: str, **fields: Any) -> None:
        """Append an event, with its secrets masked. `Shipper` defines the kinds of event and their fields."""
        # Mask each string. Masking the whole line could break its JSON, and would miss a secret that JSON has escaped.
        masked = {name: map_strings(redact, value) for name, value in fields.items()}
        self._file.write(json.dumps({"event": event, "time": now(), **masked}) + "\n")
        self._file.flush()

    def text(self, name: str, text: str) -> None:
        """Log `text` as the artifact `name`."""
        self.write("text", name=name, text=text)

    def metrics(self, values: Mapping[str, Any], step: int = 0) -> None:
        """Log the numbers in `values` as metrics. Nested keys are joined with slashes."""
        self.write("metrics", values=as_metrics(values), step=step)

    def run_id(self) -> str | None:
        """Return MLflow's id for the run once the shipper has created it, or None if MLflow is down or slow."""
        state = self._path.with_suffix(".state")
        while not state.exists():
            if self._outbox.trouble.exists() or time.monotonic() > self._opened + _PATIENCE:
                return None
            time.sleep(0.1)
        return json.loads(state.read_text())["run_id"]


@contextmanager
def open_run(
    outbox: Outbox,
    uid: str,
    experiment: str,
    name: str,
    parent: str | None,
    params: Mapping[str, Any],
    tags: Mapping[str, str],
) -> Iterator[Journal]:
    """Start an MLflow run and yield its journal. The run ends as finished, failed or killed when the block does.

    If MLflow already has a run with this `uid`, that run is continued. `parent` is the uid of the parent run.
    """
    with _journal(outbox, uid) as journal:
        texts = as_params(params)
        journal.write("start", uid=uid, experiment=experiment, name=name, parent=parent, params=texts, tags=tags)
        try:
            yield journal
        except BaseException as error:
            # On a full disk these writes fail too, which must not hide the first error.
            with suppress(OSError):
                journal.write("tags", tags={"burnish.error": str(error)})
                journal.write("end", status="KILLED" if isinstance(error, Interrupted) else "FAILED")
            raise
        journal.write("end", status="FINISHED")


@contextmanager
def amending(outbox: Outbox, uid: str, experiment: str) -> Iterator[Journal]:
    """Yield a journal that adds to a run that has ended. If MLflow does not have that run, the events are dropped."""
    with _journal(outbox, uid) as journal:
        journal.write("amend", uid=uid, experiment=experiment)
        yield journal


@contextmanager
def _journal(outbox: Outbox, uid: str) -> Iterator[Journal]:
    path = outbox.folder / f"{time.time_ns()}-{uid}.jsonl"
    # If this lock is free and the journal has no "end" event, the shipper knows that the run was killed.
    with try_lock(path.with_suffix(".writer")), path.open("a", encoding="utf-8") as file:
        yield Journal(outbox, uid, path, file)
