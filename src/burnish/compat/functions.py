"""Functions of the first release that today's code no longer calls, written in terms of what replaced them."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.core.settings import Resources
from burnish.errors import Key
from burnish.kinds.training import TrainingStage
from burnish.recipe.loading import Recipe
from burnish.recipe.references import dependencies
from burnish.recipe.workspace import Workspace
from burnish.runner.release.registry import ProjectRegistry
from burnish.runner.release.versions import roll_back_record
from burnish.sampling.endpoint_client import EndpointClient
from burnish.scoring.judges import ask_endpoint
from burnish.scoring.settings import Judge
from burnish.tracking.registry import MlflowRegistry
from burnish.tracking.versions import Version

if TYPE_CHECKING:
    from burnish.models.source import ModelSource
    from burnish.training.memory.workload import RowLengths, Workload


def trainer_config(stage: TrainingStage) -> Any:
    """Return the config of the stage's trainer."""
    return stage.trainer_config()


def training_workload(stage: TrainingStage, source: "ModelSource", rows: "RowLengths | None") -> "Workload":
    """Return the workload of training alone, without what a subclass adds to it."""
    return TrainingStage.workload(stage, source, rows)


def dependency(recipe: Recipe, key: Key, pattern: str) -> str:
    """Return the file or folder that DVC must watch for a path or a glob."""
    return dependencies(recipe, key, pattern)[0]


def roll_back(registry: MlflowRegistry, name: str, to: int | None) -> tuple[Version, Version]:
    """Roll back in the record of the registry's workspace and in MLflow. Return the old champion and the new one."""
    workspace = Workspace(registry.stores.parent)
    project = ProjectRegistry(workspace, name, partial(print, file=sys.stderr), mlflow=registry)
    old, new = (registry.version(name, version.number) for version in roll_back_record(project, name, to))
    assert old is not None and new is not None
    return old, new


class JudgeEndpoint:
    """A judge behind an endpoint, as an `Ask` function that has no workspace and so keeps no replies."""

    def __init__(self, judge: Judge, note: Callable[[str], None]) -> None:
        self.judge = judge
        self.note = note

    def __call__(self, questions: list[str], times_asked: int) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            client = EndpointClient(self.judge.as_endpoint(), Path(folder), Path(folder), Resources(), self.note)
            return ask_endpoint(client, questions, times_asked)
