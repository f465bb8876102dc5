"""Float32 for the passes that compare models. In bfloat16, rounding alone moves a real model's logits by 7%."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from burnish.models.placing import blocks_of

Change = Callable[[torch.nn.Parameter], torch.Tensor | None]


def in_float32(model: torch.nn.Module) -> AbstractContextManager[None]:
    # Under autocast they would be rounded again.
    if torch.is_autocast_enabled(next(model.parameters()).device.type):
        return nullcontext()
    return _changed(model, lambda weight: weight.data.float() if weight.dtype == torch.bfloat16 else None)


def rounded(model: torch.nn.Module, weights: Iterable[torch.nn.Parameter]) -> AbstractContextManager[None]:
    """As if these weights had been held in bfloat16."""
    chosen = set(weights)
    return _changed(model, lambda weight: weight.data.bfloat16().float() if weight in chosen else None)


@contextmanager
def _changed(model: torch.nn.Module, change: Change) -> Iterator[None]:
    """For passes without gradients. A weight is changed only while its block runs, which costs little memory."""
    blocks = list(blocks_of(model) or ())
    inside = {module for block in blocks for module in block.modules()}
    with ExitStack() as undo:
        for block in blocks:
            _during_calls(block, list(block.modules()), change, undo)
        for module in set(model.modules()) - inside:
            _during_calls(module, [module], change, undo)
        yield


def _during_calls(called: torch.nn.Module, holders: list[torch.nn.Module], change: Change, undo: ExitStack) -> None:
    own: list[tuple[torch.nn.Parameter, torch.Tensor]] = []

    def swap(*_: object) -> None:
        # A quantised layer's bits only pass for numbers.
        for holder in (one for one in holders if not hasattr(one, "quant_state")):
            for weight in holder.parameters(recurse=False):
                if (changed := change(weight)) is not None:
                    own.append((weight, weight.data))
                    weight.data = changed

    def restore(*_: object) -> None:
        while own:
            weight, data = own.pop()
            weight.data = data

    # Inside FSDP's hooks, between which a block has its weights.
    undo.enter_context(called.register_forward_pre_hook(swap))
    undo.enter_context(called.register_forward_hook(restore, prepend=True, always_call=True))
