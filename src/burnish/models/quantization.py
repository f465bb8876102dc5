"""QLoRA's frozen weights: 4 bits each, through bitsandbytes."""

import torch

from burnish.errors import SettingError


def quantize_block(block: torch.nn.Module, kind: str) -> None:
    """Replace the block's frozen linear layers."""
    found = [
        (parent, name, layer)
        for parent in block.modules()
        for name, layer in parent.named_children()
        if type(layer) is torch.nn.Linear and not layer.weight.requires_grad
    ]
    if not found:
        raise SettingError(("quantize",), "needs a model whose blocks have linear layers, and this one's have none.")
    for parent, name, layer in found:
        setattr(parent, name, _in_4_bits(layer, kind))


def _in_4_bits(layer: torch.nn.Linear, kind: str) -> torch.nn.Module:
    from bitsandbytes.nn import Linear4bit, Params4bit

    weight = layer.weight.data
    # FSDP gathers a block's weights as one tensor, so the bits are stored in the others' type.
    form = {"quant_type": kind, "quant_storage": weight.dtype}
    small = Linear4bit(layer.in_features, layer.out_features, False, weight.dtype, device="meta", **form)
    small.weight, small.bias = Params4bit(weight, module=small, **form).to(weight.device), layer.bias
    # Outside training it would repack the weights for a kernel that has no backward pass.
    small.support_avx512bf16_for_cpu = False
    return small
