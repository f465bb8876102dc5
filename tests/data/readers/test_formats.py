"""Other trainers' formats and marks, and the settings that reach what a file holds."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_files import answer, chat, read_records, read_rows, turns, write_lines
from tiny_tokenizers import STYLES, TURNS, supervised, tiny_encoder

from burnish.data.sources import Source
from burnish.data.tokenization.chat import ChatFormat
from burnish.errors import UserError

FORMATS = Path(__file__).with_name("formats")
SCHEMA = {"type": "object", "properties": {"stop": {"type": "string", "description": "Stop"}}, "required": ["stop"]}
BUS = {"name": "next_bus", "description": "Next bus"}


def only(name, **settings):
    (record,) = read_records(FORMATS / name, **settings)
    return record


def read(tmp_path, row, **settings):
    return read_records(write_lines(tmp_path / "rows.jsonl", [row]), **settings)[0]


def notes(path, **settings):
    return " ".join(note for row in read_rows(path, **settings) for note in row.notes)


def calls(turn):
    return [call["function"]["arguments"] for call in turn["tool_calls"]]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("axolotl_parts_train", " Sorry: pear."),
        ("axolotl_train_detail", " Sorry: pear."),
        ("torchtune_masked", "Pear."),
        ("swift_loss_scale", "Pear."),
    ],
)
def test_marked_text_is_not_trained_on(name, trained, style, workspace):
    shutil.copy(FORMATS / f"{name}.jsonl", workspace.root)
    workspace.prepare(f"{name}.jsonl")
    encoder = tiny_encoder(style=style)
    (sequence,) = encoder.demonstration(*workspace.split("train"))
    assert "Brick." in encoder.decode(sequence.input_ids)
    assert encoder.decode([token for token in sequence.labels if token >= 0]).strip() == f"{trained.strip()}<|close|>"


def test_a_span_in_the_middle_is_masked_whatever_its_characters(tmp_path):
    parts = [
        {"type": "text", "text": text, "weight": weight}
        for text, weight in [(" né", 1), (" 日<|close|> ", 0), ("ok", 1)]
    ]
    record = read(tmp_path, {"messages": [*turns("Q"), *answer(parts)]})
    encoder = tiny_encoder(TURNS.replace("m.content", "m.content | trim"))
    assert [text.strip() for text in supervised(encoder, encoder.demonstration(record))[0]] == ["né", "ok<|close|>"]
    assert read(tmp_path, record) == record
    with pytest.raises(UserError, match="only `sft` can"):
        encoder.completion({"prompt": turns("Q")}, record["messages"][1:])


@pytest.mark.parametrize(
    ("mark", "reason"),
    [
        ({"loss_scale": 0.5}, "loss_scale is"),
        ({"train_detail": [{"begin_offset": 9, "end_offset": 12}]}, "names no part"),
        ({"untrained": [[0, 9]]}, "is no [start, end]"),
        ({"untrained": [[0, 1]]}, "nothing is learned"),
    ],
)
def test_a_mark_that_cannot_be_honoured_rejects_its_row(tmp_path, mark, reason):
    assert reason in read(tmp_path, {"messages": [*turns("Q"), answer("A")[0] | mark]})


def test_an_unknown_key_on_a_message_is_reported_even_in_a_late_row(workspace):
    rows = [chat(f"Q{n}", "A") for n in range(1500)] + [{"messages": [*turns("Q"), answer("A")[0] | {"skip": True}]}]
    workspace.prepare(workspace.write("rows.jsonl", rows))
    assert sum('the key "skip"' in note for note in workspace.notes) == 1


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("gemini", [{"role": "system", "content": "Be brief."}, *turns("Name a fruit.", "Pear.")]),
        ("parts_with_value", turns("Fruit?", "Pear.")),
        ("human_assistant_pairs", turns("Fruit?", "Pear.")),
        ("anthropic_thinking", [*turns("2+5?"), answer("7")[0] | {"reasoning_content": "Add."}]),
    ],
)
def test_demonstrations(name, messages):
    assert only(f"{name}.jsonl") == {"messages": messages}


def test_tool_calls_of_anthropic_gemini_and_bedrock_read_alike(tmp_path):
    gemini = {
        "tools": [{"functionDeclarations": [BUS | {"parameters": SCHEMA | {"type": "OBJECT"}}]}],
        "contents": [
            {"parts": [{"text": "Bus at Mill?"}]},
            {"role": "model", "parts": [{"functionCall": {"id": "t1", "name": "next_bus", "args": {"stop": "Mill"}}}]},
            {"parts": [{"functionResponse": {"id": "t1", "response": 4}}]},
            {"role": "model", "parts": [{"text": "4 min."}]},
        ],
    }
    bedrock = {
        "schemaVersion": "bedrock-conversation-2024",
        "toolConfig": {"tools": [{"toolSpec": BUS | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            {"role": "user", "content": [{"text": "Bus at Mill?"}]},
            *answer([{"toolUse": {"toolUseId": "t1", "name": "next_bus", "input": {"stop": "Mill"}}}]),
            {"role": "user", "content": [{"toolResult": {"toolUseId": "t1", "content": [{"json": 4}]}}]},
            *answer([{"text": "4 min."}]),
        ],
    }
    record = only("anthropic_tools.jsonl")
    assert record["tools"] == [{"type": "function", "function": BUS | {"parameters": SCHEMA}}]
    assert calls(record["messages"][1]) == [{"stop": "Mill"}]
    assert record["messages"][2] == {"role": "tool", "content": "4", "tool_call_id": "t1"}
    assert read(tmp_path, gemini) == read(tmp_path, bedrock) == record


def test_consecutive_calls_are_one_turn():
    messages = only("swift_parallel_calls.jsonl")["messages"]
    assert [turn["role"] for turn in messages] == ["user", "assistant", "tool", "tool", "assistant"]
    assert calls(messages[1]) == [{"stop": "Mill"}, {"stop": "Quay"}]


def test_pairs(tmp_path):
    question = {"role": "user", "parts": [{"text": "Fruit?"}]}
    rated = [
        {"score": score, "completion": {"role": "model", "parts": [{"text": text}]}}
        for score, text in [(0, "Brick."), (1, "Pear.")]
    ]
    candidates = [
        {"content": [{"text": text}], "preferenceLabel": label}
        for label, text in [("preferred", "Pear."), ("non-preferred", "Brick.")]
    ]
    expected = {"prompt": turns("Fruit?"), "chosen": answer("Pear."), "rejected": answer("Brick.")}
    assert only("openai_dpo.jsonl") == expected | {"prompt": turns("Name a fruit.")}
    assert only("swift_rejected_response.jsonl") == expected
    for row in (
        {"contents": [question], "completions": rated},
        {"schemaVersion": "1", "messages": [question, {"role": "assistant", "candidates": candidates}]},
        chat("Fruit?", "Pear.", rejected_messages=turns("Fruit?", "Brick.")),
        {"query": "Fruit?", "response": "Pear.", "rejected_response": "Brick."},
    ):
        assert read(tmp_path, row) == expected


def test_a_row_with_a_missing_image_is_rejected_unless_its_text_is_said_to_stand_alone():
    assert "`columns: {image: null}`" in only("images.jsonl")
    assert "messages" in only("images.jsonl", columns={"images": None})


def test_a_rows_template_arguments_override_the_recipes():
    template = "{% if enable_thinking %}think {% endif %}" + TURNS
    encoder, record = (
        tiny_encoder(template, ChatFormat(template_args={"enable_thinking": True})),
        only("trl_template_kwargs.jsonl"),
    )
    assert "think" not in encoder.decode(encoder.demonstration(record)[0].input_ids)
    assert "think" in encoder.decode(encoder.demonstration({"messages": record["messages"]})[0].input_ids)


def test_a_margin_is_a_number(tmp_path):
    assert read_records(FORMATS / "pairs_with_margin.jsonl")[0]["margin"] == 5
    pair = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    assert read(tmp_path, pair | {"margin": "1.5"})["margin"] == 1.5
    assert "Make it a number" in read(tmp_path, pair | {"margin": "wide"})


def test_columns_reach_nested_fields_and_positions(tmp_path):
    for columns in ({}, {"solution": "reward_model.ground_truth"}):
        record = read_records(FORMATS / "verl.parquet", columns=columns)[0]
        assert record["solution"] == record["reward_model"]["ground_truth"]
    records = read_records(FORMATS / "rows_as_lists.json", split="train", columns={"prompt": 0, "completion": 1})
    assert records == [chat("wake me at six", "alarm"), chat("play some jazz", "music")]
    row = {"question": "Q", "answers": json.dumps({"text": ["A", "B"]})}
    assert read(tmp_path, row, columns={"completion": "answers.text[-1]"})["messages"] == turns("Q", "B")
    with pytest.raises(UserError, match=r"`answers\.txt`, which the first rows lack"):
        read(tmp_path, row, columns={"completion": "answers.txt"})


def test_templates_over_columns(tmp_path):
    columns = {
        "prompt": "{{ 'Argue.' }}",
        "chosen": "{{ row[label] }}",
        "rejected": "{{ a2 if label == 'a1' else a1 }}",
    }
    pair = only("pairs_without_prompt.csv", columns=columns)
    assert (pair["prompt"], pair["rejected"]) == (turns("Argue."), answer("Bikes good."))

    columns = {"prompt": "Classify: {{ ticket_text }}", "completion": "{{ label }}!"}
    row = {"Ticket text": "{{ 1 + 1 }}", "label": "late"}
    assert read(tmp_path, row, columns=columns)["messages"] == turns("Classify: {{ 1 + 1 }}", "late!")
    with pytest.raises(UserError, match="`txt`, which the first rows lack"):
        read(tmp_path, row, columns={"prompt": "{{ txt }}"})
    with pytest.raises(ValueError, match="not valid Jinja"):
        Source(path="a.csv", columns={"prompt": "{{ text"})


def test_two_files_are_paired_by_line(tmp_path):
    assert only("parallel.src", paired_with="parallel.tgt") == chat("list the files", "ls")
    (tmp_path / "a.en").write_text("one\ntwo\n")
    (tmp_path / "a.de").write_text("eins\n")
    with pytest.raises(UserError, match=r"a\.de ends before line 2"):
        read_records(tmp_path / "a.en", paired_with="a.de")


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_a_story_in_an_unused_column_is_reported_and_keeps_its_rows_apart(workspace, dedup):
    rows = [
        json.loads(line) | {"Answer": 7} for line in (FORMATS / "story_in_other_column.jsonl").read_text().splitlines()
    ]
    workspace.prepare(workspace.write("rows.jsonl", rows), dedup=dedup)
    assert len(workspace.split("train")) == 2
    assert r'`columns: {prompt: "{{ Body }}\n\n{{ Question }}"}`' in " ".join(workspace.notes)

    path = workspace.root / "rows.jsonl"
    assert not notes(path, columns={"prompt": "{{ Body }}\n\n{{ Question }}"})
    assert not notes(path, columns={"Body": None})
    assert not notes(write_lines(path, [chat(row["Body"], "7", prompt=row["Body"]) for row in rows]))


def test_the_likeliest_columns_are_suggested(tmp_path):
    path = FORMATS / "text_and_category.csv"
    assert "`columns: {prompt: text, completion: category}`" in notes(path)
    assert not notes(path, columns={"text": "text"})
    (tmp_path / "a.csv").write_text("Ticket ID,Team,Full body\n1,ops,The disk is full\n2,billing,I paid twice\n")
    with pytest.raises(UserError, match=r"`columns: \{prompt: Full body, completion: Team\}`"):
        read_records(tmp_path / "a.csv")


def test_a_fraction_of_a_source_is_kept(workspace):
    workspace.prepare({"path": workspace.write("rows.jsonl", [chat(f"Q{n}", "A") for n in range(50)]), "fraction": 0.2})
    assert len(workspace.split("train")) == 10


@pytest.mark.parametrize(
    ("turn", "trained"),
    [
        ({"content": "end it", "untrained": [[0, 3]]}, " it<|im_end|>"),
        ({"content": "<think>bad one</think>\ngood", "untrained": [[0, 23]]}, "good<|im_end|>"),
        (
            {"content": "Oslo ok", "untrained": [[0, 4]], "reasoning_content": "Oslo ok"},
            "Oslo ok\n</think>\n\n ok<|im_end|>",
        ),
    ],
)
def test_a_span_is_found_where_the_text_stands_and_nowhere_else(turn, trained):
    encoder = tiny_encoder(None, ChatFormat(chat_template="qwen3_5_think"))
    (sequence,) = encoder.demonstration({"messages": [*turns("Q"), {"role": "assistant", **turn}]})
    text = encoder.decode(token for token in sequence.labels if token >= 0)
    assert (text.endswith(trained), "bad" in text) == (True, False)


def test_parquet_adds_no_null_arguments_to_a_providers_calls(tmp_path):
    rows = [
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Q"}]},
                *answer([{"type": "tool_use", "name": "f", "input": given}]),
            ]
        }
        for given in ({"x": 1}, {"y": "z"})
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert [calls(record["messages"][1]) for record in read_records(tmp_path / "rows.parquet")] == [
        [{"x": 1}],
        [{"y": "z"}],
    ]


def test_naming_a_column_keeps_the_rest_of_its_format():
    assert only("gemini.jsonl", columns={"messages": "contents"})["messages"] == only("gemini.jsonl")["messages"]
    assert "solution" in read_records(FORMATS / "verl.parquet", columns={"prompt": "prompt"})[0]


def test_marks_on_a_part_or_a_row_that_have_no_effect_are_reported(tmp_path):
    row = {"messages": [*turns("Q"), *answer([{"type": "text", "text": "A", "skip": True}])], "loss_mask": [0, 1]}
    said = notes(write_lines(tmp_path / "rows.jsonl", [row]))
    assert 'the key "skip"' in said
    assert "`loss_mask` has no effect" in said


def test_a_template_writes_values_as_they_are_and_no_missing_one(tmp_path):
    columns = {"prompt": "{{ range }}{% if note %} {{ note }}{% endif %}", "completion": "{{ order.items | tojson }}"}
    row = {"range": 5, "note": None, "order": {"items": {"b": "é<", "a": 1}}}
    assert read(tmp_path, row, columns=columns)["messages"] == turns("5", '{"b": "é<", "a": 1}')
    assert "cannot be filled" in read(tmp_path, row, columns={"prompt": "{{ range }} {{ note }}"})
    assert "is empty" in read(tmp_path, {"text": " "}, columns={"prompt": "Classify: {{ text }}"})
    columns = {"prompt": "messages.0.content", "completion": "messages.1.content"}
    assert read(tmp_path, chat("a", "b", "c", "d"), columns=columns)["messages"] == turns("a", "b")


def test_a_flag_called_rejected_makes_no_pair(tmp_path):
    assert "no `chosen`" in read(tmp_path, {"prompt": "Q", "completion": "A", "rejected": False})
