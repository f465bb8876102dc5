"""Every spelling of a row comes to the same record, or to a reason."""

import json

import pytest
from data_files import answer, chat, read_records, turns, write_lines

from burnish.data.records import convert_record, prompt_key
from burnish.errors import UserError

PAIR = {"prompt": turns("q"), "chosen": answer("a"), "rejected": answer("b")}
SYSTEM = {"role": "system", "content": "s"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
TOOL_CHAT = {
    "messages": [
        *turns("q"),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "r"},
        *answer("a"),
    ],
    "tools": [{"type": "function", "function": {"name": "f"}}],
}
UNLEARNED = {"role": "assistant", "content": "a", "weight": 0}
TRIPS = '[{"from": "Paris", "to": "Rome"}]'


def sharegpt(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **settings: read_records(write_lines(tmp_path / "a.jsonl", rows), **settings)


SPELLINGS = {
    "alpaca": ({"instruction": "q", "input": "i", "output": "a"}, chat("q\n\ni", "a")),
    "history": ({"instruction": "r", "output": "b", "history": [["q", "a"]]}, chat("q", "a", "r", "b")),
    "system column": (
        {"system": "s", "question": "q", "answer": "a"},
        {"messages": [SYSTEM, *turns("q", "a")]},
    ),
    "zero as an answer": ({"question": "q", "answer": 0}, chat("q", "0")),
    "other columns": (chat("q", "a", id="007", meta={"k": None}), chat("q", "a", id="007", meta={"k": None})),
    "messages as JSON text": ({"messages": json.dumps(turns("q", "a"))}, chat("q", "a")),
    "messages as pandas writes them": ({"messages": repr(turns("it's", "a"))}, chat("it's", "a")),
    "JSON as an answer": ({"prompt": "q", "completion": TRIPS}, chat("q", TRIPS)),
    "spaced roles": ({"Messages": [{"Role": " USER ", "content": "q"}, *answer("a")]}, chat("q", "a")),
    "content parts": (
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}]}, *answer("a")]},
        chat("q", "a"),
    ),
    "weight": ({"messages": [*turns("q"), UNLEARNED, *turns("r", "b")]},) * 2,
    "answers in a prompt": (
        {"prompt": turns("q", "a", "r"), "completion": "b"},
        {"messages": [*turns("q"), UNLEARNED, *turns("r", "b")]},
    ),
    "openai tools": (TOOL_CHAT, TOOL_CHAT),
    "sharegpt tools": (
        {
            "conversations": sharegpt(
                ("human", "q"),
                ("function_call", '{"name": "f", "arguments": "{\\"x\\": 1}"}'),
                ("observation", "r"),
                ("gpt", "a"),
            ),
            "tools": '[{"name": "f"}]',
        },
        TOOL_CHAT,
    ),
    "transcript": ({"text": "\n\nHuman: q\n\nAssistant: a"}, chat("q", "a")),
    "explicit pair": ({"prompt": "q", "chosen": "a", "rejected": "b"}, PAIR),
    "prompt in both sides": ({"prompt": "q", "chosen": turns("q", "a"), "rejected": turns("q", "b")}, PAIR),
    "sharegpt pair": (
        {
            "conversations": sharegpt(("human", "q")),
            "chosen": sharegpt(("gpt", "a"))[0],
            "rejected": answer("b"),
        },
        PAIR,
    ),
    "silence rejected": ({"prompt": "q", "chosen": "a", "rejected": ""}, PAIR | {"rejected": answer("")}),
    "unpaired": (
        chat("q", "a", label="Yes"),
        {"prompt": turns("q"), "completion": answer("a"), "label": True},
    ),
    "steps": (
        {"prompt": "q", "completions": ["a", "b"], "labels": [1, "no"]},
        {"prompt": turns("q"), "completions": ["a", "b"], "labels": [True, False]},
    ),
    "prompt alone": ({"problem": "q", "solution": 4}, {"prompt": turns("q"), "solution": 4}),
    "raw text": ({"text": " null "}, {"text": " null "}),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(read, name):
    row, record = SPELLINGS[name]
    assert read(row) == [record]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (chat("q", " "), "assistant's turn is empty"),
        ({"prompt": "q", "completion": None}, "reads as prompts alone"),
        ({"prompt": "q", "completion": 10**25 + 1}, "too large"),
        ({"messages": [*turns("q"), UNLEARNED]}, "nothing is learned"),
        ({"messages": [*turns("q"), UNLEARNED | {"weight": 0.5}]}, "weight"),
        ({"messages": answer("a")}, "no prompt"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}, *answer("a")]}, "0 image(s)"),
        ({"conversations": sharegpt(("human", "q"), ("function_call", "{"))}, "not valid JSON"),
        ({"prompt": "q", "chosen": "a"}, "no `rejected`"),
        ({"prompt": "q", "chosen": "", "rejected": "b"}, "empty"),
        ({"prompt": "q", "chosen": "a", "rejected": "a "}, "the same"),
        ({"chosen": turns("q", "a"), "rejected": turns("r", "b")}, "one prompt"),
        ({"prompt": "q", "completions": ["a", "b"], "labels": [True]}, "2 steps and 1 labels"),
        (7, "no columns"),
    ],
)
def test_bad_row_gives_its_reason_and_spares_the_others(read, row, reason):
    first, bad, last = read(chat("q", "a"), row, chat("r", "b"))
    assert reason in bad
    assert [first, last] == [chat("q", "a"), chat("r", "b")]


def test_columns_and_roles_map_the_rest(read):
    row = {
        "Log": [{"role": 1, "content": "q"}, {"role": "Agent", "content": "a"}],
        "label": "billing",
        "gold": 4,
    }
    columns = {"messages": "log", "label": None, "solution": "gold"}
    assert read(row, columns=columns, roles={1: "user", "agent": "assistant"}) == [
        chat("q", "a", solution=4, label="billing")
    ]
    with pytest.raises(UserError, match="`lgo`, which the first rows lack"):
        read(row, columns={"messages": "lgo"})


def test_where_matches_values_however_they_are_typed(read):
    rows = [chat("q", "a", stars=stars, ok=ok) for stars, ok in ((5, True), ("4", "yes"), (3, True), (5, "no"))]
    assert read(*rows, where={"stars": [4, 5], "ok": True}) == rows[:2]


def test_one_shape_stands_in_for_another():
    assert convert_record(chat("q", "a", id=1), "prompts") == [{"prompt": turns("q"), "solution": "a", "id": 1}]
    assert convert_record(PAIR, "demonstrations") == [chat("q", "a")]
    assert [record["label"] for record in convert_record(PAIR, "unpaired")] == [True, False]
    with pytest.raises(UserError, match="cannot serve as pairs"):
        convert_record(chat("q", "a"), "pairs")


def test_prompt_key_ignores_shape_case_spacing_and_the_system_prompt():
    assert prompt_key(PAIR) == prompt_key({"messages": [SYSTEM, *turns(" Q\n", "other")]})
    assert prompt_key(PAIR) != prompt_key(chat("q?", "a"))
