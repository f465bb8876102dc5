"""Render a conversation's turn as text: the prompt as at inference, and the completion up to its stop token.

The template needs no `{% generation %}` markers. The completion is whatever the template adds to the prompt's text when
the conversation gains that one message.
"""

import re
from typing import NamedTuple

from burnish.data.records import Message
from burnish.data.tokenization.template import ChatTemplate, Tools, Unencodable
from burnish.data.tokenization.template_probes import (
    MessageOutline,
    TurnMarkers,
    outline_of,
    probe_conversation,
    probe_tools,
    tag,
)
from burnish.data.tokenization.text_tokenizer import any_of
from burnish.errors import UserError

_OUTLINES_REMEMBERED = 10_000
_TAG_OR_WORD = re.compile(r"<[^<>\s]*>|(\w+)")


class Turn(NamedTuple):
    """The text of a prompt, and of the completion that follows it."""

    prompt: str
    answer: str


class Renderer:
    """A chat template that raises an error where it would silently leave out a part of the conversation."""

    def __init__(self, template: ChatTemplate, marks: TurnMarkers, stops: list[str]) -> None:
        self.template = template
        self.marks = marks
        self._stop = any_of(stops)
        self._checked: set[tuple[str, bool, tuple[MessageOutline, ...]]] = set()

    def prompt(self, messages: list[Message], tools: Tools) -> str:
        """Return the messages as a prompt, which ends by opening the assistant's turn."""
        text = self.template.render(messages, tools, as_prompt=True)
        self._refuse_losses("prompt", messages, tools)
        return text

    def whole(self, messages: list[Message], tools: Tools) -> str:
        """Return the messages as a finished conversation."""
        text = self.template.render(messages, tools)
        self._refuse_losses("whole", messages, tools)
        return text

    def turn(self, messages: list[Message], tools: Tools) -> Turn:
        """Return the text of the last message, which is the assistant's, and of the prompt before it."""
        prompt = self.template.render(messages[:-1], tools, as_prompt=True)
        full_text = self.template.render(messages, tools)
        self._refuse_losses("turn", messages, tools)
        if not full_text.startswith(prompt):
            raise Unencodable(
                "the chat template writes the prompt differently once the completion follows it, so training "
                "would not match inference (if it opens a reasoning block, add `reasoning_content` or "
                "turn thinking off in `template_args`; otherwise set another `chat_template`)"
            )
        completion = self._until_stop(full_text[len(prompt) :], messages[-1])
        if not _has_every_word(completion, messages[-1].get("content") or ""):
            raise Unencodable("the chat template leaves out part of a completion's text, such as its reasoning")
        return Turn(prompt, completion)

    def _until_stop(self, text: str, message: Message) -> str:
        """Cut `text` after its first stop token. If it has none, append the one that the template implies."""
        if stop := self._stop.search(text):
            return text[: stop.end()]
        implied = self.marks.implied_call_stop if message.get("tool_calls") else self.marks.implied_stop
        if implied is None:
            raise Unencodable("the chat template ends the completion without a stop token")
        return text + implied

    def _refuse_losses(self, use: str, messages: list[Message], tools: Tools) -> None:
        """Raise a `UserError` if the template leaves out a part of conversations with this outline.

        It renders a stand-in with a unique tag for each part, once for each outline. Looking for the real words would
        not do: short ones occur anyway, and templates trim or quote them. `use` is "prompt", "whole" or "turn".
        """
        outlines = tuple(map(outline_of, messages))
        key = (use, bool(tools), outlines)
        if key in self._checked:
            return
        chat = probe_conversation(*outlines)
        tool_list = probe_tools() if tools else None
        lost = None
        if use == "turn":
            context = self.template.render(chat[:-1], tool_list, as_prompt=True)
            completion = self.template.render(chat, tool_list)
            if completion.startswith(context):
                completion = self._until_stop(completion[len(context) :], chat[-1])
            lost = _lost_part(outlines[-1], len(outlines) - 1, completion, is_completion=True)
            outlines = outlines[:-1]
        else:
            context = self.template.render(chat, tool_list, as_prompt=use == "prompt")
        for index, outline in enumerate(outlines):
            lost = lost or _lost_part(outline, index, context, is_completion=False)
        if tools and tag("tool", 0) not in context:
            lost = lost or "the list of tools"
        if lost:
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(
                f"The chat template drops {lost} from a conversation of {roles}. Set `chat_template` to one "
                "that writes it (chatml writes everything), or take it out of the data."
            )
        if len(self._checked) < _OUTLINES_REMEMBERED:
            self._checked.add(key)


def _lost_part(outline: MessageOutline, index: int, text: str, *, is_completion: bool) -> str | None:
    """Describe a part of message `index` whose tag is missing from `text`, or return None."""
    message = f"message {index + 1} ({outline.role})"
    # Reasoning models' templates deliberately leave out an earlier turn's reasoning, and its text beside a tool call.
    if outline.has_content and (is_completion or not outline.tool_calls) and tag("text", index) not in text:
        return f"the text of {message}"
    if outline.has_reasoning and is_completion and tag("reasoning", index) not in text:
        return f"the reasoning of {message}"
    if any(tag(f"call{number}x", index) not in text for number in range(outline.tool_calls)):
        return f"a tool call of {message}"
    return None


def _has_every_word(completion: str, content: str) -> bool:
    """Return whether the rendered completion still has every word of `content`.

    Templates may trim a completion and lay out its tags anew, which is fine. Some also cut it at a tag, which is not.
    """
    return content.strip() in completion or all(word in completion for word in _TAG_OR_WORD.findall(content))
