"""Round weights to a narrower type without losing what training added to them.

bfloat16 has 8 bits of precision. A fine-tune often moves a weight by less than half the distance to the next
bfloat16 number, so rounding to the nearest would put it back where it started. Stochastic rounding picks either
neighbour, the nearer one more often, so that on average each weight keeps its update.
"""

import zlib

import torch

from burnish.errors import UserError

_AT_ONCE = 2**22  # numbers, so that a large embedding table needs little working memory
_FINGERPRINTED = 2**14  # how many of a tensor's first numbers make its fingerprint


def round_stochastically(tensor: torch.Tensor, dtype: torch.dtype, seed: str) -> torch.Tensor:
    """Return `tensor` in `dtype`, on the same device. The same seed and device type give the same result.

    A number that `dtype` holds exactly is never changed. `seed` usually contains the weight's name.
    """
    if not tensor.is_floating_point():
        return tensor
    if tensor.dtype == dtype or dtype.itemsize > 2:
        return tensor.to(dtype)
    random = torch.Generator(tensor.device).manual_seed(zlib.crc32(seed.encode()))
    rounded = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
    for exact, target in zip(tensor.detach().flatten().split(_AT_ONCE), rounded.view(-1).split(_AT_ONCE), strict=True):
        target.copy_(_pick_neighbour(exact.float(), dtype, random))
    return rounded


def round_on_load(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round a weight from a file stochastically to `dtype`. Its own values are the seed, so every load agrees."""
    return weight if weight.dtype == dtype else round_stochastically(weight, dtype, fingerprint(weight))


def fingerprint(tensor: torch.Tensor) -> str:
    """Return a checksum of a tensor's first values, which is the same whatever type holds them."""
    return str(zlib.crc32(tensor.detach().flatten()[:_FINGERPRINTED].float().cpu().numpy().tobytes()))


def _pick_neighbour(exact: torch.Tensor, dtype: torch.dtype, random: torch.Generator) -> torch.Tensor:
    nearest = exact.to(dtype)
    if dtype == torch.float16 and (nearest.isinf() & exact.isfinite()).any():
        raise UserError("A weight is too large for float16. Set `save_dtype: bfloat16` or `save_dtype: float32`.")
    error = exact - nearest.float()
    if not error.any():
        return nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign(error.to(dtype)))
    chance = error / (other.float() - nearest.float())
    return torch.where(torch.rand(exact.shape, generator=random, device=exact.device) < chance, other, nearest)
