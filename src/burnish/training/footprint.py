"""Estimate memory and disk from a model's config alone."""

from typing import NamedTuple

import torch
from peft import get_peft_model

from burnish.engine.head import LOGITS_AT_ONCE
from burnish.errors import SettingError, under
from burnish.models.hardware import Hardware
from burnish.models.loading import ModelHead, empty_model
from burnish.models.lora import lora_config
from burnish.models.source import ModelSource
from burnish.training.job import Job

# The interpreter with its libraries, or a GPU's context.
_RUNTIME = 700 * 2**20


class Footprint(NamedTuple):
    memory: int
    disk: int


def training_footprint(job: Job, head: ModelHead, step_tokens: int, longest: int) -> Footprint:
    model = empty_model(job.source, head)
    config = model.config.get_text_config()
    weights = trained = model.num_parameters()
    # A layer keeps the input of each projection and about as much again for its norms and activations.
    widths = [
        sum(weight.shape)
        for weight in model.parameters()
        if weight.dim() == 2 and config.vocab_size not in weight.shape
    ]
    if job.lora is not None:
        with under("lora"):
            adapter = lora_config(job.lora, model, ())
            try:
                with torch.device("meta"):
                    trained = get_peft_model(model, adapter).get_nb_trainable_parameters()[0]
            except ValueError as error:
                raise SettingError((), f"does not suit the model: {error}") from error
    size = job.hardware.dtype.itemsize
    tokens = max(longest, min(step_tokens, job.hardware.batch_tokens))
    kept = sum(widths)
    checkpointing = job.resources.gradient_checkpointing
    if job.hardware.checkpointing if checkpointing is None else checkpointing:
        layers = getattr(config, "num_hidden_layers", 1)
        kept = kept // layers + layers * model.get_input_embeddings().weight.shape[1]
    logits = 0 if head != "language" else 6 * min(tokens * config.vocab_size, LOGITS_AT_ONCE)
    frozen = 0 if job.lora is None else weights * size
    # A trained weight has its gradient and Adam's two moments.
    memory = _RUNTIME + frozen + 16 * trained + tokens * kept * size + logits
    # The model, DVC's copy of it, and two checkpoints while one replaces the other.
    return Footprint(memory, 2 * 4 * weights + 2 * 12 * trained)


def answering_memory(source: ModelSource, hardware: Hardware) -> int:
    model = empty_model(source, "language")
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = (
        model.get_input_embeddings().weight.shape[1] * (getattr(config, "num_key_value_heads", None) or heads) // heads
    )
    cache = 2 * getattr(config, "num_hidden_layers", 1) * width * hardware.cached_tokens
    return _RUNTIME + (model.num_parameters() + cache) * hardware.dtype.itemsize
