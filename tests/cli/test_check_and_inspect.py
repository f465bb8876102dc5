import json
import re
import shutil
from pathlib import Path

import pytest
from stage_runs import CHAT
from workspaces import Shell

from burnish.data.store import write_splits
from burnish.data.tokenization.dataset import encode_split
from burnish.data.tokenization.encoder import Encoder

RECIPE = """\
model: tiny
stages:
  data:  {kind: prepare, sources: [{path: rows.jsonl}], validation: 0.15, test: 0.15}
  sft:   {kind: sft, data: data, batch_size: 10}
  pairs: {kind: sample, model: sft, data: data, limit: 7, rewards: [json_fields]}
  dpo:   {kind: dpo, model: sft, data: pairs}
  eval:  {kind: evaluate, models: [dpo], data: data, rewards: [json_match]}
"""


@pytest.fixture(autouse=True)
def tiny_here(burnish, tiny):
    shutil.copytree(tiny, "tiny")


def lines(said):
    assert said.status == 0, said.err
    return [json.loads(line) for line in said.out.splitlines()]


def test_check_counts_rows_tokens_and_steps_and_leaves_no_outputs(burnish):
    said = burnish("check", recipe=RECIPE)
    assert said.status == 0, said.err
    assert re.search(r"sft +106 +[\d,]+ +44 +[\d.]+ [MG]B of [\d.]+ GB", said.out)
    assert re.search(r"pairs +7 ", said.out)
    assert re.search(r"eval--dpo +38 ", said.out)
    assert "more is known once pairs has run" in said.out
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "data: pairs",
            "data: data",
            "stages.dpo.data is data, which holds demonstrations. This stage needs preference pairs.",
        ),
        ("batch_size: 10", "max_length: 5", "longer than max_length (5)"),
        (
            "batch_size: 10",
            "max_length: 5000",
            "stages.sft.max_length is 5000, and the model takes at most 2048",
        ),
        ("rows.jsonl", "broken.jsonl", "broken.jsonl row 1"),
        ("validation: 0.15, test: 0.15", "validation: 0, test: 0", "has no validation or test rows"),
        ("[json_fields]", "[{model: tiny}]", "is not a reward model"),
    ],
)
def test_check_finds_what_does_not_fit(burnish, old, new, message):
    Path("broken.jsonl").write_text('{"prompt": \n' * 3 + Path("rows.jsonl").read_text()[:400].rpartition("\n")[0])
    said = burnish("check", recipe=RECIPE.replace(old, new))
    assert said.status == 2
    assert message in said.err


def test_check_warns_of_a_model_too_large_for_the_memory_and_the_disk(burnish):
    config = json.loads(Path("tiny/config.json").read_text())
    Path("tiny/config.json").write_text(json.dumps(config | {"hidden_size": 2**17, "intermediate_size": 2**22}))
    said = burnish("check", recipe=RECIPE)
    assert "sft may need more memory than the CPU has" in said.out
    assert "MB of disk, and" in said.out


def test_inspect_prints_a_line_for_each_row(burnish):
    Path("some.jsonl").write_text('{"question": "One?", "answer": "1", "topic": "sums"}\n{"question": \n')
    messages = [{"role": "user", "content": "One?"}, {"role": "assistant", "content": "1"}]
    first, second = lines(burnish("inspect", "some.jsonl", "--json"))
    assert first == {"row": 1, "record": {"messages": messages, "topic": "sums"}}
    assert (second["row"], list(second)) == (2, ["row", "rejected"])
    assert "2 rows: 1 demonstrations, 1 rejected" in burnish("inspect", "some.jsonl").out
    assert burnish("inspect", "absent.jsonl").status == 2


def test_inspect_shows_the_tokens_that_training_gets(burnish, tmp_path):
    Path("params/mine.yaml").write_text(f"system: {CHAT.system}\n{RECIPE}")
    shown = lines(burnish("inspect", "rows.jsonl", "--recipe", "params/mine.yaml", "--json"))
    write_splits(tmp_path / "data", {"train": [line["record"] for line in shown]})
    encoded = encode_split(
        tmp_path / "data",
        "train",
        Encoder.load("tiny", CHAT),
        form="demonstrations",
        cache=tmp_path,
        max_length=99,
    )
    assert [line["sequences"][0] for line in shown] == encoded.dataset().to_list()


def test_inspect_marks_the_trained_tokens_and_overlong_rows(burnish, monkeypatch):
    arguments = ("inspect", "rows.jsonl", "--model", "tiny", "--rows", 1)
    assert 'assistant\n⟦{"thing": "door", "colour": "red"}<|end|>⟧' in burnish(*arguments).out
    assert "more than max_length (5)" in lines(burnish(*arguments, "--json", "--max-length", 5))[0]["rejected"]
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert '\x1b[1;32m{"thing"' in burnish(*arguments).out


def test_inspect_takes_an_encoding_and_a_delimiter(burnish):
    Path("czech.csv").write_text("prompt~completion\nKde je řeka?~Tady.\n", encoding="cp1250")
    arguments = ("inspect", "czech.csv", "--json", "--delimiter", "~")
    assert "pass --encoding" in burnish(*arguments).err
    said = burnish(*arguments, "--encoding", "cp1250")
    assert (lines(said)[0]["record"]["messages"][0]["content"], said.err) == ("Kde je řeka?", "")
    refused = burnish(*arguments, "--encoding", "nonsense")
    assert (refused.status, refused.err.split()[0]) == (2, "--encoding")


def test_inspect_prints_any_text_in_an_ascii_locale(tmp_path):
    Path("some.jsonl").write_text('{"text": "Zoë"}', encoding="utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert "Zoë" in Shell(tmp_path)("burnish", "inspect", "some.jsonl", "--json", **ascii_only)


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ("{sampler: vllm}", "stages.pairs.resources.sampler needs vLLM, which is not installed"),
        ("{sampler_devices: 1}", "stages.pairs.resources.sampler_devices needs vLLM"),
        ("{liger: true}", "stages.sft.resources.liger needs a CUDA device"),
    ],
)
def test_check_refuses_resources_that_this_machine_cannot_honour(burnish, resources, message):
    said = burnish("check", recipe=f"{RECIPE}resources: {resources}\n")
    assert said.status == 2
    assert message in said.err
