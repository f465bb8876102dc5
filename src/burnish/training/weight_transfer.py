"""Read a trainer's weights for vLLM: gathered, dequantised and with LoRA merged, one tensor at a time.

The trainer's own weights are never written to. Merging an adapter into bfloat16 or 4-bit weights and taking it out
again would change them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch.distributed.tensor import DTensor

from burnish.models.rounding import round_stochastically


def weights_for_vllm(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each weight under its name in the plain model, computed in float32 and rounded stochastically.

    Under FSDP the model must be sharded, and every rank must read all of the weights.
    """
    adapters: dict[torch.Tensor, LoraLayer] = {}
    quantised = {}
    for module in model.modules():
        if isinstance(module, LoraLayer):
            adapted = module.get_param() if isinstance(module, ParamWrapper) else module.get_base_layer().weight
            adapters[adapted] = module
        elif "quant_state" in vars(module):
            quantised[module.weight] = module.quant_state
    for own_name, weight in model.named_parameters():
        if name := _plain_name(own_name):
            exact = _exact(weight, quantised.get(weight), adapters.get(weight))
            yield name, round_stochastically(exact, dtype, seed=name)
    # vLLM holds some stored buffers as weights, such as a router's bias, and loses those too when it sleeps.
    stored = model.state_dict().keys()
    for own_name, buffer in model.named_buffers():
        if own_name in stored and (name := _plain_name(own_name)):
            yield name, buffer


def _plain_name(name: str) -> str | None:
    """Return the name without PEFT's wrappers, or None for a tensor that the plain model does not have."""
    name = name.removeprefix("base_model.model.").replace(".base_layer", "").replace(".modules_to_save.default", "")
    if any(part in name for part in (".lora_", ".original_module.", ".modules_to_save.")):
        return None
    return name


@torch.no_grad()
def _exact(weight: torch.Tensor, quant_state: Any, layer: LoraLayer | None) -> torch.Tensor:
    whole = weight.full_tensor() if isinstance(weight, DTensor) else weight.data
    if quant_state is not None:
        from bitsandbytes.functional import dequantize_4bit

        whole = dequantize_4bit(whole, quant_state)
    if layer is None:
        return whole
    with torch.autocast(whole.device.type, enabled=False):
        return _merged(layer, whole.float())


def _merged(layer: LoraLayer, weight: torch.Tensor) -> torch.Tensor:
    for adapter in layer.active_adapters:
        if adapter in layer.lora_variant:
            weight = _merged_variant(layer, adapter, weight)
        elif adapter in layer.lora_A or adapter in layer.lora_embedding_A:
            weight = weight + layer.get_delta_weight(adapter)
    return weight


def _merged_variant(layer: LoraLayer, adapter: str, weight: torch.Tensor) -> torch.Tensor:
    """Merge a variant such as DoRA. PEFT reads the layer's own weight for that, which may be a shard."""
    base = layer.get_base_layer()
    own, base.weight = base.weight, torch.nn.Parameter(weight, requires_grad=False)
    try:
        return layer.lora_variant[adapter].merge_safe(layer, adapter, weight)
    finally:
        base.weight = own
