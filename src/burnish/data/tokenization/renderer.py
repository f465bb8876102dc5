"""From a conversation to the text of a turn: the prompt as at inference, and the answer up to its stop token.

Nothing here needs generation markers. The answer is what the template adds to the prompt's text when the
conversation gains that one message.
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
    prompt: str
    answer: str


class Renderer:
    def __init__(self, template: ChatTemplate, marks: TurnMarkers, stops: list[str]) -> None:
        self.template = template
        self.marks = marks
        self._stop = any_of(stops)
        self._checked: set[tuple[str, bool, tuple[MessageOutline, ...]]] = set()

    def prompt(self, messages: list[Message], tools: Tools) -> str:
        text = self.template.render(messages, tools, as_prompt=True)
        self._refuse_losses("prompt", messages, tools)
        return text

    def whole(self, messages: list[Message], tools: Tools) -> str:
        text = self.template.render(messages, tools)
        self._refuse_losses("whole", messages, tools)
        return text

    def turn(self, messages: list[Message], tools: Tools) -> Turn:
        """The last message, an assistant's, and the prompt that it answers."""
        prompt = self.template.render(messages[:-1], tools, as_prompt=True)
        answered = self.template.render(messages, tools)
        self._refuse_losses("turn", messages, tools)
        if not answered.startswith(prompt):
            raise Unencodable(
                "the chat template writes the prompt differently once the answer follows it, so training "
                "would not match inference (if it opens a reasoning block, add `reasoning_content` or "
                "turn thinking off in `template_args`; otherwise set another `chat_template`)"
            )
        answer = self._until_stop(answered[len(prompt) :], messages[-1])
        if not _has_every_word(answer, messages[-1].get("content") or ""):
            raise Unencodable("the chat template leaves out part of an answer's text, such as its reasoning")
        return Turn(prompt, answer)

    def _until_stop(self, text: str, answer: Message) -> str:
        if stop := self._stop.search(text):
            return text[: stop.end()]
        implied = self.marks.implied_call_stop if answer.get("tool_calls") else self.marks.implied_stop
        if implied is None:
            raise Unencodable("the chat template ends the answer without a stop token")
        return text + implied

    def _refuse_losses(self, use: str, messages: list[Message], tools: Tools) -> None:
        """Render stand-ins, once for each outline of a conversation, and look for every part of them.

        Looking for the real words would not do: short ones occur anyway, and templates trim or quote them.
        """
        outlines = tuple(map(outline_of, messages))
        key = (use, bool(tools), outlines)
        if key in self._checked:
            return
        chat, listed = probe_conversation(*outlines), probe_tools() if tools else None
        if use == "turn":
            context = self.template.render(chat[:-1], listed, as_prompt=True)
            answer = self.template.render(chat, listed)
            if answer.startswith(context):
                answer = self._until_stop(answer[len(context) :], chat[-1])
            lost = _lost_part(outlines[-1], len(outlines) - 1, answer, is_answer=True)
            outlines = outlines[:-1]
        else:
            context, lost = self.template.render(chat, listed, as_prompt=use == "prompt"), None
        for index, outline in enumerate(outlines):
            lost = lost or _lost_part(outline, index, context, is_answer=False)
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


def _lost_part(outline: MessageOutline, index: int, text: str, *, is_answer: bool) -> str | None:
    message = f"message {index + 1} ({outline.role})"
    # In earlier turns, reasoning models leave out on purpose what was thought, or said beside a tool call.
    if outline.has_content and (is_answer or not outline.tool_calls) and tag("text", index) not in text:
        return f"the text of {message}"
    if outline.has_reasoning and is_answer and tag("reasoning", index) not in text:
        return f"the reasoning of {message}"
    if any(tag(f"call{number}x", index) not in text for number in range(outline.tool_calls)):
        return f"a tool call of {message}"
    return None


def _has_every_word(answer: str, content: str) -> bool:
    """Templates trim an answer and lay out its tags anew. Some also cut it at a tag, which this notices."""
    return content.strip() in answer or all(word in answer for word in _TAG_OR_WORD.findall(content))
