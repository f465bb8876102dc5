"""What Prefect shows of a run and does for it, read from a real server."""

import json
import signal
import sys

import httpx
import pytest
from prefect_api import PrefectApi
from workspaces import SHORT_CHAIN, wait_until

RUN = ("burnish", "run")
GATED = (
    SHORT_CHAIN.replace("name: sft", "name: sft, beta: 0.6")
    + "  eval: {kind: toy-eval, models: [sft]}\n  release: {kind: promote, evaluation: eval}\n"
)


@pytest.fixture
def api(prefect_url):
    return PrefectApi(prefect_url)


def only_recipe(shell, name, text):
    (shell.root / "params/toy.yaml").unlink()
    shell.write(f"params/{name}.yaml", text)


def states(tasks):
    return {name: task["state_name"] for name, task in tasks.items()}


@pytest.mark.slow
@pytest.mark.warm
def test_a_run_has_a_name_logs_artifacts_and_events(shell, api):
    only_recipe(shell, "shown", GATED)
    shell(*RUN)
    shell(*RUN, "--set", "sft.beta=0.2")
    shell(*RUN, "--stage", "sft", "--set", "sft.beta=0.6")
    first, second, third = api.flow_runs("shown")
    assert [run["name"] for run in (first, second, third)] == ["shown #1", "shown #2", "shown #3"]

    tasks = api.tasks(first, 4)
    assert states(tasks) == dict.fromkeys(("rows", "sft", "eval", "release"), "Completed")
    assert (tasks["rows"]["tags"], sorted(tasks["sft"]["tags"])) == (["kind:toy-rows"], ["device:cpu", "kind:toy-fit"])
    for words in ("Why it runs: it has not run", "sft: 4/4  loss 0.250", "fitted"):
        assert words in api.log(first, tasks["sft"])
    assert "sft:" not in api.log(first, tasks["rows"])
    shown = api.artifacts(first, tasks["sft"])
    assert shown["progress"] == 100
    assert f"http://127.0.0.1:5000/#/runs/{shell.runs('sft')[0].info.run_id}" in shown["markdown"]
    shown = api.artifacts(first)
    assert "release: promoted" in shown["markdown"]
    assert [(row["model"], row["accuracy"][:5]) for row in json.loads(shown["table"])] == [("sft", "0.600")]

    verdict = api.artifacts(second)["markdown"]
    for words in ("release: refused", "sft.beta 0.6 → 0.2", "accuracy on test: -0.400"):
        assert words in verdict
    assert states(api.tasks(third, 2)) == {"rows": "Fresh", "sft": "Cached"}
    events = api.events("shown", 2)
    assert [(name, payload["version"]) for name, payload in events] == [
        ("burnish.promotion", 1),
        ("burnish.refusal", 1),
    ]


@pytest.mark.slow
@pytest.mark.warm
def test_a_passing_fault_is_retried_and_a_mistake_is_not(shell, api):
    flaky = "  export: {kind: command, cmd: 'mkdir ../tried && exit 3; touch $BURNISH_OUT/done'}\n"
    only_recipe(shell, "retried", f"resources: {{retries: 2, retry_delay_seconds: 0}}\n{SHORT_CHAIN}{flaky}")
    assert "failed with status 3" in shell(*RUN)
    assert shell.ran() == ["rows", "sft"]

    (shell.home / "fail-sft").touch()
    shell(*RUN, "--set", "sft.beta=0.3", status=1)
    assert shell.ran() == ["sft", "sft", "sft resumed at 1", "sft", "sft resumed at 1"]
    shell.write("data/rows.txt", "broken\n")
    shell(*RUN, status=2)
    assert shell.ran() == ["rows"]

    passed, broke, mistaken = api.flow_runs("retried")
    export = api.tasks(passed, 3)["export"]
    assert (passed["state_name"], export["state_name"], export["run_count"]) == ("Completed", "Completed", 2)
    sft = api.tasks(broke, 3)["sft"]
    assert (sft["state_name"], sft["run_count"]) == ("Failed", 3)
    log = api.log(broke, sft)
    assert "it broke" in log and "hunter2" not in log + json.dumps(broke)
    assert api.tasks(mistaken, 2)["rows"]["run_count"] == 1
    events = api.events("retried", 2)
    assert [name for name, _ in events] == ["burnish.failure"] * 2
    assert "row 1 is broken" in events[1][1]["text"]


@pytest.mark.slow
def test_a_job_that_takes_too_long_is_stopped_and_its_retry_resumes(shell, api):
    limits = "resources: {timeout_minutes: 0.05, retries: 1, retry_delay_seconds: 0}"
    only_recipe(shell, "slow", SHORT_CHAIN.replace("name: sft", f"name: sft, {limits}"))
    (shell.home / "hold-sft").touch()
    assert "stopped after its `resources.timeout_minutes` of 0.05" in shell(*RUN, status=1)
    assert shell.ran() == ["rows", "sft", "sft holds on cpu", "sft", "sft resumed at 2", "sft holds on cpu"]
    assert api.tasks(api.flow_runs("slow")[0], 2)["sft"]["state_name"] == "TimedOut"
    wait_until(lambda: not shell.processes(), 30)


@pytest.mark.slow
def test_a_limit_on_a_tag_holds_a_job_back_and_the_run_can_still_be_stopped(shell, api):
    only_recipe(shell, "limited", SHORT_CHAIN)
    limit = api.post("concurrency_limits/", tag="device:cpu", concurrency_limit=1)
    try:
        api.post("v2/concurrency_limits/increment", names=["tag:device:cpu"], slots=1)  # as another pipeline would
        process = shell.start(*RUN)
        (run,) = wait_until(lambda: api.flow_runs("limited"))
        assert api.tasks(run, 1)["rows"]["state_name"] == "Completed"
        process.send_signal(signal.SIGINT)
        assert "Stopped by SIGINT" in shell.finish(process, status=1)
    finally:
        httpx.delete(f"{api.url}/concurrency_limits/{limit['id']}").raise_for_status()
    assert (shell.ran(), api.ended(run)["state_name"]) == (["rows"], "Cancelled")
    wait_until(lambda: not shell.processes(), 60)
    shell(*RUN)
    assert shell.ran() == ["sft"]


NESTING = """
import signal
from prefect import flow
from burnish.errors import UserError
from burnish.flows.nested import run_pipeline, run_stage

@flow
def mine():
    stages = [run_stage.submit("params/nested.yaml", name) for name in ("rows", "sft")]
    print("stages", [stage.result().metrics for stage in stages])
    handler = signal.getsignal(signal.SIGINT)
    print("try", run_pipeline("nested", settings={"sft.beta": 0.4}, is_try=True)["sft"].metrics)
    print("whole", run_pipeline("nested", settings={"sft.beta": 0.5})["sft"].metrics)
    print("handler", signal.getsignal(signal.SIGINT) is handler)
    try:
        run_pipeline("nested", "nothing")
    except UserError as error:
        print("caught", error)

mine()
"""


@pytest.mark.slow
def test_the_pipeline_and_a_stage_nest_in_a_flow_of_the_users(shell, api):
    only_recipe(shell, "nested", SHORT_CHAIN)
    shell.write("../mine.py", NESTING)
    out, err = shell.start(sys.executable, "../mine.py").communicate()
    for line in (
        "stages [{'rows': 2}, {'beta': 0.1}]",
        "try {'beta': 0.4}",
        "whole {'beta': 0.5}",
        "handler True",
        "caught --stage nothing",
    ):
        assert line in out, out + err
    assert shell.ran() == ["rows", "sft", "sft", "sft"]
    whole = [run for run in api.flow_runs("nested") if "#" in run["name"]][-1]
    assert whole["parent_task_run_id"]
    assert states(api.tasks(whole, 2)) == {"rows": "Fresh", "sft": "Completed"}
