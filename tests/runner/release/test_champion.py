"""The champion in clones, moved workspaces and rollbacks, through the commands."""

import json
import shutil

import pytest
from workspaces import UNPRIVILEGED, Shell

RUN = ("burnish", "run")
RECIPE = """\
model: base-model
stages:
  sft:     {kind: toy-fit, name: sft, after: base, beta: 0.8}
  eval:    {kind: toy-eval, models: [sft]}
  release: {kind: promote, evaluation: eval}
"""
SHIP = (
    "  ship: {kind: command, reads: [release], cmd: "
    "'grep -w version $BURNISH_IN_RELEASE | head -1 | tee $BURNISH_OUT/shipped > ../production'}\n"
)


@pytest.fixture
def shell(shell):
    shell.write("params/toy.yaml", RECIPE)
    (shell.home / "safetensors").touch()
    return shell


def receipt(shell, recipe="toy"):
    return json.loads(shell.read(f"out/{recipe}/release/receipt.json"))


def shipped_weights(shell, recipe="toy"):
    return shell.read(f"{receipt(shell, recipe)['path']}/weights.txt").strip()


def clone_of(shell, name):
    shell("git", "clone", "--quiet", ".", f"../{name}")
    return Shell(shell.home / name, shell.env)


def registered(shell):
    return int(shell.mlflow().get_model_version_by_alias("toy", "champion").version)


@pytest.mark.slow
@pytest.mark.warm
def test_the_champion_travels_with_a_clone_and_leaves_it_clean(shell):
    shell("dvc", "remote", "add", "--default", "store", str(shell.home / "remote"))
    shell(*RUN)
    assert "Version 1 of toy stays the champion" in shell(*RUN, "--set", "sft.beta=0.4")
    assert shipped_weights(shell) == "sft=0.8"
    shell.commit()

    offline = clone_of(shell, "offline")
    shell.ran()
    assert "is not in DVC's cache, on a DVC remote or in MLflow" in offline(*RUN, "--no-remote", status=1)
    clone = clone_of(shell, "clone")
    said = clone(*RUN, "--on-refusal", "touch ../heard")
    assert "Pulled" in said and "everything is up to date" in said
    assert (shell.ran(), clone("git", "status", "--porcelain")) == ([], "")
    assert not (shell.home / "heard").exists(), "the verdict was announced where it was reached"
    assert (shipped_weights(clone), registered(clone)) == ("sft=0.8", 1)

    # The first workspace takes the clone's results as they are, and its own registry follows.
    assert "version 2" in clone(*RUN, "--set", "sft.beta=0.9")
    clone.commit()
    shell("git", "pull", "--quiet", "../clone")
    shell(*RUN, "--stage", "sft")
    assert shipped_weights(shell) == "sft=0.9", "also without the gate, the receipt leads to the new champion"
    assert "everything is up to date" in shell(*RUN)
    assert shell("git", "status", "--porcelain") == ""
    assert (shipped_weights(shell), registered(shell), shell.dvc_stale()) == ("sft=0.9", 2, [])

    # A rollback rewrites the receipt, which a new clone must be able to pull.
    shell("burnish", "rollback")
    assert receipt(shell)["summary"] == "The champion of toy has changed since this verdict."
    shell.commit()
    (late := clone_of(shell, "late"))("dvc", "pull")
    assert shipped_weights(late) == "sft=0.8"

    (shell.root / "params/toy.yaml").rename(shell.root / "params/renamed.yaml")
    assert "give its `promote` stage `name: toy`" in shell(*RUN, "params/renamed.yaml", status=2)


@pytest.mark.slow
@pytest.mark.warm
def test_what_follows_a_release_runs_after_every_rollback(shell):
    shell.write("params/toy.yaml", RECIPE + SHIP)
    shell(*RUN)
    shell(*RUN, "--set", "sft.beta=0.9")
    for to, weights in (("1", "sft=0.8"), ("2", "sft=0.9"), ("1", "sft=0.8")):
        shell("burnish", "rollback", "--to", to)
        assert shipped_weights(shell) == weights
        shell(*RUN)
        assert shell.read("../production").strip() == f'"version": {to},'

    # Neither plain DVC nor `restore` brings back a receipt, or a deployment, of another champion.
    shell("burnish", "rollback", "--to", "2")
    shell("dvc", "checkout", "--force")
    assert (shipped_weights(shell), "release" in shell.dvc_stale()) == ("sft=0.9", True)
    assert shell.status()["release"]["why"] == ["the champion has changed"]
    deployed = shell.read("out/toy/ship/manifest.json")
    shell("burnish", "restore", "1", "--set-aside")
    assert (shipped_weights(shell), shell.read("out/toy/ship/manifest.json")) == ("sft=0.9", deployed)


@pytest.mark.slow
@pytest.mark.warm
@pytest.mark.parametrize("dep", ["out/toy/release/receipt.json", "out/toy/release"])
def test_so_does_another_recipe_that_reads_the_receipt(shell, dep):
    shell(*RUN)
    shell(*RUN, "--set", "sft.beta=0.9")
    ship = SHIP.replace("reads: [release]", f"deps: [{dep}]")
    ship = ship.replace("$BURNISH_IN_RELEASE", "out/toy/release/receipt.json")
    shell.write("params/deploy.yaml", f"model: base-model\nstages:\n{ship}")
    for to in "121":
        shell("burnish", "rollback", "--to", to)
        shell(*RUN, "params/deploy.yaml")
        assert shell.read("../production").strip() == f'"version": {to},'


@pytest.mark.slow
@pytest.mark.warm
@pytest.mark.parametrize("loss", ["new store", "no .burnish"])
def test_a_run_without_the_old_store_still_refuses_a_worse_model(shell, loss):
    shell(*RUN)
    if loss == "new store":
        shell.env["MLFLOW_TRACKING_URI"] = f"sqlite:///{shell.home}/new.db"
    else:
        shutil.rmtree(shell.root / ".burnish")
    assert "git does not ignore inside" in shell("burnish", "export", "champion", "inside")
    assert "git" not in shell("burnish", "export", "champion", "../exported")
    assert shell.read("../exported/weights.txt").strip() == "sft=0.8"
    assert "Version 1 of toy stays the champion" in shell(*RUN, "--set", "sft.beta=0.4")
    assert shipped_weights(shell) == "sft=0.8"


@pytest.mark.slow
def test_a_moved_workspace_exports_while_read_only_what_clean_has_left(shell):
    shell(*RUN)
    shell(*RUN, "--set", "sft.beta=0.9")
    shell("burnish", "clean", "--keep", "1", "--yes")
    for folder in ("out/.champions/toy-v1", ".dvc/tmp"):
        shutil.rmtree(shell.root / folder)
    moved = Shell(shell.root.rename(shell.home / "moved"), shell.env)

    moved("chmod", "-R", "a-w", ".")
    for model, weights in (("champion", "sft=0.9"), ("v1", "sft=0.8"), ("sft", "sft=0.9")):
        assert "not checked" not in moved(*UNPRIVILEGED, "burnish", "export", model, f"../{model}")
        assert moved.read(f"../{model}/weights.txt").strip() == weights
    moved("chmod", "-R", "u+w", ".")
