import json
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from diskcache import Cache

from burnish.scoring.judges import CompletionPair, wins
from burnish.scoring.settings import Judge
from burnish.system.memo import Memo

JUDGE = Judge(endpoint="http://127.0.0.1/v1", name="umpire")
PAIR = CompletionPair([{"role": "user", "content": "2 + 2?"}], "4", "5")
# What the first release stored after judging PAIR in both orders.
RELEASED_VERDICTS = (
    '\n["739db51d7ff7ab861ff2398d41458c891b9584fa358abbb28480131e5dc61d29", 1.0]'
    '\n["e17b7af768249ec4fab32c6dd96e357f4f1755dc129a1cb2800bd4e5b8468b11", 0.5]'
)


def append_as_released(file, *entries):
    with file.open("a") as lines:
        lines.writelines("\n" + json.dumps(entry) for entry in entries)


def test_verdicts_of_the_first_release_are_not_paid_for_again(tmp_path):
    def ask(questions, _times_asked):
        raise AssertionError(f"The judge was asked {questions}")

    file = tmp_path / "judge.jsonl"
    file.write_text(RELEASED_VERDICTS)
    assert wins([PAIR], JUDGE, ask, Memo(file)) == [0.75]
    assert file.read_text() == RELEASED_VERDICTS


def test_an_old_file_is_imported_despite_a_torn_line_and_again_when_it_grows(tmp_path):
    file = tmp_path / "answers.jsonl"
    file.write_text('\n["first", [1]]\n["torn", [2,')
    append_as_released(file, ["first", [3]], *([str(number), number] for number in range(2500)))
    known = Memo(file).known
    assert known["first"] == [1]
    assert "torn" not in known
    assert [known[str(number)] for number in range(2500)] == list(range(2500))

    append_as_released(file, ["later", 0.5])
    assert Memo(file).known["later"] == 0.5


def test_values_survive_from_processes_that_write_at_once_and_are_killed(tmp_path):
    program = (
        "import os, signal, sys\n"
        "from pathlib import Path\n"
        "from burnish.system.memo import Memo\n"
        "memo = Memo(Path(sys.argv[1]))\n"
        "for number in range(50):\n"
        "    memo.add(f'{sys.argv[2]} {number}', [number])\n"
        "os.kill(os.getpid(), signal.SIGKILL)\n"
    )
    file = tmp_path / "answers.jsonl"
    append_as_released(file, ["old", 1])
    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(lambda name: subprocess.run([sys.executable, "-c", program, file, name]), "abcd")
        assert [run.returncode for run in runs] == [-9] * 4
    known = Memo(file).known
    assert known["old"] == 1
    for name in "abcd":
        assert [known[f"{name} {number}"] for number in range(50)] == [[number] for number in range(50)]


def test_opening_waits_for_a_write_that_starts_in_the_middle_of_it(tmp_path, monkeypatch):
    file = tmp_path / "answers.jsonl"
    Memo(file).add("key", 1)
    writer = sqlite3.connect(tmp_path / "answers.cache" / "cache.db", isolation_level=None, check_same_thread=False)

    def while_another_writes(cache):
        monkeypatch.undo()
        writer.execute("BEGIN EXCLUSIVE")
        threading.Timer(0.3, writer.close).start()
        cache.drop_tag_index()

    monkeypatch.setattr(Cache, "drop_tag_index", while_another_writes)
    assert Memo(file).known["key"] == 1


def test_a_mapping_keeps_its_order(tmp_path):
    """A benchmark's default metric is the first."""
    Memo(tmp_path / "new" / "scores.jsonl").add("task", {"f1": 1, "acc": 0})
    assert list(Memo(tmp_path / "new" / "scores.jsonl").known["task"]) == ["f1", "acc"]
