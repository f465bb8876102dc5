"""The processes (ranks) that run one stage together, and the collective operations between them.

All ranks run the same code, and must call the methods of their `World` in the same order.
"""

import shutil
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any, Protocol, TypeVar

from burnish.errors import Interrupted

__all__ = ["World"]

T = TypeVar("T")
R = TypeVar("R")

# It is long, since a rank may wait while another encodes a dataset or saves a model. The launcher notices dead ranks.
LONGEST_WAIT = timedelta(hours=6)


class SharedStorage(Protocol):
    """A copy of the nodes' files, in a place that all of them reach."""

    def upload(self, path: Path) -> None:
        """Copy this node's file or folder to the storage."""

    def download(self, path: Path) -> None:
        """Copy the storage's file or folder to this node."""

    def remove(self, path: Path) -> None:
        """Delete the storage's copy."""


@dataclass(frozen=True)
class World:
    """One rank's view of the process group. The default is a single process, which does not need torch."""

    rank: int = 0
    size: int = 1
    store: Any = None  # the `torch.distributed` store through which the ranks find each other
    backend: str = "gloo"  # for tensors on the device
    is_local_main_process: bool = True  # whether this is the first of the ranks that share a file system
    mirror: SharedStorage | None = None  # set if the nodes do not share one

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        from torch.distributed import all_gather_object

        values: list[Any] = [None] * self.size
        with _original_errors():
            all_gather_object(values, value, self._host)
        return values

    def wait(self) -> None:
        """Block until every rank is here."""
        self.gather(None)

    def broadcast(self, compute: Callable[[], T]) -> T:
        """Call `compute` in the main process, and return its result on every rank."""
        result: Any = compute() if self.is_main_process else None
        # A gather, since a real broadcast would let the main process run ahead of the others.
        return self.gather(result)[0]

    def main_process_first(self, compute: Callable[[], T]) -> T:
        """Call `compute` on one rank of each node first, and then on the others, which find its work cached on disk."""
        if not self.is_local_main_process:
            self.wait()
        result = compute()
        if self.is_local_main_process:
            self.wait()
        return result

    def share(
        self,
        items: Sequence[T],
        compute: Callable[[Sequence[T]], Sequence[R]],
        key: Callable[[T], Hashable] | None = None,
    ) -> list[R]:
        """Divide `items` among the ranks, `compute` each rank's slice, and return all results on every rank.

        Consecutive items with the same `key` go to the same rank.
        """
        # Where a slice may start, followed by the end.
        cuts = [i for i in range(len(items)) if i == 0 or key is None or key(items[i]) != key(items[i - 1])]
        group_count = len(cuts)
        cuts.append(len(items))
        start = cuts[ceil(group_count * self.rank / self.size)]
        stop = cuts[ceil(group_count * (self.rank + 1) / self.size)]
        results = list(compute(items[start:stop])) if stop > start else []
        return [result for of_rank in self.gather(results) for result in of_rank]

    def stop_together(self, check: Callable[[], None]) -> None:
        """Call `check`, and raise `Interrupted` on every rank if it does on any, so that all can save a checkpoint."""
        reason = None
        try:
            check()
        except Interrupted as interruption:
            reason = str(interruption)
        reasons = [of_rank for of_rank in self.gather(reason) if of_rank]
        if reasons:
            raise Interrupted(reasons[0])

    def publish(self, path: Path) -> None:
        """Upload what the ranks have written at `path` to the shared storage, if any, so it outlives their nodes."""
        self._on_each_node(lambda mirror: mirror.upload(path))

    def fetch(self, path: Path) -> None:
        """Download to every node what any rank has published at `path`."""
        self._on_each_node(lambda mirror: mirror.download(path))

    def remove(self, folder: Path) -> None:
        """Delete a folder on every node and in the shared storage."""
        self.wait()
        if self.is_local_main_process:
            shutil.rmtree(folder, ignore_errors=True)
        if self.mirror and self.is_main_process:
            self.mirror.remove(folder)
        self.wait()

    def subgroup(self, size: int) -> "World":
        """Return the world of the `size` consecutive ranks that this one belongs to."""
        return World(self.rank % size, size, self.store_for(f"group-{self.rank // size}"), self.backend)

    def store_for(self, purpose: str) -> Any:
        """Return a part of the store with keys of its own, for one process group."""
        from torch.distributed import HashStore, PrefixStore

        return PrefixStore(purpose, self.store or HashStore())

    @cached_property
    def tensors(self) -> Any:
        """The process group for tensors on the device."""
        return self._host if self.backend == "gloo" else self._new_group("nccl", "tensors")

    @cached_property
    def _host(self) -> Any:
        return self._new_group("gloo", "host")

    def _new_group(self, backend: str, purpose: str) -> Any:
        """Create a process group. torch's `new_group` needs the default group, which vLLM, FSDP or DeepSpeed owns."""
        import torch
        import torch.distributed as dist

        store = self.store_for(purpose)
        implementation: Any
        if backend == "gloo":
            kind, devices = dist.ProcessGroup.BackendType.GLOO, ["cpu", "cuda"]
            implementation = dist.ProcessGroupGloo(store, self.rank, self.size, LONGEST_WAIT)
        else:
            kind, devices = dist.ProcessGroup.BackendType.NCCL, ["cuda"]
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = LONGEST_WAIT
            implementation = dist.ProcessGroupNCCL(store, self.rank, self.size, options)
        group = dist.ProcessGroup(store, self.rank, self.size)
        group._set_default_backend(kind)
        for device in devices:
            group._register_backend(torch.device(device), kind, implementation)
        return group

    def _on_each_node(self, transfer: Callable[[SharedStorage], None]) -> None:
        self.wait()
        if self.mirror and self.is_local_main_process:
            transfer(self.mirror)
        self.wait()


@contextmanager
def _original_errors() -> Iterator[None]:
    """Re-raise a collective's own error.

    To log an error, torch looks our group up under the default group. That fails, and hides the first error.
    """
    try:
        yield
    except ValueError as error:
        if "Please initialize the group first" in str(error) and error.__context__:
            raise error.__context__ from None
        raise
