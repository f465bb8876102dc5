"""Duplicates, and rows that give away held-out prompts."""

import random

import pytest
from data_files import chat, turns

from burnish.errors import UserError


def prose(seed, words=80):
    return " ".join(f"w{number}" for number in random.Random(seed).choices(range(5000), k=words))


def benchmark(workspace, rows, into="test"):
    return {"path": workspace.write(f"{into}.jsonl", rows), "into": into}


def test_exact_duplicates_go_whatever_their_ids_and_format(workspace):
    first = workspace.write("a.jsonl", [chat("q", "a", id=1), chat("q", "A", id=2)])
    second = workspace.write("b.jsonl", [{"question": "q", "answer": "a", "id": 3}])
    workspace.prepare(first, second)
    assert [row["id"] for row in workspace.split("train")] == [1, 2]
    assert workspace.prepare(first, second, dedup="none").metrics()["rows_train"] == 3


def test_prompts_with_different_columns_are_different_tasks(workspace):
    name = workspace.write("a.jsonl", [{"prompt": "Guess", "secret": secret} for secret in (1, 2, 1)])
    assert workspace.prepare(name).metrics()["rows_train"] == 2


def test_a_benchmark_stays_whole(workspace):
    workspace.prepare(benchmark(workspace, [chat("q", "a")] * 2), dedup="near")
    assert len(workspace.split("test")) == 2


def test_near_duplicates_go_and_the_first_stays(workspace):
    originals = [chat(prose(seed), prose(seed + 500)) for seed in range(1, 101)]
    edited = [chat(prose(seed).upper() + " please", prose(seed + 500, 78)) for seed in range(1, 101)]
    half_new = [chat(prose(seed + 1000), prose(seed + 500)) for seed in range(1, 101)]
    workspace.prepare(workspace.write("a.jsonl", originals + edited + half_new), dedup="near")
    assert workspace.split("train") == originals + half_new


def test_similarity_sets_how_near(workspace):
    name = workspace.write("a.jsonl", [{"text": prose(1, 200)}, {"text": prose(1, 140)}])
    kept = [workspace.prepare(name, dedup="near", similarity=s).metrics()["rows_train"] for s in (0.55, 0.9)]
    assert kept == [1, 2]


@pytest.mark.parametrize(
    "rows",
    [
        [{"system": prose(0, 500), "prompt": prose(seed, 9), "completion": "Yes"} for seed in (1, 2)],
        [chat(prose(0, 500), reply) for reply in ("Yes", "No")],
        [chat(prose(0), prose(1), label=label) for label in (True, False)],
        [{"prompt": prose(0, 500), "chosen": prose(a, 9), "rejected": prose(b, 9)} for a, b in ((1, 2), (2, 1))],
        [chat("👍", "!"), chat("👎", "?")],
    ],
    ids=["system prompt", "answer", "label", "ranking", "no words"],
)
def test_rows_that_teach_different_things_are_not_near_duplicates(workspace, rows):
    assert workspace.prepare(workspace.write("a.jsonl", rows), dedup="near").metrics()["rows_train"] == 2


def test_held_out_prompts_leave_train_under_any_shape_system_prompt_or_turn(workspace):
    safe = chat("other", "a")
    rows = [safe, chat("SECRET", "a", system="s"), chat("secret", "a", "and?", "b"), chat("tuning", "a")]
    test = benchmark(workspace, [{"prompt": "secret"}])
    validation = benchmark(workspace, [{"prompt": "secret"}, {"prompt": "tuning"}], "validation")
    report = workspace.prepare(workspace.write("a.jsonl", rows), test, validation)
    assert workspace.split("train") == [safe]
    assert workspace.split("validation") == [{"prompt": turns("tuning")}]
    assert report.contaminated == {"the test split": 3, "the validation split": 1}


@pytest.mark.parametrize("is_listed", [False, True])
def test_ngrams_find_a_question_quoted_anywhere(workspace, is_listed):
    safe = chat(prose(1, 7), "a")
    rows = [
        safe,
        chat(f"Solve: {prose(1, 8).upper()}!", "a"),
        chat("Set a puzzle", prose(1, 8).replace(" ", ", ")),
    ]
    name, test = workspace.write("a.jsonl", rows), benchmark(workspace, [{"prompt": prose(1)}])
    if is_listed:
        workspace.prepare(name, decontaminate={"ngram": 8, "sources": [test["path"]]})
    else:
        workspace.prepare(name, test, decontaminate={"ngram": 8})
    assert workspace.split("train") == [safe]


def test_ngrams_work_without_spaces(workspace):
    question = "小明有三个苹果他又买了五个一共有几个"
    name = workspace.write("a.jsonl", [chat(f"请回答{question}", "八"), chat("今天天气怎么样", "好")])
    report = workspace.prepare(name, benchmark(workspace, [{"prompt": question}]), decontaminate={"ngram": 13})
    assert report.metrics()["dropped_contaminated"] == 1


def test_a_template_that_all_prompts_share_is_not_contamination(workspace):
    rows = [chat(f"{prose(0)} start{seed % 9} {prose(seed, 9)}", "a") for seed in range(1, 60)]
    test, quoting = benchmark(workspace, rows[:12]), chat(prose(1, 9), "a")
    workspace.prepare(workspace.write("a.jsonl", [*rows[12:], quoting]), test, decontaminate={"ngram": 8})
    assert workspace.split("train") == rows[12:]


def test_unreadable_protected_rows_are_not_passed_over(workspace):
    name = workspace.write("a.jsonl", [chat("q", "a")])
    listed = {"sources": [workspace.write("b.jsonl", [chat("r", "b"), chat("q", "")])]}
    with pytest.raises(UserError, match=r"1 of 2 rows of b\.jsonl"):
        workspace.prepare(name, decontaminate=listed)
    assert "not protected" in workspace.prepare(name, decontaminate=listed, max_rejected=0.5).card()


def test_nothing_left_is_an_error_that_says_why(workspace):
    name = workspace.write("a.jsonl", [chat("q", "a")])
    with pytest.raises(UserError, match=r"No row is left.*1 overlapping held-out prompts"):
        workspace.prepare(name, decontaminate={"sources": [name]})
