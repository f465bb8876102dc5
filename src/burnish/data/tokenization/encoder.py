"""The one way from a record to tokens, for training, sampling, scoring and evaluation."""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from burnish.data.records import Message, Record, Shape, is_answer, shape_of
from burnish.data.tokenization.chat import ChatFormat, Supervise, split_defaults
from burnish.data.tokenization.renderer import Renderer
from burnish.data.tokenization.template import Tools, Unencodable
from burnish.data.tokenization.template_probes import find_turn_markers, sample_renderings
from burnish.data.tokenization.text_tokenizer import TextTokenizer, any_of
from burnish.data.tokenization.tokenizer import (
    configured_stop_ids,
    install_format,
    leading_ids,
    load_tokenizer,
    template_of,
)
from burnish.errors import UserError

IGNORED = -100
# Raise this when a change of code alters tokens or masks: it is part of every cache key.
_REVISION = 1


class TokenSequence(NamedTuple):
    input_ids: list[int]
    labels: list[int]

    def has_targets(self) -> bool:
        """Nothing predicts the first token, so its label does not count."""
        return max(self.labels[1:], default=IGNORED) != IGNORED


class TokenPair(NamedTuple):
    prompt_ids: list[int]
    chosen_ids: list[int]
    rejected_ids: list[int]


class Encoder:
    @classmethod
    def load(
        cls,
        model: str | Path,
        chat: ChatFormat,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> Self:
        tokenizer = load_tokenizer(model, revision, trust_remote_code)
        return cls(tokenizer, chat, name=str(model), configured_stops=configured_stop_ids(model, revision))

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        chat: ChatFormat,
        *,
        name: str = "The model",
        configured_stops: Iterable[int] = (),
    ) -> None:
        """Takes `tokenizer` over: it gains the template, a pad token and the template's markers."""
        self.tokenizer = tokenizer
        self._name = name
        self.added_token_ids = install_format(tokenizer, chat)
        self._leading_ids = leading_ids(tokenizer)
        declared = [stop for stop in (tokenizer.eos_token_id, *configured_stops) if stop is not None]
        self._renderer = self._probe_template(declared) if tokenizer.chat_template else None

        turn_ends = tokenizer.convert_tokens_to_ids(list(self._renderer.marks.stops)) if self._renderer else []
        self.stop_ids: list[int] = list(dict.fromkeys([*turn_ends, *declared]))
        if not self.stop_ids:
            raise UserError(f"{name} has no token that ends a text. Set eos_token in its tokenizer_config.json.")
        if tokenizer.pad_token_id is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(self.stop_ids[0])
        self.pad_id: int = tokenizer.pad_token_id
        self._end_of_text = declared[0] if declared else self.stop_ids[0]

        # A copy, since every call of a Transformers tokenizer sets truncation and padding on its backend.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._sample = "".join(sample_renderings(self._renderer.template)) if self._renderer else ""
        separators = self._renderer.marks.separators if self._renderer else ()
        self._tokeniser = TextTokenizer(self._backend, separators, self._sample)
        self._system = split_defaults(self._renderer.template.source)[1].system if self._renderer else None

    @cached_property
    def digest(self) -> str:
        # The sample catches what the template's text does not show, such as today's date.
        parts = [_REVISION, self._backend.to_str(), self.tokenizer.chat_template, self._sample]
        parts += [self.tokenizer.special_tokens_map, self.stop_ids, self._leading_ids]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def prompt(self, record: Record) -> list[int]:
        """The tokens that the model is given at inference."""
        return self._tokeniser.encode(self._chat.prompt(*self._defused(record["prompt"], record.get("tools"))))

    def conversation(self, messages: list[Message], tools: Tools = None) -> list[int]:
        """The whole rendering, as a reward model reads it."""
        return self._tokeniser.encode(self._chat.whole(*self._defused(messages, tools)))

    def demonstration(self, record: Record, supervise: Supervise = "assistant") -> list[TokenSequence]:
        """One sequence, and another for each turn whose prompt does not continue the tokens before it."""
        if "messages" not in record:
            return [self._raw_text(record["text"])]
        messages, tools = self._defused(record["messages"], record.get("tools"))
        # A greeting that opens the conversation answers no prompt.
        answers = [index for index in range(1, len(messages)) if is_answer(messages[index])]
        if not answers:
            raise Unencodable("it has no assistant turn to learn from")
        if supervise == "last":
            answers = answers[-1:]
        if supervise == "all":
            answers = [index for index in range(1, answers[-1] + 1) if messages[index]["role"] == "assistant"]

        sequences = [TokenSequence([], [])]
        for index in answers:
            prompt_ids, answer_ids = self._turn(messages[: index + 1], tools)
            known = _shared_length(sequences[-1].input_ids, prompt_ids)
            is_rewritten = known < len(sequences[-1].input_ids)
            if is_rewritten:
                sequences.append(TokenSequence(prompt_ids[:known], [IGNORED] * known))
            # Here the new part of the prompt holds earlier answers, and nothing shows where they lie.
            if supervise == "all" and (is_rewritten or index == answers[0]) and _has_muted(messages[:index]):
                raise Unencodable("`supervise: all` would train on an assistant turn that has `weight: 0`")
            ids, labels = sequences[-1]
            ids += prompt_ids[known:] + answer_ids
            labels += prompt_ids[known:] if supervise == "all" else [IGNORED] * (len(prompt_ids) - known)
            labels += answer_ids if is_answer(messages[index]) else [IGNORED] * len(answer_ids)
        if not all(sequence.has_targets() for sequence in sequences):
            raise Unencodable("the chat template leaves it no token to learn from")
        return sequences

    def pair(self, record: Record) -> TokenPair:
        prompt_ids, chosen_ids = self.completion(record, record["chosen"])
        _, rejected_ids = self.completion(record, record["rejected"])
        if chosen_ids == rejected_ids:
            raise Unencodable("its chosen and rejected answers have the same tokens")
        return TokenPair(prompt_ids, chosen_ids, rejected_ids)

    def steps(self, record: Record, steps: list[str]) -> tuple[list[int], list[int]]:
        """The prompt with a line for each step, and the index of each step's last token."""
        ids, ends = self.prompt(record), []
        for step in steps:
            # Each alone, so that no token lies in two steps.
            ids = ids + self._tokeniser.encode(self._tokeniser.defuse(f"{step.strip()}\n"))
            ends.append(len(ids) - 1)
        return ids, ends

    def sequences(self, record: Record, supervise: Supervise = "assistant") -> list[TokenSequence]:
        """A record of any shape as training sees it."""
        match shape_of(record):
            case Shape.demonstration | Shape.text:
                return self.demonstration(record, supervise)
            case Shape.pair:
                prompt_ids, *answers = self.pair(record)
                return [_answered(prompt_ids, answer_ids) for answer_ids in answers]
            case Shape.unpaired:
                return [_answered(*self.completion(record, record["completion"]))]
            case Shape.steps:
                answer = {"role": "assistant", "content": "\n".join(record["completions"])}
                return [_answered(*self.completion(record, [answer]))]
            case Shape.prompt:
                return [_answered(self.prompt(record), [])]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens)

    def answer(self, ids: Iterable[int]) -> str:
        """A sampled completion as a message's text: without its stop token, or what the template adds."""
        ids = list(ids)
        end = next((index for index, token in enumerate(ids) if token in self.stop_ids), len(ids))
        text = self.decode(ids[:end])
        if self._renderer is None:
            return text
        return text.removeprefix(self._renderer.marks.opening).removesuffix(self._renderer.marks.ending)

    def save(self, folder: str | Path) -> None:
        self.tokenizer.backend_tokenizer.no_truncation()
        self.tokenizer.backend_tokenizer.no_padding()
        self.tokenizer.save_pretrained(folder)

    @property
    def _chat(self) -> Renderer:
        if self._renderer is None:
            raise UserError(
                f"{self._name} has no chat template, and the data holds conversations. "
                "Set `chat_template` in the recipe, for example to chatml."
            )
        return self._renderer

    def _probe_template(self, declared_ids: list[int]) -> Renderer:
        template = template_of(self.tokenizer)
        added = any_of(token for token in self.tokenizer.get_added_vocab() if not token.isspace())
        # Only added tokens: the text of any other can stand in the middle of an answer.
        tokens = self.tokenizer.convert_ids_to_tokens(declared_ids)
        declared = [token for token in tokens if token and added.fullmatch(token)]
        try:
            marks = find_turn_markers(template, added, declared)
        except Unencodable as error:
            raise UserError(
                f"{self._name} cannot render a question and its answer: {error}. "
                "Check `system`, `template_args` and `chat_template` in the recipe."
            ) from error
        return Renderer(template, marks, [*marks.stops, *declared])

    def _defused(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        if not messages:
            raise Unencodable("it has no messages")
        # The template would add it too, but unguarded and unchecked.
        if self._system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        return self._tokeniser.defuse(messages), self._tokeniser.defuse(tools)

    def _turn(self, messages: list[Message], tools: Tools) -> tuple[list[int], list[int]]:
        prompt, answer = self._chat.turn(messages, tools)
        prompt_ids = self._tokeniser.encode(prompt)
        answer_ids = self._tokeniser.encode_after(prompt, prompt_ids, answer)
        if not answer_ids or answer_ids[-1] not in self.stop_ids:
            raise Unencodable("the tokenizer does not read the end of its answer as a stop token")
        return prompt_ids, answer_ids

    def completion(self, record: Record, answer: list[Message]) -> tuple[list[int], list[int]]:
        """The tokens of the record's prompt, and of this answer to it."""
        if [message["role"] for message in answer] != ["assistant"]:
            raise Unencodable("its answer is not one assistant turn, so others' words would be trained on")
        return self._turn(*self._defused(record["prompt"] + answer, record.get("tools")))

    def _raw_text(self, text: str) -> TokenSequence:
        body = self._tokeniser.encode(self._tokeniser.defuse(text))
        if not body:
            raise Unencodable("its text is empty")
        ids = [*self._leading_ids, *body, self._end_of_text]
        return TokenSequence(ids, list(ids))


def _answered(prompt_ids: list[int], answer_ids: list[int]) -> TokenSequence:
    return TokenSequence(prompt_ids + answer_ids, [IGNORED] * len(prompt_ids) + answer_ids)


def _has_muted(messages: list[Message]) -> bool:
    return any(message["role"] == "assistant" and not is_answer(message) for message in messages)


def _shared_length(first: list[int], second: list[int]) -> int:
    if second[: len(first)] == first:
        return len(first)
    return next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
