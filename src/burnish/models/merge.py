"""Make one model's weights from several models', a tensor at a time."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from math import ceil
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


def linear(tensors: Sequence[torch.Tensor], shares: Sequence[float]) -> torch.Tensor:
    total = torch.zeros_like(tensors[0])
    for tensor, share in zip(tensors, shares, strict=True):
        total.add_(tensor, alpha=share)
    return total


def slerp(start: torch.Tensor, end: torch.Tensor, way: float) -> torch.Tensor:
    """Along the arc between the two. Where they lie on one line there is no arc."""
    cosine = torch.nn.functional.cosine_similarity(start.flatten(), end.flatten(), dim=0)
    if cosine.abs() > 0.9995 or not (start.any() and end.any()):
        return torch.lerp(start, end, way)
    angle = cosine.acos()
    return (((1 - way) * angle).sin() * start + (way * angle).sin() * end) / angle.sin()


def ties(
    tensors: Sequence[torch.Tensor], base: torch.Tensor, shares: Sequence[float], density: float, scale: float
) -> torch.Tensor:
    """Keep each model's largest changes, elect a sign, and average those that have it."""
    changes = [tensor - base for tensor in tensors]
    for change in changes:
        least = change.abs().flatten().kthvalue(base.numel() - ceil(density * base.numel()) + 1).values
        change.mul_(change.abs() >= least)
    sign = linear(changes, shares).sign()
    total, weight = torch.zeros_like(base), torch.zeros_like(base)
    for change, share in zip(changes, shares, strict=True):
        agrees = change * sign > 0
        total.add_(change * agrees, alpha=share)
        weight.add_(agrees, alpha=share)
    return base + scale * total / weight.clamp(min=min(shares))


def merge_models(
    models: Sequence[tuple[str, Path]], formula: Formula, out: Path, reporter: Reporter, save_dtype: SaveDtype = "auto"
) -> int:
    """Write the merged model, and return its number of tensors. Everything but the weights is the first model's."""
    places = [_places(folder) for _, folder in models]
    for model, found in zip(models[1:], places[1:], strict=True):
        _require_alike(models[0], places[0], model, found)
    shutil.copytree(models[0][1], out, ignore=shutil.ignore_patterns("*.safetensors*"), copy_function=shutil.copyfile)
    widest = reduce(torch.promote_types, (stored_dtype(ModelSource(str(folder))) for _, folder in models))
    dtype = widest if save_dtype == "auto" else getattr(torch, save_dtype)

    def merged_tensors() -> Iterator[dict[str, torch.Tensor]]:
        for done, name in enumerate(places[0], 1):
            tensors = [_read(found[name][0], name) for found in places]
            merged = formula([x.float() for x in tensors]) if tensors[0].is_floating_point() else tensors[0]
            if not merged.isfinite().all():
                raise UserError(f"The merged weight {name} is not finite.")
            # A model in half precision keeps a few tensors in float32 on purpose.
            if all(x.itemsize <= widest.itemsize for x in tensors):
                merged = round_on_load(merged, dtype)
            yield {name: merged}
            reporter.progress(done, len(places[0]))

    count = write_shards(merged_tensors(), out, SHARD_BYTES)
    write_json(out / "config.json", read_json(out / "config.json") | {"dtype": str(dtype).removeprefix("torch.")})
    return count


Places = dict[str, tuple[Path, list[int]]]  # each tensor's file and shape


def _places(folder: Path) -> Places:
    places: Places = {}
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, "pt") as opened:
            names = opened.keys()
            places |= {name: (file, opened.get_slice(name).get_shape()) for name in names}
    return places


def _read(file: Path, name: str) -> torch.Tensor:
    """An open file's pages would stay in memory."""
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(name).clone()


def _require_alike(first: tuple[str, Path], ours: Places, other: tuple[str, Path], theirs: Places) -> None:
    both = f"{first[0]} and {other[0]} cannot be merged"
    for name in sorted(ours.keys() ^ theirs.keys()):
        raise UserError(f"{both}: only one has the weight {name}.")
    for name in (name for name in ours if ours[name][1] != theirs[name][1]):
        raise UserError(f"{both}: the weight {name} has the shapes {ours[name][1]} and {theirs[name][1]}.")
    tokens = [read_json(folder / "tokenizer.json") for _, folder in (first, other)]
    if any(tokens[0][part] != tokens[1][part] for part in ("model", "added_tokens")):
        raise UserError(f"{both}: their tokenizers differ.")
