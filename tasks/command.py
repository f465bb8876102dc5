"""Run the user's own script. What it writes into $BURNISH_OUT is the stage's output."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field

from burnish.errors import Key, ScriptFailed, SettingError, UserError
from burnish.kinds.context import Context
from burnish.kinds.stage import Input, Product, Result, Stage
from burnish.user_code.scripts import scripts_in


class Command(Stage):
    """Run a shell command. What it writes into the folder `$BURNISH_OUT` is the stage's output."""

    uses_chat: ClassVar[bool] = False

    cmd: str = Field(
        min_length=1,
        description="The command, which the shell runs in the workspace. The scripts that it names are dependencies.",
    )
    output: Literal["files", "model"] = Field(
        "files", description="What the command writes: any `files`, or a `model` folder that later stages can load."
    )
    reads: list[str] = Field(
        default_factory=list,
        description="The stages whose outputs the command reads. It finds each at `$BURNISH_IN_NAME`, where `NAME` is "
        "the stage's name in capitals.",
    )
    always: bool = Field(
        False,
        description="Run every time, as an export from a database must. Later stages run again only if the output "
        "has changed.",
    )

    def product(self) -> Product:
        return Product[self.output]

    def inputs(self) -> list[Input]:
        return [Input(("reads", index), name, tuple(Product)) for index, name in enumerate(self.reads)]

    def files(self) -> dict[Key, str]:
        """Return `deps` and the scripts that the command names, so that an edit of either reruns the stage."""
        scripts = scripts_in(self.cmd, Path.cwd())
        return super().files() | {("cmd", index): script for index, script in enumerate(scripts)}

    def uses_input_names(self) -> bool:
        return True  # in $BURNISH_IN_NAME

    def always_runs(self) -> bool:
        return self.always

    def run(self, context: Context) -> Result:
        folder = context.out / self.output
        folder.mkdir()
        for index, name in enumerate(self.reads):
            if context.inputs[name].path is None:
                raise SettingError(("reads", index), "is on the Hub, and has no folder here. Load it by its id.")
        status, last_lines = self._call(context.root, self._environment(context, folder))
        if status:
            ending = f" It ended with:\n{last_lines}" if last_lines else ""
            raise ScriptFailed(f"`{self.cmd}` failed with status {status}.{ending}")
        files = [file for file in folder.rglob("*") if file.is_file()]
        if not files:
            raise UserError(f"`{self.cmd}` wrote nothing. Have it write into the folder that $BURNISH_OUT names.")
        if self.output == "model" and not (folder / "config.json").is_file():
            raise UserError(f"`{self.cmd}` wrote no config.json, so $BURNISH_OUT is not a model's folder.")
        size = sum(file.stat().st_size for file in files)
        return Result({"files": len(files), "bytes": size}, summary=f"{len(files)} files")

    def _environment(self, context: Context, out: Path) -> dict[str, str]:
        environment = dict(os.environ)
        for name in self.reads:
            variable = "BURNISH_IN_" + re.sub(r"[^A-Z0-9]", "_", name.upper())
            environment[variable] = str(context.path(name))
        # So that `python` is the one that has burnish's libraries, under plain `dvc repro` too.
        environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        environment["BURNISH_OUT"] = str(out)
        return environment

    def _call(self, folder: Path, environment: dict[str, str]) -> tuple[int, str]:
        """Run the command and echo its output. Return its exit status and its last lines.

        The output goes through a file, since a server that the command leaves running would hold a pipe open.
        """
        last_lines: deque[str] = deque(maxlen=8)
        with tempfile.NamedTemporaryFile() as output, Path(output.name).open(errors="replace") as reader:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(self.cmd, shell=True, cwd=folder, env=environment, **streams)
            while True:
                status = process.poll()
                lines = reader.readlines()
                last_lines.extend(lines)
                sys.stdout.write("".join(lines))
                if status is not None:
                    return status, "".join(last_lines).rstrip()
                time.sleep(0.1)
