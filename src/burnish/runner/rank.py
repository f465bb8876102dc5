"""One rank of a stage: a process that takes an `Order`, runs the stage, and tells its starter how that goes."""

import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from burnish.environment import turn_off_usage_reports
from burnish.errors import BurnishError
from burnish.kinds.context import Context
from burnish.recipe.spec import Spec
from burnish.retries import passing_cause
from burnish.runner import process
from burnish.team import LONGEST_WAIT, Mirror, Team

# A name, and what goes with it: the arguments of a `Reporter`'s method, printed text, a result or a `Failure`.
Event = tuple[str, Any]


@dataclass(frozen=True)
class Meeting:
    """Where the ranks find each other: in a file, or at the socket on which the first listens."""

    file: Path | None = None
    address: tuple[str, int] | None = None
    listening: int | None = None  # its descriptor, for the first rank

    def store(self, ranks: int) -> Any:
        from torch.distributed import FileStore, TCPStore

        if self.address is None:
            store = FileStore(str(self.file), ranks)
            store.set_timeout(LONGEST_WAIT)
            return store
        is_host = self.listening is not None
        return TCPStore(*self.address, ranks, is_host, LONGEST_WAIT, master_listen_fd=self.listening)


@dataclass(frozen=True)
class Order:
    spec: Spec
    context: Context  # without what belongs to the starter's process
    rank: int = 0
    meeting: Meeting = Meeting()
    leads_node: bool = True
    mirror: Mirror | None = None


@dataclass(frozen=True)
class Failure:
    rank: int
    error: BurnishError
    details: str = ""  # for the log
    is_death: bool = False  # it could not say why
    is_echo: bool = False  # of another rank's end
    passing_cause: str | None = None


@dataclass(frozen=True)
class _Telling:
    send: Callable[[Event], None]

    def note(self, message: str) -> None:
        self.send(("note", (message,)))

    def progress(self, done: int, total: int, detail: str = "") -> None:
        self.send(("progress", (done, total, detail)))

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        self.send(("metrics", (dict(values), step)))


def _run(order: Order, send: Callable[[Event], None]) -> None:
    context, is_first = order.context, order.rank == 0
    order.spec.activate_plugins(context.root)
    (stage := order.spec.load_stage()).warm_up()
    _require_device(context.device)
    ranks, backend = context.resources.ranks, "nccl" if context.device == "cuda" else "gloo"
    team = Team(order.rank, ranks, order.meeting.store(ranks), backend, order.leads_node, order.mirror)
    tell = send if is_first else lambda _: None
    context.watch.on_working = lambda: tell(("working", None))
    with tempfile.TemporaryDirectory(dir=context.scratch) as unkept:
        out = context.out if is_first else Path(unkept)
        result = stage.run(replace(context, team=team, reporter=_Telling(tell), out=out))
    if order.mirror and is_first:
        order.mirror.upload(out)
    send(("done", (order.rank, result, context.watch.has_read_all)))


def _require_device(device: str) -> None:
    import torch

    if not getattr(torch, device).is_available():
        raise BurnishError(f"The installed torch cannot use the {device.upper()} device. Set `resources.device: cpu`.")


def _failure(rank: int, error: BaseException) -> Failure:
    text = f"{type(error).__name__}: {error}"
    words = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")
    is_echo = type(error).__name__.startswith("Dist") or (
        isinstance(error, RuntimeError) and any(word in text for word in words)
    )
    ours = error if isinstance(error, BurnishError) else BurnishError(text)
    return Failure(rank, ours, traceback.format_exc(), False, is_echo, None if is_echo else passing_cause(error))


def _obey(line: Connection) -> NoReturn:
    """A message asks for a stop. When the line closes the starter is done or gone, and with it the stage's lock."""
    with suppress(EOFError, OSError):
        while line.recv():
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    os._exit(1)


def main(line: Connection) -> None:
    turn_off_usage_reports()
    order: Order = line.recv()
    try:
        process.on_stop_signals(order.context.watch.stop)
        threading.Thread(target=_obey, args=(line,), daemon=True).start()
        _run(order, line.send)
    except BaseException as error:  # noqa: BLE001 - the starter raises it
        line.send(("failed", _failure(order.rank, error)))
    # It stays until the starter ends it, so that no other rank reports a broken connection instead.
    process.on_stop_signals(lambda _: None)
    threading.Event().wait()


if __name__ == "__main__":
    # Under its own name, which is the one that pickles use.
    from burnish.runner import rank

    rank.main(Connection(int(sys.argv[1])))
