"""Servers that burnish starts: on loopback, and for no longer than the command that wants them."""

import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from burnish.errors import BurnishError, UserError

HOST = "127.0.0.1"
_START_SECONDS, _STOP_SECONDS = 300, 15
# Never through a proxy.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port(preferred: int = 0) -> int:
    """`preferred`, unless it is taken."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, preferred))
        except OSError:
            probe.bind((HOST, 0))
        return probe.getsockname()[1]


def choose_port(asked: int | None, usual: int) -> int:
    port = free_port(asked or usual)
    if asked and port != asked:
        raise UserError(f"Port {asked} is taken. Name another.")
    return port


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def wait_until_up(self, route: str, is_stopping: Callable[[], object]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not (_answers(self.url + route) or is_stopping()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise BurnishError(f"{self.name}'s server did not start. Its log is {self.log}.")
            time.sleep(0.2)

    def check_alive(self) -> None:
        if self.process.poll() is not None:
            raise BurnishError(f"{self.name}'s server has died. Its log is {self.log}.")


@contextmanager
def started(
    name: str, port: int, command: Sequence[str], environment: Mapping[str, str], log: Path, cwd: Path | None = None
) -> Iterator[Server]:
    """In a session of its own, so that Ctrl-C does not end it before its clients."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        yield Server(name, f"http://{HOST}:{port}", process, log)
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_STOP_SECONDS)
        # Its workers too.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _answers(url: str) -> bool:
    try:
        with _DIRECT.open(url, timeout=5):
            return True
    except OSError:
        return False
