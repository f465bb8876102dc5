"""Render a conversation's turn as text: the prompt as at inference, and the completion up to its stop token.

The template needs no `{% generation %}` markers. The completion is whatever the template adds to the prompt's text when
the conversation gains that one message. Where a template does not continue its own prompt in that way, the completion
is assembled from the message's reasoning and its reply.
"""

import re
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from burnish.data.records import Message
from burnish.data.tokenization.template import ChatTemplate, Tools, Unencodable
from burnish.data.tokenization.template_probes import (
    ANSWER,
    USER,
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
_THINKING_SWITCHES = (("enable_thinking", True), ("thinking", True), ("thinking_mode", "thinking"))
_TAG = re.compile(r"<[^<>\s]*>")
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
        self._refuse_losses("turn", messages, tools)
        turn = self._turn(messages, tools)
        if not _has_every_word(turn.answer, messages[-1].get("content") or ""):
            raise Unencodable("the chat template leaves out part of a completion's text")
        return turn

    def _turn(self, messages: list[Message], tools: Tools) -> Turn:
        prompt = self.template.render(messages[:-1], tools, as_prompt=True)
        message = messages[-1]
        full_text = self.template.render(messages, tools)
        completion = full_text[len(prompt) :]
        if not (full_text.startswith(prompt) and self._has_right_reasoning(prompt, completion, message)):
            completion = self._assembled(prompt, messages, tools)
        return Turn(prompt, self._until_stop(completion, message))

    def _has_right_reasoning(self, prompt: str, completion: str, message: Message) -> bool:
        """Return whether a completion has the message's reasoning, and closes a block that the prompt opens."""
        thought = self.marks.thought
        if thought is None:
            return True
        reasoning = message.get("reasoning_content") or self._inline_thought(message)[0]
        if thought.is_open_in(prompt):
            if thought.closing.strip() not in completion or completion.lstrip().startswith(thought.opening.strip()):
                return False
        elif reasoning and thought.without_last_block(prompt) != prompt:
            return False
        return _has_every_word(completion, reasoning)

    def _assembled(self, prompt: str, messages: list[Message], tools: Tools) -> str:
        """Build the completion that follows `prompt` from its reasoning and its reply.

        Many templates write a finished turn otherwise than a model does: they drop its reasoning, or the block that
        their own generation prompt has opened.
        """
        *context, message = messages
        thought = self.marks.thought
        if thought is None:
            return self._reply(context, message, tools)
        inline, content = self._inline_thought(message)
        reply = self._reply(context, {**message, "content": content, "reasoning_content": None}, tools)
        block = inline or (message.get("reasoning_content") or "").strip()
        if thought.is_open_in(prompt):
            closing = thought.closing if block else thought.closing.lstrip()
            return (inline or block + closing) + thought.header + reply
        if not block:
            return reply
        if thought.without_last_block(prompt) != prompt:
            raise Unencodable(f"it has reasoning, and the chat template's prompt turns thinking off ({self._advice()})")
        return thought.opening + (inline or block + thought.closing) + thought.header + reply

    def _inline_thought(self, message: Message) -> tuple[str, str]:
        """Split a message's text after the reasoning block that it starts with. The opening marker is left out."""
        assert self.marks.thought is not None
        opening, closing, _ = self.marks.thought
        content = message.get("content") or ""
        before, found, after = content.partition(closing.strip())
        reasoning = before.lstrip().removeprefix(opening.strip()).lstrip()
        if not found or opening.strip() in reasoning:
            return "", content
        space = after[: len(after) - len(after.lstrip())]
        return reasoning + found + space if reasoning else "", after.lstrip()

    def _reply(self, context: list[Message], message: Message, tools: Tools) -> str:
        """Return what the template writes for a message without reasoning, after the header of the assistant's turn."""
        thought = self.marks.thought
        # Some templates move the system prompt or the tools once a completion follows. One question is then safer.
        for before, known_tools in (
            (context, tools),
            (probe_conversation(USER), tools),
            (probe_conversation(USER), None),
        ):
            header = self.template.render(before, known_tools, as_prompt=True)
            header = thought.without_last_block(header) if thought else header
            full_text = self.template.render([*before, message], known_tools)
            if full_text.startswith(header):
                reply = full_text[len(header) :]
                return thought.without_first_block(reply) if thought else reply
        # Some add a whole turn of instructions to a prompt, and then open the assistant's as usual.
        opened = self.template.render(probe_conversation(USER, ANSWER), tools).partition(tag("text", 1))[0]
        full_text = self.template.render([*probe_conversation(USER), message], tools)
        last_marker = "".join(_TAG.findall(opened)[-1:])
        if (
            last_marker
            and opened.endswith(last_marker)
            and header.endswith(last_marker)
            and full_text.startswith(opened)
        ):
            return full_text[len(opened) :]
        raise Unencodable(
            "the chat template opens the assistant's turn differently in a prompt and in a conversation, so training "
            "would not match inference (set another `chat_template`)"
        )

    def _advice(self) -> str:
        """Say which variable of the template turns thinking on, after trying that it does."""
        assert self.marks.thought is not None
        for name, value in _THINKING_SWITCHES:
            thinking = replace(self.template, special_tokens=self.template.special_tokens | {name: value})
            with suppress(Unencodable):
                prompt = thinking.render(probe_conversation(USER), as_prompt=True)
                if self.marks.thought.is_open_in(prompt) or self.marks.thought.without_last_block(prompt) == prompt:
                    return f"set `template_args: {{{name}: {str(value).lower()}}}`, or remove the reasoning"
        return "set another `chat_template`, or remove the reasoning"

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
            context, completion = self._turn(chat, tool_list)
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
