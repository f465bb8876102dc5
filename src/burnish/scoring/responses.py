"""Parse a completion into its reasoning, its content and its tool calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from burnish.data.records import Record
from burnish.data.tokenization.reasoning import ThoughtMarkers, split_reasoning
from burnish.errors import UserError
from burnish.scoring.tool_calls import Call, calls_begun, find_calls

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder

__all__ = ["Response"]

# gpt-oss's markers, for a text whose model is not at hand.
_HARMONY = ThoughtMarkers("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant")
_HARMONY_REPLY = "<|channel|>final<|message|>"
_PROMPT_END_TOKENS = 64


@dataclass(frozen=True)
class Response:
    """A completion in parts. A completion that ends in the middle of its reasoning has an empty `reply`."""

    reply: str  # all but the reasoning, with tool calls as the model wrote them
    reasoning: str | None = None
    is_finished: bool = True
    has_one_first_block: bool = False  # of reasoning
    tools: Sequence[dict[str, Any]] | None = None  # whose schemas give the types of arguments
    library_calls: Sequence[Call] = ()  # as the tokenizer's own parser reads them

    @classmethod
    def of_text(cls, text: str, tools: Sequence[dict[str, Any]] | None = None) -> "Response":
        """Parse a completion by the markers that models commonly use."""
        split = split_reasoning(text, _HARMONY)
        return cls(
            split.rest.removeprefix(_HARMONY_REPLY),
            split.reasoning,
            split.is_finished,
            split.has_one_first_block,
            tools,
        )

    @cached_property
    def _found(self) -> tuple[str, list[Call]]:
        return find_calls(self.reply, self.tools)

    @property
    def content(self) -> str:
        """The reply's text, without its tool calls."""
        return self._found[0].strip()

    @property
    def calls(self) -> list[Call]:
        """Each tool call as its function's name and its arguments."""
        return list(self.library_calls) or self._found[1]

    @property
    def has_malformed_call(self) -> bool:
        """Whether the reply begins a tool call that cannot be read."""
        return calls_begun(self.reply) > len(self.calls)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """The tool calls as a message holds them."""
        return [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in self.calls]


def parse_response(encoder: "Encoder", row: Record, prompt_ids: Sequence[int], ids: Sequence[int]) -> Response:
    """Parse the tokens that a model generated after `prompt_ids`, the prompt of `row`."""
    marks = encoder.marks_for(row)
    tools = row.get("tools")
    text = encoder.decode(encoder.before_stop(ids))
    if marks is None:
        return Response.of_text(text, tools)
    text = text.removeprefix(marks.header)
    # This is how the template says that a completion has no reasoning.
    says_no_reasoning = marks.thought and marks.thought.closing.strip() in marks.opening
    if says_no_reasoning and text.startswith(marks.opening):
        split = split_reasoning(text.removeprefix(marks.opening), marks.thought, is_open=False)
    else:
        is_open = bool(marks.thought and marks.thought.is_open_in(encoder.decode(prompt_ids[-_PROMPT_END_TOKENS:])))
        split = split_reasoning(text, marks.thought, is_open=is_open)
    reply = split.rest.lstrip() if marks.opening.strip() else split.rest
    reply = reply.removeprefix(marks.opening.strip() or marks.opening).removesuffix(marks.ending)
    calls = _library_calls(encoder, prompt_ids, ids, tools) if tools and split.is_finished else []
    return Response(reply, split.reasoning, split.is_finished, split.has_one_first_block, tools, calls)


def _library_calls(encoder: "Encoder", prompt_ids: Sequence[int], ids: Sequence[int], tools: Any) -> list[Call]:
    """Return the calls that the tokenizer's response template finds, if it has one.

    TRL's templates for other tokenizers are not used. `find_calls` reads all of their forms, and they misread one.
    """
    if not getattr(encoder.tokenizer, "response_template", None):
        return []
    prefix = encoder.decode(prompt_ids[-_PROMPT_END_TOKENS:])
    try:
        message = encoder.tokenizer.parse_response(encoder.decode(ids), prefix=prefix, tools=list(tools))
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        return [(function["name"], function["arguments"]) for function in functions]
    except (ValueError, TypeError, LookupError, RecursionError):
        return []  # the model wrote a malformed call


def require_readable_calls(encoder: "Encoder") -> None:
    """Raise a `UserError` unless a tool call, as the chat template writes it, is read back as that call."""
    from burnish.data.tokenization.template_probes import CALL, USER, probe_conversation, probe_tools

    question, turn = probe_conversation(USER, CALL)
    row = {"prompt": [question], "tools": probe_tools()}
    prompt_ids, ids = encoder.completion(row, [turn])
    if parse_response(encoder, row, prompt_ids, ids).tool_calls[:1] != [
        {"type": "function", "function": turn["tool_calls"][0]["function"]}
    ]:
        raise UserError(
            f"The chat template writes a tool call as {json.dumps(encoder.decode(ids), ensure_ascii=False):.200}, "
            "which burnish cannot read back. Give the model's tokenizer a `response_template`, or set `chat_template`."
        )
