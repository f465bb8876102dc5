"""What the device at hand is good at."""

import ctypes
import platform
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bfloat16: bool  # compute in bfloat16. On CPUs without instructions for it, it is several times slower.
    checkpointing: bool  # trade a second forward pass for activation memory, unless the recipe says otherwise
    batch_tokens: int  # distinct tokens in a micro-batch
    cached_tokens: int  # tokens in a sampler's cache

    @classmethod
    def named(cls, device: str) -> "Hardware":
        if device.startswith("cuda"):
            bfloat16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
            return cls.planned(device, bfloat16)
        return cls(torch.device(device), False, False, 768, 2**14)

    @classmethod
    def planned(cls, device: str = "cuda", bfloat16: bool = True) -> "Hardware":
        """A CUDA device as it is described, which need not be here."""
        return cls(torch.device(device), bfloat16, True, 8192, 2**16)

    @property
    def dtype(self) -> torch.dtype:
        """The type of weights that are not being trained."""
        return torch.bfloat16 if self.bfloat16 else torch.float32

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)


def keep_freed_memory() -> None:
    """Let glibc reuse large blocks. By default it maps each anew, and a CPU step pays for every page again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
