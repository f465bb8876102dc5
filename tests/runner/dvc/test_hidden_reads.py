"""Reads that a recipe does not name, and names that decide nothing."""

import json
import os
import shutil

import pytest
from workspaces import SHORT_CHAIN

RECIPE = "params/toy.yaml"
PLUGIN = """\
from burnish import plugins
from toy_kinds import Rows

@plugins.kind("mine")
class Mine(Rows):
    def files(self):
        return {{("path",): "data"}}

    def run(self, context):
        {}
        return super().run(context)
"""
WITH_PLUGIN = "model: base-model\nplugins: [mine.py]\nstages:\n  rows: {kind: mine, path: data/rows.txt}\n"


def repro(shell, status=0):
    shell("burnish", "plan")
    return shell("dvc", "repro", status=status)


@pytest.mark.slow
@pytest.mark.warm
def test_an_edit_of_a_module_a_linked_folder_or_an_ignored_file_makes_a_stage_stale(shell):
    shell.write(RECIPE, WITH_PLUGIN)
    shell.write("mine.py", PLUGIN.format("__import__('help' + 'er')"))
    shell.write(".dvcignore", shell.read(".dvcignore") + "*.raw\n")
    for path in (edited := ("helper.py", "../mounted/a.txt", "data/b.raw")):
        shell.write(path, "")
    (shell.root / "data/linked").symlink_to(shell.home / "mounted")
    assert "mine.py imports helper.py in a way that cannot be seen" in repro(shell, status=255)

    shell.write("mine.py", PLUGIN.format("import helper"))
    repro(shell)
    for path in edited:
        shell.write(path, "LIMIT = 2")
    assert shell.status()["rows"]["why"] == ["data/b.raw changed", "data/linked changed", "helper.py changed"]
    assert shell.dvc_stale() == ["rows"]


@pytest.mark.slow
@pytest.mark.warm
def test_an_output_that_dvc_ignores_is_refused_and_not_lost(shell):
    shell.write(RECIPE, SHORT_CHAIN)
    shell.write(".dvcignore", shell.read(".dvcignore") + "*.txt\n")
    assert ".dvcignore matches the output out/toy/rows/files/rows.txt" in repro(shell, status=255)
    shell.write(".dvcignore", shell.read(".dvcignore") + "!/out/**\n")
    repro(shell)
    assert (shell.ran(), shell.read("out/toy/sft/model/weights.txt")) == (["rows", "sft"], "a b sft=0.1")


@pytest.mark.slow
@pytest.mark.warm
def test_renaming_a_stage_trains_nothing(shell):
    shell.write(RECIPE, SHORT_CHAIN)
    repro(shell)
    assert shell.ran() == ["rows", "sft"]
    shutil.rmtree(shell.root / ".burnish/results")  # which a clone lacks
    shell.write(RECIPE, SHORT_CHAIN.replace("  rows:", "  lines:").replace("after: rows", "after: lines"))
    repro(shell)
    assert (shell.ran(), shell.stale()) == ([], [])
    assert shell.read("out/toy/sft/model/weights.txt") == "a b sft=0.1"
    shell("dvc", "repro", "--force", "--single-item", "sft")
    assert shell.ran() == ["sft"]


def run_as_the_first_release(shell):
    """Run a stage without tracking its helper.py, and leave out the manifest's key that says that all was tracked."""
    untracked = "import burnish.recipe.graph as g, burnish.recipe.spec as s, burnish.runner.manifest as m\n"
    untracked += "g.imported_by = s.refuse_untracked_imports = lambda *_: []\nm.TRACKS_ALL_READS = 'unknown'\n"
    shell.write(RECIPE, WITH_PLUGIN)
    shell.write(
        "mine.py", f"import os\nif 'FIRST' in os.environ: exec({untracked!r})\n{PLUGIN.format('import helper')}"
    )
    shell.write("helper.py", "")
    shell("burnish", "plan", FIRST="1")
    shell("dvc", "repro", FIRST="1")
    assert "helper.py" not in json.loads(shell.read("out/toy/rows/manifest.json"))["inputs"]
    assert shell.ran() == ["rows"]


@pytest.mark.slow
@pytest.mark.warm
def test_an_upgrade_keeps_a_result_unless_a_newly_tracked_file_was_edited(shell):
    run_as_the_first_release(shell)
    shell.commit()
    assert shell.stale() == []
    shell.write("helper.py", "LIMIT = 2")
    assert shell.status()["rows"]["why"] == ["it now reads helper.py"]
    # As in a clone: the files are checked out, and then the outputs are pulled.
    os.utime(shell.root / "out/toy/rows/manifest.json")
    assert shell.stale() == ["rows"]
    shell("git", "checkout", "helper.py")
    os.utime(shell.root / "out/toy/rows/manifest.json")
    repro(shell)
    assert shell.ran() == shell.dvc_stale() == []
    shell.write("helper.py", "LIMIT = 2")
    assert shell.status()["rows"]["why"] == ["helper.py changed"]


@pytest.mark.slow
@pytest.mark.warm
def test_an_edited_template_is_refused_while_a_model_is_frozen(shell):
    shell.write("chat.jinja", "{{ messages }}")
    stage = "  sft: {kind: toy-fit, name: sft, after: base, frozen: false}\n"
    shell.write(RECIPE, f"model: base-model\nchat_template: chat.jinja\nstages:\n{stage}")
    repro(shell)
    shell.edit(RECIPE, "frozen: false", "frozen: true")
    repro(shell)
    shell.write("chat.jinja", "Edited: {{ messages }}")
    assert "frozen holds a model that was trained with another" in shell("dvc", "repro", status=255)
