"""Read a message whose content is a list of parts, as OpenAI, Anthropic, Gemini and Bedrock write them."""

from dataclasses import dataclass, field
from typing import Any

from burnish.data.readers.cells import BadRow, as_text, quote_value
from burnish.data.readers.masks import MARK_KEYS, Span, is_trained
from burnish.data.records import IMAGE_MARK, Message

IMAGE_OUT_OF_PLACE = "an image stands outside the user's turns, where a model takes none. Move it, or remove the row."

_TEXT_TYPES = (None, "text", "input_text", "output_text")
_RESULT_NAMES = ("tool_result", "toolResult", "functionResponse", "function_response")

_CALL_NAMES = ("tool_use", "toolUse", "functionCall", "function_call")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "source", "inline_data", "inlineData")
_KNOWN_KEYS = frozenset((*_RESULT_NAMES, *_CALL_NAMES, *MARK_KEYS, *_IMAGE_KEYS)).union(
    ("type", "text", "value", "content", "id", "name", "input", "tool_use_id"),
    ("thinking", "reasoning", "thought", "reasoningContent"),
    # These are for the provider's servers.
    ("signature", "thoughtSignature", "data", "cache_control", "cachePoint", "detail", "index"),
)


@dataclass
class Parts:
    """The text, images, reasoning, tool calls and tool results of a message whose content is a list of parts."""

    text: str = ""
    untrained: list[Span] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)  # each marked in `text`. None is one that a column holds.
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # of tools, each as a turn
    unread: set[str] = field(default_factory=set)  # keys, and kinds of parts, that are left out


def is_parts(value: Any) -> bool:
    """Return whether a message's content is a list of parts."""
    return isinstance(value, list) and all(isinstance(part, dict) for part in value)


def is_result(part: dict[str, Any]) -> bool:
    """Return whether a part holds a tool's result."""
    return _nested(part, *_RESULT_NAMES) is not None


def read_parts(parts: list[dict[str, Any]]) -> Parts:
    """Sort a message's parts by what they are, or raise `BadRow` for one that is none of those, such as audio."""
    found = Parts()
    for part in parts:
        found.unread.update(key for key, value in part.items() if value and key not in _KNOWN_KEYS)
        reasoning = _reasoning_of(part)
        text = _text_of(part)
        if reasoning is None and text is not None:
            if is_trained(part) is False and text:
                found.untrained.append([len(found.text), len(found.text) + len(text)])
            found.text += text
            continue
        if is_trained(part) is False:
            raise BadRow("a part that is not text is marked as not to be trained on. Mark the whole turn instead.")
        if reasoning is not None:
            found.reasoning += reasoning
        elif _is_image(part):
            found.text += IMAGE_MARK
            found.images.append(part if any(map(part.get, _IMAGE_KEYS)) else None)
        elif call := _nested(part, *_CALL_NAMES):
            found.calls.append({**call, "id": call.get("id") or call.get("toolUseId")})
        elif result := _nested(part, *_RESULT_NAMES):
            found.results.append(_result_turn(result))
        elif part.get("type") == "redacted_thinking":
            found.unread.add("redacted_thinking")
        elif not part.get("cachePoint"):
            kind = quote_value(part.get("type") or next((key for key in part if part[key] is not None), part))
            raise BadRow(f"a turn has a part that is neither text nor an image ({kind}). Remove the part or the row.")
    return found


def result_text(value: Any) -> str:
    """Return a tool's result as text. It may be any JSON value, or a list of text parts."""
    if value is None:
        return ""
    if is_parts(value) and any(part.get("type") in ("image_url", "input_image") for part in value):
        raise BadRow(IMAGE_OUT_OF_PLACE)
    if is_parts(value) and value and all(part.get("type") and _text_of(part) is not None for part in value):
        return read_parts(value).text
    return as_text(value)


def _is_image(part: dict[str, Any]) -> bool:
    if inline := part.get("inline_data") or part.get("inlineData"):  # Gemini's, which may also be audio or video
        return isinstance(inline, dict) and str(inline.get("mime_type") or inline.get("mimeType")).startswith("image/")
    return part.get("type") in _IMAGE_TYPES or (part.get("type") is None and bool(part.get("image")))


def _text_of(part: dict[str, Any]) -> str | None:
    if part.get("type") not in _TEXT_TYPES:
        return None
    # Without a type, only `text` says that it is text.
    keys = ("text", "value", "content") if part.get("type") else ("text",)
    return next((part[key] for key in keys if isinstance(part.get(key), str)), None)


def _reasoning_of(part: dict[str, Any]) -> str | None:
    if part.get("type") in ("thinking", "reasoning"):
        texts = (part.get(key) for key in ("thinking", "reasoning", "text", "value"))
        return next((text for text in texts if isinstance(text, str)), None)
    if part.get("thought"):  # Gemini
        return _text_of(part)
    bedrock = part.get("reasoningContent")
    if isinstance(bedrock, dict) and isinstance(bedrock.get("reasoningText"), dict):
        return _text_of(bedrock["reasoningText"])
    return None


def _nested(part: dict[str, Any], anthropic_type: str, *keys: str) -> dict[str, Any] | None:
    """Return the part if it has Anthropic's type, or else what it holds under one of the others' keys."""
    if part.get("type") == anthropic_type:
        return part
    return next((part[key] for key in keys if isinstance(part.get(key), dict)), None)


def _result_turn(result: dict[str, Any]) -> Message:
    content: Any = result.get("response") if result.get("content") is None else result["content"]
    if is_parts(content) and "response" not in result:
        # Bedrock has parts of JSON beside parts of text.
        pieces = [part if part.get("json") is None else {"text": as_text(part["json"])} for part in content]
        if any(map(_is_image, pieces)):
            raise BadRow(IMAGE_OUT_OF_PLACE)
        content = read_parts(pieces).text
    turn = {"role": "tool", "content": result_text(content)}
    if result.get("name"):
        turn["name"] = as_text(result["name"])
    if identity := result.get("tool_use_id") or result.get("toolUseId") or result.get("id"):
        turn["tool_call_id"] = as_text(identity)
    return turn
