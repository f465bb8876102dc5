"""The whole chain with its real kinds, once, with nothing set up beforehand."""

import json

import pytest
from stage_runs import ROOT
from workspaces import Shell, has_reflinks, weights_on_disk

ASK_THE_CHAMPION = """
import mlflow
mlflow.set_tracking_uri("sqlite:///.burnish/mlflow/mlflow.db")
model = mlflow.pyfunc.load_model("models:/smoke@champion")
messages = [{"role": "user", "content": "Paint the door red."}]
print(model.predict({"messages": messages, "max_tokens": 24, "temperature": 0.01}))
"""


@pytest.fixture
def shell(tmp_path):
    Shell(tmp_path)("burnish", "init", "workspace", "--recipe", "smoke")
    return Shell(tmp_path / "workspace", {"HF_HUB_OFFLINE": "1"})


def test_the_smoke_recipe_ends_in_a_registered_model(shell):
    output = shell("burnish", "run")
    assert shell.processes() == []
    assert shell.stale() == shell.dvc_stale() == []
    assert "The champion is" in output

    results = json.loads(shell.read("out/smoke/eval/metrics.json"))
    assert {split: tuple(models) for split, models in results.items()} == dict.fromkeys(
        ("validation", "test"), ("base", "sft", "dpo", "grpo")
    )
    assert results["test"]["sft"]["json_fields"]["mean"] > results["test"]["base"]["json_fields"]["mean"] + 0.1
    assert len(shell.read("out/smoke/eval/answers.jsonl").splitlines()) == 4 * 38

    best = json.loads(shell.read("out/smoke/release/receipt.json"))["model"]
    means = {name: measured["json_fields"]["mean"] for name, measured in results["validation"].items()}
    assert means[best] == max(means.values())
    assert shell.mlflow().get_model_version_by_alias("smoke", "champion").tags["burnish.model"] == best
    assert '{"thing": "' in shell("python", "-c", ASK_THE_CHAMPION)

    # Each model's weights are stored once, and the champion's again in the registry.
    sizes = [file.stat().st_size for file in shell.root.glob("out/smoke/*/model/model.safetensors")]
    stored = [file for size in set(sizes) for file in weights_on_disk(shell.root, size)]
    assert len(stored) == len(sizes) + 1 or has_reflinks(shell.home)
    (registered,) = shell.root.glob(".burnish/mlflow/artifacts/*/artifacts/model/model/model.safetensors")
    assert registered.stat().st_nlink == 1

    parent, *children = shell.runs()
    assert len(children) == 13
    assert {(run.info.status, run.data.tags["mlflow.parentRunId"]) for run in children} == {
        ("FINISHED", parent.info.run_id)
    }
    assert parent.data.metrics["eval/test/sft/json_fields/mean"] == results["test"]["sft"]["json_fields"]["mean"]
    assert {"README.md", "answers.json"} <= {
        file.path for file in shell.mlflow().list_artifacts(shell.runs("grpo")[0].info.run_id)
    }
    for file in (*shell.root.glob("out/smoke/*/model/*"), *shell.root.glob("out/smoke/*/adapter/*")):
        assert str(shell.root).encode() not in file.read_bytes(), file

    shell("dvc", "plots", "show", "--out", "../plots")
    assert "dpo/curves.json" in shell.read("../plots/index.html")
    assert "an adapter for out/smoke/sft/model" in shell("burnish", "export", "dpo", "../adapter", "--adapter")
    assert {"adapter_model.safetensors", "chat_template.jinja"} < (
        names := {one.name for one in (shell.home / "adapter").iterdir()}
    )
    assert not names & {"model.safetensors", "config.json"}
    assert "has no adapter" in shell("burnish", "export", "sft", "../other", "--adapter", status=2)
    assert "exists already" in shell("burnish", "export", "sft", "../adapter", status=2)

    shell.edit("params/smoke.yaml", "beta: 0.1", "beta: 0.2")
    assert shell.stale() == ["dpo", "grpo", "eval", "release"]
    shell("burnish", "plan")
    assert shell.dvc_stale() == ["plan", "dpo"]
    shell.edit("params/smoke.yaml", "beta: 0.2", "beta: 0.1")
    shell("dvc", "repro", "--single-item", "plan")
    shell("dvc", "repro", "--single-item", "--force", "release")
    assert len(shell.mlflow().search_model_versions()) == 1

    # A verdict of plain DVC's reaches the next run's hooks, once.
    shell.edit("params/smoke.yaml", "metric: json_fields}", "metric: json_fields, name: other}")
    shell.write(
        "params/smoke.yaml",
        shell.read("params/smoke.yaml")
        + "  after: {kind: command, cmd: cp $BURNISH_IN_EVAL $BURNISH_OUT, reads: [eval, release]}\n",
    )
    shell("burnish", "plan")
    shell("dvc", "repro")
    for _ in range(2):
        shell("burnish", "run", "--on-promotion", "echo $BURNISH_NAME $BURNISH_VERSION >> ../heard")
    assert shell.read("../heard") == "other 1\n"

    # A slice of the fault benchmark, which needs an unbroken run to compare with.
    benchmark = str(ROOT / "benchmarks" / "faults.py")
    assert '"kills": 2' in shell("python", benchmark, "--kills", "2", "--stage", "sft", "--unbroken", str(shell.root))
