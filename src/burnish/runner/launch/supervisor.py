"""Run a stage as several processes, and speak for them: the first one's reports, and the first failure."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from burnish.errors import Interrupted, SettingError
from burnish.kinds.context import Context
from burnish.kinds.stage import Result
from burnish.recipe.spec import Spec
from burnish.runner.launch.worker import Event, Exchange, Failure, Rendezvous, WorkerArgs
from burnish.system.servers import HOST

PAUSE = 0.1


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


def worker_args_for(spec: Spec, context: Context) -> WorkerArgs:
    absent: Any = None
    return WorkerArgs(spec, replace(context, reporter=absent, registry=None))


@contextmanager
def local_ranks(order: WorkerArgs, device_ids: Sequence[str]) -> Iterator[Exchange]:
    """Run a rank on each device of this machine. They meet through a file, and listen only on loopback."""
    from burnish.runner.launch.elastic import running_ranks

    with tempfile.TemporaryDirectory() as folder:
        meeting, count = Rendezvous(Path(folder, "meeting")), len(device_ids)
        orders = [replace(order, rank=rank, meeting=meeting, is_local_main_process=rank == 0) for rank in range(count)]
        environments = [rank_environment(HOST, device, usable_cores() // count) for device in device_ids]
        with running_ranks(orders, environments) as exchange:
            yield exchange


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
