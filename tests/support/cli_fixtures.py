"""A fixture that calls the command line in the test's own process."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass
class Said:
    status: int
    out: str
    err: str


@pytest.fixture
def burnish(tmp_path, monkeypatch, capsys):
    """The command line, in this process, in a workspace with the smoke recipe's rows."""
    from stage_runs import ROOT

    from burnish.cli.main import main

    (tmp_path / "params").mkdir()
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text("{}")
    shutil.copy(ROOT / "params" / "smoke" / "requests.jsonl", tmp_path / "rows.jsonl")
    monkeypatch.chdir(tmp_path)

    def call(*arguments, recipe=None):
        if recipe is not None:
            Path("params/mine.yaml").write_text(recipe)
        monkeypatch.setattr(sys, "argv", ["burnish", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return Said(exit_.value.code or 0, *capsys.readouterr())

    return call
