"""Save a model as a plain folder, and prove that the folder holds that model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from burnish.data.chat import ChatFormat
from burnish.data.encoder import Encoder
from burnish.errors import BurnishError
from burnish.models.loading import ModelHead, fit_to_tokenizer, load_encoder, load_model
from burnish.models.outputs import distance, outputs_on
from burnish.models.source import ModelSource
from burnish.storage import read_json, write_json


def save_model(model: PreTrainedModel, encoder: Encoder, folder: Path) -> None:
    # Trainers switch the cache off, and whoever loads the folder wants it.
    model.config.use_cache = True
    model.save_pretrained(folder)
    encoder.save(folder)


def save_with_format(source: ModelSource, chat: ChatFormat, folder: Path) -> None:
    encoder = load_encoder(source, chat)
    model = load_model(source, "language", "auto", torch.device("cpu"))
    fit_to_tokenizer(model, encoder)
    save_model(model, encoder, folder)


def save_adapter(model: PeftModel, base: str, folder: Path) -> None:
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)
    # PEFT writes sets in an order that changes from one process to the next.
    config = read_json(folder / "adapter_config.json") | {"base_model_name_or_path": base}
    for name in ("target_modules", "exclude_modules", "modules_to_save"):
        if isinstance(config.get(name), list):
            config[name].sort()
    write_json(folder / "adapter_config.json", config)


def has_tied_embeddings(model: PreTrainedModel) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


@dataclass(frozen=True)
class Expected:
    """What a saved model must be like."""

    token_ids: Sequence[int]
    outputs: torch.Tensor
    tolerance: float
    tied: bool


def check_saved(source: ModelSource, head: ModelHead, expected: Expected, device: torch.device) -> None:
    try:
        model = load_model(source, head, torch.float32, device)
    except BurnishError as error:
        raise BurnishError(f"The saved model does not load whole. {error}") from error
    if has_tied_embeddings(model) != expected.tied:
        raise BurnishError(
            "The saved model's input and output embeddings are no longer tied as the input model's were. "
            "Leave them out of `lora.modules_to_save` and `lora.target_modules`, or set `lora.ensure_weight_tying`."
        )
    gap = distance(outputs_on(model, expected.token_ids), expected.outputs)
    if not gap <= expected.tolerance:
        raise BurnishError(
            f"The saved model's outputs differ from the trained model's by {gap:.1e} of their size, so it was "
            "not kept. With LoRA, this happens when an adapter is merged into embeddings that the head shares."
        )
