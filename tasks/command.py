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

from burnish.errors import Key, SettingError, UserError
from burnish.kinds.context import Context
from burnish.kinds.stage import Input, Product, Result, Stage
from burnish.user_code.scripts import scripts_in


class Command(Stage):
    uses_chat: ClassVar[bool] = False

    cmd: str = Field(min_length=1)
    output: Literal["files", "model"] = "files"
    # Stages whose outputs the script reads, each from $BURNISH_IN_NAME.
    reads: list[str] = Field(default_factory=list)
    always: bool = False

    def product(self) -> Product:
        return Product[self.output]

    def inputs(self) -> list[Input]:
        return [Input(("reads", index), name, tuple(Product)) for index, name in enumerate(self.reads)]

    def files(self) -> dict[Key, str]:
        """An edit of the script reruns the stage, also for someone who forgot to list it in `deps`."""
        scripts = scripts_in(self.cmd, Path.cwd())
        return super().files() | {("cmd", index): script for index, script in enumerate(scripts)}

    def uses_input_names(self) -> bool:
        return True  # in $BURNISH_IN_NAME

    def always_runs(self) -> bool:
        return self.always

    def run(self, context: Context) -> Result:
        folder = context.out / self.output
        folder.mkdir()
        for index in (index for index, name in enumerate(self.reads) if context.inputs[name].path is None):
            raise SettingError(("reads", index), "is on the Hub, and has no folder here. Load it by its id.")
        inputs = {f"BURNISH_IN_{re.sub(r'[^A-Z0-9]', '_', name.upper())}": context.path(name) for name in self.reads}
        # So that `python` is the one that has burnish's libraries, under plain `dvc repro` too.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        environment = {**os.environ, **inputs, "PATH": path, "BURNISH_OUT": folder}
        status, last_lines = self._call(context.root, {name: str(value) for name, value in environment.items()})
        if status:
            said = f" It ended with:\n{last_lines}" if last_lines else ""
            raise UserError(f"`{self.cmd}` failed with status {status}.{said}")
        files = [file for file in folder.rglob("*") if file.is_file()]
        if not files:
            raise UserError(f"`{self.cmd}` wrote nothing. Have it write into the folder that $BURNISH_OUT names.")
        if self.output == "model" and not (folder / "config.json").is_file():
            raise UserError(f"`{self.cmd}` wrote no config.json, so $BURNISH_OUT is not a model's folder.")
        size = sum(file.stat().st_size for file in files)
        return Result({"files": len(files), "bytes": size}, summary=f"{len(files)} files")

    def _call(self, folder: Path, environment: dict[str, str]) -> tuple[int, str]:
        """Its output goes through a file, since a server that it leaves running would hold a pipe open."""
        last_lines: deque[str] = deque(maxlen=8)
        with tempfile.NamedTemporaryFile() as output, Path(output.name).open(errors="replace") as reader:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(self.cmd, shell=True, cwd=folder, env=environment, **streams)
            while True:
                status = process.poll()
                last_lines.extend(lines := reader.readlines())
                sys.stdout.write("".join(lines))
                if status is not None:
                    return status, "".join(last_lines).rstrip()
                time.sleep(0.1)
