"""Merge a LoRA adapter into its base model: when a stage saves, or when a later one reads an adapter alone."""

import copy
import shutil
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel, get_peft_model, load_peft_weights, set_peft_model_state_dict
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from burnish.data.tokenization.encoder import Encoder
from burnish.errors import BurnishError, UserError
from burnish.models.lazy_loading import load_mapped, weights_from_files
from burnish.models.loading import ModelHead, grow_vocabulary, load_config
from burnish.models.placement import block_prefixes, blocks_of, is_multimodal, shallow_copy
from burnish.models.saving import Weights, has_tied_embeddings, save_adapter, save_configs, save_weights
from burnish.models.source import ModelSource
from burnish.system.storage import read_json, write_json

# Inside the adapter's folder: the merged model's files other than its weights, and the digest of its base model.
_REST = "merged"
_BASE = "base.json"


def with_adapter(base: PreTrainedModel, config: PeftConfig) -> PeftModel:
    """Return a copy of `base` that shares its weights and has a new adapter, all of which is in float32."""
    model = get_peft_model(shallow_copy(base), config)
    # PEFT leaves a module that is trained whole in the base's precision.
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.to(torch.float32, copy=True)
    return model


class MergedWeights:
    """Look up a weight of the merged model by its name, in float32. Only one block is merged at a time."""

    def __init__(self, model: PeftModel, base: PreTrainedModel) -> None:
        self.model = model
        bare = model.get_base_model()
        blocks = blocks_of(bare)
        self.blocks = dict(zip(block_prefixes(bare), blocks or (), strict=True))
        # The memo makes the copy leave out the blocks.
        rest = self._merged(copy.deepcopy(bare, {id(blocks): torch.nn.ModuleList()}))
        if has_tied_embeddings(rest) != has_tied_embeddings(base):
            raise BurnishError(
                "The merged model's input and output embeddings are no longer tied as the input model's were. "
                "Leave them out of `lora.modules_to_save` and `lora.target_modules`, or set `lora.ensure_weight_tying`."
            )
        self.rest: dict[str, torch.Tensor] = rest.state_dict()
        self.last_block: dict[str, torch.Tensor] = {}

    def __call__(self, name: str) -> torch.Tensor:
        if name in self.rest:
            return self.rest[name]
        if name not in self.last_block:
            prefix = next(filter(name.startswith, self.blocks))
            self.last_block = self._merged(copy.deepcopy(self.blocks[prefix])).state_dict(prefix=prefix)
        return self.last_block[name]

    def _merged(self, part: torch.nn.Module) -> torch.nn.Module:
        """Have PEFT merge a part of the model, in place, as if it were the whole."""
        tuner = copy.copy(self.model.base_model)
        tuner._modules = {"model": part.float()}
        return tuner.merge_and_unload(safe_merge=True)


def save_for_merging(
    model: PeftModel, encoder: Encoder, base: str, base_content: str, folder: Path, dtype: torch.dtype = torch.float32
) -> None:
    """Save the adapter with everything else that `merge_lora` needs. The merged model will be in `dtype`."""
    save_adapter(model, base, folder)
    save_configs(model.get_base_model(), dtype, folder / _REST)
    encoder.save(folder / _REST)
    write_json(folder / _BASE, {"content": base_content})


def merge_lora(adapter: Path, base: ModelSource, base_content: str, folder: Path) -> None:
    """Merge a saved adapter into its base, and write the model to `folder`, which appears whole or not at all."""
    if read_json(adapter / _BASE)["content"] != base_content:
        raise UserError(
            f"The adapter {adapter} was trained on another model than today's {base.path or base.location}, so "
            "merging it would give nonsense. Run its stage again, or hold that model as it was."
        )
    config = load_config(ModelSource(str(adapter / _REST), trust_remote_code=base.trust_remote_code))
    adapter_config = PeftConfig.from_pretrained(str(adapter), inference_mode=False)
    head: ModelHead = "new_score" if adapter_config.task_type == "SEQ_CLS" else "language"
    if head == "language" and not is_multimodal(config):
        head = "text"  # the first release trained and named only the text model of a multimodal base
    plain = load_mapped(base, head, torch.float32)
    grow_vocabulary(plain, config.get_text_config().vocab_size)
    model = with_adapter(plain, adapter_config)
    set_peft_model_state_dict(model, load_peft_weights(str(adapter), device="cpu"))

    draft = folder.with_name(f"{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    shutil.copytree(adapter / _REST, draft, copy_function=shutil.copyfile)
    # An older adapter of a model with its own code does not hold that code.
    if plain.is_remote_code():
        custom_object_save(plain, draft)
    save_weights(plain, Weights(MergedWeights(model, plain), config.dtype, weights_from_files(plain), base), draft)
    draft.rename(folder)
