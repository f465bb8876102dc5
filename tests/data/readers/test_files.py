"""Formats, and the ways in which people save them."""

import datetime
import gzip
import json
import tracemalloc
import zipfile
from contextlib import contextmanager
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_files import chat, numbered_chats, read_records, read_rows, write_lines

from burnish.data.readers.cells import MAX_DEPTH, MAX_ROW_CHARACTERS
from burnish.data.readers.read import read_source
from burnish.data.sources import Source
from burnish.errors import UserError

ROWS = [{"prompt": "Café?", "completion": "3,50 €"}, {"prompt": "Code?", "completion": "007"}]
RECORDS = [chat("Café?", "3,50 €"), chat("Code?", "007")]
FIRST, SECOND = (json.dumps(row, ensure_ascii=False) for row in ROWS)
LINES = f"{FIRST}\n{SECOND}\n"
TABLE = 'prompt,completion\nCafé?,"3,50 €"\nCode?,007\n'


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(ROWS)),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=2)),
        ("a.json", f'{{"version": 1,\n"data": [\n{FIRST},\n{SECOND}\n]}}'),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.jsonl", f"{FIRST},\n{SECOND},\n"),
        ("a.jsonl", f"\ufeff{FIRST}\n \n\ufeff{SECOND}"),
        ("a.CSV", TABLE),
        ("a.csv", "sep=;\nPrompt ; COMPLETION\nCafé?;3,50 €\n;\nCode?;007\n"),
        ("a.csv", 'Answers, by month\n\n,prompt,completion,\n0,Café?,"3,50 €",\n1,Code?,007,\n'),
        ("a.csv", 'prompt, completion\nCafé?, "3,50 €"\nprompt, completion\nCode?, 007\n'),
        ("a.tsv", "prompt\tcompletion\nCafé?\t3,50 €\nCode?\t007"),
    ],
)
def test_layout_gives_the_clean_records(tmp_path, name, text):
    assert read_records(saved(tmp_path, name, text)) == RECORDS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(("name", "text"), [("a.jsonl", LINES), ("a.csv", TABLE)])
def test_windows_encodings_give_the_clean_records(tmp_path, name, text, encoding):
    assert read_records(saved(tmp_path, name, text.replace("\n", "\r\n").encode(encoding))) == RECORDS


def test_one_bad_byte_costs_one_row_and_garbles_no_other(tmp_path):
    content = LINES.encode() + b'{"prompt": "Hi", "completion": "\xe9"}\n'
    *good, bad = read_records(saved(tmp_path, "a.jsonl", content))
    assert good == RECORDS
    assert "save the file as UTF-8" in bad


def test_another_code_page_is_refused_rather_than_garbled(tmp_path):
    text = "prompt,completion\n" + "Привет как дела,Хорошо спасибо большое\n" * 5
    assert all("UTF-8" in reason for reason in read_records(saved(tmp_path, "a.csv", text.encode("cp1251"))))


@pytest.mark.parametrize(("suffix", "codec"), [("gz", "gzip"), ("zst", "zstd")])
def test_compressed_files_are_read_whole_or_refused(tmp_path, suffix, codec):
    packed = pa.compress(LINES.encode(), codec, asbytes=True)
    assert read_records(saved(tmp_path, f"a.jsonl.{suffix}", packed * 2)) == RECORDS * 2
    with pytest.raises(UserError, match="cannot be read"):
        read_records(saved(tmp_path, f"a.jsonl.{suffix}", packed + packed[:-12]))


def test_workbook_cells_read_as_they_are_shown(tmp_path):
    book = openpyxl.Workbook()
    for row in (
        ["March"],
        [],
        ["Question", "Answer"],
        ["a", 7],
        ["b", 0.15],
        ["c", datetime.date(2024, 3, 1)],
    ):
        book.active.append(row)
    book.active.append(["d", "#DIV/0!"])
    book.active["B4"].number_format, book.active["B5"].number_format = "000", "0%"
    book.save(tmp_path / "a.xlsx")
    *good, bad = read_rows(tmp_path / "a.xlsx")
    assert [row.record for row in good] == [chat("a", "007"), chat("b", "15%"), chat("c", "2024-03-01")]
    assert (bad.number, bad.rejected) == (7, "a cell holds the error #DIV/0!. Fix its formula.")

    other = book.create_sheet("April")
    other.append(["prompt", "completion"])
    other.append(["e", "f"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="several sheets"):
        read_rows(tmp_path / "a.xlsx")
    assert read_records(tmp_path / "a.xlsx", split="April") == [chat("e", "f")]


def test_parquet_does_not_give_one_tool_anothers_keys(tmp_path):
    rows = [chat("Do it", "") for _ in range(2)]
    for row, arguments in zip(rows, ({"level": 40}, {"door": "shed"}), strict=True):
        row["messages"][1]["tool_calls"] = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read_records(tmp_path / "a.parquet") == rows


def test_parquet_times_and_decimals_become_text(tmp_path):
    when = pa.array([datetime.datetime(2024, 3, 1, 9)], pa.timestamp("ns"))
    table = pa.table({"prompt": ["q"], "completion": ["a"], "when": when, "fee": [Decimal("3.50")]})
    pq.write_table(table, tmp_path / "a.parquet")
    assert read_records(tmp_path / "a.parquet") == [chat("q", "a", when="2024-03-01T09:00:00", fee="3.50")]


def test_plain_text_is_read_by_paragraph_or_else_by_line(tmp_path):
    assert read_records(saved(tmp_path, "a.txt", "a\nb\n\nc\n")) == [{"text": "a\nb"}, {"text": "c"}]
    assert read_records(saved(tmp_path, "b.txt", "a\nb\n")) == [{"text": "a"}, {"text": "b"}]


def test_folder_is_read_in_name_order_without_its_clutter(tmp_path):
    folder = tmp_path / "data"
    write_lines(folder / "b" / "more.jsonl", ROWS[1:])
    saved(folder, "a.jsonl.gz", gzip.compress(FIRST.encode()))
    for name in ("README.md", "LICENSE", ".DS_Store", "~$a.xlsx", "a.jsonl.gz.dvc"):
        saved(folder, name, "clutter")
    assert read_records(folder) == RECORDS
    assert read_records(folder / "*.gz") == RECORDS[:1]


def test_folder_that_datasets_saved(tmp_path):
    import datasets

    splits = {"train": datasets.Dataset.from_list(ROWS[:1]), "test": datasets.Dataset.from_list(ROWS[1:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert read_records(tmp_path / "saved") == RECORDS[:1]
    assert read_records(tmp_path / "saved", split="test") == RECORDS[1:]
    with pytest.raises(UserError, match="Did you mean test"):
        read_records(tmp_path / "saved", split="tset")


def test_array_longer_than_the_read_buffer(tmp_path):
    rows = [row | {"padding": "x" * 10_000} for row in numbered_chats(range(250))]
    assert read_records(saved(tmp_path, "a.json", json.dumps(rows))) == rows


def test_rows_past_the_limits_are_rejected_and_the_next_is_read(tmp_path):
    nested = ('{"prompt": "q", "x": ' + "[" * depth + "]" * depth + "}" for depth in (MAX_DEPTH, 100_000))
    lines = [FIRST, json.dumps({"prompt": "x" * MAX_ROW_CHARACTERS}), *nested, SECOND]
    first, large, deep, deeper, last = read_rows(saved(tmp_path, "a.jsonl", "\n".join(lines)))
    assert [first.record, last.record, last.number] == [*RECORDS, 5]
    assert "longer than 16,000,000" in large.rejected
    assert deep.rejected == deeper.rejected == "the row is nested more than 100 levels deep. Flatten it."


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "holds no rows"),
        ("a.csv", "prompt,completion\n", "holds no rows"),
        ("a.csv", "left,right\n1,2\n", "found: `left`, `right`"),
        ("a.csv", "prompt,prompt\n1,2\n", "two columns are named `prompt`"),
        ("a.csv", 'prompt,completion\nq,"open\nr,s\n', "a quote on line 2"),
        ("a.jsonl", '{"question": "q", "query": "r", "answer": "a"}', "both `question` and `query`"),
        ("a.json", f"[{FIRST},\n{SECOND[:20]}", "row 2 is not valid JSON"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several keys"),
        ("a.parquet", "not Parquet", "cannot be read"),
        ("a.xlsx", "not a workbook", "cannot be read"),
        ("a.jsonl.gz", LINES, "cannot be read"),
        ("a.pdf", "%PDF", "Save it as"),
    ],
)
def test_unreadable_file_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"^{name}.*{message}"):
        read_records(saved(tmp_path, name, content))


def bomb(start, end):
    """Return a small zstd file's bytes that expand to 4 GB, as joined frames."""
    frames = [pa.compress(text, "zstd", asbytes=True) for text in (start, b"x" * 10**7, end)]
    return frames[0] + frames[1] * 400 + frames[2]


@pytest.mark.parametrize(
    ("name", "start", "mend"),
    [("a.json.zst", b'{"rows": [{"prompt": "', "Save it as JSON Lines"), ("a.parquet.zst", b"PAR1", "Decompress it")],
)
def test_a_file_that_expands_past_the_limit_is_refused_without_being_held(tmp_path, name, start, mend):
    file = saved(tmp_path, name, bomb(start, b'"}]}'))
    with traced_peak() as peak, pytest.raises(UserError, match=f"^{name}.*limit of 1,000,000,000 bytes. {mend}"):
        read_records(file)
    assert peak() < 10**8


@contextmanager
def traced_peak():
    tracemalloc.start()
    peak = []
    try:
        yield lambda: peak[0]
    finally:
        peak.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()


def test_a_parquet_row_group_that_expands_past_the_limit_is_refused(tmp_path):
    table = pa.table({"prompt": pa.chunked_array([pa.array(["x" * 10**6])] * 260)})
    pq.write_table(table, tmp_path / "a.parquet", compression="zstd", use_dictionary=False)
    with pytest.raises(UserError, match=r"a\.parquet: a row group of .* is limited to 250,000,000 bytes"):
        read_records(tmp_path / "a.parquet")


def test_a_long_text_that_parquet_stores_once_is_decoded_a_few_rows_at_a_time(tmp_path):
    column = pa.DictionaryArray.from_arrays([0] * 1000, ["x" * 4 * 10**6])
    pq.write_table(pa.table({"prompt": column}), tmp_path / "a.parquet", compression="zstd", store_schema=False)
    with traced_peak() as peak:
        assert next(read_source(Source(path="a.parquet"), tmp_path)).record
    assert peak() < 4 * 10**8


def test_a_workbook_whose_texts_are_past_the_limit_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
        archive.writestr(part := zipfile.ZipInfo("xl/sharedStrings.xml"), "")
        part.file_size = 2 * 10**9
    with pytest.raises(UserError, match=r"a\.xlsx: .*limit of 1,000,000,000 bytes"):
        read_records(tmp_path / "a.xlsx")


def test_a_folder_is_read_with_its_linked_folders_each_once(tmp_path):
    write_lines(tmp_path / "data" / "2026" / "a.jsonl", ROWS[:1])
    write_lines(tmp_path / "mounted" / "b.jsonl", ROWS[1:])
    for link, target in {"data/linked": "mounted", "data/0-latest": "data/2026", "mounted/back": "data"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert [row.file for row in read_rows(tmp_path / "data")] == ["data/2026/a.jsonl", "data/linked/b.jsonl"]
    (tmp_path / "mounted").rename(tmp_path / "unmounted")
    with pytest.raises(UserError, match=r"data/linked is a link to .*mounted, which does not exist"):
        read_rows(tmp_path / "data")


def test_missing_file_suggests_the_nearest(tmp_path):
    saved(tmp_path, "chats.jsonl", LINES)
    with pytest.raises(UserError, match=r"Did you mean chats\.jsonl"):
        read_records(tmp_path / "chat.jsonl")


def test_control_characters_do_not_make_a_file_utf16(tmp_path):
    question = "\x1b[32mWhich code means missing?\x1b[0m"
    for padding in ("", "\n"):
        table = f"prompt,completion\n{question},NA\nWhat does JSON call nothing?,null\n{padding}"
        assert read_records(saved(tmp_path, "rows.csv", table))[0] == chat(question, "NA")
