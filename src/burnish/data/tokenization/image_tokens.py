"""Turn images into tokens and pixels, with a model's own processor."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from burnish.data.image_files import read_image, upright_size
from burnish.data.images import ImageStore, image_name, image_token
from burnish.data.tokenization.template import Unencodable
from burnish.errors import SettingError, UserError, suggest

# The name of a made-up image, on which the engine is tried.
PROBE_IMAGE = image_name(b"")
_PROBE_SIZE = (96, 64)
_PROCESSOR, _IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"
_REMEMBERED = 100_000


class ImageLayout(NamedTuple):
    """What a processor makes of any image of one size, apart from its pixels."""

    text: str  # which replaces the template's placeholder
    token_ids: list[int]  # of that text
    places: int  # how many of them the image's features replace
    type_keys: tuple[str, ...]  # the model's inputs that have a 1 for each of those, and else a 0
    grids: dict[str, Any]  # its other inputs that describe the image, such as `image_grid_thw`


class ImageTokenizer:
    """A model's processor, with the recipe's `image_processor` settings, and the store that has the job's images."""

    def __init__(
        self, model: str | Path, loading: Mapping[str, Any], settings: Mapping[str, Any], store: ImageStore
    ) -> None:
        """`loading` are the arguments for `from_pretrained`. The processor is loaded when it is first used."""
        self.store = store
        self._model = model
        self._loading = loading
        self._settings = settings
        self._by_name: dict[str, ImageLayout] = {}
        self._by_size: dict[tuple[int, int], ImageLayout] = {}

    def __deepcopy__(self, _: Any) -> "ImageTokenizer":
        """Return itself, so that a copy of a model shares it."""
        return self

    @cached_property
    def processor(self) -> Any:
        """The model's processor."""
        try:
            processor = _processor_class(self._model, self._loading).from_pretrained(
                self._model, **self._loading, **self._settings
            )
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise UserError(f"The processor of {self._model} cannot be loaded. Transformers says: {error}") from error
        if not (hasattr(processor, "image_processor") and getattr(processor, "image_token", None)):
            raise UserError(f"The processor of {self._model} has no token for images, so burnish cannot use it.")
        known = {*processor.to_dict(), *processor.image_processor.valid_kwargs.__annotations__}
        for name in sorted(self._settings.keys() - known):
            raise SettingError(("image_processor", name), f"is no setting of the processor.{suggest(name, known)}")
        return processor

    @property
    def placeholder_id(self) -> int:
        """The token whose embedding the model replaces by a part of an image."""
        return self.processor.image_token_ids[0]

    def expanded(self, text: str, names: Sequence[str]) -> str:
        """Return rendered text with the template's placeholder for each image replaced, as the processor would."""
        first, *rest = text.split(self.processor.image_token)
        if len(rest) != len(names):
            raise Unencodable(f"the chat template writes {len(rest)} placeholders for its {len(names)} images")
        return first + "".join(self.layout(name).text + after for name, after in zip(names, rest, strict=True))

    def identified(self, token_ids: list[int], names: Sequence[str]) -> list[int]:
        """Return the tokens of `expanded` text, with each placeholder replaced by its image's own token."""
        own = [token for name in names for token in [image_token(name)] * self.layout(name).places]
        placeholder = self.placeholder_id
        if token_ids.count(placeholder) != len(own):
            raise Unencodable("its text holds the model's token for images")
        replacements = iter(own)
        return [next(replacements) if token == placeholder else token for token in token_ids]

    def layout(self, name: str) -> ImageLayout:
        """Return an image's layout. The processor runs only once for each size."""
        if name not in self._by_name:
            if len(self._by_name) > _REMEMBERED:
                self._by_name.clear()
            size = _PROBE_SIZE if name == PROBE_IMAGE else upright_size(self.store.path(name))
            if size not in self._by_size:
                self._by_size[size] = self._layout_of(size)
            self._by_name[name] = self._by_size[size]
        return self._by_name[name]

    def pixels(self, name: str) -> dict[str, Any]:
        """Return the tensors that the vision tower takes for an image."""
        if name == PROBE_IMAGE:
            image = Image.radial_gradient("L").resize(_PROBE_SIZE).convert("RGB")
        else:
            image = read_image(self.store.path(name))
        return {key: value for key, value in self._process(image).items() if key.startswith("pixel_")}

    def _layout_of(self, size: tuple[int, int]) -> ImageLayout:
        try:
            inputs = self._process(Image.new("RGB", size, "grey"))
        except (ValueError, TypeError, LookupError) as error:
            raise Unencodable(f"the processor refuses an image of {size[0]} by {size[1]} pixels: {error}") from error
        token_ids = inputs.pop("input_ids")
        is_placeholder = token_ids == self.placeholder_id
        text = inputs.pop("text_replacement_offsets")[0][0]["replacement"]
        type_keys = tuple(key for key in inputs if key.endswith("token_type_ids"))
        if not all(inputs[key].equal(is_placeholder.long()) for key in type_keys):
            raise UserError(f"The processor of {self._model} gives its tokens types that burnish cannot reproduce.")
        grids = {key: value for key, value in inputs.items() if key.startswith("image_")}
        return ImageLayout(text, token_ids[0].tolist(), int(is_placeholder.sum()), type_keys, grids)

    def _process(self, image: Image.Image) -> dict[str, Any]:
        options = {"add_special_tokens": False, "return_text_replacement_offsets": True, "return_tensors": "pt"}
        return dict(self.processor(images=[[image]], text=[self.processor.image_token], **options))


def _processor_class(model: str | Path, loading: Mapping[str, Any]) -> Any:
    """Return the model's processor class without its parts for video and audio, which need further libraries."""
    from transformers import PROCESSOR_MAPPING, AutoConfig, AutoProcessor

    config = type(AutoConfig.from_pretrained(model, **loading))
    if config not in PROCESSOR_MAPPING:
        return AutoProcessor
    whole = PROCESSOR_MAPPING[config]
    kept = [part for part in whole.get_attributes() if part in ("image_processor", "tokenizer")]
    if kept != whole.get_attributes()[: len(kept)]:  # the parts are passed by position
        return whole
    return type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: kept)})


def with_settings(files: Mapping[str, str], settings: Mapping[str, Any]) -> dict[str, str]:
    """Return a model's processor configs with the recipe's `image_processor` settings written into them."""
    configs = {name: json.loads(files[name]) for name in (_PROCESSOR, _IMAGE_PROCESSOR) if name in files}
    if not (settings and configs):
        return dict(files)
    processor = configs.get(_PROCESSOR, {})
    image_processor = processor.get("image_processor") or configs.get(_IMAGE_PROCESSOR, {})
    for name, value in settings.items():
        if name in processor:
            processor[name] = value
        if name in image_processor or name not in processor:
            image_processor[name] = value
    return {**files, **{name: json.dumps(config, indent=2) for name, config in configs.items()}}
