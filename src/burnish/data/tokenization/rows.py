"""Turn records into the rows of tokens that TRL's collators take, dropping or truncating those that are too long."""

from array import array
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from burnish.data.records import TEMPLATE_ARGS, Record, convert_record, image_key, prompt_key
from burnish.data.tokenization.chat import Supervise
from burnish.data.tokenization.encoder import IGNORED, Encoder, Unencodable
from burnish.data.tokenization.packing import bounds_of, list_column

TokenFormat = Literal["demonstrations", "pairs", "rewarded", "scored_pairs", "steps", "unpaired"]
Overlong = Literal["drop", "truncate"]
Row = tuple[list[int], ...]

# A pair's margin and a row's reward, each as the 32 bits of its float, since every column is a list of such integers.
MARGIN_BITS, REWARD_BITS = "margin_bits", "reward_bits"
COLUMNS: dict[TokenFormat, tuple[str, ...]] = {
    "demonstrations": ("input_ids", "labels"),
    "pairs": ("prompt_ids", "chosen_ids", "rejected_ids"),
    "rewarded": ("input_ids", "labels", REWARD_BITS),
    "scored_pairs": ("chosen_ids", "rejected_ids", MARGIN_BITS),
    "steps": ("input_ids", "labels"),
    "unpaired": ("prompt_ids", "completion_ids", "is_good"),
}
# The column that `keyed` adds: the prompt's 64-bit key as two 32-bit numbers, since every column is a list of those.
PROMPT_KEY = "prompt_key"


class TooLong(Unencodable):
    """A record is dropped because of `max_length`, which is the user's choice and no fault of the data."""


class EncodedChunk(NamedTuple):
    """The rows made from a chunk of records, and how many records were truncated or dropped."""

    table: pa.Table
    truncated: int
    dropped: Counter[str]  # records, by reason
    faults: Counter[str]  # those of them that `max_length` does not explain


@dataclass(frozen=True)
class RowEncoder:
    """A function from a chunk of records to rows in `token_format`. It is sent to worker processes.

    Each method for a format returns the rows of one record, and whether any of them was truncated.
    """

    encoder: Encoder
    token_format: TokenFormat
    max_length: int | None
    overlong: Overlong
    supervise: Supervise
    keyed: bool = False
    keyed_by_image: bool = False

    @property
    def has_images(self) -> bool:
        """Whether rows may have image tokens, which need 64 bits."""
        return self.encoder.images is not None

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the table's columns."""
        names = COLUMNS[self.token_format]
        return (*names, PROMPT_KEY) if self.keyed else names

    def __call__(self, records: list[Record]) -> EncodedChunk:
        """Encode the records. One that cannot be encoded is dropped, and counted by its reason."""
        names = self.columns
        values = [array("q" if self.has_images else "i") for _ in names]
        lengths: list[list[int]] = [[] for _ in names]
        truncated = 0
        dropped: Counter[str] = Counter()
        faults: Counter[str] = Counter()
        for record in records:
            try:
                rows, was_truncated = self._rows(record)
            except Unencodable as reason:
                dropped[str(reason)] += 1
                if not isinstance(reason, TooLong):
                    faults[str(reason)] += 1
                continue
            if was_truncated:
                truncated += 1
            if self.keyed:
                whole_key = (self.keyed_by_image and image_key(record)) or prompt_key(record)
                key = array("i", whole_key.to_bytes(8)).tolist()
                rows = [(*row, key) for row in rows]
            for row in rows:
                for column, tokens in enumerate(row):
                    values[column].fromlist(tokens)
                    lengths[column].append(len(tokens))
        columns = [
            list_column(np.asarray(tokens), bounds_of(sizes)) for tokens, sizes in zip(values, lengths, strict=True)
        ]
        return EncodedChunk(pa.table(columns, names=names), truncated, dropped, faults)

    def _rows(self, record: Record) -> tuple[list[Row], bool]:
        """Return the rows of one record, and whether any was truncated."""
        if self.token_format == "demonstrations":
            return self._demonstration(*convert_record(record, "demonstrations"))
        if self.token_format == "rewarded":
            rows, was_truncated = self._demonstration(*convert_record(record, "demonstrations"))
            return [(*row, _float_bits(record.get("reward"), "reward")) for row in rows], was_truncated
        if self.token_format == "steps":
            return self._steps(*convert_record(record, "steps"))
        if self.token_format == "unpaired":
            return self._unpaired(convert_record(record, "unpaired"))
        (record,) = convert_record(record, "pairs")
        if self.token_format == "pairs":
            prompt, *sides = self.encoder.pair(record)
            sides, was_truncated = self._fitted_sides(sides, len(prompt))
            return [(prompt, *sides)], was_truncated
        # A reward model reads each side as a whole conversation.
        sides = [
            self.encoder.conversation(record["prompt"] + record[side], record.get("tools"), record.get(TEMPLATE_ARGS))
            for side in ("chosen", "rejected")
        ]
        sides, was_truncated = self._fitted_sides(sides, 0)
        return [(*sides, _float_bits(record.get("margin") or 0, "margin"))], was_truncated

    def _demonstration(self, record: Record) -> tuple[list[Row], bool]:
        sequences = self.encoder.demonstration(record, self.supervise)
        cut_at = self._truncation_length(max(len(sequence.input_ids) for sequence in sequences))
        if cut_at is None:
            return list(sequences), False
        cut = [sequence.cut(cut_at) for sequence in sequences]
        kept: list[Row] = [sequence for sequence in cut if sequence.has_targets()]
        if not kept:
            raise self._nothing_left()
        return kept, True

    def _steps(self, record: Record) -> tuple[list[Row], bool]:
        ids, step_ends = self.encoder.steps(record, record["completions"])
        # Only the last token of each reasoning step has a label.
        labels = [IGNORED] * len(ids)
        for end, label in zip(step_ends, record["labels"], strict=True):
            labels[end] = int(label)
        cut_at = self._truncation_length(len(ids))
        if cut_at is None:
            return [(ids, labels)], False
        if cut_at <= step_ends[0]:
            raise self._nothing_left()
        return [(ids[:cut_at], labels[:cut_at])], True

    def _unpaired(self, records: list[Record]) -> tuple[list[Row], bool]:
        """Encode one labelled completion, or the two that a pair has become. They have the same prompt."""
        encoded = [self.encoder.completion(record, record["completion"]) for record in records]
        prompt = encoded[0][0]
        completions = [completion for _, completion in encoded]
        cut_at = self._truncation_length(len(prompt) + max(map(len, completions)))
        if cut_at is not None:
            if cut_at <= len(prompt):
                raise self._nothing_left()
            completions = [completion[: cut_at - len(prompt)] for completion in completions]
        rows: list[Row] = [
            (prompt, completion, [int(record["label"])])
            for completion, record in zip(completions, records, strict=True)
        ]
        return rows, cut_at is not None

    def _fitted_sides(self, sides: list[list[int]], prompt_length: int) -> tuple[list[list[int]], bool]:
        """Truncate a pair's two sides to fit after the prompt, and check that they still differ."""
        cut_at = self._truncation_length(prompt_length + max(map(len, sides)))
        if cut_at is not None:
            if cut_at <= prompt_length:
                raise self._nothing_left()
            sides = [side[: cut_at - prompt_length] for side in sides]
        if sides[0] == sides[1]:
            reason = "its chosen and rejected completions have the same tokens"
            raise Unencodable(reason) if cut_at is None else TooLong(f"{reason} within max_length ({cut_at})")
        return sides, cut_at is not None

    def _truncation_length(self, length: int) -> int | None:
        """Return the length to truncate to, or None if `length` fits. Raise `TooLong` if truncating is not allowed."""
        if self.max_length is None or length <= self.max_length:
            return None
        if self.overlong == "drop":
            raise TooLong(f"it is longer than max_length ({self.max_length})")
        return self.max_length

    def _nothing_left(self) -> TooLong:
        return TooLong(f"its prompt alone fills max_length ({self.max_length})")


def _float_bits(value: Any, column: str) -> list[int]:
    with suppress(TypeError, ValueError):
        if np.isfinite(number := np.array([float(value)], np.float32)).all():
            return number.view(np.int32).tolist()
    raise Unencodable(f"its `{column}` is not a number")
