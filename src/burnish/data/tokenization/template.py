"""Render messages to text with a Jinja chat template."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template, render_jinja_template

from burnish.data.records import Message
from burnish.errors import UserError

Tools = list[dict[str, Any]] | None

_PLAIN_KEYS = {"role", "content", "weight"}


class Unencodable(UserError):
    """One row cannot be turned into the right tokens. The message is the reason."""


@dataclass(frozen=True)
class ChatTemplate:
    """A model's chat template, with the variant for conversations that have tools, and its special tokens."""

    source: str
    source_with_tools: str
    special_tokens: dict[str, Any]  # and any other variables
    # How this template wants a message: the key of its reasoning, and its calls' arguments as JSON text or not.
    reasoning_key: str = "reasoning_content"
    has_text_arguments: bool = False
    needs_tool_list: bool = False  # even an empty one
    needs_parts: bool = False  # even for a message that is only text

    def render(self, messages: list[Message], tools: Tools = None, *, as_prompt: bool = False) -> str:
        """Return what `apply_chat_template` would, without its work on the tokenizer at every call.

        `as_prompt` adds the generation prompt, which opens the assistant's next turn.
        """
        try:
            if tools or self.needs_tool_list or self.needs_parts or not all(map(_is_plain, messages)):
                return self._render_any(messages, tools, as_prompt)
            return self._render_plain(messages, as_prompt)
        # A template is a program, so a row that it does not expect can raise Python's own errors too.
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise Unencodable(f"the chat template refuses it: {error}") from error

    def _render_any(self, messages: list[Message], tools: Tools, as_prompt: bool) -> str:
        conversation = [self._in_its_terms(turn) for turn in messages]
        texts, _ = render_jinja_template(
            [conversation],
            tools=tools or ([] if self.needs_tool_list else None),
            chat_template=self.source_with_tools if tools else self.source,
            add_generation_prompt=as_prompt,
            **self.special_tokens,
        )
        return texts[0]

    def _in_its_terms(self, turn: Message) -> Message:
        turn = {
            self.reasoning_key if key == "reasoning_content" else key: value
            for key, value in turn.items()
            if value is not None
        }
        if self.needs_parts and isinstance(turn.get("content"), str):
            turn["content"] = [{"type": "text", "text": turn["content"]}]
        if self.has_text_arguments and "tool_calls" in turn:
            turn["tool_calls"] = list(map(_with_text_arguments, turn["tool_calls"]))
        return turn

    def _render_plain(self, messages: list[Message], as_prompt: bool) -> str:
        """Render messages of plain text directly. Transformers' copying of them takes longer than the rendering."""
        compiled = _compiled(self.source)
        return compiled.render(
            self.special_tokens,
            messages=messages,
            tools=None,
            documents=None,
            add_generation_prompt=as_prompt,
        )


def _is_plain(turn: Message) -> bool:
    return turn.keys() <= _PLAIN_KEYS and type(turn.get("content")) is str


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


@cache
def _compiled(source: str) -> jinja2.Template:
    """Compile a private copy of the template, in Transformers' sandbox."""
    template = _compile_jinja_template(source).environment.from_string(source)
    # Jinja copies its chain of globals at every render, and a flat dict copies many times faster.
    template.globals = dict(template.globals)
    return template
