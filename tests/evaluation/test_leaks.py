"""Held-out prompts among the training rows stop a run before it trains."""

import re
from io import StringIO
from pathlib import Path

import pytest
from data_files import answer, chat, turns, write_lines
from stage_runs import ROOT, Recorder

from burnish.data.prepare.prepare import prepare
from burnish.errors import UserError
from burnish.recipe.workspace import Workspace
from burnish.runner.display import Display
from burnish.runner.dvc.plan import read_graph
from burnish.runner.pipeline.scheduler import JobRunner

TULU = (ROOT / "params" / "tulu.yaml").read_text()


class Trains(Exception):
    """The run got as far as its first training step."""


class UntilTraining(JobRunner):
    def _run_if_stale(self, step):
        if step.stage.uses_device:
            raise Trains

        def locate(source):
            return Path(step.spec.inputs[source.stage].path if source.stage else ".").absolute(), None

        prepare(step.stage, locate, Path(step.spec.folder), 0, None, Recorder())
        self.outcomes[step.name] = "ran"


def run_tulu(recipe):
    """Run it on made-up rows. As on the Hub, the mixtures hold GSM8K's training problems."""
    problems = {split: [f"What is {split} sum {n}?" for n in range(200)] for split in ("train", "test")}
    for split, questions in problems.items():
        write_lines(Path(f"gsm8k/{split}.jsonl"), ({"question": one, "answer": "#### 1"} for one in questions))
    write_lines(Path("mixture/train.jsonl"), (chat(one, "1") for one in problems["train"]))
    pairs = ({"prompt": turns(one), "chosen": answer("1"), "rejected": answer("2")} for one in problems["train"])
    write_lines(Path("pairs/train.jsonl"), pairs)
    for hub, path in {"openai/gsm8k, config: main": "gsm8k", "*sft-mixture": "mixture", "*-mixture": "pairs"}.items():
        recipe = re.sub("hub: " + hub.replace("*", "[^,]+"), f"path: {path}", recipe)
    Path("params/mine.yaml").write_text(re.sub("(?m)^model: .*", "model: model", recipe))
    graph = read_graph(Workspace(Path.cwd()), Path.cwd() / "params" / "mine.yaml")
    runner = UntilTraining(graph, list(graph.jobs), (), Display(StringIO()), "")
    for name in [*runner.early, "sft"]:
        runner.run(name)


def test_the_tulu_recipe_leaks_nothing(burnish):
    with pytest.raises(Trains):
        run_tulu(TULU)


def test_a_leak_is_refused_before_training(burnish):
    with pytest.raises(UserError, match="validation prompts of maths are in the train split of chats"):
        run_tulu(TULU.replace("{stage: maths, split: validation}, ", ""))


def test_so_is_a_leak_of_rows_that_only_the_gate_reads(burnish):
    leaky = TULU.replace("[{hub: allenai/tulu-3-sft-mixture,", "[gsm8k/test.jsonl, {hub: allenai/tulu-3-sft-mixture,")
    leaky = leaky.replace(", {stage: maths, split: test}", "").replace(
        "  release:", "    splits: [validation]\n  release:"
    )
    with pytest.raises(UserError, match="test prompts of maths are in the train split of chats"):
        run_tulu(leaky)
