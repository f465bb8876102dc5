"""The Prefect task of one job, with its tags, its retries and its timeout."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.states import Cancelled, Completed, Failed
from prefect.utilities.timeout import timeout

from burnish.errors import BurnishError, Interrupted, TimedOut
from burnish.flows.artifacts import TaskArtifacts
from burnish.runner.pipeline.scheduler import JobRunner
from burnish.system.secrets import redact
from burnish.system.strings import storable
from burnish.tracking.history import OUTCOME_WORDS

_POLL_SECONDS = 0.1


def job_task(runner: JobRunner, name: str, artifacts: TaskArtifacts) -> Any:
    """Return the task that runs the job `name`, or that only shows it if it is fresh."""
    job = runner.graph.jobs[name]

    @task(
        name=job.spec.job,
        task_run_name=lambda: runner.labels[name],
        tags=_tags(runner, name),
        retries=job.resources.retries,
        retry_delay_seconds=job.resources.retry_delay_seconds,
        retry_condition_fn=lambda *_: name not in runner.failures and not runner.is_ending(),
        cache_policy=NO_CACHE,  # DVC decides what is stale
        persist_result=False,
    )
    def run_job() -> Any:
        artifacts.start(name)
        try:
            if name in runner.todo:
                _run(runner, name)
        except BurnishError as error:
            artifacts.finish(name, None)
            return _state_after(error)
        outcome = OUTCOME_WORDS.get(runner.outcomes[name], runner.outcomes[name])
        artifacts.finish(name, outcome)
        return Completed(name="Completed" if outcome == "ran" else outcome.capitalize(), message=outcome)

    return run_job


def _tags(runner: JobRunner, name: str) -> list[str]:
    """Return the tags on which concurrency limits can be set. A fresh job has none, so that it waits for no slot."""
    if name not in runner.todo:
        return []
    tags = [f"kind:{runner.graph.jobs[name].spec.kind}"]
    if name in runner.device_types:
        tags.append(f"device:{runner.device_types[name]}")
    return tags


def _run(runner: JobRunner, name: str) -> None:
    """Make one attempt at the job, and stop it if it takes too long."""
    resources = runner.graph.jobs[name].resources
    has_retries_left = TaskRunContext.get().task_run.run_count <= resources.retries
    if name in runner.reasons:
        get_run_logger().info("Why it runs: %s.", runner.reasons[name])
    if resources.timeout_minutes is None:
        runner.run(name, has_retries_left)
        return
    # A task's own `timeout_seconds` would count the wait for a device. Prefect times out by raising an exception in
    # this thread, at any point, so this thread does nothing but wait.
    with ThreadPoolExecutor(1) as thread:
        attempt = thread.submit(copy_context().run, runner.run, name, has_retries_left)
        while not (name in runner.working or attempt.done()):
            time.sleep(_POLL_SECONDS)
        try:
            with timeout(60 * resources.timeout_minutes):
                while not attempt.done():
                    time.sleep(_POLL_SECONDS)
        except TimeoutError:
            runner.time_out(name)
        attempt.result()


def _state_after(error: BurnishError) -> Any:
    """Return the state of a failed attempt. Raising the error would bury its message in a traceback of ours."""
    message = storable(redact(str(error)))
    if isinstance(error, Interrupted):
        return Cancelled(message=message)
    get_run_logger().error("%s", message)
    return Failed(name="TimedOut" if isinstance(error, TimedOut) else "Failed", message=message)
