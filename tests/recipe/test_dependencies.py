"""Whatever a stage reads is among its deps."""

import sys
from pathlib import Path

import pytest

from burnish.core.watch import Watch
from burnish.errors import UserError
from burnish.kinds.context import Context
from burnish.kinds.stage import Product
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.plan import read_graph
from burnish.runner.dvc.repo import Hasher, set_up
from burnish.runner.dvc.reuse import SharedResult


@pytest.fixture(autouse=True)
def in_a_workspace(burnish, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def deps_of(stage, top=""):
    """Return the deps of one stage, less those that every stage here has."""
    recipe = f"model: model\n{top}\nstages:\n  data: {{kind: prepare, sources: [rows.jsonl]}}\n  it: {stage}\n"
    write({"params/mine.yaml": recipe})
    graph = read_graph(Workspace(Path.cwd()), Path.cwd() / "params" / "mine.yaml")
    return set(graph.jobs["it"].spec.deps) - {"model", "out/mine/data/data"}


def command_deps(cmd):
    return deps_of(f"\n    kind: command\n    cmd: |\n      {cmd}")


@pytest.mark.parametrize(
    ("cmd", "script"),
    [
        ("python a.py", "a.py"),
        ('python "my script.py"', "my script.py"),
        (r"python my\ script.py", "my script.py"),
        ("python ROOT/a.py", "a.py"),
        ('python "$PWD/a.py"', "a.py"),
        ("python $(pwd)/a.py", "a.py"),
        ("cd scripts && python c.py", "scripts/c.py"),
        ("D=scripts; python ${D}/c.py", "scripts/c.py"),
        ("python a.py>written.sql", "a.py"),
        ("python a.py >> written.sql", "a.py"),
        ("(python a.py)", "a.py"),
        ("psql -c $(cat q.sql)", "q.sql"),
        ('psql -c "$(cat q.sql)"', "q.sql"),
        ("psql -c `cat q.sql`", "q.sql"),
        ("psql <q.sql", "q.sql"),
        ("psql --file=q.sql", "q.sql"),
        ("psql -fq.sql", "q.sql"),
        ("sh -c 'cd scripts; python c.py'", "scripts/c.py"),
        ("python -m scripts.c", "scripts/c.py"),
        ("for f in scripts/*.py; do python $f; done", "scripts/c.py"),
        ("./export rows.jsonl", "export"),
        (f"echo {'x' * 300}; python a.py  # it's last", "a.py"),
    ],
)
def test_a_script_is_found_however_a_command_names_it(cmd, script):
    write(dict.fromkeys(["a.py", "my script.py", "scripts/c.py", "q.sql", "written.sql"], "") | {"export": "#!/bin/sh"})
    assert command_deps(cmd.replace("ROOT", str(Path.cwd()))) == {script}


def test_a_scripts_own_scripts_and_modules_are_found():
    used = {
        "jobs/all.sh": '# not old.py\ncd "$(dirname "$0")"\nPYTHONPATH=../src python one.py',
        "jobs/one.py": "import shared\nprint 'of another Python'",
        "src/shared.py": "",
    }
    write(used | {"old.py": ""})
    assert command_deps("sh jobs/all.sh") == set(used)


def test_paths_outside_the_workspace_stay_relative_or_absolute_as_they_were_written(tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    write({outside / "a.py": "import b", outside / "b.py": "", outside / "data/c.txt": ""})
    (outside / "data/linked").symlink_to(Path("model").absolute())
    for folder in (outside, f"../{outside.name}"):
        assert command_deps(f"python {folder}/a.py") == {f"{folder}/a.py", f"{folder}/b.py"}
        assert f"{folder}/data/linked" in deps_of(f"{{kind: sft, data: data, deps: [{folder}/data]}}")


MODULES = {
    "code/near.py": "def late():\n    from lib.deep import far",
    "lib/__init__.py": "",
    "lib/deep/far.py": "from . import sibling\nfrom ..up import name\nimport near",
    "lib/deep/sibling.py": "import sys, importlib\nsys.path.append('vendor')\nimportlib.import_module('vendored')",
    "lib/up.py": "",
    "vendor/vendored.py": "",
}
CODE = """import json
from burnish import plugins

@plugins.reward
def score(completions):
    import near
"""


@pytest.mark.parametrize(
    ("stage", "top"),
    [
        ("{kind: sample, data: data, rewards: ['code/mine.py:score']}", ""),
        ("{kind: grpo, data: data, rewards: [json_valid], tools: ['code/mine.py:score']}", ""),
        ("{kind: sample, data: data, rewards: [score]}", "plugins: [code/mine.py]"),
    ],
)
def test_the_modules_behind_a_reward_a_tool_or_a_plugin_are_deps(stage, top):
    write(MODULES | {"code/mine.py": CODE, "code/unused.py": "", "lib/deep/unused.py": ""})
    assert deps_of(stage, top) == {"code/mine.py", *MODULES}


def test_a_module_on_the_python_path_is_a_dep_unless_it_is_installed(monkeypatch):
    write({"mine.py": "import own_one, installed_one", "src/own_one.py": "", "env/site-packages/installed_one.py": ""})
    for folder in ("src", "env/site-packages"):
        monkeypatch.syspath_prepend(Path(folder).absolute())
    assert deps_of("{kind: sample, data: data, rewards: ['mine.py:score']}") == {"mine.py", "src/own_one.py"}


@pytest.mark.parametrize("source", ["data", "'data/**/*.jsonl'"])
def test_linked_folders_and_ignored_files_are_deps_of_their_own(source):
    write(dict.fromkeys(["data/a.jsonl", "data/raw/b.jsonl", "mounted/c.jsonl", "further/d.jsonl"], ""))
    write({".dvcignore": "raw/"})
    Path("data/linked").symlink_to("../mounted")
    Path("mounted/again").symlink_to("../further")
    expected = {"data", "data/raw/b.jsonl", "data/linked", "data/linked/again"}
    assert deps_of(f"{{kind: prepare, sources: [{source}]}}") == expected


def test_a_link_to_the_workspace_is_refused():
    write({"data/a.jsonl": ""})
    Path("data/up").symlink_to("..")
    with pytest.raises(UserError, match="holds this recipe's outputs"):
        deps_of("{kind: prepare, sources: [data]}")


@pytest.mark.parametrize(("named", "edited"), [("mine.py", "helper.py"), ("data", "mounted/a.txt")])
def test_cached_scores_are_keyed_by_all_that_is_behind_a_file(named, edited):
    write({"mine.py": "import helper", "helper.py": "", "data/b.txt": "", "mounted/a.txt": ""})
    Path("data/linked").symlink_to("../mounted")
    set_up(root := Path.cwd())

    def file_id():
        watch = Watch([root / one for one in deps_of(f"{{kind: sft, data: data, deps: [{named}]}}")], Hasher(root))
        return Context("mine", root, root, root, root, None, watch=watch).file_id(named)

    before = file_id()
    write({edited: "LIMIT = 2"})
    assert file_id() != before


def test_a_model_that_is_gathered_from_parts_can_be_reused():
    write({"params/mine.yaml": "model: model\nstages:\n  it: {kind: evaluate, models: [base], benchmarks: [piqa]}\n"})
    workspace = Workspace(Path.cwd())
    step = read_graph(workspace, Path.cwd() / "params" / "mine.yaml").jobs["it"]

    class GathersAModel(type(step.stage)):
        def product(self):
            return Product.model

    stage = GathersAModel(models=["base"], benchmarks=["piqa"])
    assert SharedResult(workspace, step.spec, stage, {}).is_shareable
