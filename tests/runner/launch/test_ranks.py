"""Ranks under `burnish run` and `dvc repro`."""

import json
import os
import signal

import pytest
from rank_runs import furnish, held, release_once_stopping, steps
from workspaces import wait_until
from worlds import gap

FSDP = "{devices: 2, strategy: fsdp, checkpoint_steps: 1}"


@pytest.mark.slow
def test_a_killed_rank_ends_all_and_the_next_run_goes_on(shell, tiny):
    furnish(shell, tiny, FSDP)
    process, rank = held(shell, "burnish", "run")
    os.kill(rank, signal.SIGKILL)
    assert "Rank 1 of 2: It was killed by SIGKILL" in shell.finish(process, status=1)
    assert shell.processes() == []
    assert steps(shell) == [1, 2, 3, 4]

    shell.release("sft")
    assert "Resuming from step 3." in shell("dvc", "repro")
    assert steps(shell) == [4, 5, 6]
    assert json.loads(shell.read("out/toy/sft/manifest.json"))["ranks"] == 2
    (run,) = shell.runs("sft")
    assert {point.step for point in shell.mlflow().get_metric_history(run.info.run_id, "loss")} == set(range(1, 7))

    shell.edit("params/toy.yaml", FSDP, "{}")
    assert shell.stale() == []


@pytest.mark.slow
@pytest.mark.parametrize("resources", ["{devices: 2, strategy: fsdp}", "{launcher: ray, nodes: 2}"])
def test_a_stop_saves_the_step_and_one_process_ends_with_the_same_weights(shell, tiny, resources):
    furnish(shell, tiny, resources)
    process, _ = held(shell, "burnish", "run")
    process.send_signal(signal.SIGTERM)
    release_once_stopping(shell)
    assert "Stopped by SIGTERM" in shell.finish(process, status=1)
    assert shell.processes() == []
    assert "Resuming from step" in shell("burnish", "run")
    assert steps(shell) == [1, 2, 3, 4, 5, 6]
    together = shell.root / "together"
    (shell.root / "out/toy/sft/model").rename(together)
    shell.edit("params/toy.yaml", resources, "{}")
    shell("burnish", "run", "--stage", "sft", "--force")
    assert gap(together, shell.root / "out/toy/sft/model") < 1e-5 < gap(together, tiny)


@pytest.mark.slow
def test_the_message_is_that_of_the_rank_that_failed(shell, tiny):
    furnish(shell, tiny, "{devices: 2}")
    (shell.home / "fail").touch()
    assert "Rank 1 of 2: ValueError: the second rank's own trouble" in shell("burnish", "run", status=1)
    assert "holding.py" in shell.read(".burnish/logs/toy/sft.log")
    assert shell.processes() == []


@pytest.mark.slow
def test_ranks_end_with_a_killed_stage(shell, tiny):
    furnish(shell, tiny, "{devices: 2}")
    process, _ = held(shell, "burnish", "run")
    (stage,) = (one for one in shell.processes("stage") if "-c" not in one.cmdline())
    stage.kill()
    shell.finish(process, status=1)
    wait_until(lambda: shell.processes() == [], 20)


@pytest.mark.slow
def test_without_a_cluster_ray_is_started_here(shell, tiny):
    furnish(shell, tiny, "{launcher: ray}")
    said = shell("burnish", "run")
    assert "Ray has put the ranks on 1 node." in said
    assert steps(shell) == [1, 2, 3, 4, 5, 6]
    assert gap(shell.root / "out/toy/sft/model", tiny) > 1e-3
    assert shell.processes() == []
