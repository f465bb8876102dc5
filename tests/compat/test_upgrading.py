"""Workspaces made by the last release that kept the champion only in MLflow. Its code comes from git's history."""

import json
import os
import shutil
import subprocess

import pytest
from warm_commands import warm_commands
from workspaces import Shell

pytestmark = pytest.mark.slow

RUN = ("burnish", "run")
RECIPE = """\
model: base-model
plugins: [mine.py]
stages:
  rows:    {kind: command, cmd: 'sh "make rows.sh"'}
  sft:     {kind: mine, name: sft, after: rows, beta: 0.6}
  eval:    {kind: toy-eval, models: [base, sft]}
  release: {kind: promote, evaluation: eval}
  ship:    {kind: command, reads: [release], cmd: 'cp $BURNISH_IN_RELEASE $BURNISH_OUT'}
"""
# That release registered only Transformers models.
PLUGIN = """\
import shutil
from burnish import plugins
from toy_kinds import Fit

@plugins.kind("mine")
class Mine(Fit):
    def run(self, context):
        import helper
        shutil.copytree(context.root / "base-model", context.out / "model")
        return super().run(context)
"""
# It tracked neither the script nor helper.py.
FILES = {
    "params/toy.yaml": RECIPE,
    "make rows.sh": "echo rows >> $TOY_HOME/ledger; touch $BURNISH_OUT/rows.txt",
    "mine.py": PLUGIN,
    "helper.py": "",
}


@pytest.fixture(scope="module")
def toy_plugin(tmp_path_factory, toy_plugin):
    """The toy kinds with that release's imports, which work with both its code and today's."""
    folder = shutil.copytree(toy_plugin, tmp_path_factory.mktemp("released plugin"), dirs_exist_ok=True)
    for file in folder.glob("*.py"):
        text = file.read_text().replace("burnish.system.storage", "burnish.storage")
        file.write_text(text.replace("burnish.metrics.measurement", "burnish.scoring.measurement"))
    return folder


@pytest.fixture(scope="module")
def released_workspace(tmp_path_factory, released_code, empty_workspace, toy_plugin, prefect_url, tiny):
    """Yield a shell and a backup of its home. Version 2 is the champion, and version 3 was rolled back."""
    root = tmp_path_factory.mktemp("home") / "workspace"
    shutil.copytree(empty_workspace, root, ignore=shutil.ignore_patterns(".burnish"))
    shutil.copytree(tiny, root / "base-model")
    shell = Shell(root, {"PYTHONPATH": str(toy_plugin), "PREFECT_API_URL": prefect_url})
    old = Shell(root, shell.env | {"PYTHONPATH": f"{released_code}{os.pathsep}{toy_plugin}"})
    for path, text in FILES.items():
        old.write(path, text)
    for beta in (0.6, 0.7, 0.9):
        old(*RUN, "--set", f"sft.beta={beta}")
    old("burnish", "rollback")
    old(*RUN, "--set", "sft.beta=0.7")
    assert receipt(old)["path"] == "out/toy/sft/model"
    old.commit()
    old("cp", "-a", old.home, backup := tmp_path_factory.mktemp("backup") / "home")
    # Not `warm_env`, whose server has today's toy kinds on its path.
    with warm_commands(tmp_path_factory.mktemp("warm"), shell.env) as env:
        yield Shell(root, env), backup


@pytest.fixture
def shell(released_workspace):
    """The workspace as that release left it. It goes back to the same place, since MLflow's paths are absolute."""
    made, backup = released_workspace
    shutil.rmtree(made.home)
    subprocess.run(["cp", "-a", backup, made.home], check=True)
    (shell := Shell(made.root, made.env)).ran()
    return shell


def receipt(shell):
    return json.loads(shell.read("out/toy/release/receipt.json"))


def shipped_weights(shell):
    return shell.read(f"{receipt(shell)['path']}/weights.txt").strip()


def exported_weights(shell, model):
    shell("burnish", "export", model, folder := f"../exported-{model}")
    return shell.read(f"{folder}/weights.txt").strip()


@pytest.mark.parametrize("command", ["", "mv", "cp -a"], ids=["in place", "moved", "copied"])
def test_a_released_workspace_keeps_its_results_and_its_champion(shell, command):
    first = shell.root
    if command:
        shell(*command.split(), first, shell.home / "elsewhere")
        shell.root = shell.home / "elsewhere"
    left_behind = sorted(first.rglob("*"))
    assert shell.stale() == ["release", "ship"]
    assert exported_weights(shell, "champion") == "sft=0.7"

    assert "version 2 of toy, the champion already" in shell(*RUN)
    assert (shell.ran(), shell.stale(), shell.dvc_stale()) == ([], [], [])
    assert shipped_weights(shell) == "sft=0.7"
    assert json.loads(shell.read("out/toy/ship/files/receipt.json")) == receipt(shell)
    record = json.loads(shell.read("champions/toy.json"))
    assert [one["scores"]["test"]["accuracy"]["mean"] for one in record["versions"]] == [0.6, 0.7, 0.9]

    shell("burnish", "restore", "3")
    assert "version 3, which was rolled back" in shell(*RUN)
    assert shell.ran() == []
    shell("burnish", "rollback")
    assert exported_weights(shell, "v1") == shipped_weights(shell) == "sft=0.6"
    assert "version 4" in shell(*RUN, "--set", "sft.beta=0.8")
    sources = [one.source for one in shell.mlflow().search_model_versions()]
    assert [source.startswith(f"{shell.root.as_uri()}/") for source in sources] == [True] * 4
    if command:
        assert sorted(first.rglob("*")) == left_behind


@pytest.mark.parametrize("command", ["plan", "restore 3", "run --stage sft --set sft.beta=0.4"])
def test_a_released_receipt_leaves_the_stages_folder_before_that_can_be_overwritten(shell, command):
    shell("burnish", *command.split())
    assert (receipt(shell)["path"], shipped_weights(shell)) == ("out/.champions/toy-v2/model", "sft=0.7")
    assert "rows" not in shell.ran()
    assert shell.stale()[-2:] == ["release", "ship"]
    assert {"rows", "sft"}.isdisjoint(shell.stale())


def test_a_clone_waits_for_the_record_and_then_trains_nothing(shell):
    shell("dvc", "remote", "add", "--default", "store", str(shell.home / "remote"))
    shell("dvc", "push")
    shell.commit()
    shell("git", "clone", "--quiet", ".", "../clone")
    clone = Shell(shell.home / "clone", shell.env)
    assert "champions/toy.json is missing" in clone(*RUN, status=1)

    shell(*RUN)
    shell.commit()
    clone("git", "checkout", ".")
    clone("git", "pull", "--quiet")
    assert "everything is up to date" in clone(*RUN)
    assert (shell.ran(), shipped_weights(clone), clone("git", "status", "--porcelain")) == ([], "sft=0.7", "")
