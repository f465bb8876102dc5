"""Let a vision-language model take image tokens, and encode each distinct image only once.

`data/images.py` says what image tokens are. A hook on the model replaces them by its own placeholders, and passes it
the images' features. So no trainer, collator or sampler has to carry pixels.
"""

import hashlib
import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import safetensors.torch
import torch
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from burnish.data.images import FIRST_IMAGE_TOKEN, name_of_token
from burnish.data.tokenization.image_tokens import ImageTokenizer
from burnish.errors import BurnishError, UserError
from burnish.models.outputs import evaluating
from burnish.models.placement import backbone_of
from burnish.system.memo import bounded_cache
from burnish.system.storage import digest

_ATTRIBUTE = "burnish_images"
_USUAL_OUTPUTS = {"last_hidden_state", "pooler_output", "hidden_states", "attentions"}


class Features(NamedTuple):
    """What the vision tower and its projector make of one image."""

    pieces: list[torch.Tensor]  # together, a row for each of the image's tokens
    is_list: bool  # whether the model wants the pieces of a batch as a list, or as one tensor
    is_complete: bool  # false if the tower also feeds the text model's inner layers, as Qwen3-VL's does

    def rows(self) -> torch.Tensor:
        """Return the features as [tokens, width]."""
        return torch.cat([piece.flatten(0, -2) for piece in self.pieces])

    def to_bytes(self) -> bytes:
        """Return the features as a safetensors file."""
        tensors = {str(index): piece.cpu().clone().contiguous() for index, piece in enumerate(self.pieces)}
        return safetensors.torch.save(tensors | {"flags": torch.tensor([self.is_list, self.is_complete])})

    @classmethod
    def from_bytes(cls, content: bytes, device: torch.device) -> "Features":
        """Undo `to_bytes`."""
        tensors = safetensors.torch.load(content)
        flags = tensors.pop("flags").tolist()
        return cls([tensors[str(index)].to(device) for index in range(len(tensors))], *flags)


class ImageInputs:
    """Supplies one model with the images that its tokens name. A deep copy of the model gets a copy of its own."""

    def __init__(self, model: PreTrainedModel, images: ImageTokenizer) -> None:
        self.model = model
        self.images = images
        self.inner = model.base_model  # the tower, its projector and the text model, without a head
        if self.inner is model or not hasattr(self.inner, "get_image_features"):
            raise UserError(f"The data has images, and burnish cannot give any to a {type(model).__name__}.")
        self.is_trained = False
        self.is_on_engine = False  # which embeds the images itself
        self.inner.register_forward_pre_hook(self._before_forward, with_kwargs=True)

    def train_tower(self) -> None:
        """Make the vision tower and its projector trainable. Their features are then no longer cached."""
        self.is_trained = True
        for weight in self._tower_weights().values():
            weight.requires_grad_(True)

    def model_inputs(self, input_ids: torch.Tensor) -> dict[str, Any]:
        """Return the model's own inputs for a batch that may have image tokens."""
        is_image = input_ids >= FIRST_IMAGE_TOKEN
        if not is_image.any():
            return {"input_ids": input_ids}
        names, features = self._images_in(input_ids)
        layouts = [self.images.layout(name) for name in names]
        placeholder = self.images.placeholder_id
        # A placeholder that the model has sampled stands for no image, and would put all later ones out of place.
        inputs: dict[str, Any] = {
            "input_ids": input_ids.masked_fill(input_ids == placeholder, 0).masked_fill(is_image, placeholder)
        }
        inputs |= dict.fromkeys(layouts[0].type_keys, is_image.long())
        tensors = [layout.grids for layout in layouts]
        if features[0].is_complete and "mm_encoder_outputs" in _parameters(self.inner, "forward"):
            pieces: Any = [piece for one in features for piece in one.pieces]
            joined = pieces if features[0].is_list else torch.cat(pieces)
            inputs["mm_encoder_outputs"] = {"image": BaseModelOutputWithPooling(pooler_output=joined)}
        else:
            tensors = [grids | self.images.pixels(name) for grids, name in zip(tensors, names, strict=True)]
        return inputs | self._taken_by("forward", {key: torch.cat([one[key] for one in tensors]) for key in tensors[0]})

    def embeddings(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Return what the text model is given for a batch that has image tokens."""
        is_image = input_ids >= FIRST_IMAGE_TOKEN
        text = self.model.get_input_embeddings()(input_ids.masked_fill(is_image, 0))
        rows = torch.cat([features.rows() for features in self._images_in(input_ids)[1]])
        return text.masked_scatter(is_image[..., None], rows.to(text.dtype))

    def features(self, name: str) -> Features:
        """Return an image's features. Those of a frozen tower come from the cache, if any stage has put them there."""
        device, dtype = self._precision()
        # A LoRA pattern may reach the tower too.
        self.is_trained = self.is_trained or any(weight.requires_grad for weight in self._tower_weights().values())
        if self.is_trained or self._cache is None:
            return self._encode(name)
        key = digest(self._tower_digest, device.type, str(dtype), name)
        if (content := self._cache.get(key, retry=True)) is None:
            with torch.no_grad(), evaluating(self.inner):
                content = self._encode(name).to_bytes()
            self._cache.set(key, content, retry=True)
        return Features.from_bytes(content, device)

    def _before_forward(self, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        input_ids = args[0] if args else kwargs.get("input_ids")
        if input_ids is None:
            return None
        if self.is_on_engine:
            inputs = {"input_ids": input_ids.masked_fill(input_ids >= FIRST_IMAGE_TOKEN, 0)}
        else:
            inputs = self.model_inputs(input_ids)
        return ((inputs.pop("input_ids"), *args[1:]) if args else ()), kwargs | inputs

    def _images_in(self, input_ids: torch.Tensor) -> tuple[list[str], list[Features]]:
        """Return the name and the features of each image in a batch, row after row, with any repeats."""
        tokens = iter(input_ids[input_ids >= FIRST_IMAGE_TOKEN].tolist())
        names = []
        for token in tokens:
            names.append(name_of_token(token))
            others = self.images.layout(names[-1]).places - 1
            if list(islice(tokens, others)) != [token] * others:
                raise BurnishError("A sequence holds only a part of an image's tokens.")
        features = {name: self.features(name) for name in dict.fromkeys(names)}
        return names, [features[name] for name in names]

    def _encode(self, name: str) -> Features:
        """Run the tower on one image. Alone, its features do not depend on which other images are in a batch."""
        layout = self.images.layout(name)
        inputs = self._taken_by("get_image_features", layout.grids | self.images.pixels(name))
        device, dtype = self._precision()
        with torch.autocast(device.type, dtype) if dtype.itemsize == 2 else nullcontext():
            output = self.inner.get_image_features(**inputs, return_dict=True)
        is_list = not torch.is_tensor(output.pooler_output)
        pieces = list(output.pooler_output) if is_list else [output.pooler_output]
        features = Features(pieces, is_list, set(output.keys()) <= _USUAL_OUTPUTS)
        if len(features.rows()) != layout.places:
            raise UserError(
                f"The model's processor writes {layout.places} tokens for an image of which its vision tower makes "
                f"{len(features.rows())}. Make the `image_processor` settings agree with each other."
            )
        return features

    def _taken_by(self, method: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return those of the processor's tensors that a method of the model takes, on its device."""
        taken, (device, _) = _parameters(self.inner, method), self._precision()
        return {key: value.to(device) for key, value in tensors.items() if key in taken}

    def _precision(self) -> tuple[torch.device, torch.dtype]:
        """Return where the tower computes, and in which type."""
        weight = next(iter(self._tower_weights().values()))
        is_cast = torch.is_autocast_enabled(weight.device.type)
        return weight.device, torch.get_autocast_dtype(weight.device.type) if is_cast else weight.dtype

    def _tower_weights(self) -> dict[str, torch.nn.Parameter]:
        text_model = backbone_of(self.model)
        parts = [(name, part) for name, part in self.inner.named_children() if part is not text_model]
        weights = {key: weight for name, part in parts for key, weight in part.named_parameters(name)}
        return weights | dict(self.inner.named_parameters(recurse=False))

    @cached_property
    def _tower_digest(self) -> str:
        """A hash of all that decides an image's features. Models that differ only in their text model share it."""
        weights = hashlib.sha256()
        for weight in self._tower_weights().values():
            weights.update(weight.detach().float().cpu().contiguous().numpy().data)
        config = {name: value for name, value in self.model.config.to_dict().items() if name.startswith("vision_")}
        # These record how the model was saved and loaded.
        config["vision_config"] = {
            name: value
            for name, value in config.get("vision_config", {}).items()
            if name not in ("dtype", "_name_or_path", "transformers_version")
        }
        processor = self.images.processor.image_processor
        return digest(weights.hexdigest(), config, type(processor).__name__, processor.to_json_string())

    @cached_property
    def _cache(self) -> Any:
        store = self.images.store
        return bounded_cache(store.cache, store.cache_bytes) if store.cache and store.cache_bytes else None


def accept_images(model: PreTrainedModel, images: ImageTokenizer) -> None:
    """Make the model take image tokens, unless it does already."""
    if _ATTRIBUTE not in vars(model):
        vars(model)[_ATTRIBUTE] = ImageInputs(model, images)


def image_inputs_of(model: PreTrainedModel) -> ImageInputs | None:
    """Return what supplies the model with images, or None if its job has none."""
    return vars(model).get(_ATTRIBUTE)


def _parameters(module: torch.nn.Module, method: str) -> Mapping[str, Any]:
    return inspect.signature(getattr(type(module), method)).parameters
