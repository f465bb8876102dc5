import shutil
import sys
from pathlib import Path

import pytest
from stage_runs import ROOT
from workspaces import Shell


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_burnish_works_outside_the_checkout(tmp_path, origin):
    """The new environment borrows this one's libraries, but not its burnish: a .pth file is not followed twice."""
    outside = Shell(tmp_path)
    outside("git", "clone", "--quiet", str(ROOT), "clone")
    outside(sys.executable, "-m", "venv", "venv")
    target = f"git+{(tmp_path / 'clone').as_uri()}"
    if origin == "wheel":
        outside(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "clone")
        (target,) = (tmp_path / "dist").iterdir()
    outside("venv/bin/pip", "install", "--no-deps", str(target))
    shutil.rmtree(tmp_path / "clone")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "libraries.pth").write_text(str(Path(pytest.__file__).parents[1]))
    assert str(packages) in outside("venv/bin/python", "-c", "import burnish.tasks.sft as kind; print(kind.__file__)")

    burnish = str(tmp_path / "venv" / "bin" / "burnish")
    outside(burnish, "init", "quick")
    assert Shell(tmp_path / "quick")(burnish, "status").count("it has not run") == 8
    outside(burnish, "init", "workspace", "--recipe", "smoke")
    assert "The champion is" in Shell(tmp_path / "workspace")(burnish, "run")
