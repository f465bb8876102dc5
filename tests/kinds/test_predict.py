"""The `predict` kind, on files as people save them."""

import csv
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from labelling import COLOURS, colour_rows
from openpyxl import Workbook
from stage_runs import Recorder, context, run, turn

from burnish.errors import Interrupted, UserError
from burnish.kinds.registry import load_kind
from burnish.scoring import completions
from burnish.system.storage import read_lines, write_lines

TEXTS = [row["messages"][0]["content"] for row in colour_rows()[124:]]


def predict(folder, model, source, reporter=None, **settings):
    settings = {"model": "base", "source": source, "format": "jsonl", "generation": {"choices": COLOURS}} | settings
    given = context(folder, base=model, reporter=reporter)
    load_kind("predict").model_validate(settings).run(given)
    file = given.out / "files" / f"predictions.{settings['format']}"
    return list(read_lines(file)) if settings["format"] == "jsonl" else file


def write_csv(file, rows, **options):
    with file.open("w", newline="", encoding="utf-8") as table:
        csv.writer(table, **options).writerows(rows)
    return file.name


@pytest.fixture(scope="module")
def expected(tmp_path_factory, labeller, colours_data):
    settings = {"rewards": ["exact_match"], "generation": {"choices": COLOURS}, "splits": ["test"]}
    return run("evaluate", settings, tmp_path_factory.mktemp("measured"), base=labeller, data=colours_data).answers


def test_every_format_gives_what_the_evaluation_measured(tmp_path, labeller, expected):
    write_csv(tmp_path / "a.csv", [("Text", "label"), *((text, "") for text in TEXTS)], delimiter=";")
    write_lines(tmp_path / "b.jsonl", [{"messages": [turn("user", text), turn("assistant", "old")]} for text in TEXTS])
    sides = [{side: [turn("user", text), turn("assistant", side)] for side in ("chosen", "rejected")} for text in TEXTS]
    write_lines(tmp_path / "c.jsonl", sides)
    pq.write_table(pa.table({"question": TEXTS, "answer": [None] * len(TEXTS)}), tmp_path / "d.parquet")
    (tmp_path / "e.txt").write_text("\n".join(TEXTS))
    book = Workbook()
    for row in (["body"], *([text] for text in TEXTS)):
        book.active.append(row)
    book.save(tmp_path / "f.xlsx")
    for source in ("a.csv", "b.jsonl", "c.jsonl", "d.parquet", "e.txt", "f.xlsx"):
        rows = predict(tmp_path, labeller, source, usual_columns={"prompt": "body"})
        assert [row["prediction"] for row in rows] == [line["answer"] for line in expected], source
        confidences = [max(line["probabilities"].values()) for line in expected]
        assert [row["confidence"] for row in rows] == pytest.approx(confidences, abs=2e-4)


def test_a_bad_row_keeps_its_place_and_says_why(tmp_path, labeller):
    lines = [json.dumps({"id": 1, "prompt": TEXTS[0]}), "{broken", json.dumps({"id": 3, "prompt": " "})]
    lines += [
        json.dumps({"id": 4, "prompt": "x " * 3000}),
        json.dumps({"id": 5, "prompt": TEXTS[1], "prediction": "mine"}),
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    rows = predict(tmp_path, labeller, "rows.jsonl", reporter := Recorder())
    assert [(row.get("id"), bool(row["prediction"])) for row in rows] == [(1, 1), (None, 0), (3, 0), (4, 0), (5, 1)]
    assert [bool(row["error"]) for row in rows] == [False, True, True, True, False]
    assert "rows.jsonl row 4" in rows[3]["error"] and rows[4]["original_prediction"] == "mine"
    assert reporter.said("5 rows, 3 of them with an error")
    cut = predict(tmp_path, labeller, "rows.jsonl", generation={"max_new_tokens": 1})[0]
    assert cut["prediction"] and "cut off" in cut["error"]

    write_lines(tmp_path / "other.jsonl", [{"review": TEXTS[0]}])
    with pytest.raises(UserError, match=r"No row has a prompt.*review"):
        predict(tmp_path, labeller, "other.jsonl")


def test_a_spreadsheet_runs_nothing_and_parquet_keeps_types(tmp_path, labeller):
    notes = ["=1+1", "+SUM(A1)", "-2+3", "@x", " =A1", "-2.5", 'plain, "quoted"\né']
    rows = [
        {"prompt": TEXTS[0], "=note": note, "n": index, "mixed": [index] if index else 0}
        for index, note in enumerate(notes)
    ]
    write_lines(tmp_path / "rows.jsonl", [*rows, {"prompt": TEXTS[1], "late": True}])
    with predict(tmp_path, labeller, "rows.jsonl", format="csv").open(encoding="utf-8-sig", newline="") as file:
        header, *table = csv.reader(file)
    assert header == ["prompt", "'=note", "n", "mixed", "late", "prediction", "confidence", "error"]
    assert [row[1] for row in table] == [*(f"'{note}" for note in notes[:5]), *notes[5:], ""]
    table = pq.read_table(predict(tmp_path, labeller, "rows.jsonl", format="parquet")).to_pydict()
    assert (table["=note"][:-1], table["n"], table["mixed"][:2]) == (notes, [*range(7), None], ["0", "[1]"])


def test_a_stopped_run_goes_on_where_it_was(tmp_path, labeller, expected, monkeypatch):
    monkeypatch.setattr(completions, "COMPLETIONS_AT_ONCE", 6)
    source = write_csv(tmp_path / "rows.csv", [["prompt"], *([text] for text in TEXTS)])

    def stop(done, *_):
        if done == 9:
            raise Interrupted("stopped")

    with pytest.raises(Interrupted):
        predict(tmp_path, labeller, source, Recorder(on_progress=stop))
    rows = predict(tmp_path, labeller, source, reporter := Recorder())
    assert [row["prediction"] for row in rows] == [line["answer"] for line in expected]
    assert reporter.said("Reused 9 predictions")


def test_columns_go_into_the_template_that_the_model_was_trained_with(tmp_path, labeller):
    model = shutil.copytree(labeller, tmp_path / "model")

    def confidences(template, *rows):
        (model / "prompt_template.jinja").write_text(template)
        return [row["confidence"] for row in predict(tmp_path, model, write_csv(tmp_path / "rows.csv", rows))]

    whole = confidences("{{ prompt }}", ["prompt"], ["Paint the door red."])
    assert confidences("Paint the {{ thing }} {{ colour }}.", ["Colour", "thing"], ["red", "door"]) == whole
    assert confidences("Paint the door {{ colour }}.", ["text"], ["red"]) == whole
    with pytest.raises(UserError, match="made of the columns colour, thing"):
        confidences("Paint the {{ thing }} {{ colour }}.", ["text"], ["red"])


def test_a_ragged_row_keeps_its_id_and_a_system_column_is_announced(tmp_path, labeller):
    (tmp_path / "rows.csv").write_text(f"id,prompt,system\n1,{TEXTS[0]},SAP\n2,Paint it, red.,SAP\n")
    rows = predict(tmp_path, labeller, "rows.csv", reporter := Recorder())
    assert rows[1]["id"] == "2" and "more cells" in rows[1]["error"]
    assert reporter.said("is shown the column `system`")


def test_a_prompt_that_was_the_same_for_every_row_is_used_again(tmp_path, labeller, expected):
    write_lines(tmp_path / "rows.jsonl", [{"id": 1}])
    (row,) = predict(tmp_path, labeller, "rows.jsonl", usual_columns={"prompt": f"{{{{ {TEXTS[0]!r} }}}}"})
    assert row["prediction"] == expected[0]["answer"]


def test_a_mistyped_column_is_named(tmp_path, labeller):
    write_csv(tmp_path / "rows.csv", [("id", "body"), (1, TEXTS[0])])
    with pytest.raises(UserError, match=r"names `bdy`.*Did you mean body"):
        predict(tmp_path, labeller, {"path": "rows.csv", "columns": {"prompt": "bdy"}})


def test_parquet_keeps_a_long_integer_beside_a_float(tmp_path, labeller):
    write_lines(tmp_path / "rows.jsonl", [{"prompt": TEXTS[0], "id": 2**60 + 1, "n": n} for n in (2**60 + 1, 1.5)])
    table = pq.read_table(predict(tmp_path, labeller, "rows.jsonl", format="parquet")).to_pydict()
    assert (table["id"], table["n"]) == ([2**60 + 1] * 2, [str(2**60 + 1), "1.5"])
