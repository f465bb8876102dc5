"""Run each episode's tools in a separate process, with limits on time and memory.

This contains accidents. It is not a security sandbox: the process has the stage's files, network and secrets.
"""

import json
import resource
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil

from burnish.data.records import Record
from burnish.errors import UserError
from burnish.scoring.agent_settings import AgentSettings
from burnish.scoring.tools import Observation, Outcome, Session, Toolbox

_NO_LIMIT = 1e6  # seconds. In the worker, since the stage keeps the time.


class _Lost(Exception):
    """A worker has been ended. The message says why."""


class _Worker:
    """A process that serves one episode at a time."""

    def __init__(self, settings: AgentSettings, root: Path, start_seconds: float) -> None:
        self._connection, theirs = Pipe()
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
        with theirs:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        try:
            self.ask(start_seconds, settings.agent_settings(), str(root))
        except _Lost as lost:
            raise UserError(f"A process for the tools could not start: {lost}") from None

    def ask(self, seconds: float, *message: Any) -> Any:
        """Send a message and return the answer, or end the process and raise `_Lost`."""
        try:
            self._connection.send_bytes(json.dumps(message).encode())
            if self._connection.poll(seconds):
                answer = json.loads(self._connection.recv_bytes())
            else:
                answer = {"fault": f"A tool gave no result within {seconds:g} s."}
        except (EOFError, OSError):
            answer = {"fault": f"A tool's process ended with the status {self.end()}."}
        if "fault" in answer:
            self.end()
            raise _Lost(answer["fault"])
        return answer["result"]

    def end(self) -> int:
        """Kill the process and those that it has started, and return its exit status."""
        if self._process.returncode is None:  # once it has been waited for, its id may be another process's
            with suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
        self._process.kill()
        self._connection.close()
        return self._process.wait()


class WorkerPool:
    """Starts workers as episodes need them, and uses each again unless it was lost."""

    def __init__(self, settings: AgentSettings, root: Path, start_seconds: float, size: int) -> None:
        assert settings.isolation is not None
        self.seconds = settings.isolation.seconds
        self.threads = ThreadPoolExecutor(size)  # each waits for one worker
        self.idle: list[_Worker] = []
        self._arguments = settings, root, start_seconds
        self._started: list[_Worker] = []

    def take(self) -> _Worker:
        """Return a worker that has no episode."""
        if not self.idle:
            self._started.append(_Worker(*self._arguments))
            return self._started[-1]
        return self.idle.pop()

    def close(self) -> None:
        """End every worker."""
        while self._started:
            self._started.pop().end()
        self.threads.shutdown(wait=False, cancel_futures=True)


class IsolatedSession:
    """Stands in for a `Session` that lives in a worker. If the worker is lost, the episode ends with a fault."""

    def __init__(self, pool: WorkerPool, row: Record) -> None:
        self._pool = pool
        self._worker = pool.take()
        self._fault: str | None = None
        self.pending: list[Future[Any]] = []
        self.opening: str | None = self._ask("open", row)

    def act(self, calls: Any, reply: str) -> None:
        """Start what follows a turn of the model's."""
        self.pending = [self._pool.threads.submit(self._ask, "act", calls, reply)]

    def observe(self) -> Observation:
        """Wait for what `act` has started, and return it."""
        fields = self.pending[0].result()
        return Observation([], fault=self._fault) if self._fault else Observation(*fields)

    def close(self) -> Outcome:
        """Return the outcome. In place of the environment, it has a copy of the attributes that JSON can hold."""
        fields = self._ask("close")
        if self._fault:
            return Outcome(fault=self._fault)
        self._pool.idle.append(self._worker)
        attributes, reward = fields
        return Outcome(None if attributes is None else SimpleNamespace(**attributes), reward)

    def release(self) -> None:
        """End the worker, which may be in the middle of a call."""
        self._worker.end()

    def _ask(self, *message: Any) -> Any:
        try:
            return None if self._fault else self._worker.ask(self._pool.seconds, *message)
        except _Lost as lost:
            self._fault = str(lost)
            return None


def _serve(connection: Connection) -> None:
    """Be a worker, until the stage closes the connection."""

    def receive() -> Any:
        return json.loads(connection.recv_bytes())

    def send(**answer: Any) -> None:
        connection.send_bytes(json.dumps(answer).encode())

    try:
        fields, root = receive()
        settings = AgentSettings.model_validate(fields)
        toolbox = Toolbox.of(settings, Path(root), _NO_LIMIT)
        _limit_memory(settings)
        send(result=None)
        while True:
            _, row = receive()
            session = Session(toolbox, row)
            send(result=session.opening)
            while (message := receive())[0] == "act":
                session.act(*message[1:])
                send(result=session.observe())
            outcome = session.close()
            send(result=[_attributes(outcome.environment), outcome.reward])
    except EOFError:
        return
    except UserError as error:
        send(fault=str(error))


def _limit_memory(settings: AgentSettings) -> None:
    """Limit the process's writable memory. Its address space would also count what libraries only reserve."""
    assert settings.isolation is not None
    limit = psutil.Process().memory_info().data + settings.isolation.memory_mb * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _attributes(environment: Any) -> dict[str, Any] | None:
    if environment is None:
        return None
    attributes = {}
    for name, value in getattr(environment, "__dict__", {}).items():
        with suppress(TypeError, ValueError):  # such as a connection to a database
            attributes[name] = json.loads(json.dumps(value))
    return attributes


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
