"""Load a model without reading its blocks into memory.

When weights are loaded in the type of their files, Transformers only memory-maps them.
"""

import copy

import torch
from accelerate import init_empty_weights
from transformers import PreTrainedModel

from burnish.errors import UserError
from burnish.models.loading import ModelHead, is_reward_model, load_config, load_model
from burnish.models.placement import blocks_of
from burnish.models.rounding import round_on_load
from burnish.models.source import ModelSource
from burnish.models.weight_files import FLOAT_TYPES, stored_dtype, stored_tensors


def load_unplaced(source: ModelSource, head: ModelHead, dtype: torch.dtype) -> PreTrainedModel:
    """Load a model for `place`, which brings it to `dtype` and its device a block at a time."""
    model = load_mapped(source, head, dtype)
    if blocks_of(model) is None:
        raise UserError(f"The model {source.location} has no list of blocks, so it cannot be sharded or quantised.")
    return model


def load_mapped(source: ModelSource, head: ModelHead, dtype: torch.dtype) -> PreTrainedModel:
    """Load a model on the CPU as a plain load in `dtype` would, but leave its blocks in their files."""
    random_state = torch.get_rng_state()
    stored = stored_tensors(source)
    stored_type = stored_dtype(source)
    model = load_model(source, head, stored_type, torch.device("cpu"))
    in_blocks = {weight for block in blocks_of(model) or () for weight in block.parameters()}
    for name, weight in model.named_parameters():
        if name in stored and FLOAT_TYPES.get(stored[name].get_dtype(), stored_type) != stored_type:
            weight.data = round_on_load(stored[name][...], dtype)
        elif weight not in in_blocks:
            weight.data = round_on_load(weight.data, dtype)
    model.config.dtype = dtype
    if stored_type != dtype:
        _compute_buffers_again(model, dtype)
        if head == "new_score" and not is_reward_model(load_config(source)):
            _draw_head_again(model, random_state)
    return model


def weights_from_files(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Return a loaded model's weights by name, without a scoring head, which may have been drawn at random."""
    backbone = "" if model.can_generate() else f"{model.base_model_prefix}."
    return {name: weight.data for name, weight in model.named_parameters() if name.startswith(backbone)}


def _compute_buffers_again(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Recompute the buffers in `dtype`. Some, such as the scale of Gemma's embeddings, depend on the type loaded."""
    with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        fresh = dict(type(model)._from_config(copy.deepcopy(model.config), dtype=dtype).named_buffers())
    saved = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        buffer.data = buffer.data.to(fresh[name].dtype) if name in saved else fresh[name]


def _draw_head_again(model: PreTrainedModel, random_state: torch.Tensor) -> None:
    """Initialise a new scoring head again, since the random numbers drawn depend on the weights' type."""
    torch.set_rng_state(random_state)
    for module in model.children():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(module.weight.data)
            model._init_weights(module)
