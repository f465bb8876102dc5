"""The processes that run one stage together. All run the same code, so all call a `World` in the same order."""

import shutil
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

from burnish.errors import Interrupted

T = TypeVar("T")
R = TypeVar("R")

# A rank waits while another encodes a dataset or saves a model. A dead one is noticed by whoever started it.
LONGEST_WAIT = timedelta(hours=6)


class SharedStorage(Protocol):
    """A copy of the nodes' files, in a place that all of them reach."""

    def upload(self, path: Path) -> None: ...

    def download(self, path: Path) -> None: ...

    def remove(self, path: Path) -> None: ...


@dataclass(frozen=True)
class World:
    """By default, one process, which needs no torch."""

    rank: int = 0
    size: int = 1
    store: Any = None  # torch's, through which the ranks find each other
    backend: str = "gloo"  # for tensors on the device
    is_local_main_process: bool = True  # it is the first of the ranks that see its files
    mirror: SharedStorage | None = None

    @property
    def is_main_process(self) -> bool:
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
        """Call `compute` on the first rank, and return its result on every rank."""
        # A broadcast would let the first rank run ahead of the others.
        found: Any = compute() if self.is_main_process else None
        return self.gather(found)[0]

    def main_process_first(self, compute: Callable[[], T]) -> T:
        """For work that is cached on disk: one rank of each node does it, and the others then find it."""
        if not self.is_local_main_process:
            self.wait()
        found = compute()
        if self.is_local_main_process:
            self.wait()
        return found

    def share(
        self,
        items: Sequence[T],
        compute: Callable[[Sequence[T]], Sequence[R]],
        key: Callable[[T], Hashable] | None = None,
    ) -> list[R]:
        """A result for each item, of which each rank computes a stretch. Neighbours with one `key` stay together."""
        starts = [i for i in range(len(items)) if not (i and key and key(items[i]) == key(items[i - 1]))]
        start, stop = ([*starts, len(items)][-(-len(starts) * one // self.size)] for one in (self.rank, self.rank + 1))
        found = list(compute(items[start:stop])) if stop > start else []
        return [one for stretch in self.gather(found) for one in stretch]

    def stop_together(self, check: Callable[[], None]) -> None:
        """If `check` interrupts one rank it interrupts all, so that they can still save a checkpoint."""
        reason = None
        try:
            check()
        except Interrupted as interruption:
            reason = str(interruption)
        for given in filter(None, self.gather(reason)):
            raise Interrupted(given)

    def publish(self, path: Path) -> None:
        """Make what the ranks have written there outlive their nodes."""
        self._on_each_node(lambda mirror: mirror.upload(path))

    def fetch(self, path: Path) -> None:
        """Give every rank what any has published there."""
        self._on_each_node(lambda mirror: mirror.download(path))

    def remove(self, folder: Path) -> None:
        self.wait()
        if self.is_local_main_process:
            shutil.rmtree(folder, ignore_errors=True)
        if self.mirror and self.is_main_process:
            self.mirror.remove(folder)
        self.wait()

    def subgroup(self, size: int) -> "World":
        """This rank with its neighbours."""
        return World(self.rank % size, size, self.store_for(f"group-{self.rank // size}"), self.backend)

    def store_for(self, purpose: str) -> Any:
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
    """Raise a collective's own error. To log it torch looks the group up under the default one, and that fails."""
    try:
        yield
    except ValueError as error:
        if "Please initialize the group first" in str(error) and error.__context__:
            raise error.__context__ from None
        raise
