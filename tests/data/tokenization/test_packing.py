"""Seeded properties of the packer."""

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.data.tokenization.encoder import IGNORED
from burnish.data.tokenization.packing import best_fit_decreasing, pack

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
SCHEMA = pa.schema([("input_ids", pa.list_(pa.int32())), ("labels", pa.list_(pa.int32()))])
ROW = 12


def masks(longest):
    return st.lists(st.lists(st.booleans(), min_size=1, max_size=longest), max_size=25)


def examples_of(masks):
    """Token 100 * n + i is token i of example n."""
    examples = []
    for number, mask in enumerate(masks):
        ids = [100 * number + index for index in range(len(mask))]
        examples.append((ids, [token if on else IGNORED for token, on in zip(ids, mask, strict=True)]))
    return examples


def packed(examples, packing, window):
    """Each row's pieces, cut by its `seq_lengths`. The examples arrive three at a time, some tables empty."""
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in examples]
    tables = [pa.Table.from_pylist(rows[start : start + 3], SCHEMA) for start in range(0, len(rows) + 3, 3)]
    result = []
    for table in pack(tables, packing, ROW, window):
        for row in table.to_pylist():
            pieces, start = [], 0
            for length in row["seq_lengths"]:
                pieces.append((row["input_ids"][start : start + length], row["labels"][start : start + length]))
                start += length
            assert 0 < start == len(row["input_ids"]) == len(row["labels"]) <= ROW
            result.append(pieces)
    return result


def without_first_label(example):
    ids, labels = example
    return ids, [IGNORED, *labels[1:]]


@seeded
@given(st.lists(st.integers(1, 30), max_size=40))
def test_best_fit_equals_its_definition(lengths):
    fills = []
    for length in sorted(lengths, reverse=True):
        fullest = max((fill for fill in fills if fill + length <= 30), default=0)
        if fullest:
            fills.remove(fullest)
        fills.append(fullest + length)

    bins = best_fit_decreasing(lengths, 30)

    assert sorted(index for members in bins for index in members) == list(range(len(lengths)))
    assert sorted(sum(lengths[index] for index in members) for members in bins) == sorted(fills)


def test_best_fit_refuses_what_cannot_fit():
    with pytest.raises(ValueError, match="does not fit"):
        best_fit_decreasing([3, 11], 10)


@seeded
@given(masks(ROW), st.integers(1, 200))
def test_best_fit_keeps_each_example_whole_and_predicts_none_from_another(masks, window):
    examples = examples_of(masks)
    pieces = [piece for row in packed(examples, "bfd", window) for piece in row]
    assert sorted(pieces) == list(map(without_first_label, examples))


@seeded
@given(masks(3 * ROW), st.integers(1, 200))
def test_wrapping_cuts_one_stream_whatever_the_window(masks, window):
    examples = examples_of(masks)
    stream = [token for example in examples for token in zip(*example, strict=True)]
    expected = []
    for start in range(0, len(stream), ROW):
        pieces = {}
        for token, label in stream[start : start + ROW]:
            ids, labels = pieces.setdefault(token // 100, ([], []))
            labels.append(label if ids else IGNORED)
            ids.append(token)
        if any(label != IGNORED for _, labels in pieces.values() for label in labels):
            expected.append(list(pieces.values()))

    assert packed(examples, "wrapped", window) == expected
