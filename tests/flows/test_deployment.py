"""A served deployment, driven through Prefect's API as its UI does."""

import re
import signal

import pytest
from prefect_api import PrefectApi
from workspaces import SHORT_CHAIN, wait_until

from burnish.flows.data_watch import DataWatch
from burnish.recipe.workspace import Workspace


@pytest.mark.slow
def test_new_data_starts_a_run_and_one_stage_can_be_rerun_or_tried(shell):
    shell.write("params/toy.yaml", SHORT_CHAIN)
    serving = shell.start("burnish", "schedule", "--on-new-data", PREFECT_API_URL=None)
    try:
        api = PrefectApi(
            re.search(r"when data/rows.txt changes.*Prefect: (\S+)", serving.stdout.readline())[1] + "/api"
        )
        (deployment,) = api.post("deployments/filter")
        parameters = deployment["parameter_openapi_schema"]["properties"]
        assert (parameters["force"]["type"], parameters["is_try"]["type"]) == ("boolean", "boolean")
        assert "Run only this stage" in parameters["stage"]["description"]

        def start(**parameters):
            route = f"deployments/{deployment['id']}/create_flow_run"
            return api.ended(api.post(route, parameters=parameters, state={"type": "SCHEDULED"}))

        first = api.ended(wait_until(lambda: api.flow_runs("toy"), pause=1)[0])
        assert (first["name"], first["state_name"], shell.ran()) == ("toy #1", "Completed", ["rows", "sft"])

        rerun = start(stage="sft", force=True)
        tasks = api.tasks(rerun, 2)
        assert (rerun["name"], tasks["rows"]["state_name"], shell.ran()) == ("toy #2", "Fresh", ["sft"])
        assert "sft: done in" in api.log(rerun, tasks["sft"])
        assert "1 of 2 jobs to run" in api.log(rerun)

        tried = start(settings={"sft.beta": 0.5}, is_try=True)
        assert (tried["name"], shell.ran()) == ("toy #3 try sft.beta=0.5", ["sft"])
        assert shell.read("params/toy.yaml") == SHORT_CHAIN

        wrong = start(stage="stf")
        assert (wrong["state_name"], "Did you mean sft?" in api.log(wrong)) == ("Failed", True)

        shell.write("data/rows.txt", "new\n")
        last = api.ended(
            wait_until(lambda: [run for run in api.flow_runs("toy") if run["name"] == "toy #4"], pause=1)[0]
        )
        assert (last["state_name"], shell.read("out/toy/sft/model/weights.txt")) == ("Completed", "new sft=0.1")
        names = [name for name, _ in api.events("toy", 3)]
        assert names == ["burnish.data-changed", "burnish.failure", "burnish.data-changed"]
    finally:
        serving.send_signal(signal.SIGTERM)
    shell.finish(serving)


def test_the_watch_waits_for_a_copy_to_end_and_follows_the_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "params").mkdir()
    recipe = tmp_path / "params/mine.yaml"
    recipe.write_text(
        "model: a/b\nstages:\n  data: {kind: prepare, sources: [a.jsonl]}\n  sft: {kind: sft, data: data}"
    )
    for name in ("a.jsonl", "other.jsonl"):
        (tmp_path / name).write_text("{}")
    said = []
    watch = DataWatch(Workspace(tmp_path), recipe, said.append)
    assert [watch.changed() for _ in range(3)] == [[], ["a.jsonl"], []]
    for size in (2, 3):
        (tmp_path / "a.jsonl").write_text("{}\n" * size)
        assert watch.changed() == []
    assert watch.changed() == ["a.jsonl"]

    recipe.write_text(recipe.read_text().replace("a.jsonl", "other.jsonl"))
    assert [watch.changed() for _ in range(2)] == [[], ["other.jsonl"]]
    recipe.write_text("stages: [")
    assert (watch.changed(), watch.paths) == ([], ["other.jsonl"])
    assert "not valid YAML" in said[0]
