import json
import shutil

import httpx
import pytest
from workspaces import CHAIN, SHORT_CHAIN, wait_until

RECIPE = "params/toy.yaml"


def weights(shell, stage, recipe="toy"):
    return shell.read(f"out/{recipe}/{stage}/model/weights.txt")


def assert_nothing_to_do(shell):
    assert shell.stale() == shell.dvc_stale() == []
    assert "everything is up to date" in shell("burnish", "run", PREFECT_API_URL="http://127.0.0.1:1/never-asked")
    shell("dvc", "repro")
    assert shell.ran() == []


@pytest.mark.slow
def test_every_way_in_agrees_and_only_what_changed_runs(shell):
    assert shell.status()["sft"] == {"state": "stale", "why": ["it has not run"]}
    shell("burnish", "run", "--stage", "sft")
    assert shell.ran() == ["rows", "sft"]
    assert shell.stale() == shell.dvc_stale() == ["dpo", "grpo"]
    shell("dvc", "repro")
    assert shell.ran() == ["dpo", "grpo"]
    assert_nothing_to_do(shell)
    first = weights(shell, "grpo"), shell.read("out/toy/grpo/manifest.json")

    shell.edit(RECIPE, "beta: 0.1", "beta: 0.2")
    assert shell.status() == {
        "rows": {"state": "fresh", "why": []},
        "sft": {"state": "fresh", "why": []},
        "dpo": {"state": "stale", "why": ["beta changed from its default to 0.2"]},
        "grpo": {"state": "stale", "why": ["it follows dpo"]},
    }
    assert "beta changed from its default to 0.2" in shell("burnish", "run")
    assert shell.ran() == ["dpo", "grpo"]
    assert weights(shell, "grpo") == "a b sft=0.1 dpo=0.2 grpo=0.1"
    assert_nothing_to_do(shell)

    assert "dpo: cached." in shell("burnish", "run", "--set", "stages.dpo.beta=0.1")
    assert shell.ran() == []
    assert shell.read(RECIPE) == CHAIN
    assert (weights(shell, "grpo"), shell.read("out/toy/grpo/manifest.json")) == first
    restored = shell.runs("dpo")[-1].data
    assert restored.tags["burnish.restored_from"] == shell.runs("dpo")[0].info.run_id
    assert restored.metrics["beta"] == 0.1

    shell.write(RECIPE, f"# A comment.\nresources: {{micro_batch: 2}}\n{CHAIN}")
    assert shell.stale() == []
    assert "everything is up to date" in shell("burnish", "run")
    assert_nothing_to_do(shell)

    shell.write("data/rows.txt", "a\nc\n")
    assert shell.status()["rows"]["why"] == ["data/rows.txt changed"]
    shell("burnish", "run")
    assert shell.ran() == ["rows", "sft", "dpo", "grpo"]


@pytest.mark.slow
@pytest.mark.warm
def test_a_rerun_with_the_same_product_leaves_later_stages_fresh(shell):
    shell.write(RECIPE, SHORT_CHAIN)
    shell("burnish", "run")
    shell.write("data/rows.txt", "a\n# not a row\nb\n")
    assert "sft: up to date" in shell("burnish", "run")
    shell("burnish", "run", "--stage", "sft", "--force")
    assert shell.ran() == ["rows", "sft", "rows", "sft"]

    assert shell.status(TOY_REVISION="2") == {
        "rows": {"state": "fresh", "why": []},
        "sft": {"state": "stale", "why": ["burnish's toy-fit code changed from 1 to 2"]},
    }
    shell.write("out/toy/sft/model/weights.txt", "tampered")
    assert shell.stale() == shell.dvc_stale() == ["sft"]
    shutil.rmtree(shell.root / "out")
    assert shell.status()["rows"]["why"] == ["its outputs are missing"]
    shell("burnish", "run")
    assert (shell.ran(), weights(shell, "sft")) == ([], "a b sft=0.1")


def test_plain_dvc_refuses_changed_wiring_and_typos_and_deletes_nothing(shell):
    shell.write(RECIPE, SHORT_CHAIN)
    shell("burnish", "plan")
    shell("dvc", "repro")
    assert shell.ran() == ["rows", "sft"]
    shell.write(RECIPE, CHAIN)
    assert "The wiring of params/toy.yaml" in shell("dvc", "repro", status=255)
    shell.write(RECIPE, SHORT_CHAIN.replace("name: sft", "name: sft, bta: 1"))
    assert "params/toy.yaml:4: stages.sft.bta is not a toy-fit setting. Did you mean beta?" in shell(
        "dvc", "repro", status=255
    )
    assert (shell.ran(), weights(shell, "sft")) == ([], "a b sft=0.1")

    shell.write(RECIPE, SHORT_CHAIN)
    assert "as it was before --set" in shell("burnish", "run", "--set", "sft.bta=1", status=2)
    assert shell.read(RECIPE) == SHORT_CHAIN
    shell.write("data/rows.txt", "a\nbroken\n")
    assert shell("burnish", "run", status=2).count("data/rows.txt row 2 is broken") == 1
    assert (shell.ran(), shell.read("out/toy/rows/files/rows.txt")) == (["rows"], "a b")

    parent, *children = shell.runs()[:3]
    assert [run.data.tags["mlflow.parentRunId"] for run in children] == [parent.info.run_id] * 2


def test_mlflow_and_prefect_hold_the_run(shell, prefect_url):
    shell.write("params/tracked.yaml", SHORT_CHAIN)
    shell.commit()
    output = shell("burnish", "run", "params/tracked.yaml")
    assert "sft: done in" in output
    assert "The last model is in out/tracked/sft/model." in output
    assert "\x1b" not in output
    assert (shell.root / "pipelines/tracked/dvc.yaml").exists()
    assert not (shell.root / "dvc.yaml").exists()

    parent, rows, sft = shell.runs()
    assert {run.info.status for run in (parent, rows, sft)} == {"FINISHED"}
    assert sft.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert sft.data.tags["mlflow.source.git.commit"] == shell("git", "rev-parse", "HEAD").strip()
    assert sft.data.params["after"] == parent.data.params["stages.sft.after"] == "rows"
    assert [point.value for point in shell.mlflow().get_metric_history(sft.info.run_id, "loss")] == [
        1,
        1 / 2,
        1 / 3,
        1 / 4,
    ]
    assert "README.md" in [file.path for file in shell.mlflow().list_artifacts(sft.info.run_id)]
    manifest = json.loads(shell.read("out/tracked/rows/manifest.json"))
    assert manifest["mlflow_run_id"] == rows.info.run_id
    assert rows.inputs.dataset_inputs[0].dataset.digest == manifest["inputs"]["data/rows.txt"]

    flows = {"flows": {"name": {"any_": ["burnish tracked"]}}}
    (flow_run,) = httpx.post(f"{prefect_url}/flow_runs/filter", json=flows).json()
    assert flow_run["state_type"] == "COMPLETED"
    wait_until(
        lambda: (
            {task["name"] for task in httpx.post(f"{prefect_url}/task_runs/filter", json=flows).json()}
            == {"rows", "sft"}
        )
    )


def test_odd_names_paths_and_texts_stay_text(shell):
    recipe, data = "params/it's ${odd}.yaml", "data/a b;$(touch x) ${y}'.txt"
    (shell.root / RECIPE).unlink()
    shell.write(data, "a\n")
    stages = {
        "my rows": {"kind": "toy-rows", "path": data},
        "é": {"kind": "toy-fit", "name": "<script>|", "after": "my rows"},
    }
    shell.write(recipe, json.dumps({"model": "base-model", "system": "${HOME} `x`", "stages": stages}))
    shell("burnish", "run")
    assert shell.stale() == shell.dvc_stale() == []
    assert not (shell.root / "x").exists()
    assert "| name | &lt;script&gt;\\| |" in shell.read("out/it's ${odd}/é/README.md")


@pytest.mark.slow
@pytest.mark.warm
def test_a_command_feeds_later_stages_and_can_always_run(shell):
    shell.write("export.py", "import os, shutil\nshutil.copy('outside.txt', os.environ['BURNISH_OUT'])\n")
    shell.write("outside.txt", "one")
    shell.write(
        RECIPE,
        "model: base-model\nstages:\n  export: {kind: command, cmd: python export.py, always: true}\n"
        "  sft: {kind: toy-fit, name: sft, after: export}\n",
    )
    shell("burnish", "run")
    assert shell.status()["export"]["why"] == ["it always runs"]
    shell("dvc", "repro")
    assert shell.ran() == ["sft"]
    shell.write("outside.txt", "two")
    shell("burnish", "run")
    assert weights(shell, "sft") == "two sft=0.1"

    shell.edit("export.py", "outside", "absent")
    assert "export.py changed" in shell.status()["export"]["why"]
    output = shell.start("burnish", "run").communicate()[1]
    assert "`python export.py` failed with status 1" in output
    assert "absent.txt" in output


@pytest.mark.slow
@pytest.mark.warm
def test_clean_keeps_the_last_results_and_frees_the_rest(shell):
    shell.write(RECIPE, SHORT_CHAIN.replace("name: sft", "name: sft, beta: 1"))
    shell("burnish", "plan")
    for beta in (1, 2, 3):
        shell.write(RECIPE, SHORT_CHAIN.replace("name: sft", f"name: sft, beta: {beta}"))
        shell("dvc", "repro")

    def cached():
        files = [file for file in (shell.root / ".dvc/cache/files").rglob("*") if file.is_file()]
        return sorted(text for file in files if (text := file.read_text()).startswith("a b sft"))

    assert "would free" in shell("burnish", "clean", "--keep", "2")
    assert len(cached()) == 3
    shell("burnish", "clean", "--keep", "2", "--yes")
    assert cached() == ["a b sft=2.0", "a b sft=3.0"]
    shell.ran()
    shell.edit(RECIPE, "beta: 3", "beta: 2")
    shell("dvc", "repro")
    assert (shell.ran(), weights(shell, "sft")) == ([], "a b sft=2.0")
