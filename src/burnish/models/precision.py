"""Run a model in another precision than it is held in.

Passes that compare models need float32: in bfloat16, rounding alone moves a real model's logits by 7%.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from transformers import PreTrainedModel

from burnish.models.placement import blocks_of
from burnish.models.rounding import round_on_load

Change = Callable[[torch.nn.Parameter], torch.Tensor | None]


@contextmanager
def in_float32(model: torch.nn.Module) -> Iterator[None]:
    """Run a model in true float32, whatever its weights are held in. Under autocast, change nothing."""
    if torch.is_autocast_enabled(next(model.parameters()).device.type):
        yield
        return
    with _without_tf32(), swapped(model, lambda weight: weight.data.float() if weight.itemsize == 2 else None):
        yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Switch off `trainer: {tf32: true}` for a while. Its 10 bits of precision are too few to compare models."""
    backends: Any = torch.backends
    with ExitStack() as undo:
        for backend in (backends.cuda.matmul, backends.cudnn.conv):
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


def upcast(module: torch.nn.Module) -> AbstractContextManager[None]:
    """Hold all of a small module's weights in float32 for a while."""
    return _swapped_in(module.modules(), lambda weight: weight.data.float())


def rounded(model: torch.nn.Module, weights: Iterable[torch.nn.Parameter]) -> AbstractContextManager[None]:
    """Run a model as if these weights had been loaded in bfloat16."""
    chosen = set(weights)
    return swapped(
        model, lambda weight: round_on_load(weight.data, torch.bfloat16).float() if weight in chosen else None
    )


def hold_in_bfloat16(model: PreTrainedModel) -> None:
    """Halve the memory of a frozen float32 model that only runs under autocast.

    Autocast casts the linear layers' matrices at each call anyway, and the norms and the residual stream stay in
    float32. So the outputs stay the same, except for the rounding in a mixture's experts, which autocast skips.
    """
    tables = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    # A table with code of its own, such as Gemma's scaling, would run that in its new type.
    kept = {table.weight for table in tables if type(table) is not torch.nn.Embedding}
    for weight in model.parameters():
        if weight.dim() > 1 and weight not in kept:
            weight.data = weight.data.bfloat16()
    for table in tables:
        table.register_forward_hook(lambda _module, _inputs, output: output.float())


@contextmanager
def swapped(model: torch.nn.Module, change: Change) -> Iterator[None]:
    """Replace each weight by `change(weight)`, unless that is None, only while its block runs.

    Use this only for passes without gradients.
    """
    blocks = list(blocks_of(model) or ())
    inside = {module for block in blocks for module in block.modules()}
    with ExitStack() as undo:
        for block in blocks:
            _during_calls(block, list(block.modules()), change, undo)
        for module in set(model.modules()) - inside:
            # This wrapper of the embeddings or the head reads its inner layer's weight without calling the layer.
            holders = list(module.modules()) if isinstance(module, TrainableTokensWrapper) else [module]
            _during_calls(module, holders, change, undo)
        yield


def _during_calls(called: torch.nn.Module, holders: list[torch.nn.Module], change: Change, undo: ExitStack) -> None:
    """Swap the weights of `holders` before each call of `called`, and restore them after it."""
    call = ExitStack()

    def swap(*_: object) -> None:
        call.enter_context(_swapped_in(holders, change))

    def restore(*_: object) -> None:
        call.close()

    # Both run inside FSDP's own hooks, since only between those does a block have its whole weights.
    undo.enter_context(called.register_forward_pre_hook(swap))
    undo.enter_context(called.register_forward_hook(restore, prepend=True, always_call=True))


@contextmanager
def _swapped_in(holders: Iterable[torch.nn.Module], change: Change) -> Iterator[None]:
    """Replace each of the holders' own weights by `change(weight)`, unless that is None."""
    with ExitStack() as undo:
        for holder in holders:
            # A quantised layer's weight holds packed bits, even if its type is a float's.
            if hasattr(holder, "quant_state"):
                continue
            for weight in holder.parameters(recurse=False):
                changed = change(weight)
                if changed is not None:
                    undo.callback(setattr, weight, "data", weight.data)
                    weight.data = changed
        yield
