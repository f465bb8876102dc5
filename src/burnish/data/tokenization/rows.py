"""Records as the rows of tokens that TRL's collators take, fitted to a length."""

from array import array
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from burnish.data.records import Record, convert_record, prompt_key
from burnish.data.tokenization.chat import Supervise
from burnish.data.tokenization.encoder import IGNORED, Encoder, TokenSequence, Unencodable
from burnish.data.tokenization.packing import bounds_of, list_column

TokenFormat = Literal["demonstrations", "pairs", "scored_pairs", "steps", "unpaired"]
Overlong = Literal["drop", "truncate"]
Row = tuple[list[int], ...]

COLUMNS: dict[TokenFormat, tuple[str, ...]] = {
    "demonstrations": ("input_ids", "labels"),
    "pairs": ("prompt_ids", "chosen_ids", "rejected_ids"),
    "scored_pairs": ("chosen_ids", "rejected_ids"),
    "steps": ("input_ids", "labels"),
    "unpaired": ("prompt_ids", "completion_ids", "is_good"),
}
# A further column, of two numbers that rows with one prompt have in common.
PROMPT_KEY = "prompt_key"


class TooLong(Unencodable):
    """A record is dropped because of `max_length`, which is the user's choice and no fault of the data."""


class EncodedChunk(NamedTuple):
    table: pa.Table
    truncated: int
    dropped: Counter[str]  # records, by reason
    faults: Counter[str]  # those of them that `max_length` does not explain


@dataclass(frozen=True)
class RowEncoder:
    encoder: Encoder
    token_format: TokenFormat
    max_length: int | None
    overlong: Overlong
    supervise: Supervise
    keyed: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        return (*COLUMNS[self.token_format], *([PROMPT_KEY] if self.keyed else []))

    def __call__(self, records: list[Record]) -> EncodedChunk:
        names = self.columns
        values = [array("i") for _ in names]
        lengths: list[list[int]] = [[] for _ in names]
        truncated = 0
        dropped: Counter[str] = Counter()
        faults: Counter[str] = Counter()
        for record in records:
            try:
                rows, was_cut = self._rows(record)
            except Unencodable as reason:
                dropped[str(reason)] += 1
                if not isinstance(reason, TooLong):
                    faults[str(reason)] += 1
                continue
            truncated += was_cut
            key = [array("i", prompt_key(record).to_bytes(8)).tolist()] if self.keyed else []
            for row in rows:
                for column, tokens in enumerate([*row, *key]):
                    values[column].fromlist(tokens)
                    lengths[column].append(len(tokens))
        columns = [
            list_column(np.asarray(tokens), bounds_of(sizes)) for tokens, sizes in zip(values, lengths, strict=True)
        ]
        return EncodedChunk(pa.table(columns, names=names), truncated, dropped, faults)

    def _rows(self, record: Record) -> tuple[list[Row], bool]:
        """The rows of one record, and whether any was cut."""
        if self.token_format == "demonstrations":
            return self._demonstration(*convert_record(record, "demonstrations"))
        if self.token_format == "steps":
            return self._steps(*convert_record(record, "steps"))
        if self.token_format == "unpaired":
            return self._unpaired(convert_record(record, "unpaired"))
        (record,) = convert_record(record, "pairs")
        if self.token_format == "pairs":
            prompt, *sides = self.encoder.pair(record)
            sides, was_cut = self._fitted_sides(sides, len(prompt))
            return [(prompt, *sides)], was_cut
        tools = record.get("tools")
        sides = [self.encoder.conversation(record["prompt"] + record[side], tools) for side in ("chosen", "rejected")]
        sides, was_cut = self._fitted_sides(sides, 0)
        return [tuple(sides)], was_cut

    def _demonstration(self, record: Record) -> tuple[list[Row], bool]:
        sequences = self.encoder.demonstration(record, self.supervise)
        room = self._room(max(len(sequence.input_ids) for sequence in sequences))
        if room is None:
            return list(sequences), False
        cut = [TokenSequence(ids[:room], labels[:room]) for ids, labels in sequences]
        kept: list[Row] = [sequence for sequence in cut if sequence.has_targets()]
        if not kept:
            raise self._nothing_left()
        return kept, True

    def _steps(self, record: Record) -> tuple[list[Row], bool]:
        ids, ends = self.encoder.steps(record, record["completions"])
        label_at = dict(zip(ends, map(int, record["labels"]), strict=True))
        room = self._room(len(ids))
        if room is not None and room <= ends[0]:
            raise self._nothing_left()
        return [(ids[:room], [label_at.get(index, IGNORED) for index in range(room or len(ids))])], bool(room)

    def _unpaired(self, records: list[Record]) -> tuple[list[Row], bool]:
        encoded = [self.encoder.completion(record, record["completion"]) for record in records]
        prompt = encoded[0][0]
        room = self._room(len(prompt) + max(len(answer) for _, answer in encoded))
        if room is not None and room <= len(prompt):
            raise self._nothing_left()
        rows = zip(encoded, records, strict=True)
        return [
            (prompt, answer[: room and room - len(prompt)], [int(one["label"])]) for (_, answer), one in rows
        ], bool(room)

    def _fitted_sides(self, sides: list[list[int]], prompt_length: int) -> tuple[list[list[int]], bool]:
        room = self._room(prompt_length + max(map(len, sides)))
        if room is not None:
            if room <= prompt_length:
                raise self._nothing_left()
            sides = [side[: room - prompt_length] for side in sides]
        if sides[0] == sides[1]:
            reason = "its chosen and rejected answers have the same tokens"
            raise Unencodable(reason) if room is None else TooLong(f"{reason} within max_length ({room})")
        return sides, room is not None

    def _room(self, length: int) -> int | None:
        """The length to cut to, if a cut is needed and allowed."""
        if self.max_length is None or length <= self.max_length:
            return None
        if self.overlong == "drop":
            raise TooLong(f"it is longer than max_length ({self.max_length})")
        return self.max_length

    def _nothing_left(self) -> TooLong:
        return TooLong(f"its prompt alone fills max_length ({self.max_length})")
