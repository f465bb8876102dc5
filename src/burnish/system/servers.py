"""Start local servers, which listen on loopback and stop when the command that needs them ends."""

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
_START_SECONDS = 300
_STOP_SECONDS = 15
# Requests to loopback must not go through the user's proxy.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port(preferred: int = 0) -> int:
    """Return `preferred` if that port is free, and otherwise any free port."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, preferred))
        except OSError:
            probe.bind((HOST, 0))
        return probe.getsockname()[1]


def choose_port(asked: int | None, usual: int) -> int:
    """Return the port that the user asked for, which must be free. By default, `usual` or any free port."""
    port = free_port(asked or usual)
    if asked and port != asked:
        raise UserError(f"Port {asked} is taken. Name another.")
    return port


@dataclass(frozen=True)
class Server:
    """A server process that `started` has launched."""

    name: str
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def wait_until_up(self, route: str, is_stopping: Callable[[], object]) -> None:
        """Wait until a request for `route` succeeds or `is_stopping()` is true. Raise if the server dies or hangs."""
        deadline = time.monotonic() + _START_SECONDS
        while not (_responds(self.url + route) or is_stopping()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise BurnishError(f"{self.name}'s server did not start. Its log is {self.log}.")
            time.sleep(0.2)

    def check_alive(self) -> None:
        """Raise an error if the server's process has ended."""
        if self.process.poll() is not None:
            raise BurnishError(f"{self.name}'s server has died. Its log is {self.log}.")


@contextmanager
def started(
    name: str, port: int, command: Sequence[str], environment: Mapping[str, str], log: Path, cwd: Path | None = None
) -> Iterator[Server]:
    """Run a server for the length of the block, with its output in `log`.

    It gets a session of its own, so that Ctrl-C does not end it before its clients.
    """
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
        # Kill whatever is left in its process group, such as its workers.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _responds(url: str) -> bool:
    try:
        with _DIRECT.open(url, timeout=5):
            return True
    except OSError:
        return False
