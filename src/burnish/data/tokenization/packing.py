"""Put several examples in one row, so that little of a batch is padding.

A packed row lists the lengths of its examples in `seq_lengths`, from which attention is kept inside each.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import pyarrow as pa

from burnish.data.tokenization.encoder import IGNORED

Packing = Literal["bfd", "wrapped"]

# Packing this many tokens at a time bounds memory, and costs about one part-filled row each time.
WINDOW_TOKENS = 4_000_000


def best_fit_decreasing(lengths: list[int], capacity: int) -> list[list[int]]:
    """Indices by bin. Longest first, each goes into the fullest bin that still has room for it."""
    bins: list[list[int]] = []
    bins_by_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []  # the sorted keys of bins_by_room
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[index]
        if length > capacity:
            raise ValueError(f"An example of {length} tokens does not fit a row of {capacity}")
        place = bisect_left(rooms, length)
        if place < len(rooms):
            room = rooms[place]
            chosen = bins_by_room[room].pop()
            if not bins_by_room[room]:
                del bins_by_room[room], rooms[place]
        else:
            room, chosen = capacity, []
            bins.append(chosen)
        chosen.append(index)
        if room - length not in bins_by_room:
            insort(rooms, room - length)
        bins_by_room.setdefault(room - length, []).append(chosen)
    return bins


def pack(
    tables: Iterable[pa.Table], packing: Packing, max_length: int, window_tokens: int = WINDOW_TOKENS
) -> Iterator[pa.Table]:
    """Tables of `input_ids` and `labels`, packed, with `seq_lengths`."""
    windows = _windows(tables, max(window_tokens, max_length))
    if packing == "wrapped":
        return _wrapped(windows, max_length)
    return (_best_fit(window, max_length) for window in windows)


def flat(table: pa.Table, column: str) -> np.ndarray:
    """All the tokens of a column, row after row."""
    return table[column].combine_chunks().flatten().to_numpy()


def list_column(values: np.ndarray, bounds: np.ndarray) -> pa.ListArray:
    """Row `i` is `values[bounds[i]:bounds[i + 1]]`."""
    return pa.ListArray.from_arrays(pa.array(bounds, pa.int32()), pa.array(values, pa.int32()))


def bounds_of(lengths: Iterable[int]) -> np.ndarray:
    return np.cumsum([0, *lengths])


def row_lengths(table: pa.Table) -> list[int]:
    return table["input_ids"].combine_chunks().value_lengths().to_pylist()


def _windows(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    tokens = 0
    for table in tables:
        held.append(table)
        tokens += len(flat(table, "input_ids"))
        if tokens >= size:
            yield pa.concat_tables(held).combine_chunks()
            held, tokens = [], 0
    if tokens:
        yield pa.concat_tables(held).combine_chunks()


def _best_fit(table: pa.Table, max_length: int) -> pa.Table:
    bins = best_fit_decreasing(row_lengths(table), max_length)
    ordered = table.take([index for members in bins for index in members])
    examples = bounds_of(row_lengths(ordered))
    return _rows(flat(ordered, "input_ids"), flat(ordered, "labels"), examples, examples[bounds_of(map(len, bins))])


def _wrapped(windows: Iterable[pa.Table], max_length: int) -> Iterator[pa.Table]:
    """Examples end to end, cut every `max_length` tokens. A window's last row is filled from the next."""
    rest: pa.Table | None = None
    for window in windows:
        table = window if rest is None else pa.concat_tables([rest, window])
        ids, labels, examples = flat(table, "input_ids"), flat(table, "labels"), bounds_of(row_lengths(table))
        end = len(ids) - len(ids) % max_length
        rows = np.arange(0, end + 1, max_length)
        yield _with_targets(_rows(ids[:end], labels[:end], np.union1d(examples[examples < end], rows), rows))
        left = np.union1d([end], examples[examples > end]) - end
        rest = pa.table({"input_ids": list_column(ids[end:], left), "labels": list_column(labels[end:], left)})
    if rest is not None and len(rest):
        examples = bounds_of(row_lengths(rest))
        yield _with_targets(_rows(flat(rest, "input_ids"), flat(rest, "labels"), examples, examples[[0, -1]]))


def _rows(ids: np.ndarray, labels: np.ndarray, examples: np.ndarray, rows: np.ndarray) -> pa.Table:
    """`examples` and `rows` are bounds in `ids`, and every bound of a row is also one of an example."""
    labels = labels.copy()
    # The token before an example's first belongs to another, and must not learn to predict it.
    labels[examples[:-1]] = IGNORED
    return pa.table(
        {
            "input_ids": list_column(ids, rows),
            "labels": list_column(labels, rows),
            "seq_lengths": list_column(np.diff(examples), np.searchsorted(examples, rows)),
        }
    )


def _with_targets(table: pa.Table) -> pa.Table:
    """Wrapping can fill a whole row with a prompt."""
    targets_before = np.concatenate([[0], np.cumsum(flat(table, "labels") != IGNORED)])
    return table.filter(np.diff(targets_before[bounds_of(row_lengths(table))]) > 0)
