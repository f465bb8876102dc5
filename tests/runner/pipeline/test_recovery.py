import json
import os
import signal
import socket

import httpx
import pytest
from workspaces import SHORT_CHAIN, Shell, wait_until

from burnish.system.servers import free_port

RECIPE, WEIGHTS = "params/toy.yaml", "out/toy/sft/model/weights.txt"
RUN, REPRO = ("burnish", "run"), ("dvc", "repro")


@pytest.fixture
def shell(shell):
    shell.write(RECIPE, SHORT_CHAIN)
    return shell


@pytest.fixture
def retraining(shell):
    """There is a good model, and a changed setting is about to replace it."""
    shell("burnish", "plan")
    shell(*REPRO)
    shell.ran()
    shell.edit(RECIPE, "name: sft", "name: sft, beta: 0.5")
    return shell


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


@pytest.mark.parametrize(
    ("command", "victim", "number"),
    [
        pytest.param(RUN, "group", signal.SIGINT, marks=pytest.mark.slow),
        wide(RUN, "first", signal.SIGKILL),
        (RUN, "stage", signal.SIGKILL),
        (REPRO, "first", signal.SIGKILL),
        wide(RUN, "first", signal.SIGTERM),
        wide(RUN, "group", signal.SIGKILL),
        wide(RUN, "repro", signal.SIGKILL),
        wide(RUN, "repro", signal.SIGTERM),
        wide(RUN, "stage", signal.SIGTERM),
        wide(REPRO, "group", signal.SIGINT),
        wide(REPRO, "group", signal.SIGKILL),
        wide(REPRO, "stage", signal.SIGKILL),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_a_kill_leaves_nothing_behind_and_loses_nothing(retraining, command, victim, number):
    shell = retraining
    process = shell.hold("sft", *command)
    assert shell.status()["sft"]["state"] == "running"
    if victim == "group":
        os.killpg(process.pid, number)
    else:
        (process if victim == "first" else shell.processes(victim)[-1]).send_signal(number)
    shell.finish(process, status=None)
    assert process.returncode
    wait_until(lambda: not shell.processes())

    if command == RUN and not (number == signal.SIGKILL and victim in ("first", "group")):
        assert shell.read(WEIGHTS) == "a b sft=0.1"
    assert shell.stale() == ["sft"]
    assert shell.read(WEIGHTS) == "a b sft=0.1"
    assert [run.info.status for run in shell.runs("sft")] == ["FINISHED", "KILLED"]
    assert "RUNNING" not in [run.info.status for run in shell.runs()]

    shell.release("sft")
    shell(*command)
    could_save = number != signal.SIGKILL or not (victim == "stage" or (command, victim) == (REPRO, "group"))
    assert shell.ran() == ["sft", f"sft resumed at {2 if could_save else 1}"]
    assert shell.read(WEIGHTS) == "a b sft=0.5"
    assert [run.info.status for run in shell.runs("sft")] == ["FINISHED", "FINISHED"]
    assert not list(shell.root.glob(".burnish/work/*/*/*/scratch"))


@pytest.mark.slow
def test_a_cancel_in_prefect_stops_the_stage_and_other_settings_never_use_its_checkpoint(shell, prefect_url):
    process = shell.hold("sft", *RUN)
    assert "Another burnish command is at work" in shell(*RUN, status=1)
    running = {"flow_runs": {"state": {"type": {"any_": ["RUNNING"]}}}, "sort": "START_TIME_DESC"}
    run_id = httpx.post(f"{prefect_url}/flow_runs/filter", json=running).json()[0]["id"]
    httpx.post(f"{prefect_url}/flow_runs/{run_id}/set_state", json={"state": {"type": "CANCELLING"}}).raise_for_status()
    assert "Cancelled in Prefect" in shell.finish(process, status=1)
    wait_until(lambda: not shell.processes())
    assert httpx.get(f"{prefect_url}/flow_runs/{run_id}").json()["state_type"] == "CANCELLED"

    shell.release("sft")
    shell(*RUN, "--set", "sft.beta=0.3")
    assert shell.ran() == ["sft"]


def test_work_that_was_finished_but_not_recorded_is_not_done_again(shell):
    shell("burnish", "plan")
    shell(*REPRO, "rows")
    shell("burnish", "stage", "out/toy/plan/sft.json")
    assert "An earlier run had finished this work" in shell(*REPRO)
    assert (shell.ran(), shell.stale()) == (["rows", "sft"], [])


@pytest.mark.slow
def test_failures_keep_the_last_good_model_and_leak_no_secret(retraining):
    shell, token = retraining, "tok-0123456789abcdef"
    (shell.home / "fail-sft").touch()
    output = shell(*RUN, status=1, TOY_TOKEN=token)
    assert "sft: RuntimeError: it broke, at https://me:***@example.invalid with ***" in output
    assert "RuntimeError" in shell.read(".burnish/logs/toy/sft.log")
    assert shell.read(WEIGHTS) == "a b sft=0.1"
    assert shell.runs("sft")[-1].info.status == "FAILED"
    for file in filter(lambda path: path.is_file(), shell.root.rglob("*")):
        assert token.encode() not in file.read_bytes(), file
        assert b"hunter2" not in file.read_bytes(), file

    (shell.home / "fail-sft").rename(shell.home / "fill-sft")
    assert "The disk is full" in shell(*REPRO, status=255)
    assert shell.stale() == ["sft"]
    assert shell.read(WEIGHTS) == "a b sft=0.1"


def test_an_input_edited_during_a_stage_is_never_recorded_as_used(shell):
    shell.edit(RECIPE, "name: sft", "name: sft, deps: [notes.txt]")
    shell.write("notes.txt", "first")
    shell("burnish", "plan")

    # Even an edit that is undone in time may have been read.
    (shell.home / "hold-rows").touch()
    process = shell.start(*REPRO)
    wait_until(shell.ledger)
    shell.write("data/rows.txt", "a\nb\n")
    shell.release("rows")
    assert "rows.txt was edited while the stage ran" in shell.finish(process, status=255)

    process = shell.hold("sft", *REPRO)
    shell.write("notes.txt", "second")
    assert "notes.txt was edited while the stage ran" in shell.finish(process, status=255)
    assert shell.stale() == ["sft"]
    shell.write("notes.txt", "first")
    shell.release("sft")
    shell(*REPRO)
    assert shell.ran() == ["sft", "sft resumed at 2"]


@pytest.mark.slow
def test_a_source_that_is_edited_after_its_stage_takes_nothing_from_the_runs_record(shell):
    process = shell.hold("sft", *RUN)
    shell.write("data/rows.txt", "next week's")
    shell.release("sft")
    shell.finish(process)
    assert shell.runs()[0].data.metrics == {"rows/rows": 2, "sft/beta": 0.1}


def test_what_mlflow_missed_is_logged_later(shell):
    port = free_port()
    shell.env["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{port}"
    assert "MLflow has not got everything" in shell(*RUN)
    assert shell.read(WEIGHTS) == "a b sft=0.1"

    del shell.env["MLFLOW_TRACKING_URI"]
    assert shell.runs() == []
    shell("burnish", "status")
    parent, _, sft = shell.runs()
    assert (sft.info.status, sft.data.metrics["loss"]) == ("FINISHED", 0.25)
    assert sft.data.tags["mlflow.parentRunId"] == parent.info.run_id


@pytest.mark.slow
def test_an_mlflow_that_never_answers_holds_no_stage_up_for_long(shell):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        shell.env["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert "MLflow has not got everything" in shell(*RUN)
    assert shell.read(WEIGHTS) == "a b sft=0.1"
    del shell.env["MLFLOW_TRACKING_URI"]
    shell("burnish", "status")
    assert [run.info.status for run in shell.runs()] == ["FINISHED"] * 3


@pytest.mark.slow
def test_a_dvc_lock_that_a_kill_cut_short_is_made_again_without_training(retraining):
    shell = retraining
    shell.edit(RECIPE, ", beta: 0.5", "")
    shell.write("dvc.lock", shell.read("dvc.lock")[:-25])
    assert "dvc.lock was damaged" in shell(*RUN)
    assert (shell.ran(), shell.stale(), shell.read(WEIGHTS)) == ([], [], "a b sft=0.1")


@pytest.mark.slow
def test_files_of_dvcs_that_a_kill_has_torn_block_nothing(retraining):
    shell = retraining
    shell(*REPRO)
    shell.ran()
    shell.edit(RECIPE, ", beta: 0.5", "")
    shell.write(".dvc/tmp/rwlock", "")
    for record in shell.root.glob(".dvc/cache/runs/*/*/*"):
        record.unlink()
    shell(*RUN)
    assert (shell.stale(), shell.read(WEIGHTS)) == ([], "a b sft=0.1")


@pytest.mark.slow
def test_checkpoints_stay_when_the_recipe_keeps_them_and_old_outputs_go(tmp_path, warm_env):
    Shell(tmp_path)("burnish", "init", "smoke", "--recipe", "smoke")
    shell = Shell(tmp_path / "smoke", warm_env)
    keeping = "sft.resources={checkpoint_steps: 20, keep_checkpoints: 2}"
    shell(*RUN, "--stage", "sft", "--set", keeping, "--set", "sft.lora=true")
    kept = shell.root / ".burnish/checkpoints/smoke/sft"
    assert sorted(folder.name for folder in kept.glob("checkpoint-*")) == ["checkpoint-60", "checkpoint-80"]
    assert (shell.root / "out/smoke/sft/adapter").exists()
    shell(*RUN, "--stage", "sft", "--set", "sft.resources={}", "--set", "sft.lora=false")
    assert not list(shell.root.glob(".burnish/**/checkpoint-*"))
    assert not (shell.root / "out/smoke/sft/adapter").exists()


BRANCHES = SHORT_CHAIN + "  other: {kind: toy-fit, name: other, after: rows}\n"


def test_stages_run_side_by_side_each_on_a_device_of_its_own(shell):
    smi = shell.home / "bin" / "nvidia-smi"
    smi.parent.mkdir()
    smi.write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
    smi.chmod(0o755)
    shell.write(RECIPE, BRANCHES)
    (shell.home / "hold-other").touch()
    process = shell.hold("sft", *RUN, PATH=f"{smi.parent}:{os.environ['PATH']}", CUDA_VISIBLE_DEVICES=None)
    wait_until(lambda: sum(" holds" in line for line in shell.ledger()) == 2)
    assert {line.split()[-1] for line in shell.ledger() if " holds" in line} == {"cudaGPU-a", "cudaGPU-b"}
    for name in ("sft", "other"):
        shell.release(name)
    shell.finish(process)
    assert shell.stale() == []


@pytest.mark.slow
def test_two_plain_dvc_commands_take_turns_on_one_device(shell):
    shell.write(RECIPE, BRANCHES)
    shell("burnish", "plan")
    shell(*REPRO, "rows")
    first = shell.hold("sft", "dvc", "--wait-for-lock", "repro", "-s", "sft")
    second = shell.start("dvc", "--wait-for-lock", "repro", "-s", "other")
    assert any("Waiting for the CPU" in line for line in second.stdout)
    assert shell.ran() == []
    shell.release("sft")
    for process in (first, second):
        shell.finish(process)
    assert shell.ran() == ["other"]


def test_a_claim_whose_process_id_is_now_another_programs_holds_nothing(shell):
    holder = {"pid": os.getpid(), "cmd": "/venv/bin/dvc repro --single-item dvc.yaml:rows"}
    shell.write(".dvc/tmp/rwlock", json.dumps({"write": {"out/toy/rows/data": holder}, "read": {}}))
    shell.write(".dvc/tmp/rwlock.lock", "")
    shell("timeout", "100", "burnish", "run", "--stage", "rows")
    assert "rows" not in shell.stale()
