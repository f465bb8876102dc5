"""Load a model, and refuse one whose weights are not all there."""

from typing import Any, Literal

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification

from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import UserError
from burnish.models.hardware import limit_threads
from burnish.models.onednn import set_up_onednn
from burnish.models.placement import backbone_of, is_multimodal
from burnish.models.rounding import round_on_load
from burnish.models.source import ModelSource
from burnish.models.vision import accept_images
from burnish.models.weight_files import stored_dtype

# "new_score" is a reward model about to be trained, whose head may be missing. "classifier" has any labels.
# "text" is a language model without the other parts of a multimodal one.
ModelHead = Literal["language", "text", "score", "new_score", "classifier"]
# The quantised formats that Transformers can turn back into plain weights as it loads them.
_DEQUANTISED = ("mxfp4", "fp8")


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
    return Encoder.load(source.location, chat, images=source.images, **source.options)


def load_model(
    source: ModelSource, head: ModelHead, dtype: torch.dtype | Literal["auto"], device: torch.device
) -> PreTrainedModel:
    """Load a model in `dtype`, where "auto" is that of its files. A narrower type is reached by stochastic rounding."""
    # cuDNN's attention builds a plan for each new shape, and our batches hardly ever repeat one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    set_up_onednn()
    limit_threads()
    quantisation = _quantisation(_config_for(source, head))
    if quantisation not in (None, *_DEQUANTISED):
        return _load(source, head, dtype)[0].to(device)
    stored = stored_dtype(source)
    model, new_head = _load(source, head, stored if dtype == "auto" else dtype)
    if quantisation and dtype == torch.float32:
        # Saving starts from weights that are dequantised in the files' type, so training must start from the same.
        for weight in (weight for weight in model.parameters() if weight.dim() > 1):
            weight.data = weight.data.to(stored).float()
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
    if source.gguf:
        raise UserError(
            f"{source.path or source.location} is a GGUF model, which can only answer prompts. Name its original here."
        )
    config = _config_for(source, head)
    is_dequantised = _quantisation(config) in _DEQUANTISED
    if is_dequantised:
        config.quantization_config = {**config.quantization_config, "dequantize": True}
    try:
        model, loading_info = _loader(head, config).from_pretrained(
            source.location,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            # Transformers would fetch compiled kernels from the Hub, which no recipe pins or agrees to run.
            use_kernels=False,
            output_loading_info=True,
            **source.options,
        )
    except (OSError, ValueError) as error:
        raise UserError(f"The model {source.location} cannot be loaded: {error}") from error
    if is_dequantised:
        _forget_quantisation(model)
    if is_multimodal(model.config):
        _freeze_other_modalities(model)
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
    config = _config_for(source, head)
    try:
        with torch.device("meta"):
            return _loader(head, config).from_config(config, trust_remote_code=source.trust_remote_code)
    except ValueError as error:
        raise UserError(f"The model {source.location} cannot be built: {error}") from error


def require_trainable(source: ModelSource) -> None:
    """Refuse a model that is quantised in a format that cannot be turned back into plain weights."""
    method = _quantisation(load_config(source))
    if method not in (None, *_DEQUANTISED):
        raise UserError(
            f"The model {source.location} is quantised with {method}, and what training learns cannot be merged into "
            "such weights. Name its full-precision original, or a copy in FP8 or MXFP4."
        )


def _quantisation(config: PreTrainedConfig) -> str | None:
    settings = getattr(config, "quantization_config", None)
    return str(settings.get("quant_method", "bitsandbytes")) if settings else None


def _forget_quantisation(model: PreTrainedModel) -> None:
    """Make a dequantised model a plain one, which trainers accept and which is saved as it is."""
    vars(model.config).pop("quantization_config", None)
    for name in ("hf_quantizer", "is_quantized", "quantization_method"):
        vars(model).pop(name, None)


def _freeze_other_modalities(model: PreTrainedModel) -> None:
    """Leave only the text model and its head to be trained. A stage may then unfreeze the vision tower."""
    heads = [module for module in model.children() if isinstance(module, torch.nn.Linear)]
    model.requires_grad_(False)
    for module in filter(None, (backbone_of(model), model.get_output_embeddings(), *heads)):
        module.requires_grad_(True)


def _loader(head: ModelHead, config: PreTrainedConfig) -> Any:
    """Return the class that loads the model. A multimodal one stays whole, so that it is saved as what it was."""
    if head not in ("language", "text"):
        return _scorer_class(config) if _lacks_scorer(config) else AutoModelForSequenceClassification
    says_text_only = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    is_whole = head == "language" and not says_text_only and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if is_whole else AutoModelForCausalLM


def _lacks_scorer(config: PreTrainedConfig) -> bool:
    """Return whether this is a vision-language model to which Transformers' generic head for scores can be added."""
    kind = type(config)
    if kind in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    return kind in MODEL_MAPPING and MODEL_MAPPING[kind] is not MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]


def _scorer_class(config: PreTrainedConfig) -> Any:
    """Return the class that Transformers would have for this architecture with a head for scores."""
    inner = MODEL_MAPPING[type(config)]
    family = next(base for base in inner.__mro__ if base.__name__.endswith("PreTrainedModel"))
    name = family.__name__.replace("PreTrainedModel", "ForSequenceClassification")
    members = {"__module__": family.__module__, "from_config": classmethod(lambda cls, config, **_: cls(config))}
    return type(name, (GenericForSequenceClassification, family), members)


def _config_for(source: ModelSource, head: ModelHead) -> PreTrainedConfig:
    config = load_config(source)
    if head == "new_score":
        has_head = type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or getattr(config, "auto_map", None)
        if not (has_head or _lacks_scorer(config)):
            raise UserError(
                f"Transformers has no head for scores on {config.model_type} models, so {source.location} cannot "
                "start a reward model. Name a model of another architecture."
            )
        config.num_labels = 1
    elif head == "score" and config.num_labels != 1:
        raise UserError(f"{source.location} is not a reward model: it does not give one score for a conversation.")
    return config


def fit_to_tokenizer(model: PreTrainedModel, encoder: Encoder) -> None:
    """Give the model the encoder's tokens: room for new ones, the pad token, the stop tokens and image tokens."""
    if encoder.images:
        accept_images(model, encoder.images)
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
