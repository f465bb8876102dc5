"""The terminal during a run: live bars where there is one, and plain lines where there is not."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.text import Text

from burnish.system.secrets import redact

_SECONDS_BETWEEN_LINES = 20


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def size(count: int) -> str:
    return f"{count / 2**30:.1f} GB" if count >= 2**30 else f"{count / 2**20:.1f} MB"


@dataclass
class _Bar:
    total: int
    first_done: int
    started: float
    last_line: float
    task: TaskID


class Display:
    def __init__(self, stream: IO[str] | None = None) -> None:
        self.console = Console(file=stream, highlight=False, markup=False, emoji=False)
        text = TextColumn("{task.fields[text]}", markup=False)
        self._progress = Progress(
            TextColumn("{task.description}", "bold", markup=False),
            BarColumn(24),
            text,
            console=self.console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self.console.is_interactive,
        )
        self._bars: dict[str, _Bar] = {}
        self._lock = threading.Lock()

    @contextmanager
    def live(self) -> Iterator[None]:
        if self._progress.disable:
            yield
        else:
            with self._progress:
                yield

    def say(self, message: str) -> None:
        self.console.print(Text(redact(message)), soft_wrap=True)

    def line(self, job: str, message: str, style: str = "") -> None:
        self.console.print(Text.assemble((f"{job}: ", "bold"), (redact(message), style)), soft_wrap=True)

    def note(self, job: str, message: str) -> None:
        self.line(job, message, "yellow")

    def progress(self, job: str, done: int, total: int, detail: str) -> None:
        now = time.monotonic()
        with self._lock:
            bar = self._bars.get(job)
            if bar is None or bar.total != total or done < bar.first_done or not done:
                task = bar.task if bar else self._progress.add_task(job, text="")
                bar = self._bars[job] = _Bar(total, done, now, now, task)
        parts = [f"{done}/{total}", detail]
        if bar.first_done < done < total:
            parts.append(f"{duration((now - bar.started) * (total - done) / (done - bar.first_done))} left")
        text = "  ".join(filter(None, parts))
        self._progress.update(bar.task, completed=done, total=total, text=text)
        if self._progress.disable and now > bar.last_line + _SECONDS_BETWEEN_LINES:
            bar.last_line = now
            self.line(job, text)

    def ended(self, job: str, message: str, style: str) -> None:
        with self._lock:
            if bar := self._bars.pop(job, None):
                self._progress.remove_task(bar.task)
        self.line(job, message, style)
