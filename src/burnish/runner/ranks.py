"""Run a stage as several processes, and speak for them: the first one's reports, and the first failure."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

from burnish.errors import BurnishError, Interrupted, SettingError
from burnish.kinds.context import Context
from burnish.kinds.stage import Result
from burnish.recipe.spec import Spec
from burnish.runner.rank import Event, Failure, Meeting, Order
from burnish.servers import HOST

PAUSE = 0.1
_LAST_OUTPUT = 4000
# By these Accelerate would find the ranks, and cut the batches once more.
_HIDDEN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")

# Takes whether the ranks should stop, and gives what they have said since the last call.
Exchange = Callable[[bool], list[Event]]


class RankProcess:
    def __init__(self, order: Order, environment: Mapping[str, str]) -> None:
        self.rank, self._has_ended, self._is_stopping = order.rank, False, False
        self._line, theirs = Pipe()
        self._output, self._shown = tempfile.TemporaryFile(), 0  # noqa: SIM115
        inherited = {name: value for name, value in os.environ.items() if name not in _HIDDEN}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "burnish.runner.rank", str(theirs.fileno()), f"rank-{order.rank}"],
            cwd=order.context.root,
            env=inherited | {"PYTHONUNBUFFERED": "1", **environment},
            stdout=self._output,
            stderr=self._output,
            pass_fds=[theirs.fileno(), *filter(None, [order.meeting.listening])],
        )
        theirs.close()
        self._line.send(order)

    def exchange(self, should_stop: bool) -> list[Event]:
        if should_stop and not self._is_stopping:
            self._is_stopping = True
            with suppress(OSError):
                self._line.send(True)
        events: list[Event] = []
        # A process that it has forked may hold the line open.
        is_dead = self._process.poll() is not None
        with suppress(EOFError, OSError):
            while self._line.poll():
                events.append(self._line.recv())
        # What the others print would only repeat the first, so it is kept for a failure.
        if self.rank == 0 and (said := self._unshown()):
            events.insert(0, ("output", said))
        self._has_ended |= any(name in ("done", "failed") for name, _ in events)
        if is_dead and not self._has_ended:
            self._has_ended = True
            events.append(("failed", self._death()))
        return events

    def close(self) -> None:
        with suppress(psutil.Error):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                child.kill()
        self._process.kill()
        self._process.wait()
        self._line.close()
        self._output.close()

    def _unshown(self) -> str:
        said = os.pread(self._output.fileno(), os.fstat(self._output.fileno()).st_size - self._shown, self._shown)
        self._shown += len(said)
        return said.decode(errors="replace")

    def _death(self) -> Failure:
        status, said = self._process.returncode, self._unshown()[-_LAST_OUTPUT:]
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        why = ", perhaps for want of memory" * (status == -signal.SIGKILL)
        return Failure(
            self.rank, BurnishError(f"It {how}{why}. Run again to go on from the last checkpoint."), said, True
        )


def rank_environment(address: str, device: str, threads: int) -> dict[str, str]:
    """The rank sees one device, and listens only at `address`, unless the user has chosen otherwise."""
    found = (name for name, given in psutil.net_if_addrs().items() if any(one.address == address for one in given))
    defaults = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), next(found, "")) | {
        "OMP_NUM_THREADS": str(max(1, threads))
    }
    chosen = {name: value for name, value in defaults.items() if value and name not in os.environ}
    return chosen | {"CUDA_VISIBLE_DEVICES": device}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def order_for(spec: Spec, context: Context) -> Order:
    absent: Any = None
    return Order(spec, replace(context, reporter=absent, registry=None))


@contextmanager
def local_ranks(order: Order, device_ids: Sequence[str]) -> Iterator[Exchange]:
    with ExitStack() as undo:
        meeting, ranks = Meeting(Path(undo.enter_context(tempfile.TemporaryDirectory()), "meeting")), []
        for rank, device in enumerate(device_ids):
            own = replace(order, rank=rank, meeting=meeting, leads_node=rank == 0)
            ranks.append(RankProcess(own, rank_environment(HOST, device, usable_cores() // len(device_ids))))
            undo.callback(ranks[-1].close)
        yield lambda should_stop: [event for one in ranks for event in one.exchange(should_stop)]


def supervise(exchange: Exchange, context: Context) -> Result:
    results: dict[int, tuple[Result, bool]] = {}
    stop: Interrupted | None = None
    with context.watch.deferring():
        while len(results) < context.resources.ranks:
            time.sleep(PAUSE)
            try:
                context.watch.check()
            except Interrupted as interruption:
                if stop is None:
                    print(f"Stopping the ranks. {interruption}")
                stop = stop or interruption
            if failures := _heed(exchange(stop is not None), context, results):
                # Had a rank died, this may be the echo, and come first.
                time.sleep(5 * PAUSE)
                _raise_first(failures + _heed(exchange(False), context, results), stop, context.resources.ranks)
        result, context.watch.has_read_all = results[0]
    return result


def _heed(events: list[Event], context: Context, results: dict[int, tuple[Result, bool]]) -> list[Failure]:
    for name, content in events:
        if name == "done":
            results[content[0]] = content[1:]
        elif name == "output":
            print(content, end="", flush=True)
        elif name == "working":
            # An interruption shows at the next check too.
            with suppress(Interrupted):
                context.watch.start_working()
        elif name != "failed":
            getattr(context.reporter, name)(*content)
    return [content for name, content in events if name == "failed"]


def _raise_first(failures: list[Failure], stop: Interrupted | None, ranks: int) -> None:
    first = min(failures, key=lambda one: (not one.is_death, one.is_echo))
    print(f"Rank {first.rank}:\n{first.details}")
    if stop and (first.is_death or isinstance(first.error, Interrupted)):
        raise stop
    cause = ConnectionError(first.passing_cause) if first.passing_cause else None
    if isinstance(first.error, SettingError | Interrupted):
        raise first.error from cause
    raise type(first.error)(f"Rank {first.rank} of {ranks}: {first.error}") from cause
