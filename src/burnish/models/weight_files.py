"""Read and write a model's safetensors files without holding all of its weights in memory."""

from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from burnish.errors import UserError
from burnish.models.source import ModelSource
from burnish.system.storage import read_json, write_json

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
SHARD_BYTES = 2**30


def stored_tensors(source: ModelSource) -> dict[str, Any]:
    """Return each tensor of the model's files as an unread slice. If there are no files, loading will say so."""

    def find(name: str) -> str | None:
        quiet = {"_raise_exceptions_for_missing_entries": False}
        return cached_file(source.location, name, revision=source.commit, **quiet)

    tensors: dict[str, Any] = {}
    try:
        files = [find(SAFE_WEIGHTS_NAME)]
        if files == [None] and (index := find(SAFE_WEIGHTS_INDEX_NAME)):
            files = [find(name) for name in sorted(set(read_json(Path(index))["weight_map"].values()))]
        for file in filter(None, files):
            opened = safe_open(file, "pt")
            tensors |= {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(f"The model {source.location} cannot be loaded: {error}") from error
    return tensors


def stored_dtype(source: ModelSource) -> torch.dtype:
    """Return the type of the model's largest weight. config.json may name another type than the files have."""
    floats = [tensor for tensor in stored_tensors(source).values() if tensor.get_dtype() in FLOAT_TYPES]
    if not floats:
        return torch.float32
    return FLOAT_TYPES[max(floats, key=lambda tensor: prod(tensor.get_shape())).get_dtype()]


def write_shards(groups: Iterable[Mapping[str, torch.Tensor]], folder: Path, shard_bytes: int) -> int:
    """Write tensors as they arrive, in files of about `shard_bytes`, and return how many there were."""
    shard: dict[str, torch.Tensor] = {}
    written: list[list[str]] = []
    total_size = 0

    def flush() -> None:
        save_file(shard, folder / f"{len(written)}.shard", {"format": "pt"})
        written.append(list(shard))
        shard.clear()

    for group in groups:
        if sum(tensor.nbytes for tensor in shard.values()) >= shard_bytes:
            flush()
        shard |= {name: tensor.contiguous() for name, tensor in group.items()}
        total_size += sum(tensor.nbytes for tensor in group.values())
    flush()

    # The files' usual names hold their count, which is known only now.
    count = len(written)
    files = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    for index, file in enumerate(files):
        (folder / f"{index}.shard").rename(folder / (file if count > 1 else SAFE_WEIGHTS_NAME))
    weight_map = {name: file for file, names in zip(files, written, strict=True) for name in names}
    if count > 1:
        write_json(folder / SAFE_WEIGHTS_INDEX_NAME, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
    return len(weight_map)
