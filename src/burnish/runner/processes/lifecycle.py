"""Redirect a job's output to its log, and stop the job on a signal or when the process that started it dies."""

import errno
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil

from burnish.errors import BurnishError
from burnish.runner.processes.events import FLOW_PID
from burnish.runner.processes.reaper import GRACE_SECONDS
from burnish.system.secrets import redact

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
STOPPED_BY_SIGNAL = "Stopped by SIG"  # how each message of `on_stop_signals` starts


class _Redacting:
    """A text stream that masks secrets in what is written to it."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def logging_to(log: Path) -> Iterator[IO[str]]:
    """Send all output of this process to `log` within the block, and yield the original standard output."""
    log.parent.mkdir(parents=True, exist_ok=True)
    streams = (sys.stdout, sys.stderr)
    saved = (os.dup(1), os.dup(2))
    real = os.fdopen(saved[0], "w", encoding="utf-8", errors="replace", closefd=False)
    file = log.open("w", encoding="utf-8", errors="replace", buffering=1)
    # C libraries and child processes write to the descriptors directly.
    for descriptor in (1, 2):
        os.dup2(file.fileno(), descriptor)
    sys.stdout = sys.stderr = _Redacting(file)
    try:
        yield real
    finally:
        sys.stdout, sys.stderr = streams
        for descriptor, original in zip((1, 2), saved, strict=True):
            os.dup2(original, descriptor)


def on_stop_signals(stop: Callable[[str], None]) -> None:
    """Call `stop` with a message on SIGTERM, SIGINT or SIGHUP. Under `nohup`, SIGHUP stays ignored."""
    for number in _STOP_SIGNALS:
        if number is signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN:
            continue
        signal.signal(number, lambda received, _: stop(f"Stopped by {signal.Signals(received).name}."))


@contextmanager
def restoring_stop_signals() -> Iterator[None]:
    """Put the present handlers of the stop signals back after the block, for a run inside the user's own program."""
    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def stop_requests() -> list[str]:
    """Return a list that gains a message at each stop signal, for a command that runs until it is stopped."""
    reasons: list[str] = []
    on_stop_signals(reasons.append)
    return reasons


def starting_dvc() -> psutil.Process:
    """Return the process that started this one, normally `dvc`, skipping any `sh -c` in between."""
    parents = psutil.Process().parents()
    for parent in parents:
        is_shell = "-c" in parent.cmdline()[:4] and "sh" in parent.name()
        if not is_shell:
            return parent
    return parents[0]


def is_alive(pid: int) -> bool:
    """Return whether the process exists and is not a zombie."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def end_with_starters() -> None:
    """Stop this process when `dvc` or the flow dies, since killing either leaves its children running.

    A background thread sends SIGTERM, so that the job saves a checkpoint, and SIGKILL after the grace period.
    """
    pids = [starting_dvc().pid]
    if FLOW_PID in os.environ:
        pids.append(int(os.environ[FLOW_PID]))

    def watch() -> None:
        while all(map(is_alive, pids)):
            time.sleep(0.3)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def disk_full(error: BaseException, folder: Path) -> BurnishError | None:
    """Return an error for the user if a full disk caused `error`, or else None.

    Each library reports a full disk in its own way, so this searches the messages of the whole exception chain.
    """
    words = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "file write failed", "unexpected pos")
    cause: BaseException | None = error
    while cause is not None and not any(word in str(cause) for word in words):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return None
    free = ""
    with suppress(OSError):
        free = f" ({shutil.disk_usage(folder).free / 2**20:,.0f} MB free)"
    return BurnishError(
        f"The disk is full{free}. Earlier outputs and checkpoints are kept. "
        "Free some space (`burnish clean` shows what can go) and run again."
    )
