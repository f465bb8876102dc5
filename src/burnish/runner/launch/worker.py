"""The process of one rank. It reads its `WorkerArgs`, runs the stage, and sends events to its parent process."""

import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from burnish.core.world import LONGEST_WAIT, SharedStorage, World
from burnish.errors import BurnishError
from burnish.kinds.context import Context
from burnish.recipe.spec import Spec
from burnish.runner.launch import devices
from burnish.runner.processes import lifecycle
from burnish.system.environment import turn_off_usage_reports
from burnish.system.retries import transient_cause

# An event is a name and its content:
#   "note", "progress", "metrics": the arguments of the `Reporter` method with that name
#   "output": text that the rank printed
#   "working": None. The rank has loaded its inputs.
#   "done": the rank, its result, and its `Watch.has_read_all`
#   "failed": a `Failure`
Event = tuple[str, Any]
# Polls the ranks. It takes whether they should stop, and returns their events since the last call.
Exchange = Callable[[bool], list[Event]]

# If Accelerate saw these variables, it would split among the ranks the batches that burnish has already split.
_HIDDEN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


class RankFiles(NamedTuple):
    """The files through which a rank and the process that started it communicate."""

    order: Path  # the pickled `WorkerArgs`
    events: Path  # a named pipe

    @classmethod
    def of(cls, folder: Path, name: str) -> "RankFiles":
        """Return the files in `folder` for the rank called `name`."""
        return cls(folder / f"{name}.order", folder / f"{name}.events")


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks find each other: in a file, or at the address of a `TCPStore`."""

    file: Path | None = None
    address: tuple[str, int] | None = None

    def store(self, ranks: int) -> Any:
        """Connect to the `torch.distributed` store that a world of `ranks` ranks shares."""
        from torch.distributed import FileStore, TCPStore

        if self.address is None:
            store = FileStore(str(self.file), ranks)
            store.set_timeout(LONGEST_WAIT)
            return store
        return TCPStore(*self.address, timeout=LONGEST_WAIT)


@dataclass(frozen=True)
class WorkerArgs:
    """Everything that a rank needs to run its share of a job."""

    spec: Spec
    context: Context  # without its reporter and its registry
    rank: int = 0
    meeting: Rendezvous = Rendezvous()
    is_local_main_process: bool = True  # whether it is the first of the ranks that share a file system
    mirror: SharedStorage | None = None  # set if the node cannot see the workspace


@dataclass(frozen=True)
class Failure:
    """Why a rank failed."""

    rank: int
    error: BurnishError
    details: str = ""  # a traceback or the rank's last output, for the log
    is_death: bool = False  # the process ended without reporting an error
    is_echo: bool = False  # it only lost its connection to a rank that had failed first
    transient_cause: str | None = None  # describes the error if it is a transient one of the network


@dataclass(frozen=True)
class _EventReporter:
    """A rank's `Reporter`, which turns each call into an event."""

    send: Callable[[Event], None]

    def note(self, message: str) -> None:
        self.send(("note", (message,)))

    def progress(self, done: int, total: int, detail: str = "") -> None:
        self.send(("progress", (done, total, detail)))

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        self.send(("metrics", (dict(values), step)))


def _run(args: WorkerArgs, send: Callable[[Event], None]) -> None:
    context = args.context
    is_main_process = args.rank == 0
    args.spec.activate_plugins(context.root)
    stage = args.spec.load_stage()
    stage.warm_up()
    _require_device(context.device)
    ranks = context.resources.ranks
    backend = "nccl" if context.device == "cuda" else "gloo"
    world = World(args.rank, ranks, args.meeting.store(ranks), backend, args.is_local_main_process, args.mirror)
    # Only the main process reports, and only its outputs are kept.
    report = send if is_main_process else lambda _: None
    context.watch.on_working = lambda: report(("working", None))
    with tempfile.TemporaryDirectory(dir=context.scratch) as discarded:
        out = context.out if is_main_process else Path(discarded)
        result = stage.run(replace(context, world=world, reporter=_EventReporter(report), out=out))
    if args.mirror and is_main_process:
        args.mirror.upload(out)
    send(("done", (args.rank, result, context.watch.has_read_all)))


def _require_device(device: str) -> None:
    import torch

    if not getattr(torch, device).is_available():
        raise BurnishError(f"The installed torch cannot use the {device.upper()} device. Set `resources.device: cpu`.")
    if device == "cuda":
        devices.require_one_gpu()


def _failure(rank: int, error: BaseException) -> Failure:
    """Describe the exception that is being handled, in a form that can be pickled."""
    text = f"{type(error).__name__}: {error}"
    # NCCL raises torch's `Dist...Error` classes when a peer is gone. Gloo raises a plain RuntimeError.
    words = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")
    is_echo = type(error).__name__.startswith("Dist") or (
        isinstance(error, RuntimeError) and any(word in text for word in words)
    )
    return Failure(
        rank,
        error if isinstance(error, BurnishError) else BurnishError(text),
        details=traceback.format_exc(),
        is_echo=is_echo,
        transient_cause=None if is_echo else transient_cause(error),
    )


def _end_with(starter: int) -> None:
    """Kill this rank and its children when the process `starter` dies, since the job's device locks die with it."""
    while os.getppid() == starter:
        time.sleep(0.1)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(starter: int, root: Path, files: RankFiles) -> None:
    """Run the rank, and report its result or failure. It never returns: the process `starter` kills it."""
    threading.Thread(target=_end_with, args=(starter,), daemon=True).start()
    # The launcher can neither set the working directory nor remove variables, so the rank does both.
    os.chdir(root)
    for name in _HIDDEN:
        os.environ.pop(name, None)
    turn_off_usage_reports()
    pipe = Connection(os.open(files.events, os.O_WRONLY), readable=False)
    args: WorkerArgs = pickle.loads(files.order.read_bytes())
    try:
        lifecycle.on_stop_signals(args.context.watch.stop)
        _run(args, pipe.send)
    except BaseException as error:  # noqa: BLE001 - the starter raises it
        pipe.send(("failed", _failure(args.rank, error)))
    # If this rank exited now, the others would lose their connections to it and report that as a failure.
    lifecycle.on_stop_signals(lambda _: None)
    threading.Event().wait()


if __name__ == "__main__":
    # Import this module under its real name, so that pickles do not refer to classes in `__main__`.
    from burnish.runner.launch import worker

    starter, root, folder, name = sys.argv[1:]
    worker.main(int(starter), Path(root), worker.RankFiles.of(Path(folder), name))
