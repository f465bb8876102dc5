"""A flow and a task to call from a Prefect flow of your own."""

from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE

from burnish import api
from burnish.flows.in_flow import run_in_flow
from burnish.recipe.workspace import Workspace
from burnish.runner.pipeline.run import RunRequest, targets_of

__all__ = ["run_pipeline", "run_stage"]


@flow(name="burnish pipeline", persist_result=False)
def run_pipeline(
    recipe: str | Path,
    stage: str | None = None,
    force: bool = False,
    settings: dict[str, Any] | None = None,
    is_try: bool = False,
) -> dict[str, api.Output]:
    """Run a recipe as a subflow with a task for each job, and return the stages' outputs.

    The working folder of the whole process is the workspace until it returns.

    Args:
        recipe: The recipe's file, or its name in params/.
        stage: Run only this stage, and the stale stages that it needs.
        force: Rerun `stage`, or else every stage, even if it is up to date.
        settings: Values by dotted key, which are written into the recipe's file unless this is a try.
        is_try: Apply `settings` to this run only, and promote nothing.
    """
    workspace, file = Workspace.of_recipe(Path(recipe))
    graph = run_in_flow(workspace, file, RunRequest(stage, force, command="run_pipeline"), settings, is_try)
    jobs = [graph.jobs[name] for name in graph.upstream(targets_of(graph, stage))]
    return {
        job.spec.stage: api.Output(workspace.root / job.spec.folder) for job in jobs if job.spec.job == job.spec.stage
    }


@task(name="burnish stage", task_run_name="{stage}", cache_policy=NO_CACHE, persist_result=False)
def run_stage(
    recipe: str | Path, stage: str, force: bool = False, settings: dict[str, Any] | None = None
) -> api.Output:
    """Bring one stage up to date, with the stale stages that it needs, and return its outputs.

    It runs `burnish run` in a process of its own, so it can be submitted beside other tasks. Calls on one workspace
    take turns.
    """
    logger = get_run_logger()
    pipeline = api.load(recipe)
    outputs = pipeline.run(stage, force=force, settings=settings, say=lambda line: logger.info("%s", line), wait=True)
    return outputs.get(stage) or pipeline.output(stage)  # which says why, if an input was edited meanwhile
