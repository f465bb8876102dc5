"""Each diagnosis, caused by really training a tiny model in the way that goes wrong."""

import random
import shutil
from pathlib import Path

import pytest
from stage_runs import Recorder, painting_pairs, painting_rows, turn

from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.plan import read_graph
from burnish.runner.job.execute import context_for
from burnish.runner.manifest import write_records
from burnish.runner.records.history import describe_run, record_run_outputs
from burnish.system.storage import write_json, write_lines
from burnish.views.diagnosis import diagnose
from burnish.views.report import run_report

DATA = {"kind": "prepare", "sources": ["rows.jsonl"], "validation": 0.2, "test": 0.2}
ENOUGH = {"learning_rate": 3e-3, "num_train_epochs": 30}
COLOURS = ("red", "green", "blue", "white", "black", "grey")


def colour_rows(colours=COLOURS):
    """The label is the colour that the prompt names."""
    prompts = [row["messages"][0]["content"] for row in painting_rows()]
    return [{"prompt": text, "completion": colour} for text in prompts for colour in colours if colour in text]


def sft(**trainer):
    return {"kind": "sft", "data": "data", "trainer": trainer}


def evaluation(models, *rewards, tokens=20):
    generation = {"max_new_tokens": tokens}
    return {"kind": "evaluate", "data": "data", "models": models, "rewards": list(rewards), "generation": generation}


@pytest.fixture
def trained(tmp_path, empty_workspace, monkeypatch):
    """Return a function that runs a recipe's jobs in this process, and returns the run as the history records it."""
    workspace = Workspace(shutil.copytree(empty_workspace, tmp_path / "workspace"))
    monkeypatch.chdir(workspace.root)

    def call(model, rows, **stages):
        shutil.copytree(model, "model")
        write_lines(workspace.root / "rows.jsonl", rows)
        file = workspace.root / "params" / "mine.yaml"
        write_json(file, {"model": "model", "system": "Reply in JSON.", "stages": {"data": DATA} | stages})
        graph = read_graph(workspace, file)
        run = describe_run(graph, "uid", "burnish run")
        for name, job in graph.jobs.items():
            folders = {"out": workspace.root / job.spec.folder, "scratch": tmp_path / name}
            for folder in folders.values():
                folder.mkdir(parents=True, exist_ok=True)
            result = job.stage.run(context_for(workspace, job.spec, job.resources, reporter=Recorder(), **folders))
            write_records(folders["out"], job.spec, result, {})
        record_run_outputs(run, graph, dict.fromkeys(graph.jobs, "ran"))
        return run

    return call


def problems(run):
    return {(finding.stage, finding.problem): finding.text for finding in diagnose(run)}


def test_a_healthy_run_has_no_findings(trained, tiny):
    gate = {"kind": "promote", "evaluation": "eval"}
    run = trained(tiny, colour_rows(), sft=sft(**ENOUGH), eval=evaluation(["base", "sft"], "exact_match"), release=gate)
    assert run.read("release", "receipt.json")["outcome"] == "promoted"
    assert problems(run) == {}
    assert "Diagnosis" not in run_report(run)


def test_a_low_rate_underfits_and_gives_completions_that_are_not_labels(trained, tiny):
    run = trained(tiny, colour_rows(), sft=sft(learning_rate=1e-4), eval=evaluation(["sft"], "exact_match"))
    found = problems(run)
    assert "Raise sft.trainer.learning_rate (now 0.0001)" in found["sft", "underfitting"]
    assert "none of the 6 labels" in found["sft", "completions that are not labels"]
    assert "sft: underfitting" in run_report(run)


def test_a_high_rate_diverges_and_no_finding_says_to_raise_it(trained, tuned):
    run = trained(tuned, colour_rows(), sft=sft(learning_rate=3, max_steps=4), eval=evaluation(["sft"], "exact_match"))
    found = problems(run)
    assert "Lower sft.trainer.learning_rate (now 3)" in found["sft", "training diverged"]
    assert "Raise" not in found["sft", "completions that are not labels"]


def test_learning_random_completions_by_heart_overfits(trained, tuned):
    pick = random.Random(0)
    rows = [{"prompt": row["prompt"], "completion": " ".join(pick.choices(COLOURS, k=6))} for row in colour_rows()]
    run = trained(tuned, rows, sft=sft(learning_rate=1e-2, num_train_epochs=60) | {"limit": 16})
    assert list(problems(run)) == [("sft", "overfitting")]
    assert "Lower sft.trainer.num_train_epochs (now 60)" in problems(run)["sft", "overfitting"]


def test_a_stage_that_ruins_its_input_is_compared_with_that_input(trained, tiny):
    again = sft(learning_rate=3, max_steps=2) | {"model": "sft", "resources": {"monitor_rows": 0}}
    run = trained(
        tiny, colour_rows(), sft=sft(**ENOUGH), again=again, eval=evaluation(["base", "sft", "again"], "exact_match")
    )
    text = problems(run)["again", "no better than its input"]
    assert "Against sft, exact_match changed by -" in text and "Lower again.trainer.learning_rate (now 3)" in text
    assert "<td>again</td><td>sft</td><td>-" in run_report(run)


def test_without_an_evaluation_step_0_shows_that_nothing_was_gained(trained, tuned):
    pairs = painting_pairs()
    flipped = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in pairs[:24]]
    write_lines(Path("flipped.jsonl"), flipped)
    data = DATA | {"sources": ["rows.jsonl", {"path": "flipped.jsonl", "into": "validation"}], "validation": 0}
    dpo = {"kind": "dpo", "data": "data", "limit": 16, "trainer": {"learning_rate": 1e-4}}
    found = problems(trained(tuned, pairs[24:], data=data, dpo=dpo))
    assert "the validation loss went from 0.693 to" in found["dpo", "no better than its input"]


def test_a_limit_below_the_completions_length_cuts_them_off(trained, tuned):
    run = trained(tuned, painting_rows(), sft=sft(max_steps=2), eval=evaluation(["sft"], "json_fields", tokens=5))
    assert "Raise eval.generation.max_new_tokens (now 5)" in problems(run)["sft", "completions cut off"]


def test_a_reward_that_pays_for_the_wrong_thing_rises_while_the_metric_falls(trained, tuned):
    grpo = {
        "kind": "grpo",
        "data": "data",
        "rewards": [{"name": "json_valid", "weight": -1}],
        "generation": {"max_new_tokens": 20, "fixed_length": True},
        "trainer": {"learning_rate": 5e-3, "num_generations": 4},
    }
    found = problems(trained(tuned, painting_rows(), grpo=grpo, eval=evaluation(["base", "grpo"], "json_fields")))
    assert "but json_fields changed by -" in found["grpo", "reward up, held-out metric down"]


@pytest.mark.parametrize("is_biased", [True, False])
def test_pairs_whose_longer_side_always_wins_bias_a_reward_model(trained, tuned, is_biased):
    pairs = painting_pairs()
    if is_biased:
        longer = [[turn("assistant", pair["chosen"][0]["content"] + " I want")] for pair in pairs]
        pairs = [pair | {"chosen": side, "rejected": pair["chosen"]} for pair, side in zip(pairs, longer, strict=True)]
    found = problems(trained(tuned, pairs, reward={"kind": "reward", "data": "data"}))
    assert list(found) == [("reward", "biased towards length")] * is_biased


@pytest.mark.parametrize(
    ("trainer", "text"),
    [(ENOUGH, "on 3 rows. Showing a gain of 1.000 takes about"), ({"max_steps": 2}, "3 rows can hardly show a gain")],
)
def test_a_gain_on_a_few_test_rows_cannot_be_shown(trained, tiny, trainer, text):
    gate = {"kind": "promote", "evaluation": "eval"}
    few = evaluation(["sft"], "exact_match") | {"limit": 3}
    run = trained(tiny, colour_rows(), sft=sft(**trainer), eval=few, release=gate)
    assert run.read("release", "receipt.json")["outcome"] == "refused"
    assert text in problems(run)["release", "too few test rows"]


@pytest.mark.slow
@pytest.mark.warm
def test_the_commands_show_the_chosen_settings_and_a_shift_of_the_labels(shell, tiny):
    shutil.copytree(tiny, shell.root / "tiny")
    stages = {
        "data": DATA,
        "sft": sft(num_train_epochs=50),
        "eval": evaluation(["base", "sft"], "exact_match"),
        "release": {"kind": "promote", "evaluation": "eval"},
    }
    write_json(shell.root / "params/toy.yaml", {"model": "tiny", "stages": stages})
    write_lines(shell.root / "rows.jsonl", colour_rows())
    checked = shell("burnish", "check")
    first = shell("burnish", "run")
    rate = shell.runs("sft")[0].data.params["trainer.learning_rate"]
    source = shell.runs("sft")[0].data.tags["source.trainer.learning_rate"]
    assert source.startswith("chosen by burnish for full weights, a width of 48")
    assert shell.runs()[0].data.params["stages.sft.trainer.learning_rate"] == rate
    for text in (checked, shell.read("out/toy/sft/README.md"), shell.read("out/toy/report.html")):
        assert rate in text and source in text
    assert "from its input" in first and "Diagnosis" not in first

    write_lines(shell.root / "rows.jsonl", colour_rows(COLOURS[:2]))
    second = shell("burnish", "run")
    assert "release: Label mix has shifted. The label" in second
    assert "Label mix has shifted" in shell("burnish", "run")
    assert f"{rate} ({source})" in shell("burnish", "compare", "1", "2")
