"""Find the tool calls in a completion, in the forms in which chat templates write them.

There are four families. The arguments are tags, or JSON after the function's name, or Python, or a call is one JSON
object. tests/data/tokenization/test_trl_templates.py reads back the calls of every template that TRL ships.
"""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from burnish.data.tokenization.reasoning import split_reasoning

Call = tuple[str, Any]  # a function's name and its arguments
Tools = Sequence[dict[str, Any]] | None
_Found = Iterator[tuple[int, str, Any]]  # each call after the place where it starts

_NAME = r"(?P<name>[\w.-]+?)"
_BAR = "\uff5c"  # DeepSeek's tokens have a full-width bar, and a block for a space
_TAGGED_CALLS = [
    (re.compile(call, re.DOTALL), re.compile(argument, re.DOTALL))
    for call, argument in [
        (  # Qwen3-Coder, Qwen3.5, Nemotron, Seed
            r"<function=(?P<name>[^>]+)>(?P<body>.*?)</function>",
            r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
        (  # MiniMax, DeepSeek V3.2 and V4, Muse
            r"(?: ?to=[\w.-]+<\|message\|><[^<>]*>\s*)?"
            r'<[^<>"]*invoke name="(?P<name>[^"]+)">(?P<body>.*?)</[^<>]*invoke>',
            r'<[^<>"]*parameter name="(?P<key>[^"]+)"[^<>]*>(?P<value>.*?)</[^<>]*parameter>',
        ),
        (  # GLM, Laguna
            rf"<tool_call>\s*{_NAME}\s*(?P<body><arg_key>.*?)?</tool_call>",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
    ]
]
_NAMES_BEFORE_JSON = [
    re.compile(pattern + r"\s*(?=\{)")
    for pattern in [
        rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",  # Mistral
        rf"(?:<\|channel\|>commentary)? ?to=functions\.{_NAME}(?:[ <][^{{]{{0,60}}?)?<\|message\|>",  # gpt-oss
        rf"<{_BAR}tool.call.begin{_BAR}>(?:function<{_BAR}tool.sep{_BAR}>)?{_NAME}(?:<{_BAR}tool.sep{_BAR}>|\n```json)",
        rf"<\|tool_call_begin\|>(?:functions\.)?{_NAME}(?::\d+)?<\|tool_call_argument_begin\|>",  # Kimi
        rf"(?:<\|tool_call:begin\|>\w*)?<\|tool_call:name\|>{_NAME}<\|tool_call:args\|>",  # Solar
        r"(?:\A|>>>)(?!all\n)(?P<name>[\w.-]+)\n(?=\{\")",  # Functionary
    ]
]
_GEMMA_CALL = re.compile(rf"<\|tool_call>call:{_NAME}(?P<body>\{{.*?\}})<tool_call\|>", re.DOTALL)
_GEMMA_TEXT_OR_KEY = re.compile(r'<\|"\|>(?P<text>.*?)<\|"\|>|(?<=[{,])\s*(?P<key>[^{}\[\],:<"]+?)\s*:', re.DOTALL)
_PYTHON_CALLS = re.compile(
    r"<\|tool_call_start\|>\[(.*?)\]<\|tool_call_end\|>|<function_calls>(.*?)</function_calls>", re.DOTALL
)
_APERTUS_CALLS = re.compile(r"<\|tools_prefix\|>(.*?)<\|tools_suffix\|>", re.DOTALL)
_CALL_OPENINGS = (
    "<tool_call>",
    "<function=",
    "[TOOL_CALLS]",
    "to=functions.",
    "<|tool_call>",
    "<|tool_call_begin|>",
    "<|tool_call_start|>",
    'invoke name="',
)
_JSON_WORDS = {"true": True, "false": False, "null": None}
# What a template writes between the content and the first call: tags, and the start of a list.
_OPENS_CALLS = re.compile(r"(?:<\|start\|>assistant|<[^<>\n]{1,40}>|\[[A-Z_]+\]|[\s\[])*\Z")
_COMMENTARY = re.compile(r"\A(?: ?to=|<\|channel\|>)commentary<\|message\|>")
_LONGEST_OPENING = 200
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def calls_in(text: str) -> list[Call]:
    """Return the tool calls in a completion, ignoring any in its reasoning."""
    return find_calls(split_reasoning(text).rest)[1]


def find_calls(text: str, tools: Tools = None) -> tuple[str, list[Call]]:
    """Return the text beside the tool calls, and the calls. `tools` tell an argument "7" from the number 7."""
    known = {tool["function"]["name"] for tool in tools or ()}
    families = (
        _tagged(text, tools),
        _named_json(text, known),
        _gemma(text),
        _python(text),
        _apertus(text),
        _json(text),
    )
    for family in families:
        if found := list(family):
            return _content(text, found[0][0], found[-1][0]), [(name, given) for _, name, given in found]
    return text, []


def calls_begun(text: str) -> int:
    """Return at least how many tool calls a text begins, whether or not they can be read."""
    return max(map(text.count, _CALL_OPENINGS))


def _content(text: str, first_call: int, last_call: int) -> str:
    """Return the text before the calls or, as Gemma 4 writes it, after the tag that closes the last."""
    cut = max(0, first_call - _LONGEST_OPENING)
    before = _COMMENTARY.sub("", text[:cut] + _OPENS_CALLS.sub("", text[cut:first_call]))
    _, closes, after = text[last_call:].rpartition("|>")
    return before if before.strip() or not closes or after.lstrip().startswith(("{", "<")) else after


def _tagged(text: str, tools: Tools) -> _Found:
    for call, argument in _TAGGED_CALLS:
        for match in call.finditer(text):
            name, body = match["name"], match["body"] or ""
            arguments = {
                one["key"]: one["value"] if _is_text(tools, name, one["key"]) else _value_or_text(one["value"])
                for one in argument.finditer(body)
            }
            yield match.start(), name, arguments or _value_or_text(body.strip() or "{}")


def _is_text(tools: Tools, name: str, key: str) -> bool:
    """Return whether the schema of the tool `name` says that this argument is a string."""
    for tool in tools or ():
        if tool["function"]["name"] == name:
            with suppress(LookupError, TypeError, AttributeError):
                schema = tool["function"]["parameters"]["properties"][key]
                types = [option["type"] for option in schema.get("anyOf", [schema])]
                return types in (["string"], ["string", "null"], [["string", "null"]])
    return False


def _named_json(text: str, known: set[str]) -> _Found:
    for pattern in _NAMES_BEFORE_JSON:
        for match in pattern.finditer(text):
            # Functionary's form has no marker, so any word on a line above some JSON would pass for a call.
            if pattern is not _NAMES_BEFORE_JSON[-1] or match["name"] in known:
                with suppress(*_UNREADABLE):
                    yield match.start(), match["name"], json.JSONDecoder().raw_decode(text, match.end())[0]


def _gemma(text: str) -> _Found:
    """Read Gemma 4's calls, whose JSON has bare keys and a token for its quotes."""

    def quoted(match: re.Match[str]) -> str:
        return json.dumps(match["text"]) if match["key"] is None else json.dumps(match["key"]) + ":"

    for match in _GEMMA_CALL.finditer(text):
        with suppress(*_UNREADABLE):
            yield match.start(), match["name"], _literal(_GEMMA_TEXT_OR_KEY.sub(quoted, match["body"]))


def _python(text: str) -> _Found:
    """Read calls such as `f(a=1)`, which LFM2 separates with commas and Olmo 3 with line breaks."""
    for match in _PYTHON_CALLS.finditer(text):
        source = match[2] or (match[1] or "").replace("\n", "\\n")  # LFM2 writes a string's line breaks as they are
        with suppress(*_UNREADABLE):
            for statement in ast.parse(source.strip()).body:
                value = getattr(statement, "value", None)
                for call in value.elts if isinstance(value, ast.Tuple) else [value]:
                    if isinstance(call, ast.Call) and not call.args:
                        yield (
                            match.start(),
                            ast.unparse(call.func),
                            {one.arg: _literal(one.value) for one in call.keywords},
                        )


def _apertus(text: str) -> _Found:
    for match in _APERTUS_CALLS.finditer(text):
        with suppress(*_UNREADABLE):
            for call in json.loads(match[1]):
                for name, arguments in dict(call).items():
                    yield match.start(), name, arguments


def _json(text: str) -> _Found:
    """Find each JSON object that has a name and arguments, also one that is nested in another object."""
    decoder = json.JSONDecoder()
    start = 0
    while (start := text.find("{", start)) >= 0:
        with suppress(*_UNREADABLE):
            candidate, end = decoder.raw_decode(text, start)
            name = candidate.get("name", candidate.get("tool_name"))
            keys = [key for key in ("arguments", "parameters", "args") if key in candidate]
            if isinstance(name, str) and keys:
                arguments = candidate[keys[0]]
                # Inkling writes the name in front of the object too.
                place = len(text[:start].removesuffix(f"{name}<|content_invoke_tool_json|>"))
                yield place, name, _value_or_text(arguments) if isinstance(arguments, str) else arguments
                start = end - 1
        start += 1


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _literal(value: str | ast.expr) -> Any:
    """Evaluate JSON, or a Python literal that may hold JSON's `true`, `false` and `null`. Templates write both."""
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
        value = ast.parse(value.strip(), mode="eval").body
    # The round trip refuses what JSON has no word for, such as a set.
    return json.loads(json.dumps(ast.literal_eval(_JsonWords().visit(value))))


def _value_or_text(text: str) -> Any:
    """Return the value that `text` spells, or the text itself if it spells none."""
    with suppress(*_UNREADABLE):
        return json.loads(text)
    if text.strip() in ("True", "False", "None") or text.lstrip().startswith(("[", "{")):
        with suppress(*_UNREADABLE):
            return _literal(text)
    return text.strip()
