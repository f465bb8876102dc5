"""Convert conversations in providers' formats, ShareGPT's and `Human:`/`Assistant:` transcripts to TRL's messages."""

import re
from collections.abc import Mapping
from typing import Any

from burnish.data.readers.cells import BadRow, as_text, parse_bool, parse_cell, parse_json, quote_value
from burnish.data.readers.images import listed_images
from burnish.data.readers.masks import DETAIL_KEYS, MARK_KEYS, has_trained_text, is_trained, own_spans, untrained_spans
from burnish.data.readers.parts import IMAGE_OUT_OF_PLACE, Parts, is_parts, is_result, read_parts, result_text
from burnish.data.records import IMAGE_MARK, IMAGES, UNFINISHED, UNTRAINED, Message, is_supervised_turn
from burnish.data.row_template import fold_name

# The role for each name that datasets give a speaker.
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}
SPEAKER_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_CALL_KEYS = ("tool_calls", "function_call")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_KNOWN_KEYS = frozenset((*SPEAKER_KEYS, *_CONTENT_KEYS, *_CALL_KEYS, *REASONING_KEYS, *MARK_KEYS, *DETAIL_KEYS)) | {
    "name",
    "tool_call_id",
    IMAGES,
    UNFINISHED,
    UNTRAINED,
}
_EXCHANGE_ROLES = {"input": "user", "output": "assistant"}
_PLAIN_ROLES = ("system", "user", "assistant")

_TRANSCRIPT_START = re.compile(r"\s*(?:### )?(?:Human|System):")
_TRANSCRIPT_TURN = re.compile(r"(?:\A|\n|### )(Human|Assistant|System):")
_THOUGHT_BEFORE_CALL = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_KEY = re.compile(r"""["'](\w+)["']\s*:""")


def read_messages(value: Any, roles: Mapping[str, str], unread: set[str] | None = None) -> list[Message]:
    """Return a conversation's messages, without empty system turns.

    `value` is a list of messages or one message (either may be JSON text), or a `Human:`/`Assistant:` transcript.
    `roles` gives the role for each speaker's name. The keys of messages that are not read are added to `unread`.
    """
    if isinstance(value, str):
        value = _split_transcript(value) if is_transcript(value) else parse_cell(value, "the conversation")
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise BadRow(f"the conversation is {quote_value(value)}. Make it a list of messages.")
    unread = set() if unread is None else unread
    turns: list[Message] = []
    for item in value:
        new_turns = _read_turns(item, roles, unread)
        if turns and turns[-1]["role"] == "assistant" and _is_call_turn(item, roles):
            turns[-1] = _with_calls(turns[-1], *new_turns)
        else:
            turns += new_turns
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
    return not keys.isdisjoint(SPEAKER_KEYS) and not keys.isdisjoint((*_CONTENT_KEYS, *_CALL_KEYS))


def is_transcript(value: Any) -> bool:
    """Return whether a value is a `Human:`/`Assistant:` transcript."""
    return isinstance(value, str) and bool(_TRANSCRIPT_START.match(value)) and "Assistant:" in value


def text_message(role: str, value: Any) -> Message:
    """Return a message with this role and text, or raise `BadRow` if the text is blank. A user's may have images."""
    if role == "user" and is_parts(value):
        parts = read_parts(value)
        if parts.images and not (parts.reasoning or parts.calls or parts.results):
            return {"role": role, "content": parts.text, IMAGES: parts.images}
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
    if is_parts(value):
        parts = read_parts(value)
        if parts.reasoning or parts.calls or parts.results:
            raise BadRow("a turn has reasoning, a tool call or a result where only text can be. Correct its role.")
        if parts.images:
            raise BadRow(IMAGE_OUT_OF_PLACE)
        return parts.text
    if isinstance(value, dict | list):
        raise BadRow(f"a turn is {quote_value(value)}, which is not text. Write it as one string.")
    return as_text(value)


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Return tool schemas in OpenAI's form, which chat templates expect."""
    if isinstance(value, str):
        value = parse_cell(value, "`tools`") if value.strip() else None
    tools = []
    for tool in (declared for entry in _listed(value) for declared in _declarations(entry)):
        function = _named_function(tool)
        if function is None:
            raise BadRow(f"the tool {quote_value(tool)} has no name. Describe each tool by its JSON schema.")
        tools.append({"type": "function", "function": _with_parameters(function)})
    return tools


def _read_turns(item: Any, roles: Mapping[str, str], unread: set[str]) -> list[Message]:
    """Read one message of a file. It is several turns if it holds an exchange, or the results of tools."""
    if isinstance(item, str) and item.startswith("{"):
        item = parse_json(item, "a message")
    if not isinstance(item, dict):
        raise BadRow(f"the message {quote_value(item)} has no role. Give it `role` and `content`.")
    role = item.get("role")
    content = item.get("content")
    # The fast path, for a message that is already as TRL wants it.
    is_plain = len(item) == 2 and role in _PLAIN_ROLES and roles[role] == role
    if is_plain and isinstance(content, str) and content and not content.isspace():
        return [{"role": role, "content": content}]

    item = {fold_name(key): value for key, value in item.items() if value is not None}
    speaker = _first_value(item, SPEAKER_KEYS)
    if speaker is None:
        return _read_exchange(item, roles, unread)
    role = roles.get(fold_name(as_text(speaker)))
    if role is None:
        raise BadRow(f"the role {quote_value(speaker)} is unknown. Map it with `roles:` or remove the turn.")
    unread.update(key for key, value in item.items() if key not in _KNOWN_KEYS and value not in ("", [], {}))
    content = _first_value(item, _CONTENT_KEYS)
    if role != "function_call" and is_parts(content) and (role != "tool" or any(map(is_result, content))):
        unread.update(read_parts(content).unread)
    if role in ("assistant", "function_call"):
        turn = _assistant_turn(item, content, is_call=role == "function_call")
    elif role != "system" and is_parts(content) and any(map(is_result, content)):
        # Anthropic, Gemini and Bedrock send the results of tools as parts of the user's turn.
        parts = read_parts(content)
        rest = [part for part in content if not is_result(part)] if parts.images else parts.text
        return [*parts.results, text_message("user", rest)] if parts.text.strip() else parts.results
    elif role == "tool":
        turn = {"role": role, "content": result_text(content)}
    elif role == "system":
        turn = {"role": role, "content": read_content(content)}
    else:
        turn = text_message(role, content)
    if item.get(IMAGES):
        _add_own_images(turn, listed_images(item[IMAGES]))
    return [turn | {key: as_text(item[key]) for key in ("name", "tool_call_id") if item.get(key, "") != ""}]


def _add_own_images(turn: Message, images: list[Any]) -> None:
    """Add the images that a message lists under a key. They come first, unless its text marks their places."""
    if turn["role"] != "user":
        raise BadRow(IMAGE_OUT_OF_PLACE)
    if IMAGE_MARK not in turn["content"]:
        turn["content"] = IMAGE_MARK * len(images) + turn["content"]
    turn[IMAGES] = [*filter(None, turn.get(IMAGES, ())), *images]


def _read_exchange(item: dict[str, Any], roles: Mapping[str, str], unread: set[str]) -> list[Message]:
    """Read an object whose keys are speakers, such as {"human": ..., "assistant": ...}."""
    speakers = {key: _EXCHANGE_ROLES.get(key) or roles.get(key) for key in item}
    if not {"user", "assistant"} <= set(speakers.values()):
        raise BadRow(f"the message {quote_value(item)} has no role. Give it `role` and `content`.")
    rest = {key: value for key, value in item.items() if speakers[key] not in _PLAIN_ROLES}
    turns = []
    for role in _PLAIN_ROLES:
        for key in item:
            if speakers[key] == role:
                turns += _read_turns({**rest, "role": role, "content": item[key]}, ROLES, unread)
    return turns


def _assistant_turn(item: dict[str, Any], content: Any, *, is_call: bool) -> Message:
    """Read an assistant's message, with its reasoning, its tool calls and its marks."""
    if is_call:
        # ShareGPT writes a tool call as a turn of its own, whose content is the call.
        thought = _THOUGHT_BEFORE_CALL.match(content) if isinstance(content, str) else None
        parts = Parts(reasoning=thought[1].strip()) if thought else Parts()
        content = content[thought.end() :] if thought else content
        is_tagged = isinstance(content, str) and content.lstrip().startswith("<tool_call>")
        calls = [
            call for one in (_TAGGED_CALL.findall(content) if is_tagged else [content]) for call in _read_calls(one)
        ]
    else:
        parts = read_parts(content) if is_parts(content) else Parts(read_content(content))
        calls = _read_calls(parts.calls) + _read_calls(_first_value(item, _CALL_KEYS))
    if parts.images:
        raise BadRow(IMAGE_OUT_OF_PLACE)
    if parts.results:
        raise BadRow("an assistant's turn holds a tool's result. Move it to a turn of its own.")
    turn: Message
    if calls:
        turn = {"role": "assistant", "content": parts.text, "tool_calls": calls}
    else:
        turn = text_message("assistant", parts.text)
    if reasoning := read_content(_first_value(item, REASONING_KEYS)) or parts.reasoning:
        turn["reasoning_content"] = reasoning
    if UNFINISHED in item:
        is_unfinished = parse_bool(item[UNFINISHED])
        if is_unfinished is None:
            raise BadRow(f"a turn's `{UNFINISHED}` is {quote_value(item[UNFINISHED])}. Make it true or false.")
        if is_unfinished:
            turn[UNFINISHED] = True

    if (is_trained_on := is_trained(item)) is not None:
        turn["weight"] = int(is_trained_on)
    untrained = parts.untrained + own_spans(item.get(UNTRAINED), parts.text)
    if details := _first_value(item, DETAIL_KEYS):
        untrained += untrained_spans(details, parts.text)
    if untrained and not (calls or reasoning or has_trained_text(parts.text, untrained)):
        turn["weight"] = 0
    elif untrained:
        turn[UNTRAINED] = untrained
    return turn


def _is_call_turn(item: Any, roles: Mapping[str, str]) -> bool:
    speaker = _first_value(item, SPEAKER_KEYS) if isinstance(item, dict) else None
    return isinstance(speaker, str) and roles.get(fold_name(speaker)) == "function_call"


def _with_calls(turn: Message, calling: Message) -> Message:
    """Return an assistant's turn with the calls of the turn after it. A model writes both before it stops."""
    if is_supervised_turn(turn) != is_supervised_turn(calling):
        raise BadRow("only some of one turn's text and tool calls are marked to be trained on. Mark them alike.")
    return {**calling, **turn, "tool_calls": [*turn.get("tool_calls", ()), *calling.get("tool_calls", ())]}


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


def _declarations(tool: Any) -> list[Any]:
    """Return the functions in one entry of `tools`. Gemini lists several in one, and Bedrock nests each."""
    if isinstance(tool, dict):
        if declared := _first_value(tool, ("functionDeclarations", "function_declarations")):
            return [_with_lower_case_types(function) for function in _listed(declared)]
        if tool.get("toolSpec"):
            return [tool["toolSpec"]]
    return [tool]


def _with_lower_case_types(schema: Any) -> Any:
    """Return one of Gemini's schemas with JSON Schema's types: "object" for its "OBJECT"."""
    if isinstance(schema, dict):
        return {
            key: value.lower() if key == "type" and isinstance(value, str) else _with_lower_case_types(value)
            for key, value in schema.items()
        }
    return list(map(_with_lower_case_types, schema)) if isinstance(schema, list) else schema


def _with_parameters(function: dict[str, Any]) -> dict[str, Any]:
    """Return a function whose schema is under `parameters`, where chat templates look for it."""
    for key in ("input_schema", "inputSchema", "parametersJsonSchema"):
        if isinstance(schema := function.get(key), dict):
            others = {name: value for name, value in function.items() if name != key}
            return others | {"parameters": schema.get("json", schema)}
    return function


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
