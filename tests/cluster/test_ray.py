"""Stages on a real Ray cluster of two nodes, on loopback."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from object_store import running_s3
from rank_runs import furnish, held, steps
from teams import gap
from workspaces import Shell, wait_until

from burnish.runner import repository
from burnish.servers import HOST, free_port

pytestmark = pytest.mark.cluster

ON_RAY = "{launcher: ray, nodes: 2, strategy: fsdp, checkpoint_steps: 1"
MODEL = "out/toy/sft/model"


class Cluster:
    """A head without cores, for the stage's own process, and nodes of one core each."""

    def __init__(self, shell, folder):
        self.shell, self.folder, self.nodes = shell, folder, []
        # Without this file in its home, the head would ask the clouds' metadata services where it is.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        port = free_port()
        shell.env |= {"RAY_ADDRESS": f"{HOST}:{port}", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        shell.env |= {"RAY_AUTH_MODE": "disabled"}
        head = f"--port={port}", "--num-cpus=0", "--include-dashboard=false", f"--temp-dir={folder}"
        self._start("--head", *head)

    def add_node(self, hidden=None):
        """`hidden` is a folder that the node does not see."""
        hiding = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {hidden} && exec "$@"', "sh"]
        self._start(f"--address={self.shell.env['RAY_ADDRESS']}", "--num-cpus=1", before=hiding if hidden else [])

    def lose_node_of(self, pid):
        ancestors = {one.pid for one in psutil.Process(pid).parents()}
        kill_tree(next(node for node in self.nodes if node.pid in ancestors))

    def _start(self, *options, before=()):
        log = self.folder / f"node-{len(self.nodes)}.log"
        command = [*before, "ray", "start", "--block", f"--node-ip-address={HOST}", *options]
        command += ["--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"]
        environment = os.environ | self.shell.env | {"HOME": str(self.folder), "TOY_HOME": str(self.shell.home)}
        with log.open("w") as output:
            node = subprocess.Popen(
                command, env=environment | {"PYTHONUNBUFFERED": "1"}, stdout=output, stderr=output, cwd=self.folder
            )
        self.nodes.append(node)
        wait_until(lambda: node.poll() is not None or "Ray runtime started" in log.read_text())
        assert node.poll() is None, log.read_text()


def kill_tree(node):
    with suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    node.wait()


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "workspace" / "params").mkdir(parents=True)
    repository.set_up(tmp_path / "workspace")
    yield (shell := Shell(tmp_path / "workspace", {"RAY_ADDRESS": None}))
    for process in shell.processes():
        with suppress(psutil.Error):
            process.kill()


@pytest.fixture
def cluster(shell):
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield (cluster := Cluster(shell, Path(folder)))
        for node in cluster.nodes:
            kill_tree(node)


@pytest.fixture
def can_hide():
    if sys.platform != "linux" or subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("needs the right to make a mount namespace, which hides the workspace from a node")


def assert_as_one_process(shell, tiny):
    (shell.root / MODEL).rename(together := shell.root / "together")
    furnish(shell, tiny, "{}")
    shell("burnish", "run", "--stage", "sft", "--force")
    assert gap(together, shell.root / MODEL) < 1e-5 < gap(together, tiny)


def survive_a_lost_node(shell, cluster, tiny, hidden=None):
    for _ in range(2):
        cluster.add_node(hidden)
    process, rank = held(shell, "burnish", "run")
    cluster.lose_node_of(rank)
    shell.release("sft")
    cluster.add_node(hidden)
    said = shell.finish(process)
    assert "A worker was lost; restart 1 of at most 3. Ray has put the ranks on 2 nodes." in said
    assert "Resuming from step 3." in said
    assert steps(shell) == [1, 2, 3, 4, 4, 5, 6]
    assert json.loads(shell.read("out/toy/sft/manifest.json"))["ranks"] == 2
    assert shell.processes("burnish.runner.rank") == []
    assert_as_one_process(shell, tiny)


def test_a_stage_survives_a_lost_node_in_a_shared_workspace(shell, cluster, tiny):
    furnish(shell, tiny, ON_RAY + "}")
    survive_a_lost_node(shell, cluster, tiny)


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_nodes_that_do_not_see_the_workspace_go_through_the_storage(shell, cluster, tiny, can_hide, kind):
    with ExitStack() as undo:
        (storage := shell.home / "storage").mkdir()
        if kind == "s3":
            s3 = undo.enter_context(running_s3(storage))
            storage = f"s3://models/runs?region={s3['region']}&endpoint_override={s3['endpointurl']}"
            shell.env |= {"AWS_ACCESS_KEY_ID": s3["access_key_id"], "AWS_SECRET_ACCESS_KEY": s3["secret_access_key"]}
            shell.env |= {"AWS_EC2_METADATA_DISABLED": "true"}
        furnish(shell, tiny, f"{ON_RAY}, storage: '{storage}'}}")
        survive_a_lost_node(shell, cluster, tiny, hidden=shell.root)
    assert kind == "s3" or not any(path.is_file() for path in storage.rglob("*"))


def test_a_node_that_does_not_see_the_workspace_is_named(shell, cluster, tiny, can_hide):
    furnish(shell, tiny, "{launcher: ray}")
    cluster.add_node(hidden=shell.root)
    assert "resources.storage is needed, since the node" in shell("burnish", "run", status=2)


def test_a_fault_is_not_tried_again_and_a_stop_saves_the_step(shell, cluster, tiny):
    furnish(shell, tiny, "{launcher: ray, nodes: 2}")
    for _ in range(2):
        cluster.add_node()
    (shell.home / "fail").touch()
    said = shell("burnish", "run", status=1)
    assert "Rank 1 of 2: ValueError: the second rank's own trouble" in said
    assert steps(shell) == [1]

    (shell.home / "fail").unlink()
    process, _ = held(shell, "burnish", "run")
    process.send_signal(signal.SIGTERM)
    wait_until(lambda: "Stopping" in shell.read(".burnish/logs/toy/sft.log"))
    shell.release("sft")
    assert "Stopped by SIGTERM" in shell.finish(process, status=1)
    assert "Resuming from step" in shell("dvc", "repro")
    assert steps(shell) == [1, 2, 3, 4, 5, 6]


def test_a_cluster_that_is_down_is_an_error(shell, tiny):
    furnish(shell, tiny, "{launcher: ray}")
    assert "Could not join the Ray cluster" in shell("burnish", "run", status=1, RAY_ADDRESS=f"{HOST}:{free_port()}")
