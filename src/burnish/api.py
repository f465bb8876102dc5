"""Load a recipe, run it and read its results, from a notebook or a flow of your own.

Each call runs the command line in a process of its own, so it is safe in any thread and event loop.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError, UserError, suggest
from burnish.recipe.editing import as_assignments
from burnish.recipe.workspace import Workspace
from burnish.system.storage import read_json

__all__ = ["Output", "Pipeline", "load"]

# An error's message is this many lines from the end of the command's output.
_LINES_OF_AN_ERROR = 12


@dataclass(frozen=True)
class Output:
    """The outputs of one stage."""

    folder: Path  # out/RECIPE/STAGE

    @property
    def metrics(self) -> dict[str, Any]:
        """The stage's metrics.json."""
        return read_json(self.folder / "metrics.json")

    @property
    def manifest(self) -> dict[str, Any]:
        """The stage's manifest.json, which records how the outputs were made."""
        return read_json(self.folder / "manifest.json")


@dataclass(frozen=True)
class Pipeline:
    """A recipe in its workspace. Get one from `load`."""

    root: Path  # the workspace
    file: Path  # the recipe

    def status(self) -> dict[str, dict[str, Any]]:
        """Return each stage's `state` (fresh, stale or running) and `why`, a list of the reasons that it is stale."""
        return self._status()

    def run(
        self,
        stage: str | None = None,
        *,
        force: bool = False,
        settings: Mapping[str, Any] | None = None,
        say: Callable[[str], object] = print,
        wait: bool = False,
    ) -> dict[str, Output]:
        """Run the stale stages as `burnish run` does, and return the outputs that are then up to date.

        Args:
            stage: Run only this stage, and the stale stages that it needs.
            force: Rerun `stage`, or else every stage, even if it is up to date.
            settings: Values by dotted key, which are written into the recipe's file as by `--set`.
            say: Called with each line of progress.
            wait: Wait for any other run in the workspace to end, instead of failing.

        Raises:
            UserError: The recipe or its data is wrong.
            BurnishError: The run failed for another reason.
        """
        flags = []
        if stage:
            flags += ["--stage", stage]
        if force:
            flags.append("--force")
        if wait:
            flags.append("--wait")
        for assignment in as_assignments(settings):
            flags += ["--set", assignment]
        command = self._command("run", *flags)
        lines = []
        with subprocess.Popen(
            command, cwd=self.root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            try:
                for line in process.stdout or ():
                    lines.append(line.rstrip())
                    say(lines[-1])
            except BaseException:
                # The stages save their work before they end. Keep reading, or they would block on the pipe.
                process.terminate()
                process.communicate()
                raise
        _require_success(process.returncode, lines)
        return self.outputs()

    def outputs(self) -> dict[str, Output]:
        """Return the outputs of the stages that are up to date. A stage with `always: true` counts by its last run."""
        statuses = self._status("--ignore-always")
        return {stage: self._output_of(stage) for stage, status in statuses.items() if status["state"] == "fresh"}

    def output(self, stage: str) -> Output:
        """Return one stage's outputs, without running it. Raise `UserError` if it is unknown or not up to date."""
        statuses = self._status("--ignore-always")
        if stage not in statuses:
            raise UserError(f"{self.file.name} has no stage {stage}.{suggest(stage, statuses)}")
        if statuses[stage]["state"] != "fresh":
            raise UserError(f"{stage} is not up to date: {'; '.join(statuses[stage]['why'])}.")
        return self._output_of(stage)

    def predict(
        self, model: str, file: str | Path, out: str | Path, *, columns: Mapping[str, str] | None = None
    ) -> Path:
        """Write a model's predictions for a file's rows, as `burnish predict` does, and return the file written.

        Args:
            model: `champion`, a version such as `v2`, or a stage.
            file: The rows, in any format that `prepare` reads.
            out: The file to write, which ends in .csv, .jsonl or .parquet.
            columns: Names the file's columns, as in `{"prompt": "body"}`.
        """
        target = Path(out).absolute()
        command = [sys.executable, "-P", "-m", "burnish", "predict", "--recipe", str(self.file), "--out", str(target)]
        command += [f"--column={role}={name}" for role, name in (columns or {}).items()]
        command += ["--", model, str(Path(file).absolute())]
        done = subprocess.run(command, cwd=self.root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        _require_success(done.returncode, done.stdout.splitlines())
        return target

    def _output_of(self, stage: str) -> Output:
        return Output(self.root / "out" / self.file.stem / stage)

    def _status(self, *flags: str) -> dict[str, dict[str, Any]]:
        done = subprocess.run(self._command("status", "--json", *flags), cwd=self.root, capture_output=True, text=True)
        _require_success(done.returncode, done.stderr.splitlines())
        return json.loads(done.stdout)

    def _command(self, name: str, *flags: str) -> list[str]:
        return [sys.executable, "-P", "-m", "burnish", name, str(self.file), *flags]


def load(recipe: str | Path) -> Pipeline:
    """Return the pipeline of a recipe, given its file or its name in params/. Raise `UserError` if it is wrong."""
    workspace, file = Workspace.of_recipe(Path(recipe))
    pipeline = Pipeline(workspace.root, file)
    pipeline.status()  # validates the recipe
    return pipeline


def _require_success(status: int, lines: list[str]) -> None:
    """Raise the error that a command's exit status stands for."""
    if status:
        error_class = UserError if status == UserError.exit_status else BurnishError
        raise error_class("\n".join(lines[-_LINES_OF_AN_ERROR:]))
