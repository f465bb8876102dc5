"""Plan and run a recipe within the current flow run, which a deployment or the user's own flow has started."""

from collections.abc import Mapping
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError, Interrupted, UserError
from burnish.flows.artifacts import logging_to_prefect, quiet_console
from burnish.flows.events import announce
from burnish.flows.pipeline import name_flow_run, run_tasks
from burnish.recipe.editing import as_assignments
from burnish.recipe.graph import Graph
from burnish.recipe.workspace import Workspace
from burnish.runner.display import Display
from burnish.runner.pipeline.experiments import Experiments
from burnish.runner.pipeline.run import RunRequest, run_recipe
from burnish.runner.processes.lifecycle import restoring_stop_signals
from burnish.system.environment import turn_off_usage_reports


def run_in_flow(
    workspace: Workspace, file: Path, request: RunRequest, settings: Mapping[str, Any] | None, is_try: bool
) -> Graph:
    """Do as `burnish run` does, after waiting for any other run in the workspace. Return the graph that ran."""
    turn_off_usage_reports()
    name_flow_run(file.stem)  # it gains a number if there is work to do
    display = Display()
    request = replace(request, assignments=as_assignments(settings), waits=True, announce=partial(announce, file.stem))
    with chdir(workspace.root), restoring_stop_signals(), quiet_console(), logging_to_prefect(display):
        try:
            if is_try:
                return _try(workspace, file, request, display)
            return run_recipe(workspace, file, request, display, run_tasks)
        except BurnishError as error:
            display.line(file.stem, str(error), "yellow" if isinstance(error, Interrupted) else "red")
            raise


def _try(workspace: Workspace, file: Path, request: RunRequest, display: Display) -> Graph:
    if request.force:
        raise UserError("A try cannot be forced. Turn off `force` or `is_try`.")
    experiments = Experiments(workspace, file, display, run_tasks, request.stage, request.uses_remote, request.waits)
    graph = experiments.one(request.assignments).graph
    assert graph is not None
    return graph
