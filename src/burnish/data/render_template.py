"""A chat template as a function from messages to text."""

from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from burnish.data.records import Message
from burnish.errors import UserError

Tools = list[dict[str, Any]] | None


class Unencodable(UserError):
    """One row cannot be turned into the right tokens. The message is the reason."""


@dataclass(frozen=True)
class Template:
    source: str
    source_with_tools: str
    special_tokens: dict[str, str]

    def render(self, messages: list[Message], tools: Tools = None, *, as_prompt: bool = False) -> str:
        """What `apply_chat_template` gives, without its work on the tokenizer at every call."""
        try:
            texts, _ = render_jinja_template(
                [[{key: value for key, value in turn.items() if value is not None} for turn in messages]],
                tools=tools or None,
                chat_template=self.source_with_tools if tools else self.source,
                add_generation_prompt=as_prompt,
                **self.special_tokens,
            )
        # A template is a program: on a row that it does not expect, it fails as Python does.
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise Unencodable(f"the chat template refuses it: {error}") from error
        return texts[0]
