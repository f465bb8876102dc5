"""Run a job as several ranks, pass on the main process's reports, and raise the failure that came first."""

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
from burnish.system.cores import usable_cores
from burnish.system.servers import HOST

PAUSE = 0.1  # seconds between two polls of the ranks


def rank_environment(address: str, device: str, threads: int) -> dict[str, str]:
    """Return the variables that make a rank see only `device`, use `threads` threads and listen only at `address`.

    The user's own variables take precedence, except for the device.
    """
    interface = _interface_with(address)
    defaults = {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "OMP_NUM_THREADS": str(max(1, threads)),
    }
    chosen = {name: value for name, value in defaults.items() if value and name not in os.environ}
    return chosen | {"CUDA_VISIBLE_DEVICES": device}


def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None


def worker_args_for(spec: Spec, context: Context) -> WorkerArgs:
    """Return the arguments for a rank, without the reporter and the registry, which cannot leave this process."""
    absent: Any = None  # each rank puts in a reporter of its own
    return WorkerArgs(spec, replace(context, reporter=absent, registry=None))


@contextmanager
def local_ranks(order: WorkerArgs, device_ids: Sequence[str]) -> Iterator[Exchange]:
    """Run one rank on each of this machine's `device_ids` for the block, and yield the function that polls them.

    The ranks find each other through a file, and listen only on loopback.
    """
    from burnish.runner.launch.elastic import running_ranks

    count = len(device_ids)
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = Rendezvous(Path(folder, "meeting"))
        args = [replace(order, rank=rank, meeting=rendezvous, is_local_main_process=rank == 0) for rank in range(count)]
        environments = [rank_environment(HOST, device, usable_cores() // count) for device in device_ids]
        with running_ranks(args, environments) as exchange:
            yield exchange


def supervise(exchange: Exchange, context: Context) -> Result:
    """Poll the ranks until all are done, and return the main process's result. Raise if one fails.

    After a stop signal or an edit of an input, the ranks are asked to stop, and get time to save a checkpoint.
    """
    results: dict[int, tuple[Result, bool]] = {}  # each rank's result, and its `Watch.has_read_all`
    stop: Interrupted | None = None
    with context.watch.deferring():
        while len(results) < context.resources.ranks:
            time.sleep(PAUSE)
            try:
                context.watch.check()
            except Interrupted as interruption:
                if stop is None:
                    print(f"Stopping the ranks. {interruption}")
                    stop = interruption
            failures = _handle_events(exchange(stop is not None), context, results)
            if failures:
                # When a rank dies, another's "connection lost" can arrive first. Wait a moment for the real cause.
                time.sleep(5 * PAUSE)
                failures += _handle_events(exchange(False), context, results)
                _raise_first(failures, stop, context.resources.ranks)
        result, context.watch.has_read_all = results[0]
    return result


def _handle_events(events: list[Event], context: Context, results: dict[int, tuple[Result, bool]]) -> list[Failure]:
    """Act on the ranks' events, add finished ranks to `results`, and return the failures."""
    failures = []
    for name, content in events:
        if name == "failed":
            failures.append(content)
        elif name == "done":
            rank, result, has_read_all = content
            results[rank] = (result, has_read_all)
        elif name == "output":
            print(content, end="", flush=True)
        elif name == "working":
            # The next `watch.check` in `supervise` raises the interruption again.
            with suppress(Interrupted):
                context.watch.start_working()
        else:  # "note", "progress" or "metrics"
            getattr(context.reporter, name)(*content)
    return failures


def _raise_first(failures: list[Failure], stop: Interrupted | None, ranks: int) -> None:
    """Raise the likeliest cause: a rank's death, or else a rank's own error, or else a lost connection."""
    first = min(failures, key=lambda failure: (not failure.is_death, failure.is_echo))
    print(f"Rank {first.rank}:\n{first.details}")
    if stop and (first.is_death or isinstance(first.error, Interrupted)):
        raise stop
    # The cause lets `with_retries` recognise a transient network error, whose own chain stayed in the rank.
    cause = ConnectionError(first.transient_cause) if first.transient_cause else None
    if isinstance(first.error, SettingError | Interrupted):
        raise first.error from cause
    raise type(first.error)(f"Rank {first.rank} of {ranks}: {first.error}") from cause
