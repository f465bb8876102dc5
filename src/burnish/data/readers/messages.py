"""Convert conversations in the OpenAI, ShareGPT and `Human:`/`Assistant:` formats to TRL's messages."""

import re
from collections.abc import Mapping
from typing import Any

from burnish.data.readers.cells import BadRow, as_text, fold_name, parse_bool, parse_cell, parse_json, quote_value
from burnish.data.records import UNFINISHED, Message

# The role for each name that datasets give a speaker.
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}
_SPEAKER_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_CALL_KEYS = ("tool_calls", "function_call")
_PLAIN_ROLES = ("system", "user", "assistant")

_TRANSCRIPT_START = re.compile(r"\s*(?:### )?(?:Human|System):")
_TRANSCRIPT_TURN = re.compile(r"(?:\A|\n|### )(Human|Assistant|System):")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_KEY = re.compile(r"""["'](\w+)["']\s*:""")


def read_messages(value: Any, roles: Mapping[str, str]) -> list[Message]:
    """Return a conversation's messages, without empty system turns.

    `value` is a list of messages or one message (either may be JSON text), or a `Human:`/`Assistant:` transcript.
    `roles` gives the role for each speaker's name.
    """
    if isinstance(value, str):
        value = _split_transcript(value) if is_transcript(value) else parse_cell(value, "the conversation")
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise BadRow(f"the conversation is {quote_value(value)}. Make it a list of messages.")
    turns = [_read_turn(item, roles) for item in value]
    return [turn for turn in turns if turn["role"] != "system" or turn["content"].strip()]


def holds_messages(value: Any) -> bool:
    """Return whether a prompt or a completion is written as messages, and not as one speaker's text."""
    if isinstance(value, str):
        if not _LIST_OF_OBJECTS.match(value):
            return False
        names = _KEY.findall(value)
    else:
        first = value[0] if isinstance(value, list) and value else value
        names = list(first) if isinstance(first, dict) else []
    # Both are needed: [{"from": "Paris", "to": "Rome"}] is an ordinary completion.
    keys = set(map(fold_name, names))
    return not keys.isdisjoint(_SPEAKER_KEYS) and not keys.isdisjoint((*_CONTENT_KEYS, *_CALL_KEYS))


def is_transcript(value: Any) -> bool:
    """Return whether a value is a `Human:`/`Assistant:` transcript."""
    return isinstance(value, str) and bool(_TRANSCRIPT_START.match(value)) and "Assistant:" in value


def text_message(role: str, value: Any) -> Message:
    """Return a message with this role and text, or raise `BadRow` if the text is blank."""
    content = read_content(value)
    if not content or content.isspace():
        raise BadRow(f"the {role}'s turn is empty. Fill it in, or remove the row.")
    return {"role": role, "content": content}


def read_content(value: Any) -> str:
    """Return a turn's content as text. It may be a string, a number, a boolean, None or a list of text parts."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, float) and abs(value) >= 2**63:
        raise BadRow("a turn is a number too large to be read exactly. Put it in quotes.")
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "".join(_text_of_part(part) for part in value)
    if isinstance(value, dict | list):
        raise BadRow(f"a turn is {quote_value(value)}, which is not text. Write it as one string.")
    return as_text(value)


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Return tool schemas in OpenAI's form, which chat templates expect."""
    if isinstance(value, str):
        value = parse_cell(value, "`tools`") if value.strip() else None
    tools = []
    for tool in _listed(value):
        function = _named_function(tool)
        if function is None:
            raise BadRow(f"the tool {quote_value(tool)} has no name. Describe each tool by its JSON schema.")
        tools.append({"type": "function", "function": function})
    return tools


def _read_turn(item: Any, roles: Mapping[str, str]) -> Message:
    if isinstance(item, str) and item.startswith("{"):
        item = parse_json(item, "a message")
    if not isinstance(item, dict):
        raise BadRow(f"the message {quote_value(item)} has no role. Give it `role` and `content`.")
    role = item.get("role")
    content = item.get("content")
    # The fast path, for a message that is already as TRL wants it.
    is_plain = len(item) == 2 and role in _PLAIN_ROLES and roles[role] == role
    if is_plain and isinstance(content, str) and content and not content.isspace():
        return {"role": role, "content": content}
    return _read_rich_turn({fold_name(key): value for key, value in item.items() if value is not None}, roles)


def _read_rich_turn(item: dict[str, Any], roles: Mapping[str, str]) -> Message:
    """Read a message that uses other key or role names, or that has tool calls, reasoning or a weight."""
    speaker = _first_value(item, _SPEAKER_KEYS)
    if speaker is None:
        raise BadRow(f"the message {quote_value(item)} has no role. Give it `role` and `content`.")
    role = roles.get(fold_name(as_text(speaker)))
    if role is None:
        raise BadRow(f"the role {quote_value(speaker)} is unknown. Map it with `roles:` or remove the turn.")

    content = _first_value(item, _CONTENT_KEYS)
    calls = []
    if role == "function_call":
        # ShareGPT writes a tool call as a turn of its own, whose content is the call.
        role = "assistant"
        calls = _read_calls(content)
        content = None
    elif role == "assistant":
        calls = _read_calls(_first_value(item, _CALL_KEYS))

    turn: Message
    if calls:
        turn = {"role": role, "content": read_content(content), "tool_calls": calls}
    elif role == "tool":
        turn = {"role": role, "content": _tool_result(content)}
    elif role == "system":
        turn = {"role": role, "content": read_content(content)}
    else:
        turn = text_message(role, content)

    for key in ("name", "tool_call_id"):
        if item.get(key, "") != "":
            turn[key] = as_text(item[key])
    if role == "assistant":
        if reasoning := _first_value(item, ("reasoning_content", "reasoning", "thinking")):
            turn["reasoning_content"] = read_content(reasoning)
        if UNFINISHED in item:
            is_unfinished = parse_bool(item[UNFINISHED])
            if is_unfinished is None:
                raise BadRow(f"a turn's `{UNFINISHED}` is {quote_value(item[UNFINISHED])}. Make it true or false.")
            if is_unfinished:
                turn[UNFINISHED] = True
        weight = _first_value(item, ("weight", "train", "loss"))
        if weight is not None:
            is_trained_on = parse_bool(weight)
            if is_trained_on is None:
                raise BadRow(f"a turn's weight is {quote_value(weight)}. Use 1 to learn from it and 0 not to.")
            turn["weight"] = int(is_trained_on)
    return turn


def _read_calls(value: Any) -> list[dict[str, Any]]:
    """Return tool calls in OpenAI's form, with their arguments parsed."""
    if isinstance(value, str):
        value = parse_json(value, "a tool call") if value.strip() else None
    calls = []
    for call in _listed(value):
        function = _named_function(call)
        if function is None:
            raise BadRow(f"the tool call {quote_value(call)} has no name. Give it `name` and `arguments`.")
        arguments = _first_value(function, ("arguments", "parameters", "args", "input"))
        while isinstance(arguments, str):  # they may have been encoded as JSON more than once
            arguments = parse_json(arguments, "a tool call's `arguments`") if arguments.strip() else None
        if not isinstance(arguments, dict | None):
            raise BadRow(f"a tool call's arguments are {quote_value(arguments)}. Make them a JSON object.")
        identity = {"id": call["id"]} if call.get("id") else {}
        function = {"name": function["name"], "arguments": arguments or {}}
        calls.append({**identity, "type": "function", "function": function})
    return calls


def _named_function(item: Any) -> dict[str, Any] | None:
    """Return the function of a tool or a tool call, nested under `function` or not. Return None if it has no name."""
    function = item.get("function", item) if isinstance(item, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        return function
    return None


def _tool_result(value: Any) -> str:
    is_parts = isinstance(value, list) and value and all(map(_is_text_part, value))
    return read_content(value) if is_parts or value is None else as_text(value)


def _is_text_part(part: Any) -> bool:
    kinds = ("text", "input_text", "output_text")
    return isinstance(part, dict) and part.get("type") in kinds and isinstance(part.get("text"), str)


def _text_of_part(part: dict[str, Any]) -> str:
    if not _is_text_part(part):
        kind = quote_value(part.get("type", part))
        raise BadRow(f"a turn has a part that is not text ({kind}). Remove the part or the row.")
    return part["text"]


def _split_transcript(text: str) -> list[Message]:
    _, *pieces = _TRANSCRIPT_TURN.split(text.strip())
    turns = [
        {"role": speaker, "content": content.strip()}
        for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    # A prompt ends in a bare `Assistant:`, which only cues the completion.
    return turns[:-1] if turns[-1] == {"role": "Assistant", "content": ""} else turns


def _first_value(item: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
