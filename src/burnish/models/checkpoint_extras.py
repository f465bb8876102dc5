"""Find the tensors in a model's files that Transformers does not load, so that saving does not lose them.

They are layers that only an inference engine uses, such as those for multi-token prediction.
"""

from collections.abc import Collection

import torch
from transformers import PreTrainedModel

from burnish.models.source import ModelSource
from burnish.models.weight_files import FLOAT_TYPES, stored_tensors


def unloaded_tensors(model: PreTrainedModel, source: ModelSource, saved: Collection[str]) -> dict[str, torch.Tensor]:
    """Return the tensors of `source` whose layers have none among the names `saved`, which are those of `model`."""
    stored = stored_tensors(source)
    # If the names differ throughout, the files are in an older layout, and nothing shows which tensors were loaded.
    if not model.can_generate() or 2 * len(stored.keys() & set(saved)) <= len(saved):
        return {}
    layers = {name[:end] for name in saved for end, letter in enumerate(name) if letter == "."}
    tied = {name.split(".")[-2] for name in model.all_tied_weights_keys}
    names = [
        name
        for name in stored.keys() - set(saved)
        if (layer := name.rpartition(".")[0]) not in layers
        and layer.rpartition(".")[2] not in tied
        and not name.endswith("inv_freq")  # a buffer that old versions saved
    ]
    unloaded = {name: stored[name][...] for name in sorted(names) if not name.endswith("_scale_inv")}
    for name, tensor in unloaded.items():
        if f"{name}_scale_inv" in stored and tensor.dtype not in FLOAT_TYPES.values():
            unloaded[name] = _dequantised(tensor, stored[f"{name}_scale_inv"][...])
    return unloaded


def _dequantised(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Return an FP8 weight in bfloat16. Each of its blocks has one scale, and a block's side is a power of two."""
    for axis in range(scales.dim()):
        side = 1 << (-(-weight.shape[axis] // scales.shape[axis]) - 1).bit_length()
        scales = scales.repeat_interleave(side, axis).narrow(axis, 0, weight.shape[axis])
    return (weight.float() * scales.float()).bfloat16()
