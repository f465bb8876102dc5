"""Records: what a row looks like once it is read, and how one shape of record converts to another.

A record uses TRL's conversational names. Any other key is a column of the user's, kept as it came.
"""

import hashlib
import unicodedata
from enum import StrEnum
from itertools import zip_longest
from typing import Any, Literal

import orjson

from burnish.errors import UserError

Record = dict[str, Any]
Message = dict[str, Any]
# What a training method reads. `convert_record` turns other shapes into it.
DatasetType = Literal["demonstrations", "pairs", "prompts", "steps", "unpaired"]
# The key of a message that is the start of a longer text. Training does not teach the model to stop after it.
UNFINISHED = "unfinished"
# The key of an assistant's message that lists slices of its text, as [start, end], which are not trained on.
UNTRAINED = "untrained"
# The key of a user's message that lists the names of its images. Its text has the mark once for each, in that order.
IMAGES = "images"
IMAGE_MARK = "<image>"
# The column that holds a row's own variables for the chat template.
TEMPLATE_ARGS = "chat_template_kwargs"
# The column that names the model that wrote a row's completion.
LABELLED_BY = "labelled_by"
# The file, in a dataset and in the models trained on it, with the template that made the prompts from columns.
PROMPT_TEMPLATE = "prompt_template.jinja"


class Shape(StrEnum):
    """Which fields a record has. `FIELDS` lists them for each shape."""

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

# These words also appear in rejected.jsonl.
DESCRIPTIONS: dict[Shape, str] = {
    Shape.demonstration: "demonstrations",
    Shape.pair: "preference pairs",
    Shape.unpaired: "answers with unpaired labels",
    Shape.steps: "answers with step labels",
    Shape.prompt: "prompts alone",
    Shape.text: "raw text",
}

_CONVERTIBLE_SHAPES: dict[DatasetType, tuple[Shape, ...]] = {
    "demonstrations": (Shape.demonstration, Shape.pair, Shape.text),
    "pairs": (Shape.pair,),
    "prompts": (Shape.prompt, Shape.demonstration, Shape.pair),
    "steps": (Shape.steps,),
    "unpaired": (Shape.unpaired, Shape.pair),
}


def shape_of(record: Record) -> Shape:
    """Return a record's shape, judged by its keys."""
    # Users have columns called `text`, `label` and `labels`, so `text` is tried last and the others not at all.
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
    """Return the user's own columns, which reward functions receive."""
    fields = FIELDS[shape_of(record)]
    return {name: value for name, value in record.items() if name not in fields and name != "tools"}


def can_convert(shape: Shape, dataset_type: DatasetType) -> bool:
    """Return whether records of this shape can be converted to `dataset_type`."""
    return shape in _CONVERTIBLE_SHAPES[dataset_type]


def convert_record(record: Record, dataset_type: DatasetType) -> list[Record]:
    """Convert a record for a method that trains on `dataset_type`.

    The result is one record, except that a pair becomes two unpaired ones.
    """
    shape = shape_of(record)
    if not can_convert(shape, dataset_type):
        wanted = " or ".join(DESCRIPTIONS[other] for other in _CONVERTIBLE_SHAPES[dataset_type])
        raise UserError(
            f"The data holds {DESCRIPTIONS[shape]}, which cannot serve as {dataset_type}. Give this stage {wanted}."
        )
    other_columns = {name: value for name, value in record.items() if name not in FIELDS[shape]}
    if dataset_type == "prompts" and shape is not Shape.prompt:
        completion = _last_completion(record)
        converted = {"prompt": prompt_of(record), "solution": turn_text(completion)}
        # `solution` holds only the text of a turn that has both text and tool calls.
        if completion["content"] and completion.get("tool_calls"):
            converted["solution_calls"] = turn_text({**completion, "content": ""})
        return [converted | other_columns]
    if dataset_type == "demonstrations" and shape is Shape.pair:
        return [{"messages": as_context(record["prompt"]) + record["chosen"], **other_columns}]
    if dataset_type == "unpaired" and shape is Shape.pair:
        return [
            {**other_columns, "prompt": record["prompt"], "completion": record[side], "label": side == "chosen"}
            for side in ("chosen", "rejected")
        ]
    return [record]


def as_context(messages: list[Message]) -> list[Message]:
    """Return the same turns with `weight: 0` on the assistant's, so that they are not trained on."""
    return [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in messages]


def is_supervised_turn(message: Message) -> bool:
    """Return whether this is an assistant's turn to train on."""
    return message["role"] == "assistant" and message.get("weight") != 0


def as_unfinished(messages: list[Message]) -> list[Message]:
    """Return the same turns with the last marked as the start of a longer text, which gets no stop token."""
    return [*messages[:-1], messages[-1] | {UNFINISHED: True}]


def turn_text(message: Message) -> str:
    """Return a turn's text. For a turn that only calls tools, return the calls as JSON."""
    if message["content"] or not message.get("tool_calls"):
        return message["content"]
    return orjson.dumps([call["function"] for call in message["tool_calls"]]).decode()


def prompt_of(record: Record) -> list[Message]:
    """Return the turns before the last completion. Raw text counts as one turn of the user's."""
    shape = shape_of(record)
    if shape is Shape.demonstration:
        return record["messages"][: _last_completion_index(record["messages"])]
    if shape is Shape.text:
        return [{"role": "user", "content": record["text"]}]
    return record["prompt"]


def episode_opening(record: Record, is_user_played: bool) -> Record:
    """Return the prompt with which a recorded episode began, so that a model can play it from the start.

    That ends at the user's last turn, or at the first if an environment answers as the user. A row that is a prompt
    already stays as it is.
    """
    if shape_of(record) is Shape.prompt:
        return record
    (row,) = convert_record(record, "prompts")
    roles = [turn["role"] for turn in row["prompt"]]
    asked = 0 if is_user_played else max((index for index, role in enumerate(roles) if role == "user"), default=0)
    end = roles.index("assistant", asked) if "assistant" in roles[asked:] else len(roles)
    return row | {"prompt": row["prompt"][:end]}


def _last_completion(record: Record) -> Message:
    turns = record["messages"] if "messages" in record else record["chosen"]
    return turns[_last_completion_index(turns)]


def _last_completion_index(messages: list[Message]) -> int:
    for index in range(len(messages) - 1, -1, -1):
        if is_supervised_turn(messages[index]):
            return index
    raise UserError("A conversation has no assistant turn to learn from. Add one, or remove the row.")


def images_of(record: Record) -> list[str]:
    """Return the names of a record's images, in order."""
    return [name for turn in record.get("messages") or record.get("prompt") or () for name in turn.get(IMAGES, ())]


def parts_of(turn: Message) -> list[dict[str, str]]:
    """Return a turn that has images as a list of parts, each some text or the name of an image."""
    parts = []
    for text, name in zip_longest(turn["content"].split(IMAGE_MARK), turn[IMAGES]):
        if text:
            parts.append({"type": "text", "text": text})
        if name:
            parts.append({"type": "image", "name": name})
    return parts


def image_key(record: Record) -> int:
    """Return a 63-bit hash of a record's images, or 0 if it has none."""
    names = images_of(record)
    return int(hashlib.blake2b(" ".join(names).encode(), digest_size=8).hexdigest(), 16) >> 1 if names else 0


def normalise(text: str) -> str:
    """Return `text` with its case, spacing and Unicode form made uniform, for comparing prompts."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def questions(record: Record) -> list[str]:
    """Return the text of each of the user's turns in the prompt. If there is none, return the other turns, joined.

    The system prompt is left out, since a test question under another system prompt is still that question.
    """
    prompt = prompt_of(record)
    user_texts = [turn["content"] for turn in prompt if turn["role"] == "user"]
    if user_texts:
        return user_texts
    return [" ".join(turn["content"] for turn in prompt)]


def turn_keys(record: Record) -> list[int]:
    """Return a hash of the prompt, with its images, up to each of the user's turns. The last is the `prompt_key`."""
    digest = hashlib.blake2b(digest_size=8)
    keys = []
    user_turns = [turn for turn in prompt_of(record) if turn["role"] == "user"]
    for turn in user_turns or [{"content": questions(record)[0]}]:
        digest.update("\0".join([normalise(turn["content"]), *turn.get(IMAGES, ())]).encode() + b"\n")
        keys.append(int.from_bytes(digest.digest()) >> 1)
    return keys


def prompt_key(record: Record) -> int:
    """Return a 63-bit hash of a record's prompt, whatever its shape. Stored datasets and splits depend on it."""
    return turn_keys(record)[-1]
