"""`init --data`, and choosing the default recipe."""

import json
from pathlib import Path

import pytest
from workspaces import SHORT_CHAIN

from burnish.recipe.document import parse_yaml
from burnish.recipe.starter import starter_recipe

ROWS = {
    "labels": lambda n: {"prompt": f"Ticket {n}", "completion": ["billing", "outage"][n % 2]},
    "json": lambda n: {"prompt": f"Ticket {n}", "completion": json.dumps({"n": n})},
    "free text": lambda n: {"prompt": f"Ticket {n}", "completion": f"Reply {n}"},
    "raw text": lambda n: {"text": f"Story {n}"},
    "solutions": lambda n: {"prompt": f"Double {n}", "solution": 2 * n},
    "pairs": lambda n: {"prompt": f"Ticket {n}", "chosen": "Yes", "rejected": "No"},
    "unpaired": lambda n: {"prompt": f"Ticket {n}", "completion": "Yes", "label": n % 2 == 0},
}


@pytest.mark.parametrize(
    ("rows", "kind", "metric"),
    [
        ("labels", "sft", "exact_match"),
        ("json", "sft", "json_match"),
        ("free text", "sft", "loss"),
        ("raw text", "sft", "loss"),
        ("solutions", "grpo", "normalised_match"),
        ("pairs", "dpo", None),
        ("unpaired", "kto", None),
    ],
)
def test_the_starter_suits_the_rows(burnish, rows, kind, metric):
    Path("mine.jsonl").write_text("".join(json.dumps(ROWS[rows](n)) + "\n" for n in range(40)))
    recipe = starter_recipe(Path("mine.jsonl"), "mine.jsonl", "model", {}, print)
    stages = parse_yaml(recipe)["stages"]
    evaluation = stages.get("eval", {})
    assert (stages[kind]["kind"], (evaluation.get("rewards") or evaluation.get("metrics") or [None])[0]) == (
        kind,
        metric,
    )
    assert burnish("dag", recipe=recipe).status == 0


def test_init_with_data_makes_a_workspace_with_one_recipe_that_is_the_default(burnish, monkeypatch):
    Path("Q3: tickets #2.csv").write_text("body;team\n" + "".join(f"Ticket {n};{'ab'[n % 2]}\n" for n in range(40)))
    init = ("init", "support", "--data", "Q3: tickets #2.csv", "--model", "model")
    said = burnish(*init)
    assert (said.status, "--column prompt=NAME" in said.err, Path("support").exists()) == (2, True, False)
    assert "not a file" in burnish("init", "support", "--data", "missing.csv").err

    init += ("--column", "prompt=body", "--column", "completion=team")
    assert "releases by exact_match" in burnish(*init).out
    assert "exists already" in burnish(*init).err
    monkeypatch.chdir("support")
    assert [file.name for file in Path("params").glob("*.yaml")] == ["Q3-tickets-2.yaml"]
    assert burnish("default").out == "params/Q3-tickets-2.yaml\n"
    assert list(json.loads(burnish("status", "--json").out)) == ["data", "sft", "eval", "release"]
    assert "data/Q3: tickets #2.csv" in parse_yaml(Path("dvc.yaml").read_text())["stages"]["data"]["deps"]


@pytest.mark.slow
@pytest.mark.warm
def test_another_recipe_becomes_the_default_and_nothing_goes_stale(shell):
    shell.write("params/toy.yaml", SHORT_CHAIN)
    shell("burnish", "run")
    shell.write("params/mine.yaml", SHORT_CHAIN.replace("sft", "fit"))
    shell("burnish", "run", "mine")
    shell.ran()
    for name, other, stage in (("mine", "toy", "fit"), ("mine", "toy", "fit"), ("toy", "mine", "sft")):
        shell("burnish", "default", name)
        assert [folder.name for folder in (shell.root / "pipelines").iterdir()] == [other]
        assert (list(shell.status()), shell.stale(), shell.stale(other), shell.dvc_stale()) == (
            ["rows", stage],
            [],
            [],
            [],
        )
    shell.write("data/rows.txt", "c\n")
    shell("dvc", "repro")
    assert shell.ran() == ["rows", "sft"]
