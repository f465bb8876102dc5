"""Make one model's weights from several models', a tensor at a time."""

import shutil
from collections.abc import Callable, Sequence
from functools import reduce
from math import ceil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from burnish.errors import UserError
from burnish.reporting import Reporter
from burnish.storage import read_json, write_json

Formula = Callable[[Sequence[torch.Tensor]], torch.Tensor]
SHARD_BYTES = 2**30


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


def blend(models: Sequence[tuple[str, Path]], formula: Formula, out: Path, reporter: Reporter) -> int:
    """Everything but the weights is the first model's. Gives the number of tensors."""
    places = [_places(folder) for _, folder in models]
    for model, found in zip(models[1:], places[1:], strict=True):
        _require_alike(models[0], places[0], model, found)
    shutil.copytree(models[0][1], out, ignore=shutil.ignore_patterns("*.safetensors*"), copy_function=shutil.copyfile)
    shard: dict[str, torch.Tensor] = {}
    files: dict[str, str] = {}
    dtypes: set[torch.dtype] = set()
    size = 0
    for done, name in enumerate(places[0], 1):
        tensors = [_read(found[name][0], name) for found in places]
        # In a narrower type than the widest, small changes would round back to the base's weights.
        dtypes.add(dtype := reduce(torch.promote_types, (x.dtype for x in tensors)))
        shard[name] = formula([x.float() for x in tensors]).to(dtype) if dtype.is_floating_point else tensors[0]
        if not shard[name].isfinite().all():
            raise UserError(f"The merged weight {name} is not finite.")
        is_last = done == len(places[0])
        if is_last or sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES:
            file = "model.safetensors" if is_last and not files else f"model-{len(set(files.values())):05}.safetensors"
            save_file(shard, out / file, {"format": "pt"})
            files |= dict.fromkeys(shard, file)
            size += sum(tensor.nbytes for tensor in shard.values())
            shard = {}
        reporter.progress(done, len(places[0]))
    if not (out / "model.safetensors").exists():
        write_json(out / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files})
    if {dtype for dtype in dtypes if dtype.is_floating_point} == {torch.float32}:
        write_json(out / "config.json", read_json(out / "config.json") | {"dtype": "float32"})
    return len(files)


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
