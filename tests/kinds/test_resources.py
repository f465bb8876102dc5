import shutil
from pathlib import Path

import pytest

from burnish.kinds import generating
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.plan import read_graph, read_job_resources, write_specs

RECIPE = """\
model: tiny
resources: RESOURCES
stages:
  data: {kind: prepare, sources: [{path: rows.jsonl}]}
  fit:  {kind: KIND, data: data, SETTINGS}
"""
REWARDED = "rewards: [json_fields]"


@pytest.fixture
def check(burnish, tiny):
    shutil.copytree(tiny, "tiny")

    def call(resources, kind="sft", settings=""):
        text = RECIPE.replace("RESOURCES", resources).replace("KIND", kind).replace("SETTINGS", settings)
        return burnish("check", recipe=text)

    return call


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["{nodes: 2}"], "resources.nodes needs `launcher: ray`"),
        (["{storage: s3://runs}"], "resources.storage needs `launcher: ray`"),
        (["{devices: 3, context_parallel: 2}"], "does not divide the stage's 3 ranks"),
        (["{devices: 2, context_parallel: 2, shared_prefix: false}"], "needs `shared_prefix`"),
        (["{activation_offloading: true}"], "needs a CUDA device"),
        (["{devices: 2, strategy: fsdp}", "sft", "trainer: {optim: adamw_bnb_8bit}"], "cannot shard"),
        (["{devices: 2, strategy: fsdp}", "ppo", REWARDED], "must be ddp for ppo"),
        (
            ["{devices: 2, context_parallel: 2, sampler: vllm}", "grpo", REWARDED],
            "vLLM does not work with `context_parallel`",
        ),
        (["{devices: 2, sampler_devices: 1}", "grpo", REWARDED], "is for a stage in one process"),
        (["{}", "sft", "quantize: nf4"], "`quantize` needs `lora`"),
        (["{}", "sft", "quantize: nf4, lora: {use_dora: true}"], "does not go with `lora.use_dora`"),
    ],
)
def test_what_cannot_be_honoured_is_refused(check, given, message):
    said = check(*given)
    assert said.status == 2
    assert "params/mine.yaml:" in said.err
    assert message in said.err


@pytest.mark.parametrize(
    ("resources", "settings", "message"),
    [
        ("tensor_parallel: 2", REWARDED, "is 2, which needs vLLM"),
        ("tensor_parallel: 2, sampler_devices: 2", REWARDED, "does not go with `sampler_devices`"),
        ("tensor_parallel: 2, sampler: vllm, devices: 3", REWARDED, "Make that a multiple of 2"),
        ("tensor_parallel: 2, sampler: vllm", "metrics: kl", "does not go with the metric kl"),
        ("tensor_parallel: 3, sampler: vllm", REWARDED, "is 3, and vLLM cannot split the"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(check, monkeypatch, resources, settings, message):
    monkeypatch.setattr(generating, "find_spec", lambda _: True)
    said = check(f"{{{resources}}}", "evaluate", settings)
    assert said.status == 2
    assert "resources.tensor_parallel" in said.err
    assert message in said.err


def test_check_says_how_a_stage_will_use_its_ranks(check):
    resources = "{devices: 2, strategy: fsdp, context_parallel: 2}"
    assert "over 2 ranks, packed or not" in check(resources, "sft", "packing: true").out
    assert "each rank holds the whole model and takes a share of the rows" in check(resources, "sample", REWARDED).out


def test_a_checkpoint_interval_reaches_the_stage_only_if_the_recipe_sets_it(check):
    """Unset, the cost of a save decides. So writing the default down must not look like leaving it out."""
    check("{}", "sft", "resources: {checkpoint_minutes: 10}")
    workspace = Workspace(Path.cwd())
    write_specs(graph := read_graph(workspace, Path.cwd() / "params" / "mine.yaml"))
    given = {name: read_job_resources(workspace, step.spec)[1].model_fields_set for name, step in graph.jobs.items()}
    assert given == {"data": set(), "fit": {"checkpoint_minutes"}}
