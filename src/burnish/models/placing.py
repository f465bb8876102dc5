"""Bring a model to its device a block at a time, so that it is never there whole and at full size."""

import copy
from collections.abc import Callable

import torch
from transformers import PreTrainedModel


def blocks_of(model: torch.nn.Module) -> torch.nn.ModuleList | None:
    """The list of modules that holds the most weights. Lists of experts lie inside it, and so hold fewer."""
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    return max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()), default=None)


def twin(model: PreTrainedModel) -> PreTrainedModel:
    """A copy of an unplaced model. It shares the weights until either is placed."""
    return copy.deepcopy(model, {id(weight): torch.nn.Parameter(weight.data) for weight in model.parameters()})


def place(
    model: torch.nn.Module, dtype: torch.dtype, device: torch.device, shrink: Callable[[torch.nn.Module], None]
) -> None:
    """`shrink` gets each block as it arrives."""
    blocks = blocks_of(model) or ()
    rest = set(model.parameters()) - {weight for block in blocks for weight in block.parameters()}
    for block in blocks:
        _move(set(block.parameters()), dtype, device)
        shrink(block)
    _move(rest, dtype, device)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def _move(weights: set[torch.nn.Parameter], dtype: torch.dtype, device: torch.device) -> None:
    for weight in weights:
        is_adapter = weight.requires_grad and weight.dtype == torch.float32
        weight.data = weight.data.to(device, weight.dtype if is_adapter else dtype, copy=True)
