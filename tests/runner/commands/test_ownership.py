"""`clean`, `restore` and tries leave alone what belongs to the user, to other recipes and to other projects."""

import os
import shutil

import pytest
from workspaces import SHORT_CHAIN, Shell

from burnish.errors import BurnishError
from burnish.recipe.workspace import Workspace
from burnish.runner.commands.clean import clean_workspace

RECIPE = "params/toy.yaml"
COPY = "model: base-model\nstages:\n  copy: {kind: command, cmd: cp source/* $BURNISH_OUT, deps: [source]}\n"


def cached(root):
    files = [file for file in (root / ".dvc/cache/files").rglob("*") if file.is_file()]
    return {text for file in files if (text := file.read_text()).startswith("data ")}


def clean(shell):
    notes = []
    clean_workspace(Workspace(shell.root), 1, True, notes.append)
    return notes


@pytest.mark.slow
@pytest.mark.warm
def test_clean_deletes_only_old_results_that_nothing_else_holds(shell):
    from dvc.repo import Repo

    def add(root, path):
        with Repo(str(root)) as repo:
            repo.add(str(root / path))

    shell.write(RECIPE, COPY)
    names = ["old", "stashed", "stashed untracked", "staged", "ignored", "in a folder"]
    for name in names:
        shell.write(f"source/{name}", f"data {name}")
    shell("burnish", "plan")
    shell.commit()
    shell("dvc", "repro")
    shutil.rmtree(shell.root / "source")
    shell.write("source/new", "data new")
    shell("dvc", "repro")
    shell.commit()

    # The user's own files, some with the very bytes that the old result has.
    for name in ("stashed", "stashed untracked", "staged", "forgotten"):
        shell.write(name, f"data {name}")
        add(shell.root, name)
        if name != "stashed untracked":
            shell("git", "add", f"{name}.dvc")
        if name.startswith("stashed"):
            shell("git", "stash", "--include-untracked")
    shell("git", "rm", "--force", "forgotten.dvc")
    (shell.root / "staged.dvc").unlink()
    shell.write("ignored", "data ignored")
    add(shell.root, "ignored")
    shell.write(".git/info/exclude", "ignored.dvc")
    other = Shell(shell.home / "other")
    other.write("folder/one", "data in a folder")
    other.write("single", "data of another project")
    Repo.init(str(other.root), no_scm=True).close()
    (other.root / ".dvc/cache").symlink_to(shell.root / ".dvc/cache")
    add(other.root, "folder")
    add(other.root, "single")
    notes = ["out/toy/.tries/notes.txt", "out/.past/notes.txt", ".burnish/cache/notes.txt", ".burnish/check-list.txt"]
    for path in notes:
        shell.write(path, "mine")
    before = cached(shell.root)

    shell.write(".git/refs/heads/lost", "1" * 40)
    with pytest.raises(BurnishError, match="Nothing was deleted"):
        clean(shell)
    (shell.root / ".git/refs/heads/lost").unlink()

    (shell.root / ".dvc/cache").rename(shell.home / "cache")
    (shell.root / ".dvc/cache").symlink_to(shell.home / "cache")
    assert "may be shared" in clean(shell)[0]
    assert cached(shell.root) == before
    (shell.root / ".dvc/cache").unlink()
    (shell.home / "cache").rename(shell.root / ".dvc/cache")

    clean(shell)
    assert before - cached(shell.root) == {"data old"}
    assert [shell.read(path) for path in notes] == ["mine"] * 4


@pytest.mark.slow
@pytest.mark.warm
def test_a_try_changes_no_stage_that_shares_the_setting(shell):
    shell.write(RECIPE, SHORT_CHAIN.replace("sft:  {", "sft: &sft {") + "  dpo: {<<: *sft, name: dpo, after: sft}\n")
    shell("burnish", "run", "--try", "--set", "sft.beta=0.5")
    (weights,) = shell.root.glob("out/toy/.tries/dpo*/model/weights.txt")
    assert weights.read_text() == "a b sft=0.5 dpo=0.1"


@pytest.mark.slow
@pytest.mark.warm
def test_restore_reverts_what_other_recipes_use_only_when_told(shell):
    parent = "model: base-model\nstages:\n  make: {kind: command, cmd: ./make.sh, deps: [make.sh]}\n"
    script = "#!/bin/sh\necho 1 > $BURNISH_OUT/one\n"
    shell.write("params/parent.yaml", parent)
    shell.write(RECIPE, "extends: parent\nstages:\n  make: {deps: [make.sh, own.sh]}\n")
    shell.write("params/draft.yaml", "stages: {make: {cmd: sh make.sh")
    shell.write("make.sh", script)
    shell.write("own.sh", "first")
    (shell.root / "make.sh").chmod(0o755)
    shell("burnish", "plan", "toy")
    shell("dvc", "repro", "--all-pipelines")
    shell.edit("params/parent.yaml", "stages:", "seed: 1\nstages:")
    shell.edit("make.sh", "1", "2")
    shell.write("own.sh", "second")
    shell.commit()

    said = shell("burnish", "restore", "1", "--set-aside", status=2)
    assert (
        "use: make.sh (used by params/draft.yaml, params/parent.yaml); "
        "params/parent.yaml (used by params/parent.yaml). Add --shared"
    ) in said
    assert shell("git", "status", "--porcelain") == ""
    said = shell("burnish", "restore", "1", "--shared")
    assert "Restored make.sh. This also changes params/draft.yaml, params/parent.yaml.\nRestored own.sh.\n" in said
    assert (shell.read("make.sh"), shell.read("own.sh")) == (script, "first")
    assert "seed" not in shell.read("params/parent.yaml")
    assert os.access(shell.root / "make.sh", os.X_OK)
