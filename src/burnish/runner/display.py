"""Show a run's progress: as live bars in a terminal, and as plain lines in a log."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.text import Text

from burnish.system.secrets import redact

_SECONDS_BETWEEN_LINES = 20


def duration(seconds: float) -> str:
    """Format a time for reading, such as "2 min 5 s"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    if minutes:
        return f"{minutes} min {seconds} s"
    return f"{seconds} s"


def size(count: int) -> str:
    """Format a number of bytes for reading, such as "1.5 GB". A GB is 2**30 bytes."""
    return f"{count / 2**30:.1f} GB" if count >= 2**30 else f"{count / 2**20:.1f} MB"


@dataclass
class _Bar:
    """One job's progress bar."""

    total: int
    first_done: int  # how much was done when the bar started, which is not 0 after a resume
    started: float
    last_line: float  # when its progress was last printed as a plain line
    task: TaskID
    done: int = 0
    text: str = ""


class Display:
    """Where a command prints its messages and its jobs' progress. Secrets in messages are masked."""

    def __init__(self, stream: IO[str] | None = None) -> None:
        self.console = Console(file=stream, highlight=False, markup=False, emoji=False)
        self._progress = Progress(
            TextColumn("{task.description}", "bold", markup=False),
            BarColumn(24),
            TextColumn("{task.fields[text]}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self.console.is_interactive,
        )
        # Also gets every line, with its style. That includes lines of progress, which a terminal shows as bars.
        self.copy_to: Callable[[str, str], None] = lambda *_: None
        self._bars: dict[str, _Bar] = {}
        self._lock = threading.Lock()

    @contextmanager
    def live(self) -> Iterator[None]:
        """Draw the progress bars during the block, if the output is a terminal."""
        if self._progress.disable:
            yield
        else:
            with self._progress:
                yield

    def say(self, message: str) -> None:
        """Print a message."""
        self.console.print(Text(redact(message)), soft_wrap=True)
        self.copy_to(redact(message), "")

    def line(self, job: str, message: str, style: str = "") -> None:
        """Print a message after a job's name, in a Rich style."""
        self.console.print(Text.assemble((f"{job}: ", "bold"), (redact(message), style)), soft_wrap=True)
        self.copy_to(f"{job}: {redact(message)}", style)

    def note(self, job: str, message: str) -> None:
        """Print a job's note, in yellow."""
        self.line(job, message, "yellow")

    def progress(self, job: str, done: int, total: int, detail: str) -> None:
        """Update a job's bar. Without a terminal, print its progress as a line now and then."""
        now = time.monotonic()
        with self._lock:
            bar = self._bars.get(job)
            if bar is None or bar.total != total or done < bar.first_done or not done:
                # The job has begun a new phase, so the estimate of the time left starts again.
                task = bar.task if bar else self._progress.add_task(job, text="")
                bar = _Bar(total, first_done=done, started=now, last_line=now, task=task)
                self._bars[job] = bar
        parts = [f"{done}/{total}", detail]
        if bar.first_done < done < total:
            seconds_left = (now - bar.started) * (total - done) / (done - bar.first_done)
            parts.append(f"{duration(seconds_left)} left")
        text = "  ".join(filter(None, parts))
        self._progress.update(bar.task, completed=done, total=total, text=text)
        has_just_finished = bar.done < done == total
        bar.done, bar.text = done, redact(text)
        is_due = now > bar.last_line + _SECONDS_BETWEEN_LINES
        if is_due:
            bar.last_line = now
        if is_due and self._progress.disable:
            self.line(job, text)
        elif is_due or has_just_finished:
            self.copy_to(f"{job}: {bar.text}", "")

    def progress_of(self, job: str) -> tuple[float, str] | None:
        """Return the percentage and the text of a job's bar, or None if it has none."""
        bar = self._bars.get(job)
        return (100 * bar.done / bar.total, bar.text) if bar and bar.total else None

    def ended(self, job: str, message: str, style: str) -> None:
        """Remove a job's bar, and print how the job ended."""
        with self._lock:
            if bar := self._bars.pop(job, None):
                self._progress.remove_task(bar.task)
        self.line(job, message, style)
