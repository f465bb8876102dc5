"""Whatever is written comes back, and whatever is broken gives a reason."""

import csv
import io
import json
from contextlib import suppress

import pytest
from data_files import chat, read_records, read_rows, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.data.readers.columns import KNOWN_NAMES
from burnish.data.store import from_batch, to_batch
from burnish.errors import UserError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)

CHARACTERS = "ab Z0,;|\t\n\"'\\{}[]:é€中😀\u2028"
texts = st.text(CHARACTERS, min_size=1, max_size=20).filter(str.strip) | st.sampled_from(["NA", "null", "007"])
exchanges = st.lists(st.tuples(texts, texts), min_size=1, max_size=5)
TURN_KEYS = [
    "role",
    "content",
    "from",
    "value",
    "tool_calls",
    "function",
    "name",
    "arguments",
    "weight",
    "type",
]
WORDS = ["user", "assistant", "tool", "function_call", "", "x", "yes", "[]", "{}", "Human: a\nAssistant:"]
values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(TURN_KEYS), inner, max_size=3),
    max_leaves=6,
)
odd_turns = st.lists(
    st.fixed_dictionaries(
        {
            "role": st.sampled_from(["user", "assistant", "system", "tool"]) | values,
            "content": texts | values,
        },
        optional={"weight": values, "tool_calls": values},
    ),
    max_size=3,
)
PARTS = ["messages", "prompt", "completion", "chosen", "rejected"]
odd_rows = st.dictionaries(
    st.sampled_from(PARTS) | st.sampled_from(sorted(KNOWN_NAMES)), texts | odd_turns | values, max_size=4
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@seeded
@given(exchanges, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_table_returns_its_cells(folder, rows, delimiter, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("prompt", "completion"), *rows])
    (folder / "a.csv").write_bytes(text.getvalue().encode(encoding))
    assert read_records(folder / "a.csv") == [chat(*row) for row in rows]


@seeded
@given(exchanges, values, st.sampled_from(["lines", "array", "key"]), st.sampled_from([None, 2]))
def test_json_returns_its_rows_and_other_columns(folder, rows, column, layout, indent):
    records = [chat(*row, mine=column) for row in rows]
    documents = {"lines": records, "array": [records], "key": [{"data": records}]}[layout]
    text = "\n".join(json.dumps(document, indent=indent, ensure_ascii=False) for document in documents)
    (folder / "a.json").write_text(text, encoding="utf-8")
    assert read_records(folder / "a.json") == records


@settings(seeded, max_examples=300)
@given(odd_rows)
def test_any_row_is_refused_or_survives_the_store(folder, row):
    with suppress(UserError):
        (read,) = read_rows(write_lines(folder / "a.jsonl", [row]))
        assert read.rejected or from_batch(to_batch([read.record])) == [read.record]


@seeded
@given(st.binary(max_size=40), st.sampled_from(["a.jsonl", "a.json", "a.csv", "a.tsv", "a.txt"]), st.booleans())
def test_any_bytes_give_rows_or_a_message(folder, noise, name, has_start):
    start = b'{"prompt": "q"}\n' if "json" in name else b"prompt,completion\n"
    (folder / name).write_bytes(start * has_start + noise)
    with suppress(UserError):
        assert all((row.record is None) != (row.rejected is None) for row in read_rows(folder / name))
