import json
from pathlib import Path

import jsonschema
import pytest
from stage_runs import ROOT

from burnish.errors import UserError
from burnish.recipe.document import parse_yaml
from burnish.recipe.dvc_file import dvc_stages
from burnish.recipe.sweeps import trials_of
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.plan import read_graph

PARENT = """\
model: model
stages:
  data: {kind: prepare, sources: [rows.jsonl]}
  sft:  {kind: sft, data: data, lora: {r: 4}, trainer: {learning_rate: 1e-3, warmup_steps: 2}}
  dpo:  {kind: dpo, model: sft, data: data}
  eval: {kind: evaluate, models: [sft], data: data, metrics: [kl]}
"""


def graph_of(text, parent=PARENT):
    Path("params/parent.yaml").write_text(parent)
    Path("params/mine.yaml").write_text(text)
    return read_graph(Workspace(Path.cwd()), Path.cwd() / "params" / "mine.yaml")


def test_mappings_merge_null_removes_and_another_kind_replaces(burnish):
    stages = "{sft: {lora: null, trainer: {warmup_steps: 5}}, dpo: null, eval: {kind: command, cmd: 'true'}}"
    graph = graph_of(f"extends: parent\nstages: {stages}\n")
    assert list(graph.jobs) == ["data", "sft", "eval"]
    assert graph.jobs["sft"].spec.settings == {"data": "data", "trainer": {"learning_rate": 1e-3, "warmup_steps": 5}}
    assert dvc_stages(graph)["plan"]["params"] == [{"params/mine.yaml": None}, {"params/parent.yaml": None}]


@pytest.mark.parametrize(
    ("text", "parent", "message"),
    [
        ("extends: params/parnt.yaml", PARENT, "params/mine.yaml:1: extends is .* Did you mean params/parent.yaml"),
        ("extends: parent", "extends: mine", "params/parent.yaml:1: extends is mine, which makes a circle"),
        ("extends: parent\nstages:\n  sft: {btch_size: 2}", PARENT, "params/mine.yaml:3: stages.sft.btch_size"),
        (
            "extends: parent\nstages:\n  dpo: {limit: 2}",
            PARENT.replace("model: sft", "modl: sft"),
            "params/parent.yaml:5: stages.dpo.modl",
        ),
        ("extends: parent\nstages:\n  dpo: {model: sft/step-3}", PARENT, "sft keeps no steps"),
        ("extends: parent\nstages:\n  dpo: {save: adapter}", PARENT, "`save: adapter` needs `lora`"),
        ("extends: parent\nstages:\n  dpo: {frozen: yes}", PARENT, "should be true or false"),
    ],
)
def test_a_mistake_is_placed_in_the_file_that_has_it(burnish, text, parent, message):
    with pytest.raises(UserError, match=message):
        graph_of(text, parent)


def test_whoever_reads_an_adapter_depends_on_its_base_too(burnish):
    stages = "{sft: {save: adapter}, dpo: {lora: true, keep_checkpoints: 1}, eval: {models: [dpo, dpo/step-3]}}"
    steps = graph_of(f"extends: parent\nstages: {stages}\n").jobs
    assert "out/mine/sft/model" not in steps["sft"].outs
    kept = steps["eval--dpo_step-3"].spec
    assert [one.path for one in kept.inputs["dpo/step-3"].chain()] == [
        "out/mine/dpo/checkpoints/step-3",
        "out/mine/sft/adapter",
        "model",
    ]
    assert {one.path for one in kept.inputs["dpo/step-3"].chain()} < set(kept.deps)
    assert steps["eval--dpo"].spec.inputs["dpo"].base is None


def test_a_grid_and_seeded_draws():
    assert trials_of(["a=1,2e-3", "b=[x,y],{r: 8}"], None, 0) == [
        [f"a={a}", f"b={b}"] for a in ("1", "2e-3") for b in ("[x,y]", "{r: 8}")
    ]
    axes = ["rate=1e-6..1e-2", "rank=2..6", "loss=ipo,hinge"]
    drawn = [[parse_yaml(one.partition("=")[2]) for one in trial] for trial in trials_of(axes, 200, 0)]
    assert len(set(map(tuple, drawn))) == 200
    assert 80 < sum(1e-6 <= rate < 1e-4 for rate, *_ in drawn) < 120
    assert {rank for _, rank, _ in drawn} == {2, 3, 4, 5, 6}
    assert trials_of(axes, 3, 0) == trials_of(axes, 3, 0) != trials_of(axes, 3, 1)
    assert len(trials_of(["a=1,2"], 5, 0)) == 2
    for wrong in (["a"], ["a="], ["a=[1"], ["a=1", "a=2"], ["a=1..2"]):
        with pytest.raises(UserError):
            trials_of(wrong, None, 0)


def test_the_shipped_schema_is_current_takes_the_shipped_recipes_and_finds_typos(burnish):
    said = burnish("schema")
    assert said.out == (ROOT / "params" / "recipe.schema.json").read_text(), (
        "burnish schema > params/recipe.schema.json"
    )
    jsonschema.Draft202012Validator.check_schema(schema := json.loads(said.out))
    for file in ROOT.glob("params/*.yaml"):
        assert file.read_text().startswith("# yaml-language-server: $schema=recipe.schema.json\n")
        jsonschema.validate(parse_yaml(file.read_text()), schema)
    jsonschema.validate(
        {"extends": "a", "stages": {"x": None, "y": {"kind": "sft", "lora": True, "packing": True}}}, schema
    )
    assert "beta" in schema["$defs"]["Dpo"]["properties"]["trainer"]["properties"]
    with pytest.raises(jsonschema.ValidationError, match="btch_size"):
        jsonschema.validate(parse_yaml(PARENT.replace("lora", "btch_size")), schema)
