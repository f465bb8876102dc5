"""Run linear layers on weights that oneDNN has packed in advance.

With few rows, as in decoding, a CPU's usual matrix product spends half its time packing the weights. Under autocast it
would also round them again for each token.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from burnish.engine.fused import plain_adapter
from burnish.engine.shared_prefix import wrap_forward
from burnish.models.hardware import trim_heap
from burnish.models.placement import backbone_of

LEAST_WEIGHTS = 2**16  # a smaller layer gains nothing
MOST_REPACKED_BYTES = 2**31  # if the packed copies would take more, none is made
_USUAL_ROWS = 16


@contextmanager
def packed_weights(model: torch.nn.Module) -> Iterator[None]:
    """Use packed copies of the weights within this context, where possible. It is for passes without gradients.

    In float32, a LoRA adapter is merged into its layer's packed copy. Bfloat16 would round much of it away.
    """
    modules: list[Any] = list(model.modules())
    layers = list(filter(_is_worth_packing, modules))
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
    is_worthwhile = (
        torch.backends.mkldnn.is_available()
        and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
        and all(layer.weight.is_cpu and layer.weight.dtype in (torch.float32, dtype) for layer in layers)
        and sum(layer.weight.numel() for layer in layers) * dtype.itemsize <= MOST_REPACKED_BYTES
    )
    adapted = {one.base_layer: one for one in modules if dtype == torch.float32 and plain_adapter(one)}
    with ExitStack() as undo:
        for layer in layers if is_worthwhile else ():
            weight, outer = _as_linear(layer, layer.weight.detach()), adapted.get(layer, layer)
            if adapter := plain_adapter(outer):
                weight = weight.addmm(adapter.up.weight.detach(), adapter.down.weight.detach(), alpha=adapter.scale)
            bias = None if layer.bias is None else layer.bias.detach().to(dtype)
            wrap_forward(outer, partial(_linear, _packed(weight.to(dtype)), bias), undo)
        yield


def pack_in_place(model: PreTrainedModel, undo: ExitStack) -> None:
    """Replace the text model's float32 weights on a CPU by packed ones. It can then only run forward passes."""
    if not torch.backends.mkldnn.is_available():
        return
    modules: list[Any] = [*backbone_of(model).modules(), model.get_output_embeddings()]
    for layer in modules:
        if _is_worth_packing(layer) and layer.weight.dtype == torch.float32:
            layer.weight = torch.nn.Parameter(_packed(_as_linear(layer, layer.weight.detach())), requires_grad=False)
            undo.callback(_unpack, layer)
            wrap_forward(layer, partial(_linear, layer.weight, layer.bias), undo)
            trim_heap()  # the old weight is in the heap of a thread that loaded it, and would never be reused


def _is_worth_packing(layer: Any) -> bool:
    is_plain = type(layer) in (torch.nn.Linear, Conv1D) and "forward" not in vars(layer)
    return is_plain and layer.weight.numel() >= LEAST_WEIGHTS


def _as_linear(layer: torch.nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """GPT-2's layers hold their weights transposed."""
    return weight.T if isinstance(layer, Conv1D) else weight


def _packed(weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)


def _unpack(layer: Any) -> None:
    layer.weight = torch.nn.Parameter(_as_linear(layer, layer.weight.to_dense()), requires_grad=False)


def _linear(packed: torch.Tensor, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.to(packed.dtype), packed, bias, "none", [], "")
