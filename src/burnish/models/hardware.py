"""Describe a device and the settings that suit it, and manage its memory."""

import ctypes
import gc
import os
import platform
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch

from burnish.core.settings import Precision
from burnish.system.cores import usable_cores

# The numbers of `mallopt`'s options.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


@dataclass(frozen=True)
class Hardware:
    """A device, with the precision and batch sizes that suit it."""

    device: torch.device
    bfloat16: bool  # compute in bfloat16. On CPUs without instructions for it, it is several times slower.
    checkpointing: bool  # trade a second forward pass for activation memory, unless the recipe says otherwise
    batch_tokens: int  # distinct tokens in a micro-batch
    cached_tokens: int | None  # in a sampler's cache. On a GPU it is sized from the memory that is free.
    float16: bool = False  # only for a model that is measured in the type of its files

    @classmethod
    def named(cls, device: str, precision: Precision = "auto") -> "Hardware":
        """Describe a device of this machine, computing in the given precision."""
        if not device.startswith("cuda"):
            return cls(
                torch.device(device),
                precision == "bfloat16",
                checkpointing=False,
                batch_tokens=768,
                cached_tokens=2**14,
            )
        if precision != "auto":
            return cls.planned(device, precision == "bfloat16")
        is_supported = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        return cls.planned(device, is_supported)

    @classmethod
    def planned(cls, device: str = "cuda", bfloat16: bool = True) -> "Hardware":
        """Describe a CUDA device that need not be on this machine, for a memory estimate."""
        return cls(torch.device(device), bfloat16, checkpointing=True, batch_tokens=8192, cached_tokens=None)

    @property
    def dtype(self) -> torch.dtype:
        """The type of weights that are not being trained."""
        if self.float16:
            return torch.float16
        return torch.bfloat16 if self.bfloat16 else torch.float32

    def for_measuring(self, stored: torch.dtype, precision: Precision) -> "Hardware":
        """Return hardware that computes in a model's `stored` type, unless the user has chosen a precision."""
        if precision != "auto" or not self.bfloat16:
            return self
        return replace(self, bfloat16=stored == torch.bfloat16, float16=stored == torch.float16)

    def autocast(self) -> AbstractContextManager[object]:
        """Return a context that computes in bfloat16 if this hardware does."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still use on a GPU, counting those that PyTorch holds in reserve."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def release_unused_models() -> None:
    """Free the models that are no longer used. A model and its engine refer to each other, so only `gc` can."""
    gc.collect()
    torch.cuda.empty_cache()


def limit_threads() -> None:
    """Use no more threads than a container's CPU limit has cores, unless the user has set their number."""
    if "OMP_NUM_THREADS" not in os.environ and (cores := usable_cores()) < torch.get_num_threads():
        torch.set_num_threads(cores)


def keep_freed_memory() -> None:
    """Have glibc reuse large freed blocks. By default it maps each anew, and a CPU step faults in every page again."""
    _tune_glibc({_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1})


def return_freed_memory() -> None:
    """Have glibc map each large block and unmap it once freed, which is slower but leaves no gaps in the heap."""
    # These are glibc's initial values. Unless they are set explicitly, it raises the thresholds as blocks are freed.
    _tune_glibc({_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**17, _TRIM_THRESHOLD: 2**17})


def trim_heap() -> None:
    """Have glibc give back the memory that it has kept so far."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _tune_glibc(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
