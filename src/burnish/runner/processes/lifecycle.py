"""The life of a stage's process: where its output goes, and what ends it."""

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


class _Redacting:
    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def logging_to(log: Path) -> Iterator[IO[str]]:
    """Send what libraries print to `log`, and give the real standard output."""
    log.parent.mkdir(parents=True, exist_ok=True)
    streams, saved = (sys.stdout, sys.stderr), (os.dup(1), os.dup(2))
    real = os.fdopen(saved[0], "w", encoding="utf-8", errors="replace", closefd=False)
    file = log.open("w", encoding="utf-8", errors="replace", buffering=1)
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
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            signal.signal(number, lambda received, _: stop(f"Stopped by {signal.Signals(received).name}."))


def stop_requests() -> list[str]:
    """A list that gains an item at each signal, for a command that waits until it is stopped."""
    reasons: list[str] = []
    on_stop_signals(reasons.append)
    return reasons


def starting_dvc() -> psutil.Process:
    """The process that ran this one, past any shell between."""
    parents = psutil.Process().parents()
    return next((one for one in parents if "-c" not in one.cmdline()[:4] or "sh" not in one.name()), parents[0])


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def end_with_starters() -> None:
    """Killing `dvc` or the flow leaves their children running, so watch them both."""
    pids = [starting_dvc().pid, *([int(os.environ[FLOW_PID])] if FLOW_PID in os.environ else [])]

    def watch() -> None:
        while all(map(is_alive, pids)):
            time.sleep(0.3)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def disk_full(error: BaseException, folder: Path) -> BurnishError | None:
    """Libraries report a full disk each in words of their own."""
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
