"""Record a pass's CUDA kernels once, and replay them on new inputs.

A decoding pass launches thousands of small kernels, and Python takes longer to launch them than the GPU to run them.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


class NotReplayable(Exception):
    """The pass does something that a CUDA graph cannot record."""


class RecordedPass:
    """A function of tensors, as a CUDA graph. Replaying runs none of its Python, so the inputs keep their shapes."""

    def __init__(self, function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> None:
        """Run the function once, so that it allocates what it keeps, and then record it."""
        self.inputs = inputs
        self.graph = torch.cuda.CUDAGraph()
        try:
            with _without_waiting():
                function(*inputs)
            # Other threads, such as NCCL's, go on using the GPU.
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
                self.output = function(*inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise NotReplayable(str(error).splitlines()[0][:120]) from error

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        """Return the function's output, which the next call overwrites."""
        for recorded, new in zip(self.inputs, inputs, strict=True):
            recorded.copy_(new, non_blocking=True)
        self.graph.replay()
        return self.output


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
