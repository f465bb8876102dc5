import csv
import json
import re
import signal

import httpx
import pytest
from huggingface_hub import ModelCard
from workspaces import CHAIN, SHORT_CHAIN, wait_until

RECIPE = "params/toy.yaml"


@pytest.mark.slow
def test_dvcs_own_views_and_experiments_work(shell):
    shell.write(RECIPE, SHORT_CHAIN.replace("name: sft", "name: sft, beta: 0.3"))
    shell("burnish", "plan")
    shell("dvc", "repro")
    shell.commit()
    shell("dvc", "exp", "run", "--temp", "--name", "higher", "-S", f"{RECIPE}:stages.sft.beta=0.5")
    assert shell.ran() == ["rows", "sft", "sft"]
    assert shell.read("out/toy/sft/model/weights.txt") == "a b sft=0.3"
    diff = json.loads(shell("dvc", "metrics", "diff", "--json", "HEAD", "higher"))
    assert diff["out/toy/sft/metrics.json"]["beta"] == {"old": 0.3, "new": 0.5, "diff": pytest.approx(0.2)}

    # Plain DVC's runs line up in MLflow and have a report too, with the figures of stages that did not run.
    first, second = (run for run in shell.runs() if "mlflow.parentRunId" not in run.data.tags)
    assert (first.data.metrics, second.data.metrics) == (
        {"rows/rows": 2, "sft/beta": 0.3},
        {"rows/rows": 2, "sft/beta": 0.5},
    )
    assert first.data.params.keys() == second.data.params.keys()
    assert {"report.html", "sft.md"} <= {file.path for file in shell.mlflow().list_artifacts(second.info.run_id)}
    assert ModelCard(shell.read("out/toy/sft/README.md")).data.library_name == "transformers"


@pytest.mark.slow
@pytest.mark.warm
def test_dvcs_tables_have_the_main_metric_and_an_experiment_can_set_a_default(shell):
    shell.write(RECIPE, CHAIN + "  eval: {kind: toy-eval, models: [dpo, grpo]}\n")
    shell("burnish", "run")
    assert shell.dvc_stale() == []
    assert shell("dvc", "dag", "--dot").count('"plan" ->') == 1
    shell.commit()
    shell.ran()
    shell("dvc", "exp", "run", "--temp", "--name", "higher", "-S", f"{RECIPE}:++stages.grpo.beta=0.5")
    assert shell.ran() == ["grpo"]
    header, *rows = csv.reader(shell("dvc", "exp", "show", "--csv").splitlines())
    first = header.index("grpo.test.accuracy")
    assert header[first - 1 : first + 3] == ["parent", "grpo.test.accuracy", "dpo.test.accuracy", "model"]
    assert next(row for row in rows if row[0] == "higher")[first] == "0.5"

    # Only the first jobs' specs are outputs of `plan`. It must still run when git changes a later job's settings.
    shell("burnish", "run", "--set", "grpo.beta=0.7")
    shell("git", "checkout", ".")
    shell("dvc", "repro")
    assert json.loads(shell.read("out/toy/summary.json"))["grpo"] == {"test": {"accuracy": 0.1}}


@pytest.mark.slow
@pytest.mark.warm
def test_a_run_of_one_stage_does_not_hide_the_change_from_the_next_evaluation(shell):
    shell.write(RECIPE, SHORT_CHAIN + "  eval: {kind: toy-eval, models: [sft]}\n")
    shell("burnish", "run", "--set", "sft.beta=0.25")
    shell("burnish", "run", "--stage", "sft", "--set", "sft.beta=0.5")
    shell("burnish", "run")
    last = [run for run in shell.runs() if "mlflow.parentRunId" not in run.data.tags][-1]
    assert last.data.params["changed"] == "sft.beta 0.25 → 0.5"
    assert "change/test/accuracy" in last.data.metrics


def test_a_failed_run_has_a_report_that_says_why(shell):
    shell.write("data/rows.txt", "<b>\nbroken\n")
    shell.write(RECIPE, SHORT_CHAIN.replace("rows.txt", "<i>.txt"))
    (shell.root / "data/rows.txt").rename(shell.root / "data/<i>.txt")
    shell("burnish", "run", status=2)
    assert "data/&lt;i&gt;.txt row 2 is broken" in shell.read("out/toy/report.html")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ui_starts_both_servers_on_loopback_and_leaves_nothing(shell, number):
    process = shell.start("burnish", "ui", PREFECT_API_URL=None, PYTHONUNBUFFERED="1")
    addresses = dict(process.stdout.readline().strip().split(": ") for _ in range(2))
    for name, url in addresses.items():
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+", url)
        assert name in httpx.get(url, follow_redirects=True).text
    listening = [one.laddr.ip for each in shell.processes() for one in each.net_connections() if one.status == "LISTEN"]
    assert set(listening) == {"127.0.0.1"}
    assert "is taken" in shell("burnish", "ui", "--mlflow-port", addresses["MLflow"].rpartition(":")[2], status=2)
    process.send_signal(number)
    shell.finish(process, status=0 if number == signal.SIGINT else None)
    wait_until(lambda: not shell.processes(), 30)


@pytest.mark.slow
def test_the_shipped_prefect_yaml_runs_on_a_work_pool(shell):
    from stage_runs import ROOT

    shell.write(RECIPE, SHORT_CHAIN)
    shell.write("prefect.yaml", (ROOT / "prefect.yaml").read_text().replace("quickstart", "toy"))
    shell.env |= {"PWD": str(shell.root), "PREFECT_HOME": str(shell.home / "prefect")}
    shell("prefect", "work-pool", "create", "burnish", "--type", "process")
    shell("prefect", "--no-prompt", "deploy", "--all")
    shell("prefect", "deployment", "run", "burnish/toy")
    shell("prefect", "worker", "start", "--pool", "burnish", "--run-once")
    assert shell.ran() == ["rows", "sft"]
