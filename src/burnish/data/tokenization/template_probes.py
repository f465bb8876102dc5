"""What a template does, learned by rendering made-up conversations whose every part can be found again."""

import re
from contextlib import suppress
from typing import NamedTuple

from burnish.data.records import Message
from burnish.data.tokenization.template import ChatTemplate, Tools, Unencodable
from burnish.data.tokenization.text_tokenizer import any_of


class MessageOutline(NamedTuple):
    """A message without its words."""

    role: str
    has_content: bool = True
    has_reasoning: bool = False
    tool_calls: int = 0


class TurnMarkers(NamedTuple):
    """How a template opens and ends an assistant's turn."""

    stops: tuple[str, ...]
    # For templates that end a turn only by starting the next one, or with no token at all.
    implied_stop: str | None
    implied_call_stop: str | None
    # Added tokens that separate turns, whether or not the tokenizer calls them special.
    separators: frozenset[str]
    # What stands between the generation prompt and an answer's first word, and between its last and the stop.
    opening: str
    ending: str


USER, ANSWER = MessageOutline("user"), MessageOutline("assistant")
CALL, RESULT = MessageOutline("assistant", has_content=False, tool_calls=1), MessageOutline("tool")


def outline_of(message: Message) -> MessageOutline:
    return MessageOutline(
        message["role"],
        bool(message.get("content")),
        bool(message.get("reasoning_content")),
        len(message.get("tool_calls") or ()),
    )


def tag(part: str, index: int) -> str:
    return f"zq{part}{index}qz"


def probe_conversation(*outlines: MessageOutline) -> list[Message]:
    """A conversation with a tag in place of each part."""
    messages: list[Message] = []
    unanswered: list[Message] = []
    for index, outline in enumerate(outlines):
        message: Message = {
            "role": outline.role,
            "content": tag("text", index) if outline.has_content else "",
        }
        if outline.has_reasoning:
            message["reasoning_content"] = tag("reasoning", index)
        if outline.tool_calls:
            message["tool_calls"] = [_stand_in_call(index, number) for number in range(outline.tool_calls)]
            unanswered = list(message["tool_calls"])
        if outline.role == "tool" and unanswered:
            call = unanswered.pop(0)
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        messages.append(message)
    return messages


def _stand_in_call(index: int, number: int) -> Message:
    function = {"name": "lookup", "arguments": {"query": tag(f"call{number}x", index)}}
    # Some templates insist on ids of nine characters.
    return {"id": f"{index:05}{number:04}", "type": "function", "function": function}


def probe_tools() -> Tools:
    properties = {"query": {"type": "string", "description": "What to find"}}
    parameters = {"type": "object", "properties": properties, "required": ["query"]}
    function = {"name": "lookup", "description": tag("tool", 0), "parameters": parameters}
    return [{"type": "function", "function": function}]


def sample_renderings(template: ChatTemplate) -> list[str]:
    """Texts that hold every marker that the template ordinarily writes."""
    texts = []
    for outlines, tools in [
        ((USER,), None),
        ((MessageOutline("system"), USER, ANSWER, USER), None),
        ((USER, ANSWER), None),
        ((USER, MessageOutline("assistant", has_reasoning=True)), None),
        ((USER, CALL, RESULT), probe_tools()),
    ]:
        # Many templates take no system prompt, or no tools.
        with suppress(Unencodable):
            as_prompt = outlines[-1].role != "assistant"
            texts.append(template.render(probe_conversation(*outlines), tools, as_prompt=as_prompt))
    return texts


def find_turn_markers(template: ChatTemplate, added: re.Pattern[str], declared_stops: list[str]) -> TurnMarkers:
    """`added` matches the tokenizer's added tokens. `declared_stops` has its EOS first."""
    chat = probe_conversation(USER, ANSWER, USER)
    prompt, answered = template.render(chat[:1], as_prompt=True), template.render(chat[:2])
    closing = answered.partition(tag("text", 1))[2]
    between = closing
    # Some templates take one exchange only.
    with suppress(Unencodable):
        between = _between(template.render(chat, as_prompt=True), tag("text", 1), tag("text", 2))

    after_question = prompt.partition(tag("text", 0))[2]
    if closing == after_question:
        # Asked or not, this template goes on to open another turn.
        closing = "".join(added.findall(closing)[:1])

    written = _closing_token(closing, between, added, declared_stops)
    implied = None if written else next(iter(added.findall(between) or declared_stops), None)
    call_stop, before_result = _probe_tool_call(template, added, [*filter(None, [written]), *declared_stops])
    implied_call_stop = None if written else next(iter(before_result), implied)

    stops = tuple(dict.fromkeys(filter(None, [written or implied, call_stop if written else implied_call_stop])))
    ends = [*stops, *declared_stops]
    separators = frozenset([*ends, *added.findall(between), *added.findall(after_question)[:1], *before_result])
    opening = answered[len(prompt) :].partition(tag("text", 1))[0] if answered.startswith(prompt) else ""
    ending = any_of(ends).split(answered.partition(tag("text", 1))[2])[0]
    return TurnMarkers(stops, implied, implied_call_stop, separators, opening, ending)


def _closing_token(closing: str, between: str, added: re.Pattern[str], declared: list[str]) -> str | None:
    """The token that ends a last turn. What a template writes only after a whole conversation is not it."""
    tokens, shared = added.findall(closing), []
    for token, other in zip(tokens, added.findall(between), strict=False):
        if token != other:
            break
        shared.append(token)
    candidates = shared or tokens
    return next((token for token in candidates if token in declared), candidates[-1] if candidates else None)


def _probe_tool_call(template: ChatTemplate, added: re.Pattern[str], stops: list[str]) -> tuple[str | None, list[str]]:
    """The token that ends a tool call, and those that come after the call's turn and before its result."""
    chat, tools, argument = probe_conversation(USER, CALL, RESULT), probe_tools(), tag("call0x", 1)
    try:
        called, answered = template.render(chat[:2], tools), template.render(chat, tools, as_prompt=True)
    except Unencodable:
        return None, []
    closing = added.findall(called.partition(argument)[2])
    between = added.findall(_between(answered, argument, tag("text", 2)))
    stop = next((token for token in closing if token in stops), closing[-1] if closing else None)
    return stop, between[len(closing) :]


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]
