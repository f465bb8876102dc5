"""One rank of a stage: a process that takes an `WorkerArgs`, runs the stage, and tells its starter how that goes."""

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
from burnish.system.retries import passing_cause

# A name, and what goes with it: the arguments of a `Reporter`'s method, printed text, a result or a `Failure`.
Event = tuple[str, Any]
# Takes whether the ranks should stop, and gives what they have said since the last call.
Exchange = Callable[[bool], list[Event]]

# By these Accelerate would find the ranks, and cut the batches once more.
_HIDDEN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


class RankFiles(NamedTuple):
    """The files through which a rank and its starter talk."""

    order: Path
    events: Path  # a named pipe

    @classmethod
    def of(cls, folder: Path, name: str) -> "RankFiles":
        return cls(folder / f"{name}.order", folder / f"{name}.events")


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks find each other: in a file, or at the address of a `TCPStore`."""

    file: Path | None = None
    address: tuple[str, int] | None = None

    def store(self, ranks: int) -> Any:
        from torch.distributed import FileStore, TCPStore

        if self.address is None:
            store = FileStore(str(self.file), ranks)
            store.set_timeout(LONGEST_WAIT)
            return store
        return TCPStore(*self.address, timeout=LONGEST_WAIT)


@dataclass(frozen=True)
class WorkerArgs:
    spec: Spec
    context: Context  # without what belongs to the starter's process
    rank: int = 0
    meeting: Rendezvous = Rendezvous()
    is_local_main_process: bool = True
    mirror: SharedStorage | None = None


@dataclass(frozen=True)
class Failure:
    rank: int
    error: BurnishError
    details: str = ""  # for the log
    is_death: bool = False  # it could not say why
    is_echo: bool = False  # of another rank's end
    passing_cause: str | None = None


@dataclass(frozen=True)
class _EventReporter:
    send: Callable[[Event], None]

    def note(self, message: str) -> None:
        self.send(("note", (message,)))

    def progress(self, done: int, total: int, detail: str = "") -> None:
        self.send(("progress", (done, total, detail)))

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        self.send(("metrics", (dict(values), step)))


def _run(order: WorkerArgs, send: Callable[[Event], None]) -> None:
    context, is_main_process = order.context, order.rank == 0
    order.spec.activate_plugins(context.root)
    (stage := order.spec.load_stage()).warm_up()
    _require_device(context.device)
    ranks, backend = context.resources.ranks, "nccl" if context.device == "cuda" else "gloo"
    world = World(order.rank, ranks, order.meeting.store(ranks), backend, order.is_local_main_process, order.mirror)
    tell = send if is_main_process else lambda _: None
    context.watch.on_working = lambda: tell(("working", None))
    with tempfile.TemporaryDirectory(dir=context.scratch) as unkept:
        out = context.out if is_main_process else Path(unkept)
        result = stage.run(replace(context, world=world, reporter=_EventReporter(tell), out=out))
    if order.mirror and is_main_process:
        order.mirror.upload(out)
    send(("done", (order.rank, result, context.watch.has_read_all)))


def _require_device(device: str) -> None:
    import torch

    if not getattr(torch, device).is_available():
        raise BurnishError(f"The installed torch cannot use the {device.upper()} device. Set `resources.device: cpu`.")
    if device == "cuda":
        devices.require_one_gpu()


def _failure(rank: int, error: BaseException) -> Failure:
    text = f"{type(error).__name__}: {error}"
    words = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")
    is_echo = type(error).__name__.startswith("Dist") or (
        isinstance(error, RuntimeError) and any(word in text for word in words)
    )
    ours = error if isinstance(error, BurnishError) else BurnishError(text)
    return Failure(rank, ours, traceback.format_exc(), False, is_echo, None if is_echo else passing_cause(error))


def _end_with(starter: int) -> None:
    """Kill this rank and its children once the starter is gone, since the stage's locks have gone with it."""
    while os.getppid() == starter:
        time.sleep(0.1)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(starter: int, root: Path, files: RankFiles) -> None:
    threading.Thread(target=_end_with, args=(starter,), daemon=True).start()
    # The launcher can neither set a process's folder nor take variables away.
    os.chdir(root)
    for name in _HIDDEN:
        os.environ.pop(name, None)
    turn_off_usage_reports()
    pipe = Connection(os.open(files.events, os.O_WRONLY), readable=False)
    order: WorkerArgs = pickle.loads(files.order.read_bytes())
    try:
        lifecycle.on_stop_signals(order.context.watch.stop)
        _run(order, pipe.send)
    except BaseException as error:  # noqa: BLE001 - the starter raises it
        pipe.send(("failed", _failure(order.rank, error)))
    # It stays until the starter ends it, so that no other rank reports a broken connection instead.
    lifecycle.on_stop_signals(lambda _: None)
    threading.Event().wait()


if __name__ == "__main__":
    # Under its own name, which is the one that pickles use.
    from burnish.runner.launch import worker

    starter, root, folder, name = sys.argv[1:]
    worker.main(int(starter), Path(root), worker.RankFiles.of(Path(folder), name))
