"""Turn the columns of one row into a record."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from burnish.data.readers.cells import BYTES, BadRow, as_text, parse_bool, parse_cell, parse_json, quote_value
from burnish.data.readers.columns import ColumnMapping, map_columns, unknown_columns
from burnish.data.readers.expressions import value_of
from burnish.data.readers.images import IMAGE_COLUMNS, ImageReader, is_image, is_list, listed_images, place_images
from burnish.data.readers.messages import (
    ROLES,
    holds_messages,
    is_transcript,
    read_content,
    read_messages,
    read_tools,
    text_message,
)
from burnish.data.readers.vendors import with_usual_names
from burnish.data.records import (
    DESCRIPTIONS,
    FIELDS,
    IMAGE_MARK,
    IMAGES,
    TEMPLATE_ARGS,
    Message,
    Record,
    Shape,
    as_context,
    is_supervised_turn,
    shape_of,
)
from burnish.data.row_template import find_column, fold_name
from burnish.data.sources import Source

# A leftover column with one of these names would change the record's shape, so it gets the prefix `original_`.
_RESERVED = ("messages", "prompt", "chosen", "rejected", "completion", "completions", "tools")
_CONVERSATIONS = ("messages", "prompt", "chosen", "rejected", "completion")
_MAX_CACHED_LAYOUTS = 1000
_MEDIA_COLUMNS = frozenset(("videos", "audios", "video", "audio"))
_MEDIA_PLACEHOLDER = re.compile(r"<(video|audio)>")
_MEDIA_FILE = re.compile(r"[^\n]*\.(mp4|mov|mkv|avi|webm|wav|mp3|flac|ogg|m4a)", re.IGNORECASE)
# In JSON, a whole value. One inside a text, as in HTML, is after an escaped quote.
_INLINE_MEDIA = re.compile(r'(?<!\\)"data:(image|audio|video|application)/[\w.+-]+;base64,')


class RowNormalizer:
    """The converter from one file's rows to records. Given a `shape`, it rejects rows of any other shape.

    With `has_images`, whatever a column `image` holds is read as an image.
    """

    def __init__(
        self, source: Source, shape: Shape | None = None, images: ImageReader | None = None, has_images: bool = False
    ) -> None:
        self._has_images = has_images or not source.columns.keys().isdisjoint(IMAGE_COLUMNS)
        self._images = images or ImageReader()
        self._mapping = source.columns
        self._roles = ROLES | {fold_name(speaker): role for speaker, role in source.roles.items()}
        self._shape = shape
        self._layouts: dict[tuple[str, ...], ColumnMapping] = {}
        self.unread_keys: set[str] = set()  # on the messages of the rows so far

    def columns(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return a row's columns under their usual names, with one more for each path or template in `columns`."""
        added = {
            expression: value_of(expression, fields)
            for expression in self._mapping.values()
            if expression is not None and find_column(expression, fields) is None
        }
        usual = with_usual_names(fields)
        if usual is not fields:
            usual |= {name: fields[name] for name in self._mapping.values() if name in fields and name not in usual}
        return usual | {name: value for name, value in added.items() if value is not None} if added else usual

    def layout(self, fields: dict[str, Any]) -> ColumnMapping:
        """Return what a row's columns stand for. It is cached, since most rows of a file have the same columns."""
        columns = tuple(fields)
        if columns not in self._layouts:
            if len(self._layouts) > _MAX_CACHED_LAYOUTS:
                self._layouts.clear()
            self._layouts[columns] = map_columns(columns, self._mapping)
        return self._layouts[columns]

    def record(self, fields: dict[str, Any]) -> Record:
        """Return a row's record, or raise `BadRow`. Columns that are no part of the record are passed on with it."""
        fields = self.columns(fields)
        layout = self.layout(fields)
        row = _Row(fields, layout, self._roles, self.unread_keys)
        record = row.record(raw_text=self._shape is Shape.text)
        if self._shape is not None and shape_of(record) is not self._shape:
            raise BadRow(
                f"the file holds {DESCRIPTIONS[self._shape]}, and this row reads as "
                f"{DESCRIPTIONS[shape_of(record)]}. Complete it, or move it to a file of its own."
            )
        if row.has("tools") and "text" not in record:
            tools = read_tools(row.take("tools"))
            if tools:
                record["tools"] = tools
        self._add_images(record, row)
        if row.has("solution"):
            record["solution"] = row.take("solution")
        for name, column in layout.renamed.items():
            record[name] = fields[column]
            row.used.add(column)
        if len(row.used) < len(fields):
            for name, value in fields.items():
                if name in row.used:
                    continue
                if name not in _RESERVED and name not in record:
                    record[name] = value
                elif value is not None:
                    record[f"original_{name}"] = value
        if len(record) > 1:
            self._check_other_columns(record)
        return record

    def _add_images(self, record: Record, row: "_Row") -> None:
        """Read the images of the row's column and of its turns' parts."""
        turns = [turn for name in _CONVERSATIONS for turn in record.get(name, ())]
        column = None
        if row.has_column(IMAGES):
            # A column `image` may also hold text, such as the name of a container's image.
            value = row.peek(IMAGES)
            is_meant = self._has_images or is_list(value) or is_image(value)
            if is_meant or any(IMAGE_MARK in turn["content"] for turn in turns):
                column = listed_images(row.take(IMAGES))
        elif self._has_images and self._mapping.keys().isdisjoint(IMAGE_COLUMNS):
            column = []  # a mark in the text then lacks its image
        if column is not None or any(IMAGES in turn for turn in turns):
            place_images(record, column, self._images)

    def refuse_unread_media(self, record: Record) -> None:
        """Raise `BadRow` if the record still holds bytes or a data URL. Remove those that `columns` leaves out."""
        fields = FIELDS[shape_of(record)]
        for name, value in list(record.items()):
            if name in fields and f'"{BYTES}' in as_text([value]):
                raise BadRow("a turn is bytes, and not text. Save that column as text.")
            if name in fields or not _INLINE_MEDIA.search(as_text([value])):
                continue
            if name not in self._mapping:
                raise BadRow(
                    f"the column `{name}` holds a file, which the model would not see. If it is an image, set "
                    f"`columns: {{image: {name}}}`. To leave it out, set `columns: {{{name}: null}}`."
                )
            del record[name]

    def _check_other_columns(self, record: Record) -> None:
        """Check and convert, in place, those of the user's columns that bear on training."""
        if record.get(TEMPLATE_ARGS) is not None:
            record[TEMPLATE_ARGS] = _template_args(record[TEMPLATE_ARGS])
        if isinstance(record.get("enable_thinking"), bool):  # verl's column
            record[TEMPLATE_ARGS] = {"enable_thinking": record["enable_thinking"], **(record.get(TEMPLATE_ARGS) or {})}
        if "margin" in record and "chosen" in record:
            record["margin"] = _margin(record["margin"])
        for name in _MEDIA_COLUMNS.intersection(record):
            is_listed = isinstance(record[name], list if name.endswith("s") else dict)
            is_needed = is_listed or _MEDIA_FILE.fullmatch(str(record[name])) or _MEDIA_PLACEHOLDER.search(str(record))
            if record[name] and is_needed and name not in self._mapping:
                raise BadRow(
                    f"the row has `{name}`, and burnish reads only text and images. Remove the row or, if its text "
                    f"stands alone, set `columns: {{{name}: null}}`."
                )


class _Row:
    """One row, addressed by part. It tracks which columns have been used, since the rest are passed on."""

    def __init__(
        self, fields: dict[str, Any], layout: ColumnMapping, roles: Mapping[str, str], unread: set[str]
    ) -> None:
        self._fields = fields
        self._columns = layout.parts
        self._messages = partial(read_messages, roles=roles, unread=unread)
        self.used: set[str] = set()

    def has(self, part: str) -> bool:
        """Return whether the row has a value for this part."""
        return part in self._columns and self._fields[self._columns[part]] is not None

    def has_column(self, part: str) -> bool:
        """Return whether a column stands for this part, even if it is empty in this row."""
        return part in self._columns

    def peek(self, part: str) -> Any:
        """Return a part's value, without marking its column as used."""
        return self._fields[self._columns[part]]

    def take(self, part: str) -> Any:
        """Return a part's value, or None if it has no column, and mark that column as used."""
        if part not in self._columns:
            return None
        self.used.add(self._columns[part])
        return self._fields[self._columns[part]]

    def record(self, *, raw_text: bool) -> Record:
        """Return the record that the row's parts make. With `raw_text`, a transcript under `text` stays text."""
        if self.has("chosen") or self.has("rejected"):
            return self._pair()
        if self.has("completions"):
            return self._reasoning_steps()
        if self.has("messages"):
            turns = self._with_preamble(self._messages(self.take("messages")))
            if self.has("completion") and turns and turns[-1]["role"] != "assistant":
                return self._with_completion(turns, self._completion("completion"))
            return self._conversation(turns)
        if self.has("prompt"):
            if self.has("completion"):
                return self._with_completion(self._prompt(), self._completion("completion"))
            return {"prompt": _checked_prompt(self._prompt())}
        if self.has("completion"):
            raise BadRow("the row has a completion but no prompt. Add one, or name its column with `columns:`.")
        if self.has("text"):
            text = read_content(self.take("text"))
            if is_transcript(text) and not raw_text:
                return self._conversation(self._with_preamble(self._messages(text)))
            if text.strip():
                return {"text": text}
        if any(part in self._columns for part in ("messages", "prompt", "text", "chosen")):
            raise BadRow("the row is empty. Fill it in, or remove it.")
        raise BadRow(unknown_columns(self._fields))

    def _conversation(self, turns: list[Message]) -> Record:
        if not any(turn["role"] == "assistant" for turn in turns):
            return {"prompt": _checked_prompt(turns)}
        if self.has("label"):
            if turns[-1]["role"] != "assistant":
                raise BadRow("the labelled conversation does not end in an assistant turn. Remove its last turn.")
            return self._with_completion(turns[:-1], turns[-1:])
        if not any(map(is_supervised_turn, turns)):
            raise BadRow("every assistant turn has `weight: 0`, so nothing is learned. Remove the row.")
        if not any(map(is_supervised_turn, turns[1:])):
            raise BadRow("the assistant's turn has no prompt before it. Add the user's turn.")
        return {"messages": turns}

    def _with_completion(self, prompt: list[Message], completion: list[Message]) -> Record:
        """Return a labelled completion if the row has a label, and otherwise a demonstration."""
        prompt = _checked_prompt(prompt)
        completion = _checked_completion(completion)
        if self.has("label"):
            return {"prompt": prompt, "completion": completion, "label": _label(self.take("label"))}
        # Assistant turns inside a prompt are only context, but those of Alpaca's `history` are trained on.
        if not self.has("history"):
            prompt = as_context(prompt)
        return {"messages": prompt + completion}

    def _pair(self) -> Record:
        context, chosen = self._chosen()
        if not self.has("rejected"):
            raise BadRow("the pair has no `rejected` completion. Add it, or name its column with `columns:`.")
        # The rejected side may be empty: raters do see empty completions, and reject them.
        rejected_value = self.take("rejected")
        is_empty = isinstance(rejected_value, str) and not rejected_value.strip()
        rejected = [{"role": "assistant", "content": ""}] if is_empty else self._completion("rejected")
        if context and rejected and rejected[0]["role"] != "assistant":
            chosen = context + chosen
        if _trimmed(chosen) == _trimmed(rejected):
            raise BadRow("the chosen and the rejected completion are the same. Remove the row.")
        if chosen and chosen[0]["role"] != "assistant":
            # Each side is a whole conversation, and the turns that they share are the prompt.
            shared = _shared_prompt_length(chosen, rejected)
            prompt = chosen[:shared]
            chosen = chosen[shared:]
            rejected = rejected[shared:]
            # A `prompt` column then adds only a system turn that the sides lack.
            prompt_column = self.take("prompt")
            if holds_messages(prompt_column) and prompt[0]["role"] != "system":
                system_turns = [turn for turn in self._messages(prompt_column) if turn["role"] == "system"]
                prompt = system_turns + prompt
            prompt = self._with_preamble(prompt)
        else:
            prompt = self._with_preamble(context) if context else self._prompt()
        return {
            "prompt": _checked_prompt(prompt),
            "chosen": _checked_completion(chosen),
            "rejected": _checked_completion(rejected),
        }

    def _chosen(self) -> tuple[list[Message], list[Message]]:
        """Return a pair's chosen side, after the turns before it if they came in the same column."""
        if self.has("chosen"):
            return [], self._completion("chosen")
        # ms-swift has a demonstration, with the rejected completion beside it.
        is_beside = "chosen" not in self._columns and parse_bool(self.take("rejected")) is None
        if is_beside and self.has("completion"):
            return [], self._completion("completion")
        if is_beside and self.has("messages"):
            turns = self._messages(self.take("messages"))
            if len(turns) > 1 and turns[-1]["role"] == "assistant":
                return turns[:-1], turns[-1:]
        raise BadRow("the pair has no `chosen` completion. Add it, or name its column with `columns:`.")

    def _reasoning_steps(self) -> Record:
        steps = _list(self.take("completions"), "completions")
        labels = _list(self.take("labels"), "labels")
        if len(steps) != len(labels):
            raise BadRow(f"the row has {len(steps)} steps and {len(labels)} labels. Give each step one label.")
        return {
            "prompt": _checked_prompt(self._prompt()),
            "completions": [text_message("assistant", step)["content"] for step in steps],
            "labels": [_label(label) for label in labels],
        }

    def _prompt(self) -> list[Message]:
        if not self.has("prompt"):
            turns = self._messages(self.take("messages")) if self.has("messages") else []
            return self._with_preamble(turns)
        value = self.take("prompt")
        if holds_messages(value) or (is_transcript(value) and value.rstrip().endswith("Assistant:")):
            return self._with_preamble(self._messages(value))
        if "input" in self._columns:
            pieces = (read_content(value), read_content(self.take("input")))
            value = "\n\n".join(piece for piece in pieces if piece.strip())
        return self._with_preamble([text_message("user", value)])

    def _completion(self, part: str) -> list[Message]:
        value = self.take(part)
        if holds_messages(value) or (part != "completion" and is_transcript(value)):
            return self._messages(value)
        return [text_message("assistant", value)]

    def _with_preamble(self, turns: list[Message]) -> list[Message]:
        """Return the turns, preceded by those of the `system` and `history` columns."""
        history = self.take("history")
        if history not in (None, "", [], "[]"):
            turns = self._history(_list(history, "history")) + turns
        system = read_content(self.take("system"))
        if not system.strip():
            return turns
        if not turns or turns[0]["role"] != "system":
            return [{"role": "system", "content": system}, *turns]
        if turns[0]["content"] != system:
            raise BadRow("the `system` column and the conversation give different system prompts. Keep one.")
        return turns

    def _history(self, history: list[Any]) -> list[Message]:
        if holds_messages(history):
            return self._messages(history)
        if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in history):
            raise BadRow("`history` is not a list of [prompt, completion]. Fix it, or set `columns: {history: null}`.")
        turns = []
        for prompt, completion in history:
            turns += [text_message("user", prompt), text_message("assistant", completion)]
        return turns


def _checked_prompt(prompt: list[Message]) -> list[Message]:
    if not prompt:
        raise BadRow("the row has no prompt. Add one, or name its column with `columns:`.")
    if prompt[-1]["role"] == "assistant":
        raise BadRow("the prompt ends in the assistant's turn. End it with the user's.")
    return prompt


def _checked_completion(completion: list[Message]) -> list[Message]:
    if not completion or completion[0]["role"] != "assistant" or not any(map(is_supervised_turn, completion)):
        raise BadRow("a completion does not start with an assistant's turn to learn from. Fix its role or weight.")
    return completion


def _shared_prompt_length(chosen: list[Message], rejected: list[Message]) -> int:
    """Return how many turns two conversations share. They must first differ at an assistant turn."""
    for index, (chosen_turn, rejected_turn) in enumerate(zip(chosen, rejected, strict=False)):
        if chosen_turn != rejected_turn:
            if chosen_turn["role"] == rejected_turn["role"] == "assistant":
                return index
            break
    raise BadRow("the two sides are not completions of one prompt. Make them the same up to an assistant turn.")


def _trimmed(turns: list[Message]) -> list[Message]:
    return [{**turn, "content": turn["content"].strip()} for turn in turns]


def _label(value: Any) -> bool:
    label = parse_bool(value)
    if label is None:
        raise BadRow(
            f"the label {quote_value(value)} is neither true nor false. Fix it or, if that column does not "
            "judge the completion, set `columns: {label: null}`."
        )
    return label


def _template_args(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        value = parse_json(value, f"`{TEMPLATE_ARGS}`") if value.strip() else {}
    if not isinstance(value, dict):
        raise BadRow(f"`{TEMPLATE_ARGS}` is {quote_value(value)}. Make it a JSON object.")
    # Arrow gives each row the keys of the others, as nulls.
    return {name: argument for name, argument in value.items() if argument is not None}


def _margin(value: Any) -> float | None:
    if value is None or value == "":
        return None
    with suppress(TypeError, ValueError):
        if math.isfinite(float(value)):
            return float(value)
    raise BadRow(
        f"the pair's `margin` is {quote_value(value)}. Make it a number or, if it is no margin for a reward model, "
        "rename it, as in `columns: {remark: margin}`."
    )


def _list(value: Any, name: str) -> list[Any]:
    if isinstance(value, str):
        value = parse_cell(value, f"`{name}`")
    if not isinstance(value, list) or not value:
        raise BadRow(f"`{name}` is {quote_value(value)}. Make it a list that is not empty.")
    return value
