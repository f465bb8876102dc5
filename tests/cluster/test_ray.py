"""Stages on a real Ray cluster of two nodes, on loopback."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from object_store import running_s3
from rank_runs import furnish, held, release_once_stopping, steps
from stage_runs import ROOT
from workspaces import Shell
from worlds import gap

from burnish.runner.dvc import repo
from burnish.system.servers import HOST, free_port

pytestmark = pytest.mark.cluster

ON_RAY = "{launcher: ray, nodes: 2, strategy: fsdp, checkpoint_steps: 1"
MODEL = "out/toy/sft/model"


@contextmanager
def ray_cluster(shell, nodes, hides_workspace=False):
    """Gives a function that adds a node."""
    hiding = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {shell.root} && exec "$@"', "sh"]
    if hides_workspace and (sys.platform != "linux" or subprocess.run([*hiding, "true"]).returncode):
        pytest.skip("needs the right to make a mount namespace, which hides the workspace from the nodes")
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        # Without this file in its home, the head would ask the clouds' metadata services where it is.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        Path(folder, "ray").mkdir()  # where the head notes its address
        shell.env |= {"RAY_ADDRESS": f"{HOST}:{(port := free_port())}", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        shell.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        command = [
            *hiding * hides_workspace,
            sys.executable,
            ROOT / "tests" / "support" / "ray_nodes.py",
            folder,
            str(port),
        ]
        environment = os.environ | shell.env | {"HOME": folder, "RAY_TMPDIR": folder, "TOY_HOME": str(shell.home)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, cwd=folder, **pipes) as cluster:

            def add_node():
                print(file=cluster.stdin, flush=True)
                assert "ready\n" in cluster.stdout

            assert "ready\n" in cluster.stdout
            for _ in range(nodes):
                add_node()
            yield add_node


def lose_node_of(rank):
    raylet = next(one for one in psutil.Process(rank).parents() if one.name() == "raylet")
    for process in [raylet, *raylet.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "workspace" / "params").mkdir(parents=True)
    repo.set_up(tmp_path / "workspace")
    yield (shell := Shell(tmp_path / "workspace"))
    for process in shell.processes():
        with suppress(psutil.Error):
            process.kill()


def assert_as_one_process(shell, tiny):
    (shell.root / MODEL).rename(together := shell.root / "together")
    furnish(shell, tiny, "{}")
    shell("burnish", "run", "--stage", "sft", "--force")
    assert gap(together, shell.root / MODEL) < 1e-5 < gap(together, tiny)


def survive_a_lost_node(shell, tiny, **options):
    with ray_cluster(shell, 2, **options) as add_node:
        process, rank = held(shell, "burnish", "run")
        lose_node_of(rank)
        shell.release("sft")
        add_node()
        said = shell.finish(process)
        assert shell.processes("burnish.runner.launch.worker") == []
    assert "A worker was lost; restart 1 of at most 3. Ray has put the ranks on 2 nodes." in said
    assert "Resuming from step 3." in said
    assert steps(shell) == [1, 2, 3, 4, 4, 5, 6]
    assert json.loads(shell.read("out/toy/sft/manifest.json"))["ranks"] == 2
    assert_as_one_process(shell, tiny)


def test_a_stage_survives_a_lost_node_in_a_shared_workspace(shell, tiny):
    furnish(shell, tiny, ON_RAY + "}")
    survive_a_lost_node(shell, tiny)


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_nodes_that_do_not_see_the_workspace_go_through_the_storage(shell, tiny, kind):
    with ExitStack() as undo:
        (storage := shell.home / "storage").mkdir()
        if kind == "s3":
            s3 = undo.enter_context(running_s3(storage))
            storage = f"s3://models/runs?region={s3['region']}&endpoint_override={s3['endpointurl']}"
            shell.env |= {"AWS_ACCESS_KEY_ID": s3["access_key_id"], "AWS_SECRET_ACCESS_KEY": s3["secret_access_key"]}
            shell.env |= {"AWS_EC2_METADATA_DISABLED": "true"}
        furnish(shell, tiny, f"{ON_RAY}, storage: '{storage}'}}")
        survive_a_lost_node(shell, tiny, hides_workspace=True)
    assert kind == "s3" or not any(path.is_file() for path in storage.rglob("*"))


def test_a_node_that_does_not_see_the_workspace_is_named(shell, tiny):
    furnish(shell, tiny, "{launcher: ray}")
    with ray_cluster(shell, 1, hides_workspace=True):
        assert "resources.storage is needed, since the node" in shell("burnish", "run", status=2)


@pytest.fixture
def two_nodes(shell):
    with ray_cluster(shell, 2):
        yield


def test_a_fault_is_not_tried_again_and_a_stop_saves_the_step(shell, two_nodes, tiny):
    furnish(shell, tiny, "{launcher: ray, nodes: 2}")
    (shell.home / "fail").touch()
    said = shell("burnish", "run", status=1)
    assert "Rank 1 of 2: ValueError: the second rank's own trouble" in said
    assert steps(shell) == [1]

    (shell.home / "fail").unlink()
    process, _ = held(shell, "burnish", "run")
    process.send_signal(signal.SIGTERM)
    release_once_stopping(shell)
    assert "Stopped by SIGTERM" in shell.finish(process, status=1)
    assert "Resuming from step" in shell("dvc", "repro")
    assert steps(shell) == [1, 2, 3, 4, 5, 6]


def test_a_cluster_that_is_down_is_an_error(shell, tiny):
    furnish(shell, tiny, "{launcher: ray}")
    assert "Could not join the Ray cluster" in shell("burnish", "run", status=1, RAY_ADDRESS=f"{HOST}:{free_port()}")
