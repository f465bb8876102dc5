"""Check the parts of DVC that burnish uses and that DVC does not promise to keep.

Without these tests an upgrade could break one silently. `Remote` reports any error as a remote that is down, and
recovery finds nothing to repair if DVC has moved its files. The names are read from our source, so a new one is
checked without being listed here.
"""

import ast
import inspect
import subprocess
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
from dvc.lock import make_lock
from dvc.repo import Repo
from dvc_data.hashfile.build import build

import burnish.runner.dvc
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.recovery import drop_torn_files
from burnish.runner.dvc.remote import Remote
from burnish.runner.dvc.repo import Hasher, is_dvc_at_work, read_lock, run_dvc

DVC_PACKAGES = ("dvc", "dvc_data", "dvc_objects")
SOURCES = {file.name: ast.parse(file.read_text()) for file in Path(burnish.runner.dvc.__file__).parent.glob("*.py")}
DVC_YAML = "stages: {copy: {cmd: python copy_rows.py, deps: [in.txt], outs: [out.txt]}}"
# The stage also notes what burnish sees while DVC is running it.
COPY_ROWS = """\
from pathlib import Path
from burnish.runner.dvc.repo import is_dvc_at_work

Path("out.txt").write_text(Path("in.txt").read_text())
Path("was_at_work.txt").write_text(str(is_dvc_at_work(Path.cwd())))
"""


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    """Yield a real DVC repository that has run one stage, and has an empty default remote."""
    root = tmp_path_factory.mktemp("workspace")
    subprocess.run(["git", "init", "--quiet"], cwd=root, check=True)
    (root / "in.txt").write_text("rows")
    (root / "dvc.yaml").write_text(DVC_YAML)
    (root / "copy_rows.py").write_text(COPY_ROWS)
    with Repo.init(str(root)) as created, created.config.edit() as config:
        config["remote"]["store"] = {"url": str(tmp_path_factory.mktemp("remote"))}
        config["core"]["remote"] = "store"
    run_dvc(root, "repro")
    with Repo(str(root)) as opened:
        yield opened


def imported_names(tree):
    """Return what a module imports from DVC, by the name that it has there."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                assert alias.name.partition(".")[0] not in DVC_PACKAGES, "Use `from ... import`, which is checked."
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in DVC_PACKAGES:
            for alias in node.names:
                names[alias.asname or alias.name] = getattr(import_module(node.module), alias.name)
    return names


def dvc_objects(repo, source):
    """Return a real object for each local variable that holds one of DVC's in the file `source`."""
    objects = {"repo": repo}
    if source == "remote.py":
        objects["stage"] = repo.stage.load_one(f"{repo.root_dir}/dvc.yaml", "copy")
        objects["store"] = repo.cloud.get_remote_odb()
        objects["sent"] = repo.cloud.push([])
    if source in ("cache.py", "repo.py"):
        objects["built"] = build(repo.cache.local, f"{repo.root_dir}/in.txt", repo.fs, "md5", dry_run=True)[-1]
    if source == "ignore.py":
        objects["dvcignore"] = repo.dvcignore
    return objects


def resolve(node, objects):
    """Return the object behind an expression such as `repo.cache.local`, or None if it does not start at `objects`."""
    first, *attributes = ast.unparse(node).split(".")
    if first in objects and all(name.isidentifier() for name in attributes):
        return reduce(getattr, attributes, objects[first])
    return None


def check_uses(tree, objects):
    """Raise if a module reads, patches or calls something that `objects` lack. Return what it calls."""
    called = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):  # also on the left of `=`, so a patch must replace something
            resolve(node, objects)
        elif isinstance(node, ast.Call) and (function := resolve(node.func, objects)):
            keywords = {keyword.arg: None for keyword in node.keywords}
            signature = inspect.signature(function)
            signature.bind(*node.args, **keywords)
            # `**kwargs` would swallow a renamed keyword. `makedirs` passes its own on to fsspec.
            if ast.unparse(node.func) != "store.fs.makedirs":
                assert keywords.keys() <= signature.parameters.keys(), ast.unparse(node)
            called.add(ast.unparse(node.func))
        elif isinstance(node, ast.ClassDef):
            assert not any(resolve(base, objects) for base in node.bases), f"Test the overrides of {node.name} here."
    return called


def test_every_name_that_we_use_exists_and_takes_our_arguments(repo):
    called = set()
    for source, tree in SOURCES.items():
        called |= check_uses(tree, imported_names(tree) | dvc_objects(repo, source))
    # If one of our variables is renamed, its uses must not drop out of the check.
    assert {name.partition(".")[0] for name in called} >= {"repo", "stage", "store", "dvcignore", "_can_hash", "build"}


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("from dvc.stage.cache import _renamed", AttributeError),
        ("from dvc.moved import Repo", ImportError),
        ("repo.stage_cache._renamed(stage)", AttributeError),
        ("repo.stage_cache._renamed = patch", AttributeError),
        ("repo.stage_cache._load()", TypeError),
        ("from dvc_data.hashfile.build import build; build(odb, path, fs, name, renamed=True)", AssertionError),
        ("from dvc.repo import Repo\nclass Ours(Repo): pass", AssertionError),
    ],
)
def test_the_check_notices_a_name_that_is_gone(repo, code, error):
    tree = ast.parse(code)
    with pytest.raises(error):
        check_uses(tree, imported_names(tree) | {"repo": repo})


def test_objects_are_where_we_look_for_them(repo):
    root = Path(repo.root_dir)
    (out,) = read_lock(root / "dvc.yaml")["copy"]["outs"]
    assert Hasher(root)("out.txt") == out["md5"]
    assert (root / ".dvc/cache/files/md5" / out["md5"][:2] / out["md5"][2:]).read_text() == "rows"


def test_a_result_comes_back_from_the_remote_through_the_run_cache(repo, tmp_path):
    root = Path(repo.root_dir)
    assert Remote(Workspace(root), print).push(root / "dvc.yaml") is None
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    (tmp_path / ".dvc").mkdir()
    for name in ("in.txt", "dvc.yaml"):
        (tmp_path / name).write_text((root / name).read_text())
    (tmp_path / ".dvc/config").write_text(f"[core]\nremote = s\n['remote \"s\"']\nurl = {repo.cloud.get_remote().path}")
    notes = []
    Remote(Workspace(tmp_path), notes.append).fetch_result(tmp_path / "dvc.yaml", "copy")
    assert notes == ["Pulled 1 file from s."]
    assert Hasher(tmp_path).object_path(Hasher(root)("out.txt")).read_text() == "rows"


def test_a_running_stage_shows_in_dvcs_claims(repo):
    root = Path(repo.root_dir)
    assert (root / "was_at_work.txt").read_text() == "True"
    assert not is_dvc_at_work(root)


def test_the_run_cache_is_repaired_only_while_dvc_does_not_hold_its_lock(repo):
    root = Path(repo.root_dir)
    (entry,) = Path(repo.stage_cache.cache_dir).glob("*/*/*")
    draft = entry.with_suffix(".tmp")
    draft.touch()
    with repo.lock:
        drop_torn_files(root)
        assert draft.exists()
    drop_torn_files(root)
    assert entry.exists()
    assert not draft.exists()


def test_a_repair_neither_makes_nor_breaks_a_hardlink_lock(tmp_path):
    folder = tmp_path / ".dvc" / "tmp"
    folder.mkdir(parents=True)
    drop_torn_files(tmp_path)
    assert list(folder.iterdir()) == []
    with make_lock(str(folder / "lock"), tmp_dir=str(folder), hardlink_lock=True) as lock:
        drop_torn_files(tmp_path)
        assert lock.is_locked
