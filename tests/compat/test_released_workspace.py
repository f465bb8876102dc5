"""A workspace that the first release trained, with its manual's plugin, is opened and trained again by today's code."""

import shutil

import pytest
from stage_runs import painting_pairs
from workspaces import Shell

from burnish.system.storage import write_lines

RECIPE = """\
model: tiny
plugins: [unlikely.py]
stages:
  data: {kind: prepare, sources: [{path: data/pairs.jsonl}], validation: 0, test: 0}
  fit: {kind: unlikelihood, data: data, trainer: {learning_rate: 1e-2}}
"""
# The released manual's calls.
PROGRAM = """\
from burnish import api

pipeline = api.load("params/mine.yaml")
assert {stage["state"] for stage in pipeline.status().values()} == {"fresh"}
assert pipeline.output("fit").manifest
made = pipeline.run("fit", force=True, say=print)
assert made["fit"].metrics == pipeline.output("fit").metrics
"""


@pytest.mark.slow
def test_it_stays_fresh_and_its_plugin_trains_the_same_weights(
    tmp_path, released_code, released_examples, prefect_url, tiny
):
    root = tmp_path / "workspace"
    shutil.copytree(tiny, root / "tiny")
    old = Shell(root, {"PYTHONPATH": str(released_code), "PREFECT_API_URL": prefect_url})
    old.write("unlikely.py", released_examples[0])
    old.write("params/mine.yaml", RECIPE)
    write_lines(root / "data/pairs.jsonl", painting_pairs()[:16])
    assert str(released_code) in old("python", "-c", "import burnish; print(burnish.__file__)")
    old("burnish", "run")
    weights = root / "out/mine/fit/model/model.safetensors"
    released_weights = weights.read_bytes()

    today = Shell(root, {"PREFECT_API_URL": prefect_url})
    assert today.stale() == today.dvc_stale() == []
    assert "fit: done" in today("python", "-c", PROGRAM)
    assert weights.read_bytes() == released_weights
    assert [run.info.status for run in today.runs("fit")] == ["FINISHED"] * 2


DEFAULTS = """\
model: tiny
stages:
  data: {kind: prepare, sources: [{path: data/pairs.jsonl}], validation: 0, test: 0}
  own: {kind: sft, data: data, trainer: {learning_rate: 1e-2, warmup_steps: 0, num_train_epochs: 1}}
  relying: {kind: dpo, data: data, lora: true, trainer: {warmup_steps: 0}}
"""


@pytest.mark.slow
def test_only_a_stage_that_relied_on_an_old_default_goes_stale(tmp_path, released_code, prefect_url, tiny):
    root = tmp_path / "workspace"
    shutil.copytree(tiny, root / "tiny")
    old = Shell(root, {"PYTHONPATH": str(released_code), "PREFECT_API_URL": prefect_url})
    old.write("params/mine.yaml", DEFAULTS)
    write_lines(root / "data/pairs.jsonl", painting_pairs()[:16])
    old("burnish", "run")

    today = Shell(root, {"PREFECT_API_URL": prefect_url})
    assert {name: status["why"] for name, status in today.status().items()} == {
        "data": [],
        "own": [],
        "relying": ["burnish has a new default for lora.lora_alpha, trainer.learning_rate"],
    }
    assert "own: done" not in today("burnish", "run")
    assert today.stale() == today.dvc_stale() == []
    assert "chosen by burnish" in today("burnish", "compare", "1", "2")
