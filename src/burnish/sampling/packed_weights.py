"""Linear layers on oneDNN's packed weights. With few rows, a CPU's usual product spends half its time packing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from burnish.engine.shared_prefix import wrap_forward

# Below the first a layer gains nothing. The copies of all together stay under the second.
LEAST_WEIGHTS, MOST_REPACKED_BYTES = 2**16, 2**31
_USUAL_ROWS = 16


@contextmanager
def packed_weights(model: torch.nn.Module) -> Iterator[None]:
    """For passes without gradients, during which the weights stay as they are."""
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is torch.nn.Linear and "forward" not in vars(layer) and layer.weight.numel() >= LEAST_WEIGHTS
    ]
    is_possible = torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu")
    is_possible &= all(layer.weight.is_cpu and layer.weight.dtype == torch.float32 for layer in layers)
    with ExitStack() as undo:
        for layer in layers if is_possible and sum(one.weight.nbytes for one in layers) <= MOST_REPACKED_BYTES else ():
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _USUAL_ROWS)
            wrap_forward(layer, partial(_linear, packed, layer.bias), undo)
        yield


def _linear(packed: torch.Tensor, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
