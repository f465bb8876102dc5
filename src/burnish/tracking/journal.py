"""A run's record on disk. A shipper takes it to MLflow, so MLflow being down or slow holds nothing up."""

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

# Creating MLflow's database is the slowest thing that a healthy shipper does.
_PATIENCE = 90


@dataclass(frozen=True)
class Outbox:
    """The folder of journals that have yet to reach MLflow whole."""

    stores: Path

    @property
    def folder(self) -> Path:
        return self.stores / "journal"

    @property
    def trouble(self) -> Path:
        """Exists while the shipper cannot reach MLflow, and says why."""
        return self.folder / "trouble.txt"

    @property
    def refusal(self) -> Path:
        """Says what MLflow will never take, until the user has been told."""
        return self.folder / "refusal.txt"

    def journals(self) -> list[Path]:
        return sorted(self.folder.glob("*.jsonl"))


def new_uid() -> str:
    """Ours, since only MLflow can make a run's id. It is the run's tag `burnish.uid`."""
    return uuid.uuid4().hex


def now() -> int:
    return time.time_ns() // 10**6


class Journal:
    def __init__(self, outbox: Outbox, uid: str, path: Path, file: IO[str]) -> None:
        self.uid, self._outbox, self._path, self._file = uid, outbox, path, file
        self._opened = time.monotonic()

    def write(self, event: str, **fields: Any) -> None:
        # String by string: masking the whole line could break its syntax, and would miss an escaped secret.
        masked = {name: map_strings(redact, value) for name, value in fields.items()}
        self._file.write(json.dumps({"event": event, "time": now(), **masked}) + "\n")
        self._file.flush()

    def text(self, name: str, text: str) -> None:
        self.write("text", name=name, text=text)

    def metrics(self, values: Mapping[str, Any], step: int = 0) -> None:
        numbers = {
            re.sub(r"[^\w./ -]|(?<![^/])[./]", "_", name): value
            for name, value in flatten(values, "/").items()
            if isinstance(value, int | float)
        }
        self.write("metrics", values=numbers, step=step)

    def run_id(self) -> str | None:
        """MLflow's id for this run, unless MLflow is down or slow."""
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
    """A run with a `uid` that MLflow knows already goes on as that run."""
    with _journal(outbox, uid) as journal:
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in flatten(params).items()}
        journal.write("start", uid=uid, experiment=experiment, name=name, parent=parent, params=texts, tags=tags)
        try:
            yield journal
        except BaseException as error:
            # On a full disk this would hide the error itself.
            with suppress(OSError):
                journal.write("tags", tags={"burnish.error": str(error)})
                journal.write("end", status="KILLED" if isinstance(error, Interrupted) else "FAILED")
            raise
        journal.write("end", status="FINISHED")


@contextmanager
def amending(outbox: Outbox, uid: str, experiment: str) -> Iterator[Journal]:
    """Add to a run that has ended, if MLflow has it."""
    with _journal(outbox, uid) as journal:
        journal.write("amend", uid=uid, experiment=experiment)
        yield journal


@contextmanager
def _journal(outbox: Outbox, uid: str) -> Iterator[Journal]:
    path = outbox.folder / f"{time.time_ns()}-{uid}.jsonl"
    # A journal without an end, whose lock is free, is that of a run that was killed.
    with try_lock(path.with_suffix(".writer")), path.open("a", encoding="utf-8") as file:
        yield Journal(outbox, uid, path, file)
