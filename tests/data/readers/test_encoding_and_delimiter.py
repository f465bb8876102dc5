"""A source's `encoding` and `delimiter`, and what happens without them."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_files import chat, read_records
from pydantic import ValidationError

from burnish.cli.inspect import show_rows
from burnish.data.readers import text
from burnish.data.readers.files import encoding_notes
from burnish.data.sources import Source
from burnish.errors import UserError

QUESTION, REPLY = "Kolik stojí čaj?", "Třicet korun, děkuji."
TABLE = f"prompt;completion\n{QUESTION};{REPLY}\n"
ROW = json.dumps({"prompt": QUESTION, "completion": REPLY}, ensure_ascii=False)
RECORDS = [chat(QUESTION, REPLY)]


def saved(folder, name, content):
    (folder / name).write_bytes(content)
    return folder / name


def notes(file, **settings):
    return encoding_notes(Source(path=file.name, **settings), file.parent)


@pytest.mark.parametrize(
    ("name", "content", "records"),
    [
        ("a.csv", TABLE, RECORDS),
        ("a.jsonl", ROW, RECORDS),
        ("a.json", f"[{ROW}]", RECORDS),
        ("a.json", f'{{"data": [{ROW}]}}', RECORDS),
        ("a.txt", REPLY, [{"text": REPLY}]),
    ],
)
def test_windows_1250_is_read_when_it_is_named(tmp_path, name, content, records):
    file = saved(tmp_path, name, content.encode("cp1250"))
    assert read_records(file, encoding="windows-1250") == records
    assert notes(file, encoding="windows-1250") == []


def test_a_guess_is_reported_with_the_file_the_letters_and_the_key(tmp_path):
    saved(tmp_path, "czech.csv.gz", gzip.compress(TABLE.encode("cp1250")))
    saved(tmp_path, "clean.csv", TABLE.encode("utf-8-sig"))
    saved(tmp_path, "wide.csv", TABLE.encode("utf-16-le"))
    pq.write_table(pa.table({"prompt": [QUESTION]}), tmp_path / "binary.parquet")
    czech, wide = encoding_notes(Source(path="."), tmp_path)
    assert czech.startswith("czech.csv.gz is not UTF-8, so burnish guessed that it is cp1252.")
    assert "read as: í è ø ì. Set the source's `encoding:`" in czech
    assert wide.startswith("wide.csv is not UTF-8, so burnish guessed that it is utf-16-le.")


def test_rows_that_no_guess_can_decode_name_the_key(tmp_path):
    file = saved(tmp_path, "a.csv", "prompt,completion\nKůň?,žluťoučký\n".encode("cp1250"))
    (reason,) = read_records(file)
    assert "set `encoding:`" in reason
    assert read_records(file, encoding="cp1250") == [chat("Kůň?", "žluťoučký")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "gb18030"])
def test_a_byte_order_mark_is_skipped_in_a_named_encoding(tmp_path, encoding):
    file = saved(tmp_path, "a.json", f"\ufeff[{ROW}]".encode(encoding))
    assert read_records(file, encoding=encoding) == RECORDS


def test_a_named_encoding_that_does_not_fit_is_not_replaced_by_a_guess(tmp_path):
    file = saved(tmp_path, "a.csv", TABLE.encode("cp1250"))
    (reason,) = read_records(file, encoding="utf-8")
    assert "not valid text" in reason
    with pytest.raises(UserError, match=r"^a\.csv: the file cannot be read as text.*`encoding:`"):
        read_records(file, encoding="utf-16")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_sample_that_ends_inside_a_character_does_not_change_the_guess(tmp_path, monkeypatch, encoding):
    file = saved(tmp_path, "a.txt", ("It works 😀\n" * 20).encode(encoding))
    for size in range(64, 96):
        monkeypatch.setattr(text, "_SAMPLE_BYTES", size)
        assert text.guess_encoding(file) == encoding


def test_a_delimiter_that_is_never_tried_can_be_named(tmp_path):
    file = saved(tmp_path, "a.csv", TABLE.replace(";", "^").encode())
    with pytest.raises(UserError, match="set `delimiter:`"):
        read_records(file)
    assert read_records(file, delimiter="^") == RECORDS
    with pytest.raises(UserError, match="not separated by ';'"):
        read_records(file, delimiter=";")


def test_a_named_delimiter_settles_a_table_with_one_column(tmp_path):
    file = saved(tmp_path, "a.csv", b"text\nYes, please\n")
    assert "more cells than the header" in read_records(file)[0]
    assert read_records(file, delimiter="tab") == [{"text": "Yes, please"}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "a.csv", "encoding": "klingon"}, "'klingon' is not a text encoding"),
        ({"path": "a.csv", "encoding": "base64"}, "not a text encoding"),
        ({"path": "a.csv", "encoding": ""}, "not a text encoding"),
        ({"path": "a.csv", "delimiter": "||"}, "cannot separate cells"),
        ({"path": "a.csv", "delimiter": '"'}, "cannot separate cells"),
        ({"path": "a.csv", "delimiter": ""}, "cannot separate cells"),
        ({"hub": "a/b", "encoding": "utf-8"}, "not to a `hub` source"),
        ({"hub": "a/b", "delimiter": ";"}, "not to a `hub` source"),
    ],
)
def test_a_bad_setting_is_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        Source(**settings)


def test_a_setting_that_no_file_uses_is_refused(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"^a\.parquet: `encoding` applies only to"):
        read_records(tmp_path / "a.parquet", encoding="cp1250")
    with pytest.raises(UserError, match=r"^b\.jsonl: `delimiter` applies only to \.csv, \.tsv files"):
        read_records(saved(tmp_path, "b.jsonl", ROW.encode("cp1250")), delimiter=";")
    saved(tmp_path, "train.csv", TABLE.encode("cp1250"))
    assert read_records(tmp_path, encoding="cp1250", delimiter=";") == RECORDS * 3


def test_the_settings_are_in_a_spec_only_when_set_and_in_one_spelling():
    def in_spec(**settings):
        return Source(path="a.csv", **settings).model_dump(mode="json", exclude_defaults=True)

    assert in_spec() == {"path": "a.csv"}
    expected = {"path": "a.csv", "encoding": "cp1250", "delimiter": "\t"}
    assert in_spec(encoding="Windows-1250", delimiter="tab") == in_spec(encoding="cp1250", delimiter=r"\t") == expected


def test_inspect_reports_a_guess_apart_from_its_json_and_takes_the_flags(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, "a.csv", TABLE.replace(";", "^").encode("cp1250"))

    def inspect(**flags):
        show_rows("a.csv", None, None, None, None, as_json=True, **flags)
        out, err = capsys.readouterr()
        return [json.loads(line)["record"] for line in out.splitlines()], err

    assert inspect(delimiter="^", encoding="cp1250") == (RECORDS, "")
    records, err = inspect(delimiter="^")
    assert len(records) == 1
    assert err.startswith("a.csv is not UTF-8")
    with pytest.raises(UserError, match=r"^--encoding is wrong: 'czech' is not a text encoding"):
        inspect(encoding="czech")
