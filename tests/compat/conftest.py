import re
import subprocess

import pytest
from stage_runs import ROOT

RELEASE = "05a0a1c"


@pytest.fixture(scope="session")
def released_tree(tmp_path_factory):
    """Return the first release's files, from git's history, with its package laid out as when installed."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "x"], cwd=folder, input=archive, check=True)
    for name in ("flows", "tasks", "params"):
        (folder / name).rename(folder / "src" / "burnish" / name)
    return folder


@pytest.fixture(scope="session")
def released_code(released_tree):
    """Return a folder for PYTHONPATH that holds the released package."""
    return released_tree / "src"


@pytest.fixture(scope="session")
def released_examples(released_tree):
    """Return the Python examples of the released manual's page on plugins."""
    return re.findall(r"```python\n(.*?)```", (released_tree / "docs" / "extending.md").read_text(), re.DOTALL)
