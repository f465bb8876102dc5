"""Load a model, and refuse one whose weights are not all there."""

from typing import Any, Literal

import torch
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import UserError
from burnish.models.rounding import round_on_load
from burnish.models.source import ModelSource
from burnish.models.weight_files import stored_dtype

# "new_score" is a reward model about to be trained, whose head may be missing. "classifier" has any labels.
ModelHead = Literal["language", "score", "new_score", "classifier"]


def load_config(source: ModelSource) -> PreTrainedConfig:
    """Load a model's config, or raise a `UserError`."""
    try:
        return AutoConfig.from_pretrained(source.location, **source.options)
    except (OSError, ValueError) as error:
        raise UserError(f"The model {source.location} cannot be loaded: {error}") from error


def is_reward_model(config: PreTrainedConfig) -> bool:
    """Return whether the config is that of a model that gives scores instead of tokens."""
    if not config.architectures:
        return config.num_labels == 1
    return any(name.endswith("ForSequenceClassification") for name in config.architectures)


def load_encoder(source: ModelSource, chat: ChatFormat) -> Encoder:
    """Load a model's tokenizer, with the recipe's chat format."""
    return Encoder.load(source.location, chat, **source.options)


def load_model(
    source: ModelSource, head: ModelHead, dtype: torch.dtype | Literal["auto"], device: torch.device
) -> PreTrainedModel:
    """Load a model in `dtype`, where "auto" is that of its files. A narrower type is reached by stochastic rounding."""
    # cuDNN's attention builds a plan for each new shape, and our batches hardly ever repeat one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if getattr(_config_for(source, head), "quantization_config", None):
        return _load(source, head, dtype)[0].to(device)
    stored = stored_dtype(source)
    model, new_head = _load(source, head, stored if dtype == "auto" else dtype)
    if dtype not in ("auto", stored, torch.float32):
        # Transformers has rounded to the nearest, so round the exact weights again. Loading them in their stored type
        # only maps the files, which costs nothing.
        with torch.random.fork_rng(devices=[]):
            exact = dict(_load(source, head, stored)[0].named_parameters())
        for name, weight in model.named_parameters():
            if name not in new_head:
                weight.data = round_on_load(exact[name].data, weight.dtype)
    return model.to(device)


def _load(source: ModelSource, head: ModelHead, dtype: torch.dtype | str) -> tuple[PreTrainedModel, set[str]]:
    """Return the model, and the names of the weights of its new head."""
    try:
        model, loading_info = _loader(head).from_pretrained(
            source.location,
            config=_config_for(source, head),
            dtype=dtype,
            use_safetensors=True,
            # Transformers would fetch compiled kernels from the Hub, which no recipe pins or agrees to run.
            use_kernels=False,
            output_loading_info=True,
            **source.options,
        )
    except (OSError, ValueError) as error:
        raise UserError(f"The model {source.location} cannot be loaded: {error}") from error
    missing = sorted(loading_info["missing_keys"])
    if head == "new_score":
        missing = [name for name in missing if name.startswith(f"{model.base_model_prefix}.")]
    if missing:
        raise UserError(
            f"The model {source.location} lacks {len(missing)} of its weights, such as {missing[0]}, "
            "which would start as random numbers. Check that its files are whole and match its config.json."
        )
    return model, set(loading_info["missing_keys"])


def empty_model(source: ModelSource, head: ModelHead) -> PreTrainedModel:
    """Build the model on the meta device, so that it has its structure and no weights."""
    try:
        with torch.device("meta"):
            return _loader(head).from_config(_config_for(source, head), trust_remote_code=source.trust_remote_code)
    except ValueError as error:
        raise UserError(f"The model {source.location} cannot be built: {error}") from error


def _loader(head: ModelHead) -> Any:
    return AutoModelForCausalLM if head == "language" else AutoModelForSequenceClassification


def _config_for(source: ModelSource, head: ModelHead) -> PreTrainedConfig:
    config = load_config(source)
    if head == "new_score":
        if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and not getattr(config, "auto_map", None):
            raise UserError(
                f"Transformers has no head for scores on {config.model_type} models, so {source.location} cannot "
                "start a reward model. Name a model of another architecture."
            )
        config.num_labels = 1
    elif head == "score" and config.num_labels != 1:
        raise UserError(f"{source.location} is not a reward model: it does not give one score for a conversation.")
    return config


def fit_to_tokenizer(model: PreTrainedModel, encoder: Encoder) -> None:
    """Give the model the encoder's tokens: room for new ones, the pad token and the stop tokens."""
    if encoder.added_token_ids:
        grow_vocabulary(model, len(encoder.tokenizer))
    model.config.get_text_config().pad_token_id = encoder.pad_id
    if model.can_generate():
        model.generation_config.pad_token_id = encoder.pad_id
        model.generation_config.eos_token_id = list(encoder.stop_ids)


def grow_vocabulary(model: PreTrainedModel, size: int) -> None:
    """Resize the embeddings to `size` tokens, if they hold fewer."""
    if size > model.get_input_embeddings().weight.shape[0]:
        # The new embeddings are drawn at random. A fixed seed makes them the same in every stage.
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model.resize_token_embeddings(size)


def context_length(config: PreTrainedConfig) -> int | None:
    """Return the most tokens that the model takes, or None if it has no limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)
