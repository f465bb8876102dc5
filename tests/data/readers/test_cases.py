"""Small files that other trainers misread, and public files as they are published."""

import json
from pathlib import Path

import pytest
from data_files import PUBLIC_DATA, needs_public_data, read_records, read_rows

from burnish.data.records import shape_of

CASES = Path(__file__).parent / "cases"
EXPECTED = json.loads((CASES / "expected.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", EXPECTED)
def test_case_gives_its_records(name):
    assert [row.record or "rejected" for row in read_rows(CASES / name)] == EXPECTED[name]


@needs_public_data
@pytest.mark.parametrize(
    ("name", "shape", "count"),
    [
        ("formats/dpo_en_demo.json", "pair", 300),
        ("formats/glaive_toolcall_en_demo.json", "demonstration", 300),
        ("formats/kto_en_demo.json", "unpaired", 300),
        ("formats/toy_chat_fine_tuning.jsonl", "demonstration", 5),
        ("gsm8k/test.jsonl", "demonstration", 1319),
        ("mr_gsm8k/steps.jsonl", "steps", 1418),
        ("oasst/pairs.jsonl", "pair", 207),
    ],
)
def test_public_file_loads_without_settings(name, shape, count):
    assert [shape_of(record) for record in read_records(PUBLIC_DATA / name)] == [shape] * count


@needs_public_data
def test_published_pairs_with_empty_rejected_answers_are_prepared_with_a_warning(workspace):
    report = workspace.prepare(str(PUBLIC_DATA / "pandalm"), dedup="none")
    assert (report.metrics()["rows_train"], report.metrics()["dropped_rejected"]) == (887, 1)
    assert "In 51 pairs the rejected completion is empty" in report.card()


@needs_public_data
def test_gsm8k_test_questions_are_found_in_mr_gsm8k(workspace):
    source, test = PUBLIC_DATA / "mr_gsm8k" / "steps.jsonl", PUBLIC_DATA / "gsm8k" / "test.jsonl"
    questions = {record["messages"][0]["content"] for record in read_records(test)}

    def verbatim(records):
        return sum(record["prompt"][0]["content"] in questions for record in records)

    report = workspace.prepare(str(source), dedup="none", decontaminate={"sources": [str(test)]})
    assert (verbatim(read_records(source)), verbatim(workspace.split("train"))) == (1080, 0)
    # The others differ from a test question in their spacing alone.
    assert report.metrics()["dropped_contaminated"] == 1080 + 335
