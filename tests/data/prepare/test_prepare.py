"""Counting, splitting and mixing."""

import json
import subprocess
import sys
from collections import Counter

import pytest
from data_files import chat, numbered_chats

from burnish.data.readers import read
from burnish.data.store import read_split, write_splits
from burnish.errors import UserError

SHARES = {"validation": 0.2, "test": 0.2}


def test_each_row_is_kept_or_counted_under_one_reason(workspace):
    rows = [*numbered_chats(range(20)), *numbered_chats(range(3)), chat("q", ""), chat("held out", "a")]
    rows = [row | {"lang": "en"} for row in rows] + [chat("r", "b", lang="fr")] * 2
    source = {"path": workspace.write("a.jsonl", rows), "where": {"lang": "en"}, "limit": 15}
    test = {"path": workspace.write("b.jsonl", [chat("Held  out", "b")]), "into": "test"}
    assert {name: count for name, count in workspace.prepare(source, test).metrics().items() if count} == {
        **{"rows_in": 28, "rows_kept": 16, "rows_train": 15, "rows_test": 1, "dropped_rejected": 1},
        **{"dropped_filtered": 2, "dropped_duplicate": 3, "dropped_contaminated": 1, "dropped_limit": 5},
    }
    assert json.loads((workspace.out / "rejected.jsonl").read_text()) == {
        "file": "a.jsonl",
        "row": 24,
        "reason": "the assistant's turn is empty. Fill it in, or remove the row.",
    }
    assert sorted(path.name for path in workspace.out.iterdir()) == ["data", "rejected.jsonl"]


def test_too_many_bad_rows_fail_with_the_commonest_reasons_first(workspace):
    strangers = [{"messages": [{"role": role, "content": "x"}]} for role in ("narrator", "crowd")]
    name = workspace.write("a.jsonl", [*numbered_chats(range(7)), chat("q", ""), *strangers])
    with pytest.raises(UserError) as error:
        workspace.prepare(name)
    head, commonest, other = str(error.value).splitlines()
    assert "3 of 10 rows (30.0%)" in head
    assert commonest.startswith('  a.jsonl row 9: the role "narrator"') and "1 more" in commonest
    assert other.startswith("  a.jsonl row 8: ")
    assert workspace.prepare(name, max_rejected=0.3).metrics()["rows_train"] == 7


def test_a_source_that_gives_nothing_is_an_error_in_any_mixture(workspace):
    good = workspace.write("a.jsonl", numbered_chats(range(100)))
    with pytest.raises(UserError, match=r"No row of b\.jsonl can be used"):
        workspace.prepare(good, workspace.write("b.jsonl", [chat("q", "")]))
    filtered = {"path": workspace.write("c.jsonl", [chat("q", "a", lang="en")]), "where": {"lang": "eng"}}
    with pytest.raises(UserError, match=r"No row of c\.jsonl passes"):
        workspace.prepare(good, filtered)


def test_appending_and_reordering_move_no_row(workspace):
    workspace.prepare(workspace.write("a.jsonl", numbered_chats(range(500))), **SHARES)
    before = workspace.places()
    assert Counter(before.values()) == pytest.approx({"train": 300, "validation": 100, "test": 100}, abs=25)
    workspace.prepare(workspace.write("a.jsonl", numbered_chats(range(900, -1, -1))), **SHARES)
    assert before.items() < workspace.places().items()
    workspace.prepare("a.jsonl", seed=1, **SHARES)
    assert not before.items() < workspace.places().items()


def test_the_split_rule_never_changes(workspace):
    workspace.prepare(workspace.write("a.jsonl", numbered_chats(range(12))), **SHARES)
    places = workspace.places()
    assert " ".join(places[f"q {number}?"][:2] for number in range(12)) == "va tr tr va tr tr tr tr tr tr tr va"


def test_resizing_one_held_out_split_leaves_the_other(workspace):
    workspace.prepare(workspace.write("a.jsonl", numbered_chats(range(100))), **SHARES)
    validation = workspace.split("validation")
    workspace.prepare("a.jsonl", validation=0.2, test=0.5)
    assert workspace.split("validation") == validation != []


def test_rows_that_share_a_prompt_stay_together(workspace):
    rows = [chat(f"{word} {number}", word, id=number) for number in range(50) for word in ("q", "Q")]
    assert workspace.prepare(workspace.write("a.jsonl", rows), **SHARES).metrics()["rows_kept"] == 100
    assert set(Counter(row["id"] for row in workspace.split("test")).values()) == {2}


def test_split_by_keeps_groups_together_and_rejects_rows_without_one(workspace):
    rows = [row | {"Customer": index % 20} for index, row in enumerate(numbered_chats(range(100)))]
    name = workspace.write("a.jsonl", [*rows, chat("q", "a", Customer=None)])
    assert workspace.prepare(name, split_by="customer", **SHARES).metrics()["dropped_rejected"] == 1
    assert set(Counter(row["Customer"] for row in workspace.split("test")).values()) == {5}
    with pytest.raises(UserError, match="no `client`, which `split_by` names"):
        workspace.prepare(name, split_by="client")


def test_a_folders_test_file_is_held_out(workspace):
    workspace.write("data/train.jsonl", [chat("q", "a")])
    workspace.write("data/test.jsonl", [chat("r", "b")])
    workspace.prepare("data")
    assert workspace.places() == {"q": "train", "r": "test"}
    workspace.prepare({"path": "data", "split": "train"})
    assert workspace.places() == {"q": "train"}
    workspace.prepare("data/test.jsonl")
    assert workspace.places() == {"r": "train"}


def test_another_stages_held_out_rows_stay_held_out(workspace):
    write_splits(workspace.root / "first", {"train": [chat("q", "a", id=1)], "test": [chat("r", "b")]})
    workspace.prepare({"stage": "first"})
    assert (workspace.split("train"), workspace.split("test")) == ([chat("q", "a", id=1)], [chat("r", "b")])
    with pytest.raises(UserError, match="would spoil"):
        workspace.prepare({"stage": "first", "split": "test", "into": "train"})


def test_weights_are_shares_of_the_train_split(workspace):
    large = workspace.write("a.jsonl", numbered_chats(range(500), "large"))
    small = workspace.write("b.jsonl", numbered_chats(range(60), "small"))
    workspace.prepare({"path": large, "weight": 1}, {"path": small, "weight": 3})
    assert Counter(prompt.split()[0] for prompt in workspace.places()) == {"large": 20, "small": 60}


def test_a_limit_is_a_seeded_sample_that_grows_by_adding(workspace):
    name = workspace.write("a.jsonl", numbered_chats(range(200)))

    def sample(limit, seed):
        workspace.prepare({"path": name, "limit": limit}, seed=seed)
        return set(workspace.places())

    assert len(sample(20, 0)) == 20
    assert sample(20, 1) != sample(20, 0) < sample(40, 0)


def test_stored_samples_with_skip_are_disjoint(workspace):
    workspace.prepare(workspace.write("a.jsonl", numbered_chats(range(30))))
    first, rest = (list(read_split(workspace.out / "data", "train", **part)) for part in ({"limit": 10}, {"skip": 10}))
    assert len(first) == 10
    assert sorted(first + rest, key=str) == sorted(workspace.split("train"), key=str)


def test_workers_and_chunk_sizes_leave_the_bytes_as_they_are(workspace, monkeypatch):
    rows = [
        *numbered_chats(range(1800)),
        chat("q", ""),
        chat("q 1?", "a", "and?", "b"),
        *numbered_chats(range(9)),
    ]
    settings = {"dedup": "near", "decontaminate": {"ngram": 3}, **SHARES}
    report = workspace.prepare(workspace.write("a.jsonl", rows), **settings)
    in_one_process = workspace.stored_bytes()
    monkeypatch.setattr(read, "_CHUNK_ROWS", 100)
    assert workspace.prepare("a.jsonl", **settings).card() == report.card()
    assert workspace.stored_bytes() == in_one_process


def test_an_empty_split_is_reported(workspace):
    workspace.prepare(workspace.write("a.jsonl", [chat("q", "a")]), test=1e-9)
    assert any("test split is empty" in note for note in workspace.notes)


def test_settings_and_records_import_no_heavy_library():
    code = "import sys, burnish.data.prepare.settings, burnish.data.records; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "pyarrow", "transformers"} & set(loaded.split())


@pytest.mark.parametrize("weight", [None, 1])
def test_a_source_with_only_its_header_is_left_out_with_a_warning(workspace, weight):
    (workspace.root / "weekly.csv").write_text("prompt,completion\n")
    tickets = {"path": workspace.write("tickets.jsonl", numbered_chats(range(5))), "weight": weight}
    report = workspace.prepare(tickets, {"path": "weekly.csv", "into": "train", "weight": weight})
    assert len(workspace.split("train")) == 5
    assert "weekly.csv holds no rows, so the dataset is made without it." in workspace.notes
    assert "weekly.csv holds no rows" in report.card()
    for sources in (["weekly.csv"], [tickets, {"path": "weekly.csv", "into": "test"}]):
        with pytest.raises(UserError, match=r"weekly\.csv holds no rows\. Add some"):
            workspace.prepare(*sources)


def test_the_code_that_prepares_does_not_import_transformers():
    program = "import sys, burnish.data.prepare.prepare; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
