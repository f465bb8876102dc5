"""Pack several examples into one row, so that little of a batch is padding.

A packed row lists the lengths of its examples in `seq_lengths`, which keeps attention inside each example.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import pyarrow as pa

from burnish.data.tokenization.encoder import IGNORED

# `bfd` (best-fit decreasing) keeps examples whole. `wrapped` cuts them at the ends of rows.
Packing = Literal["bfd", "wrapped"]

# Packing this many tokens at a time bounds memory, and costs about one part-filled row each time.
WINDOW_TOKENS = 4_000_000


def best_fit_decreasing(lengths: list[int], capacity: int) -> list[list[int]]:
    """Divide the indices of `lengths` among bins of size `capacity`, and return each bin's indices.

    Longest first, each item goes into the fullest bin that still has room for it.
    """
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
            room = capacity
            chosen = []
            bins.append(chosen)
        chosen.append(index)
        if room - length not in bins_by_room:
            insort(rooms, room - length)
        bins_by_room.setdefault(room - length, []).append(chosen)
    return bins


def pack(
    tables: Iterable[pa.Table], packing: Packing, max_length: int, window_tokens: int = WINDOW_TOKENS
) -> Iterator[pa.Table]:
    """Pack tables of `input_ids` and `labels` into rows of at most `max_length` tokens, adding `seq_lengths`."""
    windows = _windows(tables, max(window_tokens, max_length))
    if packing == "wrapped":
        return _wrapped(windows, max_length)
    return (_best_fit(window, max_length) for window in windows)


def flat(table: pa.Table, column: str) -> np.ndarray:
    """Return all the tokens of a column as one array, row after row."""
    return table[column].combine_chunks().flatten().to_numpy()


def list_column(values: np.ndarray, bounds: np.ndarray) -> pa.ListArray:
    """Return a column of lists, in which row `i` is `values[bounds[i]:bounds[i + 1]]`."""
    return pa.ListArray.from_arrays(pa.array(bounds, pa.int32()), pa.array(values))


def bounds_of(lengths: Iterable[int]) -> np.ndarray:
    """Return the offset at which each of these lengths starts, followed by their total."""
    return np.cumsum([0, *lengths])


def row_lengths(table: pa.Table) -> list[int]:
    """Return the number of tokens in each row."""
    return table["input_ids"].combine_chunks().value_lengths().to_pylist()


def _windows(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """Join consecutive tables into ones of at least `size` tokens. The last may be smaller."""
    held: list[pa.Table] = []
    tokens = 0
    for table in tables:
        held.append(table)
        tokens += len(flat(table, "input_ids"))
        if tokens >= size:
            yield pa.concat_tables(held).combine_chunks()
            held = []
            tokens = 0
    if tokens:
        yield pa.concat_tables(held).combine_chunks()


def _best_fit(table: pa.Table, max_length: int) -> pa.Table:
    bins = best_fit_decreasing(row_lengths(table), max_length)
    ordered = table.take([index for members in bins for index in members])
    example_bounds = bounds_of(row_lengths(ordered))
    row_bounds = example_bounds[bounds_of(map(len, bins))]
    return _packed_table(flat(ordered, "input_ids"), flat(ordered, "labels"), example_bounds, row_bounds)


def _wrapped(windows: Iterable[pa.Table], max_length: int) -> Iterator[pa.Table]:
    """Join examples end to end, and cut every `max_length` tokens. A window's last row is filled from the next."""
    rest: pa.Table | None = None
    for window in windows:
        table = window if rest is None else pa.concat_tables([rest, window])
        ids, labels = flat(table, "input_ids"), flat(table, "labels")
        example_bounds = bounds_of(row_lengths(table))
        end = len(ids) - len(ids) % max_length  # of the last full row
        row_bounds = np.arange(0, end + 1, max_length)
        # An example that crosses a row's end becomes two pieces.
        piece_bounds = np.union1d(example_bounds[example_bounds < end], row_bounds)
        yield _with_targets(_packed_table(ids[:end], labels[:end], piece_bounds, row_bounds))
        rest_bounds = np.union1d([end], example_bounds[example_bounds > end]) - end
        rest = pa.table(
            {"input_ids": list_column(ids[end:], rest_bounds), "labels": list_column(labels[end:], rest_bounds)}
        )
    if rest is not None and len(rest):
        example_bounds = bounds_of(row_lengths(rest))
        one_row = example_bounds[[0, -1]]
        yield _with_targets(_packed_table(flat(rest, "input_ids"), flat(rest, "labels"), example_bounds, one_row))


def _packed_table(ids: np.ndarray, labels: np.ndarray, example_bounds: np.ndarray, row_bounds: np.ndarray) -> pa.Table:
    """Cut flat tokens into rows. Both bounds are offsets in `ids`, and each row's bound is also an example's."""
    labels = labels.copy()
    # The token before an example's first belongs to another example, and must not learn to predict it.
    labels[example_bounds[:-1]] = IGNORED
    return pa.table(
        {
            "input_ids": list_column(ids, row_bounds),
            "labels": list_column(labels, row_bounds),
            "seq_lengths": list_column(np.diff(example_bounds), np.searchsorted(example_bounds, row_bounds)),
        }
    )


def _with_targets(table: pa.Table) -> pa.Table:
    """Drop the rows that have no supervised token. Wrapping can fill a whole row with a prompt."""
    targets_before = np.concatenate([[0], np.cumsum(flat(table, "labels") != IGNORED)])
    return table.filter(np.diff(targets_before[bounds_of(row_lengths(table))]) > 0)
