"""Turn records into token ids and labels. Training, sampling, scoring and evaluation all go through `Encoder`."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from burnish.data.images import ImageStore, is_image_token
from burnish.data.records import (
    IMAGES,
    PROMPT_TEMPLATE,
    TEMPLATE_ARGS,
    UNFINISHED,
    UNTRAINED,
    Message,
    Record,
    Shape,
    is_supervised_turn,
    parts_of,
    shape_of,
)
from burnish.data.tokenization.chat import SET_FOR_EACH_CONVERSATION, ChatFormat, Supervise, split_defaults
from burnish.data.tokenization.image_tokens import ImageTokenizer, with_settings
from burnish.data.tokenization.partial_masks import masked
from burnish.data.tokenization.reasoning import split_reasoning
from burnish.data.tokenization.renderer import Renderer
from burnish.data.tokenization.template import ChatTemplate, Tools, Unencodable
from burnish.data.tokenization.template_probes import TurnMarkers, find_turn_markers, sample_renderings, tag
from burnish.data.tokenization.text_tokenizer import TextTokenizer, any_of
from burnish.data.tokenization.tokenizer import (
    configured_stop_ids,
    install_format,
    leading_ids,
    load_tokenizer,
    processor_files,
    saved_prompt_template,
    template_of,
)
from burnish.errors import UserError

__all__ = ["Encoder"]

# The label of a token that the loss skips.
IGNORED = -100
# Raise this when a change of code alters tokens or masks: it is part of every cache key.
_REVISION = 2
_RENDERERS_KEPT = 100


class TokenSequence(NamedTuple):
    """Token ids with a label for each: the same id where it is supervised, and `IGNORED` elsewhere."""

    input_ids: list[int]
    labels: list[int]

    def has_targets(self) -> bool:
        """Return whether any token is supervised. The first does not count, since nothing predicts it."""
        return max(self.labels[1:], default=IGNORED) != IGNORED

    def cut(self, length: int) -> "TokenSequence":
        """Return at most the first `length` tokens. If the same image has tokens on both sides, stop before it."""
        left_out = set(filter(is_image_token, self.input_ids[length:]))
        while cut_images := left_out.intersection(self.input_ids[:length]):
            length = min(map(self.input_ids.index, cut_images))
            left_out.update(filter(is_image_token, self.input_ids[length:]))
        return TokenSequence(self.input_ids[:length], self.labels[:length])


class TokenPair(NamedTuple):
    """The tokens of a preference pair's prompt and of its two completions."""

    prompt_ids: list[int]
    chosen_ids: list[int]
    rejected_ids: list[int]


class Encoder:
    """A model's tokenizer and chat template, as functions from records to tokens.

    A control token that a user typed stays plain text. Methods raise `Unencodable` for a record that cannot be given
    the right tokens. An image becomes image tokens, which `data/images.py` explains.
    """

    @classmethod
    def load(
        cls,
        model: str | Path,
        chat: ChatFormat,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
        images: ImageStore | None = None,
    ) -> Self:
        """Load the tokenizer of a Hub id or a folder, and give it the chat format. `images` has the records' images."""
        tokenizer = load_tokenizer(model, revision, trust_remote_code)
        encoder = cls(tokenizer, chat, name=str(model), configured_stops=configured_stop_ids(model, revision))
        encoder.prompt_template = saved_prompt_template(model, revision)
        encoder._processor_files = with_settings(processor_files(model, revision), chat.image_processor)
        if images and encoder._processor_files:
            loading = {"revision": revision, "trust_remote_code": trust_remote_code}
            encoder._images = ImageTokenizer(model, loading, chat.image_processor, images)
        return encoder

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        chat: ChatFormat,
        *,
        name: str = "The model",
        configured_stops: Iterable[int] = (),
    ) -> None:
        """Wrap `tokenizer`, changing it in place: it gains the template, a pad token and the template's markers."""
        self.tokenizer = tokenizer
        self._name = name
        self.added_token_ids = install_format(tokenizer, chat)
        self._leading_ids = leading_ids(tokenizer)
        own_stops = tokenizer.convert_tokens_to_ids(chat.stop_tokens)
        declared_stops = [stop for stop in (tokenizer.eos_token_id, *own_stops, *configured_stops) if stop is not None]
        self._declared_stops = declared_stops
        self._renderer = self._probe_template(template_of(tokenizer)) if tokenizer.chat_template else None
        self._renderers_by_args: dict[str, Renderer] = {}
        # The template over columns that made the training prompts. It is only carried along, and saved.
        self.prompt_template: str | None = None
        self._processor_files: dict[str, str] = {}  # of a multimodal model
        self._images: ImageTokenizer | None = None

        turn_ends = tokenizer.convert_tokens_to_ids(list(self._renderer.marks.stops)) if self._renderer else []
        self.stop_ids: list[int] = list(dict.fromkeys([*turn_ends, *declared_stops]))
        if not self.stop_ids:
            raise UserError(f"{name} has no token that ends a text. Set eos_token in its tokenizer_config.json.")
        if tokenizer.pad_token_id is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(self.stop_ids[0])
        self.pad_id: int = tokenizer.pad_token_id
        self._end_of_text = declared_stops[0] if declared_stops else self.stop_ids[0]

        # A copy, since every call of a Transformers tokenizer sets truncation and padding on its backend.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._sample = "".join(sample_renderings(self._renderer.template)) if self._renderer else ""
        separators = self._renderer.marks.separators if self._renderer else ()
        self._text_tokenizer = TextTokenizer(self._backend, separators, self._sample)
        self._system = split_defaults(self._renderer.template.source)[1].system if self._renderer else None

    @property
    def images(self) -> ImageTokenizer | None:
        """What turns the job's images into tokens, or None if it has no images or the model takes none."""
        return self._images if self._images and self._images.store.has_images else None

    @property
    def image_settings(self) -> list[str]:
        """What decides the pixels that the model gets, for cache keys. It is empty without images."""
        return list(self._processor_files.values()) if self.images else []

    @cached_property
    def digest(self) -> str:
        """A hash of everything that decides the tokens, for cache keys."""
        # The sample catches what the template's text does not show, such as today's date.
        parts = [_REVISION, self._backend.to_str(), self.tokenizer.chat_template, self._sample]
        parts += [self.tokenizer.special_tokens_map, self.stop_ids, self._leading_ids, *self.image_settings]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @cached_property
    def marker_ids(self) -> list[int]:
        """The added tokens that the chat template writes, with the one that ends a completion."""
        written = [token for text, token in self.tokenizer.get_added_vocab().items() if text in self._sample]
        return sorted({*written, self.stop_ids[0]})

    def prompt(self, record: Record) -> list[int]:
        """Return the tokens of the record's prompt, as the model is given them at inference."""
        text = self._chat(record.get(TEMPLATE_ARGS)).prompt(*self._defused(record["prompt"], record.get("tools")))
        token_ids = self._encode(text, record["prompt"])
        if token_ids and is_image_token(token_ids[-1]):
            raise Unencodable("the chat template ends its prompt in an image")
        return token_ids

    def conversation(
        self, messages: list[Message], tools: Tools = None, template_args: dict[str, Any] | None = None
    ) -> list[int]:
        """Return the tokens of a whole conversation, as a reward model reads it."""
        return self._encode(self._chat(template_args).whole(*self._defused(messages, tools)), messages)

    def demonstration(self, record: Record, supervise: Supervise = "assistant") -> list[TokenSequence]:
        """Return the training sequences of a conversation or of raw text.

        Usually there is one. Some templates rewrite earlier turns, for example to remove their reasoning. A turn whose
        prompt does not continue the tokens so far starts a new sequence, so that each completion follows the prompt
        that it would have at inference.
        """
        if "messages" not in record:
            return [self._raw_text(record["text"])]
        messages, tools = self._defused(record["messages"], record.get("tools"))
        turn_indices = _turns_to_encode(messages, supervise)

        sequences = [TokenSequence([], [])]
        for index in turn_indices:
            prompt_ids, completion_ids = self._turn(messages[: index + 1], tools, record)
            shared = _shared_length(sequences[-1].input_ids, prompt_ids)
            is_rewritten = shared < len(sequences[-1].input_ids)
            if is_rewritten:
                sequences.append(TokenSequence(prompt_ids[:shared], [IGNORED] * shared))
            # In these cases the prompt's new tokens can hold earlier completions, and nothing shows where they lie.
            if (
                supervise == "all"
                and (is_rewritten or index == turn_indices[0])
                and _has_zero_weight_turn(messages[:index])
            ):
                raise Unencodable("`supervise: all` would train on an assistant turn that has `weight: 0`")
            new_prompt_ids = prompt_ids[shared:]
            ids, labels = sequences[-1]
            ids.extend(new_prompt_ids + completion_ids)
            if supervise == "all":
                labels.extend(IGNORED if is_image_token(token) else token for token in new_prompt_ids)
            else:
                labels.extend([IGNORED] * len(new_prompt_ids))
            labels.extend(self._labels(record, index - len(messages), prompt_ids, completion_ids))
        if not all(sequence.has_targets() for sequence in sequences):
            raise Unencodable("the chat template leaves it no token to learn from")
        return sequences

    def pair(self, record: Record) -> TokenPair:
        """Return the tokens of a preference pair."""
        prompt_ids, chosen_ids = self.completion(record, record["chosen"])
        _, rejected_ids = self.completion(record, record["rejected"])
        if chosen_ids == rejected_ids:
            raise Unencodable("its chosen and rejected completions have the same tokens")
        return TokenPair(prompt_ids, chosen_ids, rejected_ids)

    def steps(self, record: Record, steps: list[str]) -> tuple[list[int], list[int]]:
        """Return the tokens of the prompt followed by a line for each reasoning step, and where each step ends.

        The ends are the indices of the steps' last tokens.
        """
        ids = self.prompt(record)
        ends = []
        for step in steps:
            # Each is tokenised alone, so that no token spans two reasoning steps.
            ids = ids + self._text_tokenizer.encode(self._text_tokenizer.escape_control_tokens(f"{step.strip()}\n"))
            ends.append(len(ids) - 1)
        return ids, ends

    def sequences(self, record: Record, supervise: Supervise = "assistant") -> list[TokenSequence]:
        """Return a record of any shape as training sees it."""
        match shape_of(record):
            case Shape.demonstration | Shape.text:
                return self.demonstration(record, supervise)
            case Shape.pair:
                prompt_ids, chosen_ids, rejected_ids = self.pair(record)
                return [
                    _prompt_and_completion(prompt_ids, chosen_ids),
                    _prompt_and_completion(prompt_ids, rejected_ids),
                ]
            case Shape.unpaired:
                return [_prompt_and_completion(*self.completion(record, record["completion"]))]
            case Shape.steps:
                completion = {"role": "assistant", "content": "\n".join(record["completions"])}
                return [_prompt_and_completion(*self.completion(record, [completion]))]
            case Shape.prompt:
                return [_prompt_and_completion(self.prompt(record), [])]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """Return the text of these tokens."""
        return self._backend.decode(self.with_placeholders(ids), skip_special_tokens=skip_special_tokens)

    def readable(self, ids: Iterable[int]) -> str:
        """Return the text of these tokens, with each run of an image's placeholders written once and counted."""
        text = self.decode(ids)
        if not self.images:
            return text
        placeholder = self.decode([self.images.placeholder_id])
        runs = re.compile(f"(?:{re.escape(placeholder)} ?){{2,}}")
        return runs.sub(lambda run: f"{placeholder}*{run[0].count(placeholder)}", text)

    def with_placeholders(self, ids: Iterable[int]) -> list[int]:
        """Return the tokens as the model's processor would give them, with its placeholder for each image token."""
        if self._images is None:
            return list(ids)
        return [self._images.placeholder_id if is_image_token(token) else token for token in ids]

    def answer(self, ids: Iterable[int]) -> str:
        """Return a sampled completion as a message's text, without its stop token or what the template adds."""
        opening, ending = self.around_answer()
        return self.decode(self.before_stop(ids)).removeprefix(opening).removesuffix(ending)

    def before_stop(self, ids: Iterable[int]) -> list[int]:
        """Return the tokens before the first stop token."""
        return list(takewhile(lambda token: token not in self.stop_ids, ids))

    def marks_for(self, record: Record) -> TurnMarkers | None:
        """Return how the template opens and ends the record's completion, or None if there is no template."""
        return self._chat(record.get(TEMPLATE_ARGS)).marks if self._renderer else None

    def around_answer(self) -> tuple[str, str]:
        """Return the text that the template makes a model write before its answer, and after it."""
        return (self._renderer.marks.opening, self._renderer.marks.ending) if self._renderer else ("", "")

    def save(self, folder: str | Path) -> None:
        """Save the tokenizer, with the chat format written into its template."""
        self.tokenizer.backend_tokenizer.no_truncation()
        self.tokenizer.backend_tokenizer.no_padding()
        self.tokenizer.save_pretrained(folder)
        for name, text in self._processor_files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        if self.prompt_template is not None:
            Path(folder, PROMPT_TEMPLATE).write_text(self.prompt_template, encoding="utf-8", newline="")

    def _chat(self, template_args: Any) -> Renderer:
        """Return the renderer for a row that has these variables of its own for the template."""
        if self._renderer is None:
            raise UserError(
                f"{self._name} has no chat template, and the data holds conversations. "
                "Set `chat_template` in the recipe, for example to chatml."
            )
        if not template_args:
            return self._renderer
        if not isinstance(template_args, dict) or not set(template_args).isdisjoint(SET_FOR_EACH_CONVERSATION):
            raise Unencodable(f"its `{TEMPLATE_ARGS}` is not a mapping of the template's own variables")
        key = json.dumps(template_args, sort_keys=True)
        if key not in self._renderers_by_args:
            if len(self._renderers_by_args) > _RENDERERS_KEPT:
                self._renderers_by_args.clear()
            template = self._renderer.template
            variables = self._text_tokenizer.escape_control_tokens(template_args) | template.special_tokens
            self._renderers_by_args[key] = self._probe_template(replace(template, special_tokens=variables))
        return self._renderers_by_args[key]

    def _probe_template(self, template: ChatTemplate) -> Renderer:
        """Find out how the template opens and ends turns, and return a renderer that knows it."""
        added = any_of(token for token in self.tokenizer.get_added_vocab() if not token.isspace())
        # Only added tokens: the text of any other can stand in the middle of a completion.
        tokens = self.tokenizer.convert_ids_to_tokens(self._declared_stops)
        declared_stops = [token for token in tokens if token and added.fullmatch(token)]
        try:
            marks = find_turn_markers(template, added, declared_stops)
        except Unencodable as error:
            raise UserError(
                f"{self._name} cannot render a question and its answer: {error}. "
                "Check `system`, `template_args` and `chat_template` in the recipe."
            ) from error
        return Renderer(template, marks, [*marks.stops, *declared_stops])

    def _defused(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Add the recipe's system prompt, and mark typed control tokens so that they stay plain text."""
        if not messages:
            raise Unencodable("it has no messages")
        # The template would add it too, but then it would be neither defused nor checked for being left out.
        if self._system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        messages = [self._with_parts(turn) if IMAGES in turn else turn for turn in messages]
        return self._text_tokenizer.escape_control_tokens(messages), self._text_tokenizer.escape_control_tokens(tools)

    def _with_parts(self, turn: Message) -> Message:
        """Return a turn that has images with its content as a list of parts, which is how templates take them."""
        if self._images is None:
            raise UserError(f"The data has images, and {self._name} reads only text. Use a vision-language model.")
        return {key: value for key, value in turn.items() if key != IMAGES} | {"content": parts_of(turn)}

    def _encode(self, text: str, messages: list[Message]) -> list[int]:
        """Return the tokens of the text that the template has made of these messages."""
        if not (self._images and (names := _image_names(messages))):
            return self._text_tokenizer.encode(text)
        return self._images.identified(self._text_tokenizer.encode(self._images.expanded(text, names)), names)

    def _labels(self, record: Record, index: int, prompt_ids: list[int], completion_ids: list[int]) -> list[int]:
        """Return the labels of the tokens of one of a record's turns, without the parts not to be trained on."""
        message = record["messages"][index]
        if not is_supervised_turn(message):
            return [IGNORED] * len(completion_ids)
        if not message.get(UNTRAINED):
            return completion_ids
        # The same words may stand earlier, in the reasoning or in a call. A stand-in shows where the text starts,
        # unless that text has a reasoning block of its own.
        start = 0
        if split_reasoning(message["content"]).reasoning is None:
            stand_in = [*record["messages"][:index], message | {"content": tag("text", 0)}]
            _, ids = self._turn(*self._defused(stand_in, record.get("tools")), record)
            start = len(self.decode(ids).partition(tag("text", 0))[0].strip())
        is_masked = masked(self._backend, prompt_ids, completion_ids, message["content"], message[UNTRAINED], start)
        return [IGNORED if skips else token for token, skips in zip(completion_ids, is_masked, strict=True)]

    def _turn(self, messages: list[Message], tools: Tools, record: Record) -> tuple[list[int], list[int]]:
        """Return the tokens of the prompt, and those of the last message up to its stop token."""
        prompt, completion = self._chat(record.get(TEMPLATE_ARGS)).turn(messages, tools)
        if self._images and (names := _image_names(messages)):
            prompt = self._images.expanded(prompt, names)
        prompt_ids = self._text_tokenizer.encode(prompt)
        completion_ids = self._text_tokenizer.encode_after(prompt, prompt_ids, completion)
        if self._images and names:
            prompt_ids = self._images.identified(prompt_ids, names)
        if not completion_ids or completion_ids[-1] not in self.stop_ids:
            raise Unencodable("the tokenizer does not read the end of its completion as a stop token")
        if messages[-1].get(UNFINISHED):
            return prompt_ids, completion_ids[:-1]
        return prompt_ids, completion_ids

    def completion(self, record: Record, answer: list[Message]) -> tuple[list[int], list[int]]:
        """Return the tokens of the record's prompt, and those of `answer`, which must be one assistant turn."""
        if [message["role"] for message in answer] != ["assistant"]:
            raise Unencodable("its completion is not one assistant turn, so other speakers' words would be trained on")
        if answer[0].get(UNTRAINED):
            raise Unencodable("a part of its completion is marked as not to be trained on, which only `sft` can do")
        return self._turn(*self._defused(record["prompt"] + answer, record.get("tools")), record)

    def _raw_text(self, text: str) -> TokenSequence:
        body = self._text_tokenizer.encode(self._text_tokenizer.escape_control_tokens(text))
        if not body:
            raise Unencodable("its text is empty")
        ids = [*self._leading_ids, *body, self._end_of_text]
        return TokenSequence(ids, list(ids))


def _image_names(messages: list[Message]) -> list[str]:
    """Return the names of the images in messages, whether or not their content has been made into parts."""
    names = []
    for turn in messages:
        parts = turn["content"] if isinstance(turn.get("content"), list) else ()
        names += [*turn.get(IMAGES, ()), *(part["name"] for part in parts if part["type"] == "image")]
    return names


def _turns_to_encode(messages: list[Message], supervise: Supervise) -> list[int]:
    """Return the indices of the assistant turns that are each rendered after their own prompt."""
    # From 1, since a greeting that opens the conversation has no prompt.
    supervised = [index for index in range(1, len(messages)) if is_supervised_turn(messages[index])]
    if not supervised:
        raise Unencodable("it has no assistant turn to learn from")
    if supervise == "last":
        return supervised[-1:]
    if supervise == "all":
        # Turns with `weight: 0` too, since they have to be found to be masked.
        return [index for index in range(1, supervised[-1] + 1) if messages[index]["role"] == "assistant"]
    return supervised


def _prompt_and_completion(prompt_ids: list[int], completion_ids: list[int]) -> TokenSequence:
    return TokenSequence(prompt_ids + completion_ids, [IGNORED] * len(prompt_ids) + completion_ids)


def _has_zero_weight_turn(messages: list[Message]) -> bool:
    """Return whether any assistant turn has `weight: 0`, or a part that is not trained on."""
    return any(
        message["role"] == "assistant" and (UNTRAINED in message or not is_supervised_turn(message))
        for message in messages
    )


def _shared_length(first: list[int], second: list[int]) -> int:
    """Return the length of the two lists' common prefix."""
    if second[: len(first)] == first:
        return len(first)
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return len(second)
