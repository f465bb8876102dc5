"""Fixtures for tests that run burnish and DVC as commands. Slow imports wait until a test asks for one."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil
import pytest


@pytest.fixture(scope="session")
def prefect_url(tmp_path_factory):
    from burnish.flows.server import prefect_api

    with prefect_api(tmp_path_factory.mktemp("prefect"), lambda: False) as url:
        yield url


@pytest.fixture(scope="session")
def toy_plugin(tmp_path_factory):
    """The toy kinds, installed as any plugin is."""
    folder = tmp_path_factory.mktemp("plugin")
    for name in ("toy_kinds.py", "toy_evaluation.py"):
        shutil.copy(Path(__file__).parent / "toy" / name, folder)
    (info := folder / "toy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[burnish.kinds]\ntoy-rows = toy_kinds:Rows\ntoy-fit = toy_kinds:Fit\ntoy-eval = toy_evaluation:ToyEvaluate\n"
    )
    return folder


@pytest.fixture(scope="session")
def empty_workspace(tmp_path_factory):
    """git, DVC and MLflow's database take seconds to make, so tests copy them."""
    from burnish.runner.dvc import repo
    from burnish.tracking.store import open_client

    root = tmp_path_factory.mktemp("empty")
    (root / "params").mkdir()
    repo.set_up(root)
    open_client(root / ".burnish")
    return root


@pytest.fixture(scope="session")
def warm_env(tmp_path_factory, toy_plugin, prefect_url):
    """The environment in which burnish and DVC start with their imports done."""
    from warm_commands import warm_commands

    env = {"PYTHONPATH": str(toy_plugin), "PREFECT_API_URL": prefect_url, "HF_HUB_OFFLINE": "1"}
    with warm_commands(tmp_path_factory.mktemp("warm"), env) as env:
        yield env


@pytest.fixture
def shell(request, tmp_path, empty_workspace, toy_plugin, prefect_url):
    from workspaces import CHAIN, Shell

    root = shutil.copytree(empty_workspace, tmp_path / "workspace")
    shell = Shell(root, {"PYTHONPATH": str(toy_plugin), "PREFECT_API_URL": prefect_url, "TMPDIR": str(tmp_path)})
    if request.node.get_closest_marker("warm"):
        shell.env |= request.getfixturevalue("warm_env")
    shell.write("params/toy.yaml", CHAIN)
    shell.write("data/rows.txt", "a\nb\n")
    shell.write("base-model/config.json", "{}")
    yield shell
    for process in shell.processes():
        with suppress(psutil.Error):
            process.kill()
