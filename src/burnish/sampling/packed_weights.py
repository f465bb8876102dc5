"""Run linear layers on weights that oneDNN has packed in advance.

With few rows, as in decoding, a CPU's usual matrix product spends half its time packing the weights.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from burnish.engine.shared_prefix import wrap_forward

LEAST_WEIGHTS = 2**16  # a smaller layer gains nothing
MOST_REPACKED_BYTES = 2**31  # if the packed copies would take more, none is made
_USUAL_ROWS = 16


@contextmanager
def packed_weights(model: torch.nn.Module) -> Iterator[None]:
    """Use packed weights within this context, where possible. It is for passes without gradients or updates."""
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is torch.nn.Linear and "forward" not in vars(layer) and layer.weight.numel() >= LEAST_WEIGHTS
    ]
    is_worthwhile = (
        torch.backends.mkldnn.is_available()
        and not torch.is_autocast_enabled("cpu")
        and all(layer.weight.is_cpu and layer.weight.dtype == torch.float32 for layer in layers)
        and sum(layer.weight.nbytes for layer in layers) <= MOST_REPACKED_BYTES
    )
    with ExitStack() as undo:
        if is_worthwhile:
            for layer in layers:
                packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _USUAL_ROWS)
                wrap_forward(layer, partial(_linear, packed, layer.bias), undo)
        yield


def _linear(packed: torch.Tensor, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
