"""Start, monitor and end the ranks of one node, with the process launcher that `torchrun` uses (torchelastic).

`torchrun`'s agent is left out. It would listen on every interface and give all ranks the same devices. What it adds,
restarts and a rendezvous between nodes, is done by Ray here. This module imports torch.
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

_LAST_OUTPUT = 4000  # how many characters of a dead rank's output go into the log


@contextmanager
def running_ranks(orders: Sequence[WorkerArgs], environments: Sequence[Mapping[str, str]]) -> Iterator[Exchange]:
    """Run one process for each of `orders` until the block ends, and yield the function that polls them.

    Each process gets its entry of `environments` added to its environment.
    """
    # The launcher logs a warning for each process that it kills, and that is how every job's ranks end.
    logging.getLogger(SubprocessContext.__module__).setLevel(logging.ERROR)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ranks = [stack.enter_context(closing(_Rank(args, folder))) for args in orders]
        launcher = _Launcher(
            name="burnish",
            entrypoint=sys.executable,
            args={index: rank.arguments for index, rank in enumerate(ranks)},
            envs={index: {"PYTHONUNBUFFERED": "1", **variables} for index, variables in enumerate(environments)},
            logs_specs=DefaultLogsSpecs(str(folder), redirects=Std.ALL),
        )
        stack.callback(launcher.close)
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
    """The supervisor's side of one rank: its command line, its pipe of events and its log files."""

    def __init__(self, args: WorkerArgs, folder: Path) -> None:
        self.number = args.rank
        self.logs: dict[Path, int] = {}  # how many bytes of each log have been read
        name = f"rank-{args.rank}"
        self.arguments = ("-P", "-m", "burnish.runner.launch.worker", os.getpid(), args.context.root, folder, name)
        files = RankFiles.of(folder, name)
        files.order.write_bytes(pickle.dumps(args))
        # The launcher passes no file descriptors on, so the pipe has a name. Unlike a file it works on a full disk,
        # and unlike a socket it works with a long path.
        os.mkfifo(files.events)
        descriptor = os.open(files.events, os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(descriptor, True)
        self._pipe = Connection(descriptor, writable=False)

    def new_events(self) -> list[Event]:
        events: list[Event] = []
        with suppress(EOFError, OSError):
            while self._pipe.poll():
                events.append(self._pipe.recv())
        # The other ranks mostly repeat rank 0, so their output is shown only if they die.
        if self.number == 0 and (output := self._new_output()):
            events.insert(0, ("output", output))
        return events

    def death(self, status: int) -> Failure:
        """Return the failure for a process that ended with `status`, without having reported an error."""
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        if status == -signal.SIGKILL:
            how += ", perhaps for want of memory"
        error = BurnishError(f"It {how}. Run again to go on from the last checkpoint.")
        return Failure(self.number, error, self._new_output()[-_LAST_OUTPUT:], is_death=True)

    def close(self) -> None:
        self._pipe.close()

    def _new_output(self) -> str:
        output = b""
        for log, start in self.logs.items():
            with log.open("rb") as file:
                file.seek(start)
                output += file.read()
                self.logs[log] = file.tell()
        return output.decode(errors="replace")


class _Monitor:
    """Polls the ranks of one node for events, and notices when one dies."""

    def __init__(self, launcher: _Launcher, ranks: Sequence[_Rank]) -> None:
        self._launcher = launcher
        self._ranks = ranks
        self._is_stopping = False
        self._has_lost_rank = False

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
            # The other failures are the ranks that the launcher killed after the first.
            first = next(iter(result.failures.values()))
            return self._ranks[first.local_rank], first.exitcode
        # The launcher takes status 0 for success, and would leave the others waiting for that rank.
        for index, pid in self._launcher.pids().items():
            if not psutil.pid_exists(pid):
                return self._ranks[index], 0
        return None
