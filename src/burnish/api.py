"""Load a recipe, run it and read its results, from a notebook or a flow of your own.

Each call that acts runs the command line in a process of its own, so it is safe in any thread and event loop.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError, UserError, suggest
from burnish.recipe.workspace import Workspace
from burnish.system.storage import read_json

_LINES_OF_AN_ERROR = 12


@dataclass(frozen=True)
class Output:
    """What one stage has made."""

    folder: Path

    @property
    def metrics(self) -> dict[str, Any]:
        return read_json(self.folder / "metrics.json")

    @property
    def manifest(self) -> dict[str, Any]:
        return read_json(self.folder / "manifest.json")


@dataclass(frozen=True)
class Pipeline:
    root: Path  # the workspace
    file: Path

    def status(self) -> dict[str, dict[str, Any]]:
        """For each stage, its `state` (fresh, stale or running) and `why`."""
        return self._status()

    def run(
        self,
        stage: str | None = None,
        *,
        force: bool = False,
        settings: Mapping[str, Any] | None = None,
        say: Callable[[str], object] = print,
    ) -> dict[str, Output]:
        """As `burnish run`, with `settings` for its `--set`. Gives the stages that are then up to date."""
        flags = [*["--stage", str(stage)] * bool(stage), *["--force"] * force]
        flags += [word for key, value in (settings or {}).items() for word in ("--set", f"{key}={json.dumps(value)}")]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(self._command("run", *flags), cwd=self.root, **pipes) as process:
            lines = []
            try:
                for line in process.stdout or ():
                    lines.append(line.rstrip())
                    say(lines[-1])
            except BaseException:
                # Its stages save their work first, and must be heard out or they would block on the pipe.
                process.terminate()
                process.communicate()
                raise
        _require_success(process.returncode, lines)
        return self.outputs()

    def outputs(self) -> dict[str, Output]:
        """Return the outputs that follow from today's inputs. A stage that always runs counts with its last run."""
        fresh = (name for name, one in self._status("--ignore-always").items() if one["state"] == "fresh")
        return {name: Output(self.root / "out" / self.file.stem / name) for name in fresh}

    def output(self, stage: str) -> Output:
        if stage not in (status := self._status("--ignore-always")):
            raise UserError(f"{self.file.name} has no stage {stage}.{suggest(stage, status)}")
        if status[stage]["state"] != "fresh":
            raise UserError(f"{stage} is not up to date: {'; '.join(status[stage]['why'])}.")
        return Output(self.root / "out" / self.file.stem / stage)

    def _status(self, *flags: str) -> dict[str, dict[str, Any]]:
        done = subprocess.run(self._command("status", "--json", *flags), cwd=self.root, capture_output=True, text=True)
        _require_success(done.returncode, done.stderr.splitlines())
        return json.loads(done.stdout)

    def _command(self, name: str, *flags: str) -> list[str]:
        return [sys.executable, "-P", "-m", "burnish", name, str(self.file), *flags]


def load(recipe: str | Path) -> Pipeline:
    """A recipe that does not load raises a `UserError`."""
    workspace, file = Workspace.of_recipe(Path(recipe))
    (pipeline := Pipeline(workspace.root, file)).status()
    return pipeline


def _require_success(status: int, lines: list[str]) -> None:
    if status:
        raise (UserError if status == UserError.exit_status else BurnishError)("\n".join(lines[-_LINES_OF_AN_ERROR:]))
