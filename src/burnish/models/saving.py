"""Save a model as a plain folder, a block at a time."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import GENERATION_CONFIG_NAME

from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.models import weight_files
from burnish.models.checkpoint_extras import unloaded_tensors
from burnish.models.loading import fit_to_tokenizer, load_encoder, load_model
from burnish.models.placement import block_prefixes
from burnish.models.rounding import fingerprint, round_stochastically
from burnish.models.source import ModelSource
from burnish.system.storage import read_json, write_json

# Returns the weight of that name, on the CPU. The weight may be gathered or merged only when it is asked for.
WeightSource = Callable[[str], torch.Tensor]


@dataclass(frozen=True)
class Weights:
    """A trained model's weights, and how to store them."""

    exact: WeightSource  # in float32
    dtype: torch.dtype  # of the files
    # The input model's weights. They seed the rounding, so each stage of a chain rounds independently of the last,
    # while two runs of one stage round alike.
    start: Mapping[str, torch.Tensor]
    source: ModelSource | None = None  # the input model, whose tensors that Transformers does not load are kept

    @classmethod
    def of(cls, model: PreTrainedModel, source: ModelSource | None = None) -> "Weights":
        """Return a model's own weights, to be stored as they are."""
        tensors = model.state_dict()
        return cls(lambda name: tensors[name].cpu(), model.dtype, {}, source)

    def rounded(self, name: str) -> torch.Tensor:
        """Return a weight as it is stored: rounded stochastically to `dtype`."""
        seed = name + (fingerprint(self.start[name]) if name in self.start else "")
        return round_stochastically(self.exact(name), self.dtype, seed)


def save_model(model: PreTrainedModel, encoder: Encoder, folder: Path, weights: Weights | None = None) -> None:
    """Save the model and its tokenizer. `weights` replace the model's own, which then only give the names."""
    weights = weights or Weights.of(model)
    save_configs(model, weights.dtype, folder)
    save_weights(model, weights, folder)
    encoder.save(folder)


def save_configs(model: PreTrainedModel, dtype: torch.dtype, folder: Path) -> None:
    """Save all that `save_pretrained` would, except the weights."""
    folder.mkdir(parents=True, exist_ok=True)
    config = copy.deepcopy(model.config)
    # Trainers switch the cache off, and whoever loads the folder wants it.
    config.use_cache = config.get_text_config().use_cache = True
    # FSDP gives a model a class of its own.
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    _set_dtype(config, dtype)
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        # `save_pretrained` would refuse settings that many published models have, such as a temperature for greedy use.
        model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])


def _set_dtype(config: PreTrainedConfig, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for name in config.sub_configs:
        sub_config = getattr(config, name, None)
        if sub_config is not None:
            _set_dtype(sub_config, dtype)


def save_weights(model: PreTrainedModel, weights: Weights, folder: Path) -> None:
    """Round `weights` and write them as safetensors files. `model` gives their names and order."""
    weight_files.write_shards(_rounded_blocks(model, weights), folder, weight_files.SHARD_BYTES)


def _rounded_blocks(model: PreTrainedModel, weights: Weights) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the weights block by block, under their names in files.

    Transformers may fuse or split the weights of one block when it converts them, so it gets a whole block at once.
    """
    parameters: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
    tied = {
        name for name, first in model.all_tied_weights_keys.items() if parameters.get(name) is parameters.get(first)
    }
    skipped = tied | set(model._keys_to_ignore_on_save or ())
    # Buffers are small, and Transformers loads a few weights, such as a router's bias, in float32 whatever the rest.
    kept_exact = model._get_dtype_plan(weights.dtype)
    prefixes = block_prefixes(model)

    def stored(name: str) -> torch.Tensor:
        if name not in parameters or any(pattern in name for pattern in kept_exact):
            return weights.exact(name)
        return weights.rounded(name)

    def block_of(name: str) -> str | None:
        return next(filter(name.startswith, prefixes), None)

    names = [name for name in model.state_dict() if name not in skipped]
    saved: list[str] = []
    for _, group in groupby(names, block_of):
        block = revert_weight_conversion(model, {name: stored(name) for name in group})
        saved += block
        yield block
    if weights.source and (unloaded := unloaded_tensors(model, weights.source, saved)):
        yield unloaded


def save_with_format(source: ModelSource, chat: ChatFormat, folder: Path) -> None:
    """Save a copy of a model with the recipe's chat format."""
    encoder = load_encoder(source, chat)
    model = load_model(source, "language", "auto", torch.device("cpu"))
    fit_to_tokenizer(model, encoder)
    if getattr(model.config, "quantization_config", None):
        model.save_pretrained(folder)  # only its quantiser knows how
        encoder.save(folder)
    else:
        save_model(model, encoder, folder, Weights.of(model, source))


def save_adapter(model: PeftModel, base: str, folder: Path) -> None:
    """Save a LoRA adapter in PEFT's format, naming `base` as its base model. Equal adapters give equal bytes."""
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)
    # PEFT writes sets in an order that changes from one process to the next.
    config = read_json(folder / "adapter_config.json") | {"base_model_name_or_path": base}
    for name in ("target_modules", "target_parameters", "exclude_modules", "modules_to_save"):
        if isinstance(config.get(name), list):
            config[name].sort()
    write_json(folder / "adapter_config.json", config)


def has_tied_embeddings(model: PreTrainedModel) -> bool:
    """Return whether the input embeddings and the LM head are one tensor."""
    head = model.get_output_embeddings()
    return head is not None and head.weight.data_ptr() == model.get_input_embeddings().weight.data_ptr()
