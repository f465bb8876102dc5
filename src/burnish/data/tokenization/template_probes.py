"""Find out what a chat template does, by rendering made-up conversations with a unique tag in each part."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from burnish.data.records import Message
from burnish.data.tokenization.reasoning import KNOWN_MARKERS, ThoughtMarkers
from burnish.data.tokenization.template import ChatTemplate, Tools, Unencodable
from burnish.data.tokenization.text_tokenizer import any_of


class MessageOutline(NamedTuple):
    """Which parts a message has, without their text."""

    role: str
    has_content: bool = True
    has_reasoning: bool = False
    tool_calls: int = 0


class TurnMarkers(NamedTuple):
    """How a template opens and ends an assistant's turn."""

    stops: tuple[str, ...]
    # The stop to append after text or a tool call, if the template ends a turn only by starting another, or never.
    implied_stop: str | None
    implied_call_stop: str | None
    # Added tokens that separate turns, whether or not the tokenizer calls them special.
    separators: frozenset[str]
    # What stands between the generation prompt and a completion's first word, and between its last and the stop.
    opening: str
    ending: str
    thought: ThoughtMarkers | None = None
    header: str = ""  # of the assistant's turn, which after a tool's result some templates leave to the model


USER = MessageOutline("user")
ANSWER = MessageOutline("assistant")
CALL = MessageOutline("assistant", has_content=False, tool_calls=1)
RESULT = MessageOutline("tool")
THOUGHT = MessageOutline("assistant", has_reasoning=True)

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_FIRST_TAG = re.compile(r"\s*(?:<[^<>]*>|\[[^\[\]]*\])\s*")


def outline_of(message: Message) -> MessageOutline:
    """Return a message's outline."""
    return MessageOutline(
        message["role"],
        bool(message.get("content")),
        bool(message.get("reasoning_content")),
        len(message.get("tool_calls") or ()),
    )


def tag(part: str, index: int) -> str:
    """Return a nonsense word that stands for one part of message `index`, and that no template writes itself."""
    return f"zq{part}{index}qz"


def probe_conversation(*outlines: MessageOutline) -> list[Message]:
    """Return a conversation with these outlines, and a tag in place of each part."""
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
    """Return a list of one made-up tool, whose description is a tag."""
    properties = {"query": {"type": "string", "description": "What to find"}}
    parameters = {"type": "object", "properties": properties, "required": ["query"]}
    function = {"name": "lookup", "description": tag("tool", 0), "parameters": parameters}
    return [{"type": "function", "function": function}]


def sample_renderings(template: ChatTemplate) -> list[str]:
    """Return a few rendered conversations, which hold every marker that the template ordinarily writes."""
    texts = []
    for outlines, tools in [
        ((USER,), None),
        ((MessageOutline("system"), USER, ANSWER, USER), None),
        ((USER, ANSWER), None),
        ((USER, THOUGHT), None),
        ((USER, CALL, RESULT), probe_tools()),
    ]:
        # Many templates take no system prompt, or no tools.
        with suppress(Unencodable):
            as_prompt = outlines[-1].role != "assistant"
            texts.append(template.render(probe_conversation(*outlines), tools, as_prompt=as_prompt))
    return texts


def shows(template: ChatTemplate, part: str, outlines: tuple[MessageOutline, ...], tools: Tools = None) -> bool:
    """Return whether the template writes the tag `part` for a conversation with these outlines."""
    with suppress(Unencodable):
        return part in template.render(probe_conversation(*outlines), tools)
    return False


def needs_parts(template: ChatTemplate) -> bool:
    """Return whether the template reads a message's content only as a list of parts, as LLaVA's does."""
    question = tag("text", 0)
    return not shows(template, question, (USER,)) and shows(replace(template, needs_parts=True), question, (USER,))


def with_its_terms(template: ChatTemplate) -> ChatTemplate:
    """Return the template, set to get messages in the form that it reads. Templates differ in a few details."""
    question, argument, reasoning = tag("text", 0), tag("call0x", 1), tag("reasoning", 1)
    template = replace(template, needs_parts=needs_parts(template))
    if not shows(template, question, (USER,)) and shows(replace(template, needs_tool_list=True), question, (USER,)):
        template = replace(template, needs_tool_list=True)
    as_text = replace(template, has_text_arguments=True)
    if not shows(template, argument, (USER, CALL), probe_tools()) and shows(
        as_text, argument, (USER, CALL), probe_tools()
    ):
        template = as_text
    by_key = (replace(template, reasoning_key=key) for key in _REASONING_KEYS)
    return next((one for one in by_key if shows(one, reasoning, (USER, THOUGHT))), template)


def find_thought_markers(template: ChatTemplate) -> ThoughtMarkers | None:
    """Return the markers around the template's reasoning, or None if it has no place for any."""
    known = next(
        (
            one
            for one in KNOWN_MARKERS
            if one.opening.split()[0] in template.source or one.closing.strip() in template.source
        ),
        None,
    )
    chat = probe_conversation(USER, THOUGHT)
    question, reasoning, answer = tag("text", 0), tag("reasoning", 1), tag("text", 1)
    try:
        prompt = template.render(chat[:1], as_prompt=True).partition(question)[2]
        plain = _between(template.render(probe_conversation(USER, ANSWER)), question, answer)
        before, found, after = template.render(chat).partition(question)[2].partition(reasoning)
    except Unencodable:
        return known
    between = after.partition(answer)[0]
    if not found or not between.strip():
        return known
    if known and known.closing.strip() in between and (start := before.rfind(known.opening.strip())) >= 0:
        return ThoughtMarkers(before[start:], between)
    # The block opens with what follows the prompt or, if the prompt itself opens it, with what that adds.
    opening = before[len(prompt) :] if before.startswith(prompt) and before != prompt else prompt.removeprefix(plain)
    closing = _FIRST_TAG.match(between)
    if not (opening.strip() and closing):
        return known
    header = between[closing.end() :].removesuffix(plain.removeprefix(prompt))
    return ThoughtMarkers(opening, closing[0], header)


def find_turn_markers(template: ChatTemplate, added: re.Pattern[str], declared_stops: list[str]) -> TurnMarkers:
    """Return how the template opens and ends an assistant's turn.

    `added` matches the tokenizer's added tokens. `declared_stops` are the model's stop tokens, with its EOS first.
    """
    chat = probe_conversation(USER, ANSWER, USER)
    question_tag, completion_tag, next_question_tag = (tag("text", index) for index in range(3))
    prompt = template.render(chat[:1], as_prompt=True)
    exchange = template.render(chat[:2])

    # What the template writes after the question, after a last completion, and between a completion and the next turn.
    after_question = prompt.partition(question_tag)[2]
    after_completion = exchange.partition(completion_tag)[2]
    between = after_completion
    # Some templates take one exchange only.
    with suppress(Unencodable):
        between = _between(template.render(chat, as_prompt=True), completion_tag, next_question_tag)
    closing = after_completion
    if closing == after_question:
        # This template opens another turn even without a generation prompt. Only its first token closes this one.
        closing = "".join(added.findall(closing)[:1])

    written_stop = _closing_token(closing, between, added, declared_stops)
    known_stops = [written_stop, *declared_stops] if written_stop else declared_stops
    call_stop, before_result = _probe_tool_call(template, added, known_stops)
    implied_stop = implied_call_stop = None
    if written_stop:
        candidates = [written_stop, call_stop]
    else:
        # The token that opens the next turn has to serve, or failing that the model's EOS.
        implied_stop = next(iter(added.findall(between) or declared_stops), None)
        implied_call_stop = before_result[0] if before_result else implied_stop
        candidates = [implied_stop, implied_call_stop]
    stops = tuple(dict.fromkeys(stop for stop in candidates if stop))

    all_stops = [*stops, *declared_stops]
    separators = frozenset([*all_stops, *added.findall(between), *added.findall(after_question)[:1], *before_result])
    thought = find_thought_markers(template)
    header = added.split(after_question, maxsplit=1)[-1].lstrip()
    header = header if added.match(header) else ""
    if thought and not (exchange.startswith(prompt) or thought.is_open_in(prompt)):
        prompt = thought.without_last_block(prompt)
        exchange = prompt + thought.without_first_block(exchange[len(prompt) :]) if exchange.startswith(prompt) else ""
    opening = exchange[len(prompt) :].partition(completion_tag)[0] if exchange.startswith(prompt) else ""
    ending = any_of(all_stops).split(after_completion)[0]
    return TurnMarkers(stops, implied_stop, implied_call_stop, separators, opening, ending, thought, header)


def _closing_token(closing: str, between: str, added: re.Pattern[str], declared: list[str]) -> str | None:
    """Return the token that ends an assistant's turn, or None if the template writes none.

    `closing` follows a last turn, and `between` one in the middle. Tokens that both start with are preferred, since
    some templates add a further token at the end of a whole conversation.
    """
    tokens = added.findall(closing)
    shared = []
    for token, other in zip(tokens, added.findall(between), strict=False):
        if token != other:
            break
        shared.append(token)
    return _pick_stop(shared or tokens, declared)


def _pick_stop(tokens: list[str], known_stops: list[str]) -> str | None:
    """Return the first of `tokens` that is known to be a stop token, or else the last of them."""
    for token in tokens:
        if token in known_stops:
            return token
    return tokens[-1] if tokens else None


def _probe_tool_call(template: ChatTemplate, added: re.Pattern[str], stops: list[str]) -> tuple[str | None, list[str]]:
    """Return the token that ends a tool call, and the tokens between the call's turn and its result."""
    chat = probe_conversation(USER, CALL, RESULT)
    tools = probe_tools()
    argument = tag("call0x", 1)
    try:
        with_call = template.render(chat[:2], tools)
        with_result = template.render(chat, tools, as_prompt=True)
    except Unencodable:
        return None, []
    closing = added.findall(with_call.partition(argument)[2])
    between = added.findall(_between(with_result, argument, tag("text", 2)))
    return _pick_stop(closing, stops), between[len(closing) :]


def _between(text: str, first: str, second: str) -> str:
    """Return the part of `text` between two tags."""
    return text.partition(first)[2].partition(second)[0]
