import re
from pathlib import Path

import pytest
from stage_runs import ROOT, painting_pairs, run, store

from burnish.data.readers.read import read_source
from burnish.data.sources import Source
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.plan import read_graph
from burnish.system.storage import write_lines

METHOD, TRAINER = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/plugins.md").read_text(), re.DOTALL)[:2]
IMPORT = "from burnish import plugins\n"
PARTS = f"""{IMPORT}
@plugins.reward
def is_short(completions):
    return [len(one[0]["content"]) < 30 for one in completions]

@plugins.shape
def ticket(row):
    return {{"prompt": row["mail"]["body"], "completion": row["mail"]["reply"]}}

@plugins.callback
def stop_at_once():
    from transformers import TrainerCallback

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = True

    return Stop()
"""
RECIPE = """model: model
plugins: [parts.py, dpo.py]
stages:
  data: {kind: prepare, sources: [rows.jsonl]}
  sft: {kind: sft, data: data}
  pairs: {kind: sample, model: sft, data: data, rewards: [is_short]}
  dpo: {kind: dpo, model: sft, data: pairs}
  eval: {kind: evaluate, models: [dpo], data: data, rewards: [is_short]}
  release: {kind: promote, evaluation: eval}
"""


pytestmark = pytest.mark.usefixtures("activate")


def test_a_stage_depends_on_the_plugins_that_it_uses_and_no_others(burnish):
    for name, text in {"parts.py": PARTS, "dpo.py": IMPORT + TRAINER, "params/mine.yaml": RECIPE}.items():
        Path(name).write_text(text)
    steps = read_graph(Workspace(Path.cwd()), Path("params/mine.yaml").absolute()).jobs
    assert {name: [path for path in step.spec.deps if path.endswith(".py")] for name, step in steps.items()} == {
        **{name: [] for name in ("data", "sft")},
        **{name: ["parts.py"] for name in ("pairs", "eval--dpo", "eval", "release")},
        "dpo": ["dpo.py"],
    }


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "params/mine.yaml:2: plugins.0 names parts.py, which cannot be read"),
        ("1 / 0", "parts.py raised ZeroDivisionError: division by zero (line 1)"),
        ("x = 1", "nothing has a decorator"),
        (PARTS.replace("is_short", "json_match"), "adds the reward json_match, which exists already"),
        (IMPORT + TRAINER, "Both parts.py and dpo.py add the trainer dpo"),
        (IMPORT + TRAINER.replace("dpo", "sample"), "sample, which is not a kind that trains"),
    ],
    ids=range(6),
)
def test_a_wrong_plugin_is_refused(burnish, text, said):
    Path("dpo.py").write_text(IMPORT + TRAINER)
    if text:
        Path("parts.py").write_text(text)
    result = burnish("status", recipe=RECIPE)
    assert result.status == 2
    assert said in " ".join(result.err.split())


def test_a_shape_reads_rows_and_rejects_those_on_which_it_fails(tmp_path, activate):
    activate(PARTS)
    write_lines(tmp_path / "rows.jsonl", [{"mail": {"body": "Hi", "reply": "Hello"}}, {"mail": {}}])
    good, bad = read_source(Source(path="rows.jsonl", shape="ticket"), tmp_path)
    assert [turn["content"] for turn in good.record["messages"]] == ["Hi", "Hello"]
    assert "the shape ticket raised KeyError: 'body'" in str(bad)


def test_callbacks_and_rewards_reach_a_trainer(tmp_path, activate, tuned, requests_data):
    activate(PARTS)
    settings = {
        "rewards": ["is_short", "json_fields"],
        "callbacks": ["stop_at_once"],
        "generation": {"max_new_tokens": 20},
    }
    metrics = run("grpo", settings, tmp_path, base=tuned, data=requests_data).metrics
    assert metrics["steps"] == 1
    assert "final/rewards/is_short/mean" in metrics


def test_a_replacement_gets_the_arguments_of_the_built_in_trainer(tmp_path, activate, tuned):
    given = {"base": tuned, "data": store(tmp_path / "data", train=painting_pairs()[:8])}
    plain = run("dpo", {"lora": True}, tmp_path / "plain", **given)
    activate(IMPORT + TRAINER)
    halved = run("dpo", {"lora": True}, tmp_path / "halved", **given)
    assert halved.curve("grad_norm") == pytest.approx([plain.curve("grad_norm")[0] / 2])
    assert (halved.out / "adapter").exists()


def test_the_documented_method_learns(tmp_path, activate, tiny, pairs_data):
    assert len(METHOD.splitlines()) < 40
    activate(METHOD)
    ran = run("unlikelihood", {"trainer": {"learning_rate": 1e-2}}, tmp_path, base=tiny, data=pairs_data)
    assert ran.curve("loss")[-1] < ran.curve("loss")[0] - 0.3
