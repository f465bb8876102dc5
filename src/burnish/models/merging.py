"""A model that is stored as a LoRA adapter alone, and is merged by whoever uses it."""

import shutil
from pathlib import Path

import torch
from peft import PeftModel

from burnish.data.encoder import Encoder
from burnish.errors import UserError
from burnish.models.loading import ModelHead, grow_vocabulary, load_config, load_model
from burnish.models.saving import save_adapter
from burnish.models.source import ModelSource
from burnish.storage import read_json, write_json

# Inside the adapter's folder: all of the merged model but its weights.
_REST, _BASE = "merged", "base.json"


def save_for_merging(model: PeftModel, encoder: Encoder, base: str, base_content: str, folder: Path) -> None:
    save_adapter(model, base, folder)
    bare = model.get_base_model()
    bare.config.use_cache, bare.config.architectures = True, [type(bare).__name__]
    bare.config.save_pretrained(folder / _REST)
    if bare.can_generate():
        bare.generation_config.save_pretrained(folder / _REST)
    encoder.save(folder / _REST)
    write_json(folder / _BASE, {"content": base_content})


def merge(adapter: Path, base: ModelSource, base_content: str, folder: Path) -> None:
    """The folder appears whole or not at all."""
    if read_json(adapter / _BASE)["content"] != base_content:
        raise UserError(
            f"The adapter {adapter} was trained on another model than today's {base.path or base.location}, so "
            "merging it would give nonsense. Run its stage again, or hold that model as it was."
        )
    config = load_config(ModelSource(str(adapter / _REST), trust_remote_code=base.trust_remote_code))
    head: ModelHead = (
        "new_score" if read_json(adapter / "adapter_config.json")["task_type"] == "SEQ_CLS" else "language"
    )
    model = load_model(base, head, torch.float32, torch.device("cpu"))
    grow_vocabulary(model, config.get_text_config().vocab_size)
    shutil.rmtree(draft := folder.with_name(f"{folder.name}.draft"), ignore_errors=True)
    PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload(safe_merge=True).save_pretrained(
        draft
    )
    shutil.copytree(adapter / _REST, draft, copy_function=shutil.copyfile, dirs_exist_ok=True)
    draft.rename(folder)
