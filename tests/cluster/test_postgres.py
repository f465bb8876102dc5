"""The pipeline against MLflow and Prefect on a real PostgreSQL, started by the commands of docs/guides/clusters.md."""

import json
import os
import re
import signal
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest
from mlflow import MlflowClient
from postgres import PASSWORD, running_postgres
from stage_runs import ROOT
from workspaces import Shell, wait_until

from burnish.system.servers import HOST, free_port, started

pytestmark = pytest.mark.cluster

COMMANDS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "guides" / "clusters.md").read_text(), re.DOTALL)
SHORT = """\
model: tiny
system: Reply in JSON.
stages:
  tiny: {kind: command, cmd: python params/smoke/make_model.py, output: model}
  data: {kind: prepare, sources: [{path: params/smoke/requests.jsonl}], validation: 0.15, test: 0.15}
  sft: {kind: sft, data: data, batch_size: 8, trainer: {learning_rate: 1e-2, num_train_epochs: 6, warmup_steps: 0}}
  eval: {kind: evaluate, models: [base, sft], data: data, rewards: [json_fields], generation: {max_new_tokens: 24}}
  release: {kind: promote, evaluation: eval}
"""


@pytest.fixture(scope="module")
def postgres():
    with running_postgres() as postgres:
        yield postgres


@pytest.fixture(scope="module")
def servers(postgres, tmp_path_factory):
    """The variables that lead a client to them."""
    home, running = tmp_path_factory.mktemp("servers"), {}
    environment = os.environ | {
        "DATABASE": postgres.url("").removeprefix("postgresql://").removesuffix("/"),
        "ADDRESS": HOST,
        "ARTIFACTS": str(home / "artifacts"),
        "PREFECT_HOME": str(home),
        "PREFECT_UI_ENABLED": "false",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with ExitStack() as stack:
        for name in ("mlflow", "prefect"):
            postgres.create(name)
            [script], port = [one for one in COMMANDS if f"\n{name} server" in one], free_port()
            command = ["sh", "-c", re.sub(r"--port \d+", f"--port {port}", script)]
            running[name] = stack.enter_context(started(name, port, command, environment, home / f"{name}.log", home))
        running["mlflow"].wait_until_up("/health", lambda: False)
        running["prefect"].wait_until_up("/api/health", lambda: False)
        yield {"MLFLOW_TRACKING_URI": running["mlflow"].url, "PREFECT_API_URL": f"{running['prefect'].url}/api"}


@pytest.fixture
def shell(tmp_path, servers):
    Shell(tmp_path)("burnish", "init", "workspace", "--recipe", "smoke")
    root = tmp_path / "workspace"
    shell = Shell(root, {**servers, "HF_HUB_OFFLINE": "1", "PREFECT_HOME": str(tmp_path / "prefect"), "PWD": str(root)})
    yield shell
    for process in shell.processes():
        with suppress(psutil.Error):
            process.kill()


def deploy(shell, name, recipe):
    """The shipped prefect.yaml, with a recipe and a pool of the test's own."""
    shell.write(f"params/{name}.yaml", recipe)
    shell.write("prefect.yaml", shell.read("prefect.yaml").replace("smoke", name).partition("    schedules:")[0])
    shell.edit("prefect.yaml", "name: burnish", f"name: {name}")
    shell("prefect", "work-pool", "create", name, "--type", "process")
    shell("prefect", "--no-prompt", "deploy", "--all")
    shell("prefect", "deployment", "run", f"burnish/{name}")


def deployed_runs(postgres, name):
    query = "SELECT r.id::text, r.state_name FROM flow_run r JOIN deployment d ON d.id = r.deployment_id"
    return postgres.sql("prefect", f"{query} WHERE d.name = %s", name)


def champion(postgres, name, database="mlflow"):
    rows = postgres.sql(
        database, "SELECT version FROM registered_model_aliases WHERE name = %s AND alias = 'champion'", name
    )
    return [version for (version,) in rows]


def losses(postgres, experiment, database="mlflow"):
    query = "SELECT m.value FROM metrics m JOIN runs r USING (run_uuid) JOIN experiments e USING (experiment_id)"
    rows = postgres.sql(
        database, f"{query} WHERE e.name = %s AND r.name = 'sft' AND m.key = 'loss' ORDER BY m.step", experiment
    )
    return [value for (value,) in rows]


def assert_no_password(shell, output):
    """By its two ends, so in any quoting."""
    ends = PASSWORD[:6], PASSWORD[-7:]
    assert not [end for end in ends if end in output], output
    for file in (file for file in shell.root.rglob("*") if file.is_file()):
        assert not [end for end in ends if end.encode() in file.read_bytes()], file


def test_the_smoke_recipe_is_recorded_in_postgresql(shell, postgres, servers):
    assert "The champion is" in shell("burnish", "run")
    assert not list(shell.root.glob(".burnish/*/*.db"))

    flows = (
        "SELECT r.id::text, r.state_name FROM flow_run r JOIN flow f ON f.id = r.flow_id WHERE f.name = 'burnish smoke'"
    )
    [(flow_run, state)] = postgres.sql("prefect", flows)
    assert state == httpx.get(f"{servers['PREFECT_API_URL']}/flow_runs/{flow_run}").json()["state_name"] == "Completed"
    tasks = "SELECT name FROM task_run WHERE flow_run_id = %s AND state_name = 'Completed'"
    # Prefect makes these rows from events, a little later.
    wait_until(
        lambda: {("sft",), ("dpo",), ("grpo",), ("release",)} < set(postgres.sql("prefect", tasks, flow_run)), 60
    )

    client = MlflowClient(servers["MLFLOW_TRACKING_URI"], servers["MLFLOW_TRACKING_URI"])
    parent, *children = client.search_runs(
        [client.get_experiment_by_name("smoke").experiment_id], order_by=["start_time"]
    )
    assert {(run.info.status, run.data.tags["mlflow.parentRunId"]) for run in children} == {
        ("FINISHED", parent.info.run_id)
    }
    key = "eval/test/sft/json_fields/mean"
    score = json.loads(shell.read("out/smoke/eval/metrics.json"))["test"]["sft"]["json_fields"]["mean"]
    assert parent.data.metrics[key] == score
    assert postgres.sql(
        "mlflow", "SELECT value FROM latest_metrics WHERE run_uuid = %s AND key = %s", parent.info.run_id, key
    ) == [(score,)]
    first, *_, last = losses(postgres, "smoke")
    assert last < first / 2

    best = json.loads(shell.read("out/smoke/release/receipt.json"))["model"]
    assert client.get_model_version_by_alias("smoke", "champion").tags["burnish.model"] == best
    assert champion(postgres, "smoke") == [1]

    runs = postgres.sql("mlflow", "SELECT count(*) FROM runs")
    assert "everything is up to date" in shell("burnish", "run")
    assert postgres.sql("mlflow", "SELECT count(*) FROM runs") == runs
    assert postgres.sql("prefect", flows) == [(flow_run, "Completed")]
    assert postgres.sql("mlflow", "SELECT version FROM model_versions WHERE name = 'smoke'") == [(1,)]

    # From another workspace, which has only the server to get it from.
    shell("burnish", "init", "../other", "--recipe", "smoke")
    Shell(shell.home / "other", shell.env)("burnish", "export", "champion", "../shipped")
    trained = shell.root / "out" / "smoke" / best / "model" / "model.safetensors"
    assert (shell.home / "shipped" / "model.safetensors").read_bytes() == trained.read_bytes()


def test_a_work_pool_runs_the_deployment(shell, postgres):
    deploy(shell, "pooled", SHORT)
    shell("prefect", "worker", "start", "--pool", "pooled", "--run-once")
    assert [state for _, state in deployed_runs(postgres, "pooled")] == ["Completed"]
    assert champion(postgres, "pooled") == [1]
    assert shell.stale("params/pooled.yaml") == []


def test_an_evicted_run_saves_its_work_and_is_scheduled_again(shell, postgres):
    """With the command and the variable that Prefect's Kubernetes worker gives a pod."""
    deploy(shell, "evicted", SHORT.replace("epochs: 6", "epochs: 5000"))
    [(run, _)] = deployed_runs(postgres, "evicted")
    pod = shell.start("prefect", "flow-run", "execute", run, PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR="reschedule")
    wait_until(lambda: pod.poll() is not None or losses(postgres, "evicted"))
    pod.send_signal(signal.SIGTERM)
    # A pod ends with this process, so it must outlast the stage.
    assert "sft: stopped" in shell.finish(pod)
    assert list(shell.root.glob(".burnish/work/evicted/sft/**/checkpoint-*/complete.json"))
    assert deployed_runs(postgres, "evicted") == [(run, "AwaitingRetry")]

    shell.start("prefect", "worker", "start", "--pool", "evicted", "--run-once")
    wait_until(lambda: "Resuming from step" in shell.read(".burnish/logs/evicted/sft.log"))


def test_the_tracking_uri_can_name_the_database_itself(shell, postgres):
    postgres.create("direct")
    shell.env["MLFLOW_TRACKING_URI"] = postgres.url("direct")
    shell.write("params/direct.yaml", SHORT)
    output = shell("burnish", "run", "params/direct.yaml")
    output += shell("burnish", "export", "champion", "../shipped", "--recipe", "params/direct.yaml")
    assert champion(postgres, "direct", "direct") == [1]
    assert losses(postgres, "direct", "direct")
    assert (shell.home / "shipped" / "model.safetensors").is_file()

    ui = shell.start("burnish", "ui", "--mlflow-port", str(port := free_port()))
    page = f"http://{HOST}:{port}"
    assert ui.stdout.readline().startswith(f"MLflow: {page}/#/experiments/")
    assert MlflowClient(page, page).get_registered_model("direct").aliases == {"champion": "1"}
    output += " ".join(word for process in shell.processes() for word in process.cmdline())
    ui.terminate()
    assert_no_password(shell, output + shell.finish(ui))


def test_a_database_that_refuses_us_holds_up_no_stage(shell, postgres):
    postgres.create("refusing")
    shell.write("params/refused.yaml", SHORT.partition("  sft:")[0])
    # Unquoted, which SQLAlchemy allows.
    wrong = postgres.url("refusing", password="WRONG").replace("WRONG", PASSWORD.replace("@", "-"))
    output = shell("burnish", "run", "params/refused.yaml", MLFLOW_TRACKING_URI=wrong)
    assert re.search("MLflow has not got everything .*password authentication failed", output)
    refusal = shell("burnish", "export", "champion", "../shipped", MLFLOW_TRACKING_URI=wrong, status=1)
    assert "password authentication failed" in refusal
    assert_no_password(shell, output + refusal)

    shell("burnish", "run", "params/refused.yaml", MLFLOW_TRACKING_URI=postgres.url("refusing"))
    assert {("tiny", "FINISHED"), ("data", "FINISHED")} < set(postgres.sql("refusing", "SELECT name, status FROM runs"))
