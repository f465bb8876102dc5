"""What a row looks like once it is read, and how one shape of row stands in for another.

A record uses TRL's conversational names. Any other key is a column of the user's, kept as it came.
"""

import hashlib
import unicodedata
from enum import StrEnum
from typing import Any, Literal

import orjson

from burnish.errors import UserError

Record = dict[str, Any]
Message = dict[str, Any]
DatasetType = Literal["demonstrations", "pairs", "prompts", "steps", "unpaired"]


class Shape(StrEnum):
    demonstration = "demonstration"
    pair = "pair"
    unpaired = "unpaired"
    steps = "steps"
    prompt = "prompt"
    text = "text"


FIELDS: dict[Shape, tuple[str, ...]] = {
    Shape.demonstration: ("messages",),
    Shape.pair: ("prompt", "chosen", "rejected"),
    Shape.unpaired: ("prompt", "completion", "label"),
    Shape.steps: ("prompt", "completions", "labels"),
    Shape.prompt: ("prompt",),
    Shape.text: ("text",),
}

DESCRIPTIONS: dict[Shape, str] = {
    Shape.demonstration: "demonstrations",
    Shape.pair: "preference pairs",
    Shape.unpaired: "answers with unpaired labels",
    Shape.steps: "answers with step labels",
    Shape.prompt: "prompts alone",
    Shape.text: "raw text",
}

_SERVED_BY: dict[DatasetType, tuple[Shape, ...]] = {
    "demonstrations": (Shape.demonstration, Shape.pair, Shape.text),
    "pairs": (Shape.pair,),
    "prompts": (Shape.prompt, Shape.demonstration, Shape.pair),
    "steps": (Shape.steps,),
    "unpaired": (Shape.unpaired, Shape.pair),
}


def shape_of(record: Record) -> Shape:
    # `text`, `label` and `labels` decide nothing before the others, since users have columns of those names.
    if "messages" in record:
        return Shape.demonstration
    if "chosen" in record:
        return Shape.pair
    if "completion" in record:
        return Shape.unpaired
    if "completions" in record:
        return Shape.steps
    if "prompt" in record:
        return Shape.prompt
    if "text" in record:
        return Shape.text
    raise UserError(f"A record needs `messages`, `prompt` or `text`, and this one has {sorted(record)}.")


def extra_columns(record: Record) -> dict[str, Any]:
    """The user's own columns, which reward functions receive."""
    fields = FIELDS[shape_of(record)]
    return {name: value for name, value in record.items() if name not in fields and name != "tools"}


def can_convert(shape: Shape, dataset_type: DatasetType) -> bool:
    return shape in _SERVED_BY[dataset_type]


def convert_record(record: Record, dataset_type: DatasetType) -> list[Record]:
    """The records that this one becomes for a method that reads `view`."""
    shape = shape_of(record)
    if not can_convert(shape, dataset_type):
        wanted = " or ".join(DESCRIPTIONS[other] for other in _SERVED_BY[dataset_type])
        raise UserError(
            f"The data holds {DESCRIPTIONS[shape]}, which cannot serve as {dataset_type}. Give this stage {wanted}."
        )
    rest = {name: value for name, value in record.items() if name not in FIELDS[shape]}
    if dataset_type == "prompts" and shape is not Shape.prompt:
        answer = _last_answer(record)
        # The calls of a turn that also has text would otherwise be lost.
        calls = (
            {"solution_calls": answer_text({**answer, "content": ""})}
            if answer["content"] and answer.get("tool_calls")
            else {}
        )
        return [{"prompt": prompt_of(record), "solution": answer_text(answer), **calls, **rest}]
    if dataset_type == "demonstrations" and shape is Shape.pair:
        return [{"messages": as_context(record["prompt"]) + record["chosen"], **rest}]
    if dataset_type == "unpaired" and shape is Shape.pair:
        return [
            {**rest, "prompt": record["prompt"], "completion": record[side], "label": side == "chosen"}
            for side in ("chosen", "rejected")
        ]
    return [record]


def as_context(messages: list[Message]) -> list[Message]:
    """The same turns, with the assistant's marked as not to be learned."""
    return [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in messages]


def is_answer(message: Message) -> bool:
    """Whether this is an assistant's turn to learn from."""
    return message["role"] == "assistant" and message.get("weight") != 0


def answer_text(message: Message) -> str:
    """What a turn says. For a turn that only calls tools, the calls as JSON."""
    if message["content"] or not message.get("tool_calls"):
        return message["content"]
    return orjson.dumps([call["function"] for call in message["tool_calls"]]).decode()


def prompt_of(record: Record) -> list[Message]:
    """The turns before the last answer. Raw text counts as one turn of the user's."""
    shape = shape_of(record)
    if shape is Shape.demonstration:
        return record["messages"][: _last_answer_index(record["messages"])]
    if shape is Shape.text:
        return [{"role": "user", "content": record["text"]}]
    return record["prompt"]


def _last_answer(record: Record) -> Message:
    turns = record["messages"] if "messages" in record else record["chosen"]
    return turns[_last_answer_index(turns)]


def _last_answer_index(messages: list[Message]) -> int:
    for index in range(len(messages) - 1, -1, -1):
        if is_answer(messages[index]):
            return index
    raise UserError("A conversation has no assistant turn to learn from. Add one, or remove the row.")


def normalise(text: str) -> str:
    """Text without the differences that do not change what it asks: case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def questions(record: Record) -> list[str]:
    """What the user says in the prompt; the prompt's other turns if the user says nothing.

    The system prompt is left out, since a test question under another one is still that question.
    """
    prompt = prompt_of(record)
    return [turn["content"] for turn in prompt if turn["role"] == "user"] or [
        " ".join(turn["content"] for turn in prompt)
    ]


def turn_keys(record: Record) -> list[int]:
    """The key of the conversation up to each of the user's turns. The last one is the `prompt_key`."""
    digest = hashlib.blake2b(digest_size=8)
    keys = []
    for question in questions(record):
        digest.update(normalise(question).encode() + b"\n")
        keys.append(int.from_bytes(digest.digest()) >> 1)
    return keys


def prompt_key(record: Record) -> int:
    """A 63-bit hash of what a record asks, whatever its shape. Stored datasets and splits depend on it."""
    return turn_keys(record)[-1]
