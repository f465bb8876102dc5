"""Float32 for the passes that compare models. In bfloat16, rounding alone moves a real model's logits by 7%."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from burnish.models.placing import blocks_of


@contextmanager
def in_float32(model: torch.nn.Module) -> Iterator[None]:
    """For passes without gradients. Weights are widened only while their block runs, which costs little memory."""
    blocks = list(blocks_of(model) or ())
    inside = {module for block in blocks for module in block.modules()}
    with ExitStack() as undo:
        # Under autocast they would be rounded again.
        if not torch.is_autocast_enabled(next(model.parameters()).device.type):
            for block in blocks:
                _widen_for_calls(block, list(block.modules()), undo)
            for module in set(model.modules()) - inside:
                _widen_for_calls(module, [module], undo)
        yield


def _widen_for_calls(called: torch.nn.Module, holders: list[torch.nn.Module], undo: ExitStack) -> None:
    narrow: dict[torch.nn.Parameter, torch.Tensor] = {}

    def widen(*_: object) -> None:
        # A quantised layer's bits only pass for numbers.
        for holder in (one for one in holders if not hasattr(one, "quant_state")):
            for weight in (one for one in holder.parameters(recurse=False) if one.dtype == torch.bfloat16):
                narrow[weight], weight.data = weight.data, weight.data.float()

    def restore(*_: object) -> None:
        while narrow:
            weight, data = narrow.popitem()
            weight.data = data

    # Inside FSDP's hooks, between which a block has its weights.
    undo.enter_context(called.register_forward_pre_hook(widen))
    undo.enter_context(called.register_forward_hook(restore, prepend=True, always_call=True))
