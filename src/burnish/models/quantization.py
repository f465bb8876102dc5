"""Quantise QLoRA's frozen weights to 4 bits, with bitsandbytes."""

import torch

from burnish.errors import SettingError


def quantize_block(block: torch.nn.Module, kind: str) -> None:
    """Replace the block's frozen linear layers by 4-bit ones of that `kind`."""
    frozen_layers = [
        (parent, name, layer)
        for parent in block.modules()
        for name, layer in parent.named_children()
        if type(layer) is torch.nn.Linear and not layer.weight.requires_grad
    ]
    if not frozen_layers:
        raise SettingError(("quantize",), "needs a model whose blocks have linear layers, and this one's have none.")
    for parent, name, layer in frozen_layers:
        setattr(parent, name, _in_4_bits(layer, kind))


def _in_4_bits(layer: torch.nn.Linear, kind: str) -> torch.nn.Module:
    from bitsandbytes.nn import Linear4bit, Params4bit

    weight = layer.weight.data
    # FSDP gathers a block's weights as one tensor, so the bits are stored in the others' type.
    options = {"quant_type": kind, "quant_storage": weight.dtype}
    quantised = Linear4bit(layer.in_features, layer.out_features, False, weight.dtype, device="meta", **options)
    quantised.weight = Params4bit(weight, module=quantised, **options).to(weight.device)
    quantised.bias = layer.bias
    # Outside training it would repack the weights for a kernel that has no backward pass.
    quantised.support_avx512bf16_for_cpu = False
    return quantised
