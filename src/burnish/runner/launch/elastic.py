"""Start, monitor and end a node's ranks with torchelastic's process launcher, the one inside `torchrun`.

`torchrun`'s agent is left out. It would listen on every interface and give all ranks the same devices, and what it
adds, restarts and a rendezvous between nodes, is Ray's job here. This module imports torch.
"""

import logging
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, SubprocessContext

from burnish.errors import BurnishError
from burnish.runner.launch.worker import Event, Exchange, Failure, RankFiles, WorkerArgs

_LAST_OUTPUT = 4000


@contextmanager
def running_ranks(orders: Sequence[WorkerArgs], environments: Sequence[Mapping[str, str]]) -> Iterator[Exchange]:
    """Run a process for each order, with these variables added to its environment, until the block ends."""
    # It warns of each process that it ends, which is how every stage ends.
    logging.getLogger(SubprocessContext.__module__).setLevel(logging.ERROR)
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        ranks = [undo.enter_context(closing(_Rank(order, folder))) for order in orders]
        launcher = _Launcher(
            name="burnish",
            entrypoint=sys.executable,
            args={index: rank.arguments for index, rank in enumerate(ranks)},
            envs={index: {"PYTHONUNBUFFERED": "1", **variables} for index, variables in enumerate(environments)},
            logs_specs=DefaultLogsSpecs(str(folder), redirects=Std.ALL),
        )
        undo.callback(launcher.close)
        launcher.start()
        for index, rank in enumerate(ranks):
            rank.logs = {Path(logs[index]): 0 for logs in (launcher.stdouts, launcher.stderrs)}
        yield _Monitor(launcher, ranks).exchange


class _Launcher(SubprocessContext):
    """torchelastic's launcher, adapted to ranks for which SIGTERM means "save a checkpoint first"."""

    def start(self) -> None:
        """Start the processes without installing torchelastic's signal handlers, which would end them at once."""
        self._start()

    def close(self, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
        """Kill the processes and their children. Once a rank is dead, the others cannot save a checkpoint."""
        running = [handler.proc for handler in self.subprocess_handlers.values() if handler.proc.poll() is None]
        for process in running:
            # torchelastic signals a rank's process group, which a server that the rank started may have left.
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
        super().close(signal.SIGKILL, timeout)


class _Rank:
    """What the starter has of one rank: its command, its events and its output."""

    def __init__(self, order: WorkerArgs, folder: Path) -> None:
        self.number = order.rank
        self.logs: dict[Path, int] = {}  # with the bytes that have been read of each
        name = f"rank-{order.rank}"
        self.arguments = ("-P", "-m", "burnish.runner.launch.worker", os.getpid(), order.context.root, folder, name)
        files = RankFiles.of(folder, name)
        files.order.write_bytes(pickle.dumps(order))
        # The launcher passes no descriptors on, and a named pipe needs no free disk and no short path.
        os.mkfifo(files.events)
        descriptor = os.open(files.events, os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(descriptor, True)
        self._pipe = Connection(descriptor, writable=False)

    def new_events(self) -> list[Event]:
        events: list[Event] = []
        with suppress(EOFError, OSError):
            while self._pipe.poll():
                events.append(self._pipe.recv())
        # What the others print would only repeat the first, so it is kept for a failure.
        if self.number == 0 and (said := self._new_output()):
            events.insert(0, ("output", said))
        return events

    def death(self, status: int) -> Failure:
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        if status == -signal.SIGKILL:
            how += ", perhaps for want of memory"
        error = BurnishError(f"It {how}. Run again to go on from the last checkpoint.")
        return Failure(self.number, error, self._new_output()[-_LAST_OUTPUT:], is_death=True)

    def close(self) -> None:
        self._pipe.close()

    def _new_output(self) -> str:
        said = b""
        for log, start in self.logs.items():
            with log.open("rb") as file:
                file.seek(start)
                said += file.read()
                self.logs[log] = file.tell()
        return said.decode(errors="replace")


class _Monitor:
    def __init__(self, launcher: _Launcher, ranks: Sequence[_Rank]) -> None:
        self._launcher, self._ranks = launcher, ranks
        self._is_stopping = self._has_lost_rank = False

    def exchange(self, should_stop: bool) -> list[Event]:
        """Ask the ranks to stop if they should, and return what has happened since the last call."""
        if self._has_lost_rank:
            return []
        if should_stop and not self._is_stopping:
            self._is_stopping = True
            for pid in self._launcher.pids().values():
                os.kill(pid, signal.SIGTERM)
        dead = self._first_dead()
        events = [event for rank in self._ranks for event in rank.new_events()]
        if dead:
            self._has_lost_rank = True
            rank, status = dead
            events.append(("failed", rank.death(status)))
        return events

    def _first_dead(self) -> tuple[_Rank, int] | None:
        """Return the first rank whose process has ended, with its exit status. A rank never exits by itself."""
        result = self._launcher.wait(timeout=0)
        if result and result.failures:
            # The later ones are those that the launcher then killed.
            first = next(iter(result.failures.values()))
            return self._ranks[first.local_rank], first.exitcode
        # The launcher takes status 0 for success, and would leave the others waiting for that rank.
        for index, pid in self._launcher.pids().items():
            if not psutil.pid_exists(pid):
                return self._ranks[index], 0
        return None
