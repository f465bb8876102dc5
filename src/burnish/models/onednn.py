"""Set up oneDNN, the library with which PyTorch multiplies bfloat16 matrices on a CPU."""

import os
import warnings
from functools import cache
from typing import Any

import torch

# In a product of fewer multiplications, the call through Python costs more than oneDNN saves.
LEAST_MULTIPLICATIONS = 2**22
# A sum of more terms than the first is taken in parts of the second.
_LONG_SUM, _PART = 8192, 256


@cache
def set_up_onednn() -> torch.library.Library | None:
    """Bound oneDNN's caches, and use it for float32 too if this is an AMD CPU with AVX-512.

    PyTorch's usual library, MKL, keeps those instructions for Intel's CPUs, and so runs at half the speed.
    """
    # Nearly every batch has a new shape. The kernels that are kept for old ones would fragment the heap by gigabytes.
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "48")
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    is_amd = has_avx512 and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
    return replace_products() if is_amd else None


def replace_products() -> torch.library.Library:
    """Replace the CPU's kernels of `mm` and `addmm`, which linear layers use, for as long as the result is held."""
    usual_mm, usual_addmm = (torch.library.get_kernel(f"aten::{name}", "CPU") for name in ("mm", "addmm"))

    def mm(keys: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return _product(a, b, None) if _suits(a, b) else usual_mm.call_boxed(keys, a, b)

    def addmm(keys: Any, bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **factors: float) -> torch.Tensor:
        if _suits(a, b) and not factors and bias.shape == b.shape[1:] and bias.dtype == b.dtype:
            return _product(a, b, bias.contiguous())
        return usual_addmm.call_boxed(keys, bias, a, b, **factors)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        library.impl("mm", mm, "CPU", with_keyset=True)
        library.impl("addmm", addmm, "CPU", with_keyset=True)
    return library


def _suits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not (a.dtype == b.dtype == torch.float32 and a.dim() == b.dim() == 2 and a.shape[1] == len(b)):
        return False
    # oneDNN copies `a` if it is transposed, which only many columns of `b` repay. It has no fast kernel for a `b`
    # with gaps, and with few rows in `a` it spends its time packing `b`.
    is_dense = (a.is_contiguous() or b.shape[1] >= 64) and (b.is_contiguous() or b.T.is_contiguous())
    return is_dense and len(a) >= 16 and len(a) * b.numel() >= LEAST_MULTIPLICATIONS


def _product(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if a.T.is_contiguous():
        a = _transposed(a.T)
    # oneDNN adds a sum's terms one by one. Over a whole vocabulary, that loses the many small ones beside a large one.
    if len(b) > _LONG_SUM and b.is_contiguous():
        output = _product(a[:, :_PART], b[:_PART], bias)
        for start in range(_PART, len(b), _PART):
            output += _product(a[:, start : start + _PART], b[start : start + _PART], None)
        return output
    return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")


def _transposed(x: torch.Tensor) -> torch.Tensor:
    """Return `x.T.contiguous()` in less than half the time. Shuffling one pixel's channels is a transposition."""
    pixel = x.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(pixel, len(x)).view(x.shape[::-1])
