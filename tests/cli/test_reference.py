"""The reference of the commands names the flags that they really have."""

import re

from stage_runs import ROOT
from typer.main import get_command

from burnish.cli.main import app

PAGE = (ROOT / "docs/reference/commands.md").read_text()
COMMANDS = get_command(app).commands


def flags_in(text):
    return set(re.findall(r"--[a-z][a-z-]*", text))


def flags_of(command):
    return {flag for option in command.params for flag in option.opts + option.secondary_opts if flag.startswith("--")}


def test_each_command_has_the_flags_in_its_row():
    rows = re.findall(r"^\| `([a-z]+)\b(.*)", PAGE, re.MULTILINE)
    assert {name for name, _ in rows} == COMMANDS.keys() - {"run", "stage", "summarize"}
    for name, row in rows:
        assert flags_in(row) <= flags_of(COMMANDS[name]), name


def test_the_page_names_no_flag_that_no_command_has():
    assert flags_in(PAGE) <= {"--help"}.union(*map(flags_of, COMMANDS.values()))
