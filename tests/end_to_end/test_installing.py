import shutil
import sys
from pathlib import Path

import pytest
from stage_runs import ROOT
from workspaces import Shell


def installed_files(packages):
    """Return the bytes of each file of burnish in a site-packages folder, without Python's caches."""
    files = (file for file in (packages / "burnish").rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {file.relative_to(packages): file.read_bytes() for file in files}


@pytest.mark.slow
def test_burnish_works_outside_the_checkout(tmp_path):
    """The new environment borrows this one's libraries, but not its burnish: a .pth file is not followed twice."""
    outside = Shell(tmp_path)
    outside("git", "clone", "--quiet", str(ROOT), "clone")
    outside(sys.executable, "-m", "venv", "venv")
    outside("venv/bin/pip", "install", "--no-deps", f"git+{(tmp_path / 'clone').as_uri()}")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")

    # A wheel installs the same files as a git URL, so one run covers both.
    outside(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "clone")
    (wheel,) = (tmp_path / "dist").iterdir()
    outside("venv/bin/pip", "install", "--no-deps", "--target", "from-wheel", str(wheel))
    assert installed_files(tmp_path / "from-wheel") == installed_files(packages)

    shutil.rmtree(tmp_path / "clone")
    (packages / "libraries.pth").write_text(str(Path(pytest.__file__).parents[1]))
    assert str(packages) in outside("venv/bin/python", "-c", "import burnish.tasks.sft as kind; print(kind.__file__)")

    burnish = str(tmp_path / "venv" / "bin" / "burnish")
    outside(burnish, "init", "quick")
    assert Shell(tmp_path / "quick")(burnish, "status").count("it has not run") == 8
    outside(burnish, "init", "workspace", "--recipe", "smoke")
    assert "The champion is" in Shell(tmp_path / "workspace")(burnish, "run")
