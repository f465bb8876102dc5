"""Tokenizers built on the spot, and shorthand for conversations."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import TokenizersBackend

from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import IGNORED, Encoder, TokenSequence

TURNS = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
# Like a reasoning model's: only the last answer keeps its reasoning block.
REWRITING = TURNS.replace(
    "{{ m.content }}",
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
)
STYLES = ("bytes", "pattern", "spaces")
MARKERS = ("<|open|>", "<|close|>")

_CORPUS = [
    "the user asks the assistant for the weather in the city, and the system answers in 2024\n\n",
    "hello there!  it's one, two, three.\n\n\nthink twice   then answer\n\n",
]
_WORDS = r"'[a-z]|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@cache
def _trained(style: str) -> str:
    """`bytes` splits like GPT-2, `pattern` like Llama 3, and `spaces` prepends a space like SentencePiece."""
    tokenizer = Tokenizer(models.BPE())
    if style == "spaces":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
        alphabet = [*map(chr, range(33, 127)), "\n", "\t", "é"]
    else:
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style == "bytes")
        by_pattern = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_WORDS), "isolated"), as_bytes])
        tokenizer.pre_tokenizer = as_bytes if style == "bytes" else by_pattern
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=len(alphabet) + 70, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer.to_str()


def tiny_tokenizer(
    template: str | dict[str, str] | None = TURNS,
    *,
    style: str = "pattern",
    special: Iterable[str | AddedToken] = MARKERS,
    ordinary: Iterable[str] = (),
    adds_bos: bool = False,
    **named: str,
) -> TokenizersBackend:
    backend = Tokenizer.from_str(_trained(style))
    backend.add_special_tokens(["<s>", "</s>", *special])
    backend.add_tokens([AddedToken(token, normalized=False) for token in ordinary])
    if adds_bos:
        bos = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    named = {"bos_token": "<s>", "eos_token": "</s>", **named}
    return TokenizersBackend(tokenizer_object=backend, chat_template=template, **named)


def tiny_encoder(template: str | None = TURNS, chat: ChatFormat | None = None, **options: Any) -> Encoder:
    return Encoder(tiny_tokenizer(template, **options), chat or ChatFormat())


def tokenizer_for(template: str) -> TokenizersBackend:
    """One that knows the markers in a template's source, as that template's own model would."""
    source = re.sub(r"{#.*?#}", "", template, flags=re.DOTALL)
    barred = r"<[\w/]*[|\uff5c][^<>\s'\"{}]*>"
    special = set(re.findall(rf"{barred}|<(?:start|end)_of_\w+>|\[/?[A-Z_]{{4,}}\]|<<?sop>", source))
    # Some build a role's marker from its name.
    special |= {"<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"}
    ordinary = set(re.findall(r"</?(?:think|tool_call|tool_response|assistant)>", source))
    return tiny_tokenizer(template, special=sorted(special), ordinary=sorted(ordinary), adds_bos=True)


def system(content: str) -> dict[str, Any]:
    return {"role": "system", "content": content}


def user(content: str) -> dict[str, Any]:
    return {"role": "user", "content": content}


def assistant(content: str, **fields: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": content, **fields}


def plain_ids(tokenizer: TokenizersBackend, messages: list[Any], **options: Any) -> list[int]:
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]


def spans(sequence: TokenSequence) -> list[tuple[int, int]]:
    """The start and end of each run of supervised tokens."""
    marks = "".join("-" if label == IGNORED else "x" for label in sequence.labels)
    return [run.span() for run in re.finditer("x+", marks)]


def supervised(encoder: Encoder, sequences: list[TokenSequence]) -> list[list[str]]:
    """The text of each run, by sequence."""
    return [[encoder.decode(one.labels[start:end]) for start, end in spans(one)] for one in sequences]


def tool_result(content: str) -> dict[str, Any]:
    return {"role": "tool", "name": "weather", "tool_call_id": "call00001", "content": content}


def tool_call(**arguments: Any) -> dict[str, Any]:
    call = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return assistant("", tool_calls=[call])


def weather_tools(description: str = "Looks up the sky") -> list[dict[str, Any]]:
    city = {"type": "string", "description": "Where"}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    function = {"name": "weather", "description": description, "parameters": parameters}
    return [{"type": "function", "function": function}]
