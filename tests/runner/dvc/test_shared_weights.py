"""Weights are stored once, and an edit in out/ is never taken for the original."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
from workspaces import CHAIN, SHORT_CHAIN, Shell, has_reflinks, weights_on_disk

from burnish.recipe.workspace import Workspace
from burnish.runner.commands.clean import clean_workspace
from burnish.runner.dvc.cache import DvcCache
from burnish.runner.dvc.remote import Remote
from burnish.runner.dvc.shared_weights import DamagedCache, require_intact_cache, share_weights

RUN, RECIPE, MB = ("burnish", "run"), "params/toy.yaml", 2**20
SFT = "out/toy/sft/model/model.safetensors"
TWO_MODELS = "".join(CHAIN.splitlines(keepends=True)[:5])


@pytest.fixture
def shell(shell):
    """Have each toy model write a megabyte of weights."""
    if has_reflinks(shell.home):
        pytest.skip("With reflinks nothing is hard-linked.")
    (shell.home / "safetensors").touch()
    shell.write(RECIPE, SHORT_CHAIN)
    return shell


def stored(shell):
    """Return the text that begins each set of weights on disk, once for each time that it is stored."""
    return sorted(file.read_text().rstrip() for file in weights_on_disk(shell.root, MB))


def edit_in_place(file):
    """Write through the read-only mode, as root can, and leave the size as it was."""
    mode = file.stat().st_mode
    file.chmod(0o644)
    with file.open("r+") as opened:
        opened.write("X")
    file.chmod(mode)


def is_sound(cache):
    objects = [file for file in (cache / "files" / "md5").glob("*/*") if file.suffix != ".dir"]
    return objects and all(hashlib.md5(one.read_bytes()).hexdigest() == one.parent.name + one.name for one in objects)


@pytest.mark.slow
@pytest.mark.warm
def test_weights_are_stored_once_and_an_edit_in_place_is_set_aside_and_never_spreads(shell):
    shell.write(RECIPE, TWO_MODELS)
    workspace, original = Workspace(shell.root), "a b sft=0.1"
    shell(*RUN, "--set", "resources.precision=bfloat16")
    assert json.loads(shell.read("out/toy/sft/manifest.json"))["precision"] == "bfloat16"
    assert stored(shell) == [original, f"{original} dpo=0.1"]
    small = (shell.root / "out/toy/sft/model/weights.txt").stat()
    assert (small.st_nlink, bool(small.st_mode & 0o200)) == (1, True)
    assert shell.dvc_stale() == []

    os.utime(shell.root / SFT)
    require_intact_cache(shell.root)

    objects = DvcCache(shell.root)
    model = objects.hash_of("out/toy/sft/model")
    edit_in_place(shell.root / SFT)
    shell("dvc", "remote", "add", "--default", "store", str(shell.home / "remote"))
    assert "edited in place" in Remote(workspace, print).push(shell.root / "dvc.yaml")
    assert not (shell.home / "remote").exists()
    with pytest.raises(DamagedCache):
        objects.fetch(model, "out/toy/sft/model", shell.home / "fetched")
    shell.write("params/another.yaml", TWO_MODELS)
    refusal = shell("burnish", "export", "sft", str(shell.home / "exported"), status=1)
    assert "edited in place" in refusal
    assert "Using params/toy.yaml. `--recipe` chooses another." in refusal

    # Plain DVC checks the damaged object out as if it were the original. No stage may read that.
    shell.ran()
    shell("dvc", "repro", "--single-item", "sft")
    assert "edited in place" in shell("dvc", "repro", "--force", "--single-item", "dpo", status=255)
    assert (shell.ran(), shell.read(SFT)[0]) == ([], "X")

    assert "Weights of out/toy/sft/model were edited in place" in shell(*RUN)
    assert (shell.ran(), shell.read(SFT).rstrip()) == (["sft"], original)
    (aside,) = shell.root.glob(f".burnish/edited/*/{SFT}")
    assert aside.read_text().rstrip() == f"X{original[1:]}"
    assert is_sound(shell.root / ".dvc" / "cache") and is_sound(shell.home / "remote")


@pytest.mark.slow
@pytest.mark.warm
def test_a_workspace_of_copies_shrinks_and_stays_fresh_and_the_users_own_files_are_left(shell):
    workspace, copy = Workspace(shell.root), Path("out/toy/sft/mine/model.safetensors")
    shell("burnish", "plan")
    shell("dvc", "repro")
    shutil.copytree(shell.root / "out/toy/sft/model", shell.root / copy.parent)

    for setting in ("type = copy", f"dir = {shell.home / 'elsewhere'}"):
        shell.write(".dvc/config.local", f"[cache]\n{setting}\n")
        share_weights(workspace, pytest.fail)
        assert (shell.root / SFT).stat().st_nlink == 1
    shell.write(".dvc/config.local", "")

    assert "everything is up to date" in shell(*RUN)
    assert [(shell.root / file).stat().st_nlink for file in (SFT, copy)] == [2, 1]
    shutil.rmtree(shell.root / copy.parent)
    assert stored(shell) == ["a b sft=0.1"]


@pytest.mark.slow
@pytest.mark.warm
def test_plain_dvc_shares_a_stages_inputs_and_its_other_commands_behave(shell):
    shell.write(RECIPE, TWO_MODELS)
    shell("burnish", "plan")
    shell("dvc", "repro")
    assert stored(shell).count("a b sft=0.1") == 1
    shell("burnish", "plan")
    shell.commit()
    once = stored(shell)
    assert len(once) == 2

    shell("dvc", "remote", "add", "--default", "store", str(shell.home / "remote"))
    for command in (["push"], ["checkout"], ["gc", "--workspace", "--force"]):
        shell("dvc", *command)
    assert (stored(shell), shell.dvc_stale()) == (once, [])
    assert is_sound(shell.home / "remote")

    # The documented way to edit.
    shell("dvc", "unprotect", SFT)
    edit_in_place(shell.root / SFT)
    assert is_sound(shell.root / ".dvc" / "cache")
    shell("dvc", "checkout", "--force")

    for folder in ("out/toy/sft", "out/toy/dpo", ".dvc/cache"):
        shutil.rmtree(shell.root / folder)
    shell("dvc", "pull")
    assert "everything is up to date" in shell(*RUN)
    assert stored(shell) == once

    shell("cp", "-a", ".", "../copied")
    copied = Shell((shell.home / "copied").rename(shell.home / "moved"), shell.env)
    assert (stored(copied), copied.stale()) == (once, [])
    edit_in_place(copied.root / SFT)
    shell.ran()
    assert "edited in place" in copied("burnish", "status")
    assert "edited in place" in copied(*RUN)
    assert (shell.ran(), copied.read(SFT)) == ([], shell.read(SFT)), "the remote had the original"
    assert is_sound(shell.root / ".dvc" / "cache")

    # DVC still knows a linked output as its own, and removes it with its stage.
    shell.write(RECIPE, SHORT_CHAIN)
    shell("burnish", "plan")
    shell("dvc", "checkout")
    assert not (shell.root / "out/toy/dpo/model").exists()


@pytest.mark.slow
@pytest.mark.warm
def test_tries_restores_and_other_recipes_add_no_copies_and_clean_counts_what_it_frees(shell):
    first, second = "a b sft=0.1", "a b sft=0.5"
    shell(*RUN)
    shell.commit()
    shell(*RUN, "--try", "--set", "sft.beta=0.5")
    shell(*RUN, "--set", "sft.beta=0.5")
    shell.write("params/more.yaml", "extends: toy\nstages:\n  dpo: {kind: toy-fit, name: dpo, after: sft@1}\n")
    shell(*RUN, "more")
    assert stored(shell) == [first, f"{first} dpo=0.1", second]

    # The adopted try and the other recipe have the same file, so the edit is in them too.
    edit_in_place(shell.root / SFT)
    said = shell("burnish", "restore", "2", "--set-aside", status=2)
    assert "out/toy/sft/model, out/more/sft/model, out/toy/.tries/sft~" in said
    assert "Run 2 cannot be restored" in said
    shutil.rmtree(shell.root / ".burnish" / "edited")
    shell("burnish", "restore", "1", "--set-aside")
    assert (stored(shell), shell.read(SFT).rstrip()) == ([first, f"{first} dpo=0.1"], first)

    # Of the two old tries, one shares its weights with a result that stays.
    for beta in (2, 3, 4):
        shell(*RUN, "--try", "--set", f"sft.beta={beta}")
    shell(*RUN, "--set", "sft.beta=2")
    before = len(stored(shell))
    litter = clean_workspace(Workspace(shell.root), 1, True, print)
    assert sum(one.size for one in litter) // MB == before - len(stored(shell)) == 1
