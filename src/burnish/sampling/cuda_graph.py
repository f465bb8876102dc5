"""Record a pass's CUDA kernels once, and replay them on new inputs.

A decoding pass launches thousands of small kernels, and Python takes longer to launch them than the GPU to run them.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from burnish.models.outputs import HALF_TOLERANCE, distance


class NotReplayable(Exception):
    """The pass does something that a CUDA graph cannot record."""


class RecordedPass:
    """A function of tensors, as a CUDA graph. Replaying runs none of its Python, so the inputs keep their shapes."""

    def __init__(self, function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> None:
        """Run the function once, so that it allocates what it keeps, then record it and check a replay."""
        self.inputs = inputs
        try:
            with _without_waiting():
                expected = function(*inputs)
            with _recorder().recording() as self.graph:
                self.output = function(*inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise NotReplayable(str(error).splitlines()[0][:120]) from error
        if not distance(self(*inputs), expected) <= HALF_TOLERANCE:
            raise NotReplayable("a replay gives other outputs")

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        """Return the function's output, which the next call overwrites."""
        for recorded, new in zip(self.inputs, inputs, strict=True):
            recorded.copy_(new, non_blocking=True)
        self.graph.replay()
        return self.output


class _Recorder:
    """Record graphs into one pool of memory. `torch.cuda.graph` would empty the allocator's cache for each."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.last: torch.cuda.CUDAGraph | None = None  # keeps the pool alive

    @contextmanager
    def recording(self) -> Iterator[torch.cuda.CUDAGraph]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            # Other threads, such as NCCL's, go on using the GPU.
            graph.capture_begin(self.last.pool() if self.last else None, capture_error_mode="thread_local")
            try:
                yield graph
            finally:
                graph.capture_end()
                self.last = graph
        torch.cuda.synchronize()


_recorder = cache(_Recorder)


@contextmanager
def _without_waiting() -> Iterator[None]:
    """Raise if the host reads a value from the GPU. That is harmless here, and would break a recording halfway."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
