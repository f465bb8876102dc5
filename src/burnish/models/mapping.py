"""Load a model whose blocks take no memory yet: in their stored type, Transformers only maps weights from files."""

import copy
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from burnish.errors import UserError
from burnish.models.loading import ModelHead, is_reward_model, load_config, load_model
from burnish.models.placing import blocks_of
from burnish.models.source import ModelSource
from burnish.storage import read_json

_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def load_unplaced(source: ModelSource, head: ModelHead, dtype: torch.dtype) -> PreTrainedModel:
    """Once `place` has brought it to `dtype`, it is the model that a plain load in that type gives."""
    random_state, stored = torch.get_rng_state(), dict(_stored(source))
    # config.json may name another type than the files have.
    largest = max(stored.values(), key=lambda tensor: prod(tensor.get_shape()), default=None)
    stored_type = _TYPES.get(largest.get_dtype(), dtype) if largest else dtype
    model = load_model(source, head, stored_type, torch.device("cpu"))
    if (blocks := blocks_of(model)) is None:
        raise UserError(f"The model {source.location} has no list of blocks, so it cannot be sharded or quantised.")
    in_blocks = set(blocks.parameters())
    for name, weight in model.named_parameters():
        if name in stored and _TYPES.get(stored[name].get_dtype(), stored_type) != stored_type:
            weight.data = stored[name][...].to(dtype)
        elif weight not in in_blocks:
            weight.data = weight.data.to(dtype)
    model.config.dtype = dtype
    if stored_type != dtype:
        _compute_buffers_again(model, dtype)
        if head == "new_score" and not is_reward_model(load_config(source)):
            _draw_head_again(model, random_state)
    return model


def _stored(source: ModelSource) -> Iterator[tuple[str, Any]]:
    """Each tensor of the model's files, unread. If there are none, loading will say so."""

    def find(name: str) -> str | None:
        quiet = {"_raise_exceptions_for_missing_entries": False}
        return cached_file(source.location, name, revision=source.commit, **quiet)

    files = [find(SAFE_WEIGHTS_NAME)]
    if files == [None] and (index := find(SAFE_WEIGHTS_INDEX_NAME)):
        files = [find(name) for name in sorted(set(read_json(Path(index))["weight_map"].values()))]
    for file in filter(None, files):
        opened = safe_open(file, "pt")
        yield from ((name, opened.get_slice(name)) for name in opened.keys())  # noqa: SIM118


def _compute_buffers_again(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Some, such as the scale of Gemma's embeddings, are computed in the type of the load."""
    with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        fresh = dict(type(model)._from_config(copy.deepcopy(model.config), dtype=dtype).named_buffers())
    saved = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        buffer.data = buffer.data.to(fresh[name].dtype) if name in saved else fresh[name]


def _draw_head_again(model: PreTrainedModel, random_state: torch.Tensor) -> None:
    """Another type draws other numbers."""
    torch.set_rng_state(random_state)
    for module in (one for one in model.children() if isinstance(one, torch.nn.Linear)):
        module.weight = torch.nn.Parameter(module.weight.data)
        model._init_weights(module)
