# ruff: noqa: E501 (a mistake and its message stand on one line)
from pathlib import Path

import pytest
from stage_runs import stage

from burnish.errors import SettingError

RECIPE = """\
model: model
stages:
  data:  {kind: prepare, sources: [{path: rows.jsonl}]}
  sft:   {kind: sft, data: data}
  pairs: {kind: sample, model: sft, data: data, rewards: [json_fields], keep: pairs}
  judge: {kind: reward, model: sft, data: pairs}
  dpo:
    kind: dpo
    model: sft
    data: pairs
  grpo:  {kind: grpo, model: dpo, data: data, rewards: [{model: judge}]}
  eval:  {kind: evaluate, models: [base, grpo], data: data, rewards: [json_match]}
  ship:  {kind: promote, evaluation: eval, metric: json_match}
"""

MISTAKES = [
    ("model: model", "model: model\nsytem: Hi", "2: sytem is not a recipe setting. Did you mean system?"),
    ("    data: pairs", "    data: pairs\n    batchsize: 4", "11: stages.dpo.batchsize is not a dpo setting. Did you mean batch_size?"),
    ("    data: pairs", "    date: pairs", "10: stages.dpo.date is not a dpo setting. Did you mean data?"),
    ("    data: pairs\n", "", "7: stages.dpo.data is missing."),
    ("{path: rows", "{pth: rows", "3: stages.data.sources.0.pth is not a source setting. Did you mean path?"),
    ("kind: sft,", "kind: sft, precision: float32,", "4: stages.sft.precision is not a sft setting. Put it under `resources`."),
    ("kind: sft,", "kind: sft, resources: {save_dtype: float32},", "4: stages.sft.resources.save_dtype is a setting of the sft stage itself. Move it out of `resources`."),
    ("kind: sft,", "kind: sft, resources: {microbatch: 1},", "4: stages.sft.resources.microbatch is not a resources setting. Did you mean micro_batch?"),
    ("kind: sft,", "kind: sft, batch_size: 0,", "4: stages.sft.batch_size is 0. It should be greater than 0."),
    ("kind: sft,", "kind: stf,", "4: stages.sft.kind is 'stf', which is not a kind of stage. Did you mean sft?"),
    ("kind: sft,", "knd: sft,", "4: stages.sft.knd is not a setting. Did you mean kind?"),
    ("  sft: ", "  base:", "4: stages.base takes the name of the recipe's model."),
    ("  ship:", "  a/b: ", "13: stages.a/b cannot name a DVC stage."),
    ("  ship:", "  eval:", '13: this is not valid YAML: found duplicate key "eval".'),
    ("model: model", "model:\xa0model", "2: this is not valid YAML: mapping values are not allowed here. Line 1 has a no-break space"),
    ("keep: pairs}", "keep: pairs", "6: this is not valid YAML"),
    ("    model: sft", "    model: stf", "9: stages.dpo.model is stf, which is not a stage, a folder or a Hub id. Did you mean sft?"),
    ("    model: sft", "    model: judge", "9: stages.dpo.model is judge, which makes a reward model. It must be a model: sft, dpo, grpo."),
    ("    data: pairs", "    data: sft", "10: stages.dpo.data is sft, which makes a model. It must be a dataset: data, pairs."),
    ("    data: pairs", "    data: pair", "10: stages.dpo.data is pair, which is not a stage. Did you mean pairs?"),
    ("{model: judge}", "{model: sft}", "11: stages.grpo.rewards.0.model is sft, which makes a model. It must be a reward model: judge."),
    ("keep: pairs", "keep: best", "6: stages.judge.data is pairs, which holds demonstrations. This stage needs preference pairs."),
    ("{kind: sft,", "{kind: sft, model: dpo,", "is part of a cycle: "),
    ("rows.jsonl", "row.jsonl", "3: stages.data.sources.0.path names what cannot be read. No file matches row.jsonl"),
    ("rows.jsonl", "'*.jsonl'", "3: stages.data.sources.0.path makes DVC watch a folder that holds this recipe's outputs."),
    ("model: model", "model: ./models/mine", "1: model is ./models/mine, which is not a stage, a folder or a Hub id."),
    ("model: model", "model: params", "1: model is the folder params, which holds no config.json"),
    ("[json_fields]", "[json_feilds]", "5: stages.pairs.rewards.0 is wrong: json_feilds is neither a built-in reward nor file.py:function. Did you mean json_fields?"),
    ("[json_fields]", "['mine.py:score']", "5: stages.pairs.rewards.0 names what cannot be read. No file matches mine.py"),
    ("metric: json_match", "metric: json_mtch", "13: stages.ship.metric is json_mtch, which eval does not measure. Did you mean json_match?"),
    ("model: model", "model: model\nsystem: Use postgres://me:hunter2@db", "2: this line holds a token or password"),
]  # fmt: skip


@pytest.mark.parametrize(("old", "new", "message"), MISTAKES, ids=[case[2][:50] for case in MISTAKES])
def test_a_mistake_gives_one_message_with_its_place(burnish, old, new, message):
    assert old in RECIPE
    said = burnish("run", recipe=RECIPE.replace(old, new, 1))
    assert (said.status, said.out, said.err.count("\n")) == (2, "", 1)
    assert said.err.startswith("params/mine.yaml:")
    assert message in said.err
    assert not Path("out").exists()


def test_a_trainer_field_is_checked_against_trl_before_anything_runs(burnish):
    said = burnish("run", recipe=RECIPE.replace("    data: pairs", "    data: pairs\n    trainer:\n      bta: 0.1"))
    assert (said.status, said.err) == (
        2,
        "params/mine.yaml:12: stages.dpo.trainer.bta is not a DPO setting. Did you mean beta?\n",
    )
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (
            "sft",
            {"trainer": {"per_device_train_batch_size": 2}},
            "is set by burnish. Use the stage's `batch_size`",
        ),
        ("sft", {"trainer": {"max_length": 64}}, "Use the stage's `max_length`"),
        ("sft", {"trainer": {"learning_rate": "fast"}}, "trainer.learning_rate cannot be 'fast'"),
        ("sft", {"trainer": {"lr_scheduler_type": "cosin"}}, "trainer is refused by TRL: cosin"),
        ("sft", {"lora": {"rank": 4}}, "lora.rank is not a LoRA setting"),
        ("dpo", {"trainer": {"loss_type": "ippo"}}, "cannot be 'ippo'. Did you mean ipo?"),
        ("grpo", {"trainer": {"use_vllm": True}, "rewards": ["exact_match"]}, "is set by burnish"),
        ("grpo", {"trainer": {"num_generations": 1}, "rewards": ["exact_match"]}, "at least 2 generations"),
        (
            "sample",
            {"rewards": ["mine.py:scor"]},
            "names scor, which mine.py does not define. Did you mean score?",
        ),
        (
            "sample",
            {"rewards": [{"name": "mine.py:score", "args": {"limt": 1}}]},
            "rewards.0.args.limt is not an argument",
        ),
        ("sample", {"rewards": ["broken.py:score"]}, "broken.py raised ModuleNotFoundError"),
    ],
)
def test_settings_are_verified_against_the_real_classes(tmp_path, kind, settings, message):
    (tmp_path / "mine.py").write_text("def score(completions, limit=1): ...\n")
    (tmp_path / "broken.py").write_text("import no_such_library\n")
    with pytest.raises(SettingError) as refusal:
        stage(kind, settings).verify(tmp_path)
    assert message in str(refusal.value)


def test_commands_need_a_workspace_a_recipe_and_a_stage(burnish, tmp_path_factory, monkeypatch):
    assert "no default recipe" in burnish("status").err
    assert "Did you mean params/mine.yaml?" in burnish("status", "params/min.yaml", recipe=RECIPE).err
    assert "has no such stage. Did you mean dpo?" in burnish("run", "--stage", "dp").err
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    said = burnish("status")
    assert (said.status, "burnish init" in said.err) == (2, True)
