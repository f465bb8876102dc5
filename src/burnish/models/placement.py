"""Bring a model to its device a block at a time, so that it is never there whole and at full size."""

import copy
from collections.abc import Callable, Iterable

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from burnish.models.rounding import round_on_load


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Return whether the config is that of a text model inside a larger one, which also sees or hears."""
    return config.get_text_config() is not config


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return the text model without its head: the embeddings, the blocks and the last norm."""
    backbone = model.get_decoder()
    # Llama 4 names its parts in a way that makes Transformers stop at the model with the head.
    inner = [module for module in backbone.children() if isinstance(module, PreTrainedModel)]
    return inner[0] if len(inner) == 1 and backbone.get_output_embeddings() is not None else backbone


def blocks_of(model: torch.nn.Module) -> torch.nn.ModuleList | None:
    """Return the text model's blocks (its layers), or None if it has no list of modules.

    They are taken to be the list with the most weights. A list of experts lies inside a block, and so holds fewer.
    """
    if isinstance(model, PreTrainedModel) and is_multimodal(model.config):
        model = backbone_of(model)
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    return max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()), default=None)


def block_prefixes(model: torch.nn.Module) -> list[str]:
    """Return what the names of each block's weights start with, such as `model.layers.0.`."""
    names = {module: name for name, module in model.named_modules()}
    blocks = blocks_of(model)
    return [] if blocks is None else [f"{names[blocks]}.{index}." for index in range(len(blocks))]


def shallow_copy(model: PreTrainedModel) -> PreTrainedModel:
    """Copy a model that has not been placed yet. The copy shares the weights' memory until either is placed."""
    return copy.deepcopy(model, {id(weight): torch.nn.Parameter(weight.data) for weight in model.parameters()})


def place(
    model: torch.nn.Module,
    dtype: torch.dtype,
    device: torch.device,
    shrink: Callable[[torch.nn.Module], None],
    computed_in: torch.dtype = torch.float32,
) -> None:
    """Move a model to `device` in `dtype`, calling `shrink` on each block as it arrives, to shard or quantise it.

    Weights that are held in float32 but `computed_in` a narrower type start from values that this type holds exactly.
    """
    blocks = blocks_of(model) or ()
    rest = set(model.parameters()) - {weight for block in blocks for weight in block.parameters()}
    rounded_to = computed_in if dtype == torch.float32 else dtype

    def move(weights: Iterable[torch.nn.Parameter]) -> None:
        for weight in weights:
            is_adapter = dtype != torch.float32 and weight.requires_grad and weight.dtype == torch.float32
            if is_adapter:
                weight.data = weight.data.to(device, copy=True)
            else:
                weight.data = round_on_load(weight.data, rounded_to).to(device, dtype, copy=True)

    for block in blocks:
        move(block.parameters())
        shrink(block)
    move(rest)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
