"""Bring a model to its device a block at a time, so that it is never there whole and at full size."""

import copy
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from burnish.errors import UserError
from burnish.models.loading import ModelHead, is_reward_model, load_config, load_model
from burnish.models.source import ModelSource


def blocks_of(model: torch.nn.Module) -> torch.nn.ModuleList | None:
    """The list of modules that holds the most weights. Lists of experts lie inside it, and so hold fewer."""
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    return max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()), default=None)


def load_unplaced(source: ModelSource, head: ModelHead, dtype: torch.dtype) -> PreTrainedModel:
    """The blocks' weights take no memory yet: in their stored type, Transformers only maps them from their files."""
    random_state = torch.get_rng_state()
    model = load_model(source, head, "auto", torch.device("cpu"))
    if (blocks := blocks_of(model)) is None:
        raise UserError(f"The model {source.location} has no list of blocks, so it cannot be sharded or quantised.")
    for weight in set(model.parameters()) - set(blocks.parameters()):
        weight.data = weight.data.to(dtype)
    model.config.dtype = dtype
    if head == "new_score" and not is_reward_model(load_config(source)):
        # The new head was drawn in the stored type, which gives other numbers than a plain load does.
        torch.set_rng_state(random_state)
        for module in (one for one in model.children() if isinstance(one, torch.nn.Linear)):
            module.weight = torch.nn.Parameter(module.weight.data)
            model._init_weights(module)
    return model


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
