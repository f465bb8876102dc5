"""Merge several models into one (linear, SLERP or TIES), one tensor at a time."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from math import acos, ceil, sin, sqrt
from pathlib import Path

import torch
from safetensors import safe_open

from burnish.core.reporter import Reporter
from burnish.core.settings import SaveDtype
from burnish.errors import UserError
from burnish.models.rounding import round_on_load
from burnish.models.source import ModelSource
from burnish.models.weight_files import SHARD_BYTES, stored_dtype, write_shards
from burnish.system.storage import read_json, write_json

Formula = Callable[[Sequence[torch.Tensor]], torch.Tensor]
_CHUNK = 2**20


def linear(tensors: Sequence[torch.Tensor], shares: Sequence[float]) -> torch.Tensor:
    """Return the weighted sum of the tensors."""
    total = torch.zeros_like(tensors[0])
    for tensor, share in zip(tensors, shares, strict=True):
        total.add_(tensor, alpha=share)
    return total


def slerp(start: torch.Tensor, end: torch.Tensor, way: float) -> torch.Tensor:
    """Interpolate along the arc from `start` (`way` 0) to `end` (`way` 1), or linearly if they lie on one line."""
    norms = sqrt(_dot(start, start) * _dot(end, end))
    cosine = _dot(start, end) / norms if norms else 1.0
    if not abs(cosine) <= 0.9995:
        return torch.lerp(start, end, way)
    angle = acos(cosine)
    return (sin((1 - way) * angle) * start + sin(way * angle) * end) / sin(angle)


def _dot(first: torch.Tensor, second: torch.Tensor) -> float:
    """Return the dot product, summed in float64 a chunk at a time. A float32 sum of millions of values drifts."""
    chunks = zip(first.flatten().split(_CHUNK), second.flatten().split(_CHUNK), strict=True)
    return sum(float(a.double() @ b.double()) for a, b in chunks)


def ties(
    tensors: Sequence[torch.Tensor], base: torch.Tensor, shares: Sequence[float], density: float, scale: float
) -> torch.Tensor:
    """Merge by TIES: keep each model's largest changes from `base`, elect a sign, and average those that have it."""
    changes = [tensor - base for tensor in tensors]
    for change in changes:
        change.mul_(_is_among_largest(change.abs(), ceil(density * base.numel())))
    sign = linear(changes, shares).sign()
    total, weight = torch.zeros_like(base), torch.zeros_like(base)
    for change, share in zip(changes, shares, strict=True):
        agrees = change * sign > 0
        total.add_(change * agrees, alpha=share)
        weight.add_(agrees, alpha=share)
    return base + scale * total / weight.clamp(min=min(shares))


def _is_among_largest(sizes: torch.Tensor, count: int) -> torch.Tensor:
    """Return a mask of exactly `count` largest values.

    Changes between bfloat16 weights take few distinct values, so many tie at the threshold. Of those it keeps evenly
    spaced ones, since the first ones would all lie in the tensor's first rows.
    """
    flat = sizes.flatten()
    threshold = flat.kthvalue(len(flat) - count + 1).values
    is_kept = flat > threshold
    tied = (flat == threshold).nonzero().flatten()
    room = count - int(is_kept.sum())
    is_kept[tied[torch.arange(room) * len(tied) // room]] = True
    return is_kept.view(sizes.shape)


def merge_models(
    models: Sequence[tuple[str, Path]], formula: Formula, out: Path, reporter: Reporter, save_dtype: SaveDtype = "auto"
) -> int:
    """Write the merged model, and return its number of tensors. Everything but the weights is the first model's."""
    indexes = [_index_tensors(folder) for _, folder in models]
    for model, index in zip(models[1:], indexes[1:], strict=True):
        _require_alike(models[0], indexes[0], model, index)
    shutil.copytree(models[0][1], out, ignore=shutil.ignore_patterns("*.safetensors*"), copy_function=shutil.copyfile)
    widest = reduce(torch.promote_types, (stored_dtype(ModelSource(str(folder))) for _, folder in models))
    dtype = widest if save_dtype == "auto" else getattr(torch, save_dtype)

    def merged_tensors() -> Iterator[dict[str, torch.Tensor]]:
        for done, name in enumerate(indexes[0], 1):
            tensors = [_read(index[name][0], name) for index in indexes]
            merged = formula([x.float() for x in tensors]) if tensors[0].is_floating_point() else tensors[0]
            if not merged.isfinite().all():
                raise UserError(f"The merged weight {name} is not finite.")
            # A model in half precision keeps a few tensors in float32 on purpose.
            if all(x.itemsize <= widest.itemsize for x in tensors):
                merged = round_on_load(merged, dtype)
            yield {name: merged}
            reporter.progress(done, len(indexes[0]))

    count = write_shards(merged_tensors(), out, SHARD_BYTES)
    write_json(out / "config.json", read_json(out / "config.json") | {"dtype": str(dtype).removeprefix("torch.")})
    return count


Places = dict[str, tuple[Path, list[int]]]  # each tensor's file and shape, by its name


def _index_tensors(folder: Path) -> Places:
    index: Places = {}
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, "pt") as opened:
            names = opened.keys()
            index |= {name: (file, opened.get_slice(name).get_shape()) for name in names}
    return index


def _read(file: Path, name: str) -> torch.Tensor:
    """Read one tensor and close the file, whose pages would otherwise stay in memory."""
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(name).clone()


def _require_alike(first: tuple[str, Path], first_index: Places, other: tuple[str, Path], other_index: Places) -> None:
    """Refuse two models that differ in their weights' names or shapes, or in their tokenizers."""
    problem = f"{first[0]} and {other[0]} cannot be merged"
    if unmatched := first_index.keys() ^ other_index.keys():
        raise UserError(f"{problem}: only one has the weight {min(unmatched)}.")
    for name, (_, shape) in first_index.items():
        other_shape = other_index[name][1]
        if shape != other_shape:
            raise UserError(f"{problem}: the weight {name} has the shapes {shape} and {other_shape}.")
    tokenizer, other_tokenizer = (read_json(folder / "tokenizer.json") for _, folder in (first, other))
    if any(tokenizer[key] != other_tokenizer[key] for key in ("model", "added_tokens")):
        raise UserError(f"{problem}: their tokenizers differ.")
