"""MLflow's `python_function` flavour of a released model, which decodes as the gate measured it.

A copy of this file is saved with each version. It must import nothing from burnish but `image_files` and
`row_template`, which are saved beside it, so that the model loads wherever its requirements are installed.
"""

import re
import time
import uuid
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
    pipeline,
)

from burnish.data.image_files import BadImage, data_url_content, read_image
from burnish.data.row_template import columns_read, fill

_BATCH_SIZE = 16
# Goes into a control token that a user has typed, to split it in two. No UTF-8 text holds this lone surrogate.
_BREAK = "\udb7e"
_IGNORED = ("model", "stream", "custom_inputs")  # fields of a chat request that do not bear on the completion
_UNSET = {"frequency_penalty": 0, "presence_penalty": 0, "logprobs": False}  # as clients send them by default


class _Prompt(NamedTuple):
    """A prompt's tokens, and what else the processor gives the model if the prompt has images."""

    token_ids: list[int]
    image_inputs: Mapping[str, torch.Tensor] = {}


class ReleasedModel:
    """A model that completes plain prompts and OpenAI-style chat requests.

    `config` has the gate's settings under "decoding", and the chat template's "stop_ids", "opening" and "ending". A
    model with a constraint also has the tokens of its "choices", or a "grammar" for llguidance.
    """

    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        self.config = config
        self._folder = folder
        self._has_own_code = has_own_code = any(folder.glob("*.py"))
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=has_own_code)
        has_gpu = torch.cuda.is_available()
        architecture = AutoConfig.from_pretrained(folder, trust_remote_code=has_own_code)
        is_multimodal = type(architecture) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        self._takes_images = is_multimodal and any(folder.glob("*processor_config.json"))
        self.model = (AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM).from_pretrained(
            folder,
            dtype="auto" if has_gpu else torch.float32,
            device_map="auto" if has_gpu else None,
            trust_remote_code=has_own_code,
        )
        # The model's own config may turn sampling or a repetition penalty on, which the gate did not use.
        self.model.generation_config = GenerationConfig(
            eos_token_id=config["stop_ids"], pad_token_id=config["stop_ids"][0]
        )
        # If the training prompts were made from columns by a template, so are those of `predict`.
        template = folder / "prompt_template.jinja"
        self._template = template.read_bytes().decode() if template.is_file() else None
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._control_starts = re.compile(f"(?={'|'.join(map(re.escape, special)) or '(?!)'}).", re.DOTALL)

    def predict(self, data: Any, params: Mapping[str, Any] | None = None) -> list[Any]:
        """Return a text for each plain prompt, or a chat completion for each request with `messages`.

        A table may have a column `image`, of bytes or data URLs. `params`, and then a request's own fields, override
        the gate's settings.
        """
        settings = {**self.config["decoding"], **(params or {})}
        data, images = _as_table(data), None
        if isinstance(data, pd.DataFrame) and "image" in data and self._takes_images:
            data, images = data.drop(columns="image"), data["image"].tolist()
        inputs = _as_list(data) if self._template is None else self._filled(data)
        if images is None:
            return self._predict(inputs, settings)
        prompts = [self._encode([_with_image(text, image)]) for text, image in zip(inputs, images, strict=True)]
        return [text for text, _, _ in self._complete(prompts, settings)]

    def _predict(self, inputs: list[Any], settings: Mapping[str, Any]) -> list[Any]:
        if all(isinstance(text, str) for text in inputs):
            prompts = [self._encode([{"role": "user", "content": text}]) for text in inputs]
            return [text for text, _, _ in self._complete(prompts, settings)]
        for number, item in enumerate(inputs, 1):
            if not (isinstance(item, str) or (isinstance(item, Mapping) and "messages" in item)):
                raise ValueError(
                    f"Input {number} is {item!r:.80}, which is neither text nor a request with `messages`."
                )
        return [
            self._predict([item], settings)[0] if isinstance(item, str) else self._chat(item, settings)
            for item in inputs
        ]

    def get_raw_model(self) -> Any:
        """Return the model as a Transformers pipeline, as MLflow's own wrapper does."""
        return pipeline("text-generation", model=self.model, tokenizer=self.tokenizer)

    def _filled(self, data: Any) -> list[Any]:
        """Return the inputs, with each text or row of columns put into the template of the training prompts."""
        assert self._template is not None
        names = columns_read(self._template)
        data = _as_table(data)
        # `convert_dtypes` keeps a column of whole numbers whole when it has a gap.
        items = data.convert_dtypes().to_dict("records") if isinstance(data, pd.DataFrame) else _as_list(data)
        filled: list[Any] = []
        for number, item in enumerate(items, 1):
            if isinstance(item, Mapping) and "messages" in item:
                filled.append(item)
                continue
            row = _without_gaps(item if isinstance(item, Mapping) else {names[0]: item})
            if len(row) == len(names) == 1 and isinstance(text := next(iter(row.values())), str):
                row = {names[0]: text}  # one column of text needs no name
            try:
                filled.append(fill(self._template, row))
            except ValueError as error:
                raise ValueError(
                    f"The model's prompt is made of {', '.join(names)}. In input {number}, {error}."
                ) from None
        return filled

    def _chat(self, request: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
        given = _without_gaps(request)
        known = {*defaults, "messages", "tools", "n", "stop", *_IGNORED}
        if unknown := [name for name, value in given.items() if name not in known and _UNSET.get(name) != value]:
            raise ValueError(f"{', '.join(unknown)} is not supported. A request may have {', '.join(sorted(known))}.")
        tools = list(given["tools"]) if "tools" in given else None
        prompt = self._encode(list(map(_with_text, given["messages"])), tools)
        completions = self._complete([prompt] * int(given.get("n", 1)), {**defaults, **given})
        tokens, read = sum(length for _, length, _ in completions), len(prompt.token_ids)
        return {
            "id": str(uuid.uuid4()),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": given.get("model", ""),
            "usage": {"prompt_tokens": read, "completion_tokens": tokens, "total_tokens": read + tokens},
            "choices": [
                {"index": index, "finish_reason": reason, "message": {"role": "assistant", "content": text}}
                for index, (text, _, reason) in enumerate(completions)
            ],
        }

    def _encode(self, messages: Sequence[Mapping[str, Any]], tools: Any = None) -> _Prompt:
        """Return a prompt's tokens. A control token in a message stays plain text, as it did in training."""
        marked = [{**one, "content": self._marked(one["content"])} if "content" in one else one for one in messages]
        text = self.tokenizer.apply_chat_template(marked, tools=tools, add_generation_prompt=True, tokenize=False)
        parts = [
            part for message in messages if isinstance(message.get("content"), list) for part in message["content"]
        ]
        images = [part["image"] for part in parts if "image" in part]
        return self._with_images(text, images) if images else _Prompt(self._token_ids(text))

    def _marked(self, content: Any) -> Any:
        if isinstance(content, list):
            return [part | {"text": self._marked(part["text"])} if "text" in part else part for part in content]
        return self._control_starts.sub(rf"\g<0>{_BREAK}", content) if isinstance(content, str) else content

    def _token_ids(self, text: str) -> list[int]:
        return [
            token for piece in text.split(_BREAK) for token in self.tokenizer.encode(piece, add_special_tokens=False)
        ]

    @cached_property
    def _processor(self) -> Any:
        if not self._takes_images:
            raise ValueError("A message has an image, and the model reads only text.")
        return AutoProcessor.from_pretrained(self._folder, trust_remote_code=self._has_own_code)

    def _with_images(self, text: str, images: list[Any]) -> _Prompt:
        """Have the processor expand each placeholder. It does not get the text, whose marks it could not read."""
        placeholder, options = self._processor.image_token, {"return_text_replacement_offsets": True}
        inputs = self._processor(images=[images], text=[placeholder * len(images)], return_tensors="pt", **options)
        first, *rest = text.split(placeholder)
        places = zip(inputs.pop("text_replacement_offsets")[0], rest, strict=True)
        token_ids = self._token_ids(first + "".join(place["replacement"] + after for place, after in places))
        del inputs["input_ids"], inputs["attention_mask"]
        is_image = torch.tensor([token_ids]) == self._processor.image_token_ids[0]
        inputs.update({name: is_image.long() for name in inputs if name.endswith("token_type_ids")})
        return _Prompt(token_ids, dict(inputs.to(self.model.dtype).to(self.model.device)))

    def _complete(self, prompts: list[_Prompt], settings: Mapping[str, Any]) -> list[tuple[str, int, str]]:
        """Return each prompt's completion, its number of tokens, and why it ended: "stop" or "length"."""
        options = {"max_new_tokens": int(settings["max_tokens"]), "repetition_penalty": settings["repetition_penalty"]}
        if settings["temperature"]:
            options |= {name: float(settings[name]) for name in ("temperature", "top_p", "min_p")}
            options |= {"do_sample": True, "top_k": int(settings["top_k"])}
        stop = settings.get("stop", ())
        stop_texts = [stop] if isinstance(stop, str) else list(stop)
        if "choices" in self.config:
            return [self._decode(self._choose(prompt, settings["temperature"]), stop_texts) for prompt in prompts]
        # The penalty would count the padding as tokens that have appeared.
        is_batched = settings["repetition_penalty"] == 1 and not any(prompt.image_inputs for prompt in prompts)
        size = _BATCH_SIZE if is_batched else 1
        completions = []
        for start in range(0, len(prompts), size):
            completions += [
                self._decode(ids, stop_texts) for ids in self._generate(prompts[start : start + size], options)
            ]
        return completions

    def _generate(self, batch: list[_Prompt], options: dict[str, Any]) -> list[list[int]]:
        prompts, options = [prompt.token_ids for prompt in batch], options | dict(batch[0].image_inputs)
        width = max(map(len, prompts))
        pad = self.config["stop_ids"][0]
        ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=self.model.device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=ids.device)
        processors = [self._follow_grammar(len(prompts), width)] if "grammar" in self.config else None
        return self.model.generate(ids, attention_mask=mask, logits_processor=processors, **options)[:, width:].tolist()

    @torch.no_grad()
    def _choose(self, whole: _Prompt, temperature: float) -> list[int]:
        """Score every choice after the prompt, and return the tokens of the likeliest or of a sampled one."""
        choices, scores, prompt = self.config["choices"], [], whole.token_ids
        size = 1 if whole.image_inputs else _BATCH_SIZE
        for start in range(0, len(choices), size):
            batch = choices[start : start + size]
            width = max(map(len, batch))
            # Padding on the right changes nothing before it.
            rows = [prompt + choice + choice[-1:] * (width - len(choice)) for choice in batch]
            others = {
                name: torch.nn.functional.pad(value, (0, width)) if name.endswith("token_type_ids") else value
                for name, value in whole.image_inputs.items()
            }
            logits = self.model(torch.tensor(rows, device=self.model.device), **others).logits[:, len(prompt) - 1 :]
            for log_probs, choice in zip(logits.float().log_softmax(dim=2), batch, strict=True):
                scores.append(log_probs[range(len(choice)), choice].sum())
        totals = torch.stack(scores)
        return choices[int((totals / temperature).softmax(dim=0).multinomial(1) if temperature else totals.argmax())]

    @cached_property
    def _matcher(self) -> Any:
        from llguidance import LLMatcher, LLTokenizer

        vocabulary = LLTokenizer(self.tokenizer.backend_tokenizer.to_str(), eos_token=self.config["stop_ids"])
        return LLMatcher(vocabulary, self.config["grammar"], log_level=0)

    def _follow_grammar(self, rows: int, prompt_width: int) -> Any:
        """Return a logits processor that leaves each row only the tokens that the grammar allows next."""
        matchers = [self._matcher.deep_copy() for _ in range(rows)]

        def allowed_only(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            masked = torch.full_like(scores, -torch.inf)
            for row, matcher in enumerate(matchers):
                if ids.shape[1] > prompt_width and not matcher.is_stopped():
                    matcher.consume_token(int(ids[row, -1]))
                allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8).nonzero()[:, 0]
                masked[row, allowed] = scores[row, allowed]
            return masked

        return allowed_only

    def _decode(self, ids: list[int], stop_texts: list[str]) -> tuple[str, int, str]:
        end = next((index for index, token in enumerate(ids) if token in self.config["stop_ids"]), len(ids))
        text = self.tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        text = text.removeprefix(self.config["opening"]).removesuffix(self.config["ending"])
        cut = min((text.index(stop) for stop in stop_texts if stop in text), default=None)
        has_stopped = end < len(ids) or cut is not None
        return text[:cut], min(end + 1, len(ids)), "stop" if has_stopped else "length"


def _without_gaps(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the fields that have a value. In a DataFrame, one that only other rows have is NaN."""
    values = {str(name): value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}
    return {name: value for name, value in values.items() if isinstance(value, list | dict) or not pd.isna(value)}


def _with_text(message: Any) -> dict[str, Any]:
    """Return a message whose content is one text or, if it has images, a list of parts with those decoded."""
    if not isinstance(message, Mapping) or "role" not in message:
        raise ValueError(f"`messages` holds {message!r:.80}, which is not a message with a `role`.")
    content = message.get("content")
    if content is None or isinstance(content, str):
        return dict(message)
    parts = []
    for part in content:
        match part:
            case {"text": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"image_url": {"url": image}} | {"image_url": image} | {"image": image}:
                parts.append({"type": "image", "image": _decoded(image)})
            case _:
                raise ValueError(f"A message has the part {part!r:.80}, which is neither text nor an image.")
    if all("text" in part for part in parts):
        return {**message, "content": "".join(part["text"] for part in parts)}
    return {**message, "content": parts}


def _with_image(text: Any, image: Any) -> dict[str, Any]:
    """Return the user's message for a row of a table, with its image first or where its text has `<image>`."""
    if not isinstance(text, str):
        raise ValueError("A column `image` goes with plain prompts. In `messages`, give an image as a part.")
    if pd.isna(image):
        return {"role": "user", "content": text}
    before, _, after = text.partition("<image>") if "<image>" in text else ("", "", text)
    parts = [{"text": before}, {"image": image}, {"text": after}]
    return _with_text({"role": "user", "content": [part for part in parts if part != {"text": ""}]})


def _decoded(image: Any) -> Any:
    """Decode an image's bytes or its data URL. A path or an address would let a client read what the server can."""
    if not (isinstance(image, bytes) or (isinstance(image, str) and image.startswith("data:"))):
        raise ValueError(f"The image {image!r:.80} is neither bytes nor a data URL.")
    try:
        return read_image(image if isinstance(image, bytes) else data_url_content(image))
    except BadImage as error:
        raise ValueError(f"An image {error}.") from None


def _as_table(data: Any) -> Any:
    """Return a mapping of columns as a DataFrame, and any other input as it is."""
    if isinstance(data, Mapping) and "messages" not in data:
        return pd.DataFrame(
            {name: value if pd.api.types.is_list_like(value) else [value] for name, value in data.items()}
        )
    return data


def _as_list(data: Any) -> list[Any]:
    """Return the prompts or the chat requests in any form of input."""
    data = _as_table(data)
    if isinstance(data, pd.DataFrame):
        if "messages" in data:
            return data.to_dict("records")
        if "prompt" not in data and len(data.columns) != 1:
            raise ValueError(f"Pass one column, or name one `prompt` or `messages`. The input has {list(data)}.")
        if settings := data.columns.intersection(["max_tokens", "temperature", "top_p", "top_k"]).tolist():
            raise ValueError(f"Pass {', '.join(settings)} in `params`, or in a request with `messages`.")
        return data["prompt" if "prompt" in data else data.columns[0]].tolist()
    if isinstance(data, str | Mapping):
        return [data]
    items = data.tolist() if hasattr(data, "tolist") else list(data)
    is_conversation = items and all(isinstance(item, Mapping) and "role" in item for item in items)
    return [{"messages": items}] if is_conversation else items


def _load_pyfunc(path: str, model_config: Mapping[str, Any]) -> ReleasedModel:
    """Load the model. MLflow calls this function by its name."""
    return ReleasedModel(Path(path) / "model", model_config)
