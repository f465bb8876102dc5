"""The Prefect flow of a recipe, with a task for each job. DVC decides what is stale, so Prefect caches nothing."""

import logging
import os
import time
from typing import Any

import httpx
from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.client.orchestration import get_client
from prefect.context import get_run_context
from prefect.events.worker import EventsWorker
from prefect.exceptions import TerminationSignal
from prefect.futures import wait
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Cancelled, Completed, Failed
from prefect.task_runners import ThreadPoolTaskRunner

from burnish.errors import BurnishError, Interrupted
from burnish.flows.server import prefect_api
from burnish.runner.pipeline.scheduler import JobRunner
from burnish.runner.processes.lifecycle import on_stop_signals

_SECONDS_BETWEEN_POLLS = 5
# Set where a flow run is to be queued again after SIGTERM, as Prefect's Kubernetes worker does for a pod.
_EVICTABLE = "PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR"
EVICTED = "The flow run was told to end."


class Evicted(Interrupted):
    """Prefect ended the flow run on SIGTERM, as when a pod is evicted, and may have queued it again."""


def schedule(runner: JobRunner) -> None:
    """Run the runner's jobs, each as soon as those that it waits for are done. The outcomes are left in the runner."""
    recipe = runner.graph.recipe

    @task(cache_policy=NO_CACHE, persist_result=False)
    def run_job(name: str) -> None:
        runner.run(name)

    @flow(
        name=f"burnish {recipe.name}",
        task_runner=ThreadPoolTaskRunner(len(runner.todo)),
        persist_result=False,
    )
    def pipeline() -> Any:
        futures: dict[str, Any] = {}
        # Set our handlers again: Prefect has put in its own, which would end the flow before the jobs had saved.
        # An evictable pod keeps Prefect's. Without it Prefect kills the flow at once, and the pod ends with it.
        if not os.environ.get(_EVICTABLE):
            on_stop_signals(runner.stop)
        try:
            later = [name for name in runner.todo if name not in runner.early]
            for name in (*runner.early, *later):
                earlier = [futures[other] for other in runner.waits_for(name)]
                futures[name] = run_job.with_options(name=name, task_run_name=name).submit(name, wait_for=earlier)
            _wait_or_cancel(list(futures.values()), runner)
        except TerminationSignal:
            runner.stop(EVICTED, Evicted)
            wait(list(futures.values()))
            raise
        except BaseException:
            # Cancelling does not reach the processes of submitted tasks.
            runner.stop("Stopped by Prefect.")
            raise
        return _final_state(futures, runner)

    _keep_off_the_terminal()
    with (
        prefect_api(recipe.workspace.stores, lambda: runner.stop_reason) as url,
        temporary_settings({PREFECT_API_URL: url}),
    ):
        if runner.stop_reason:
            return
        try:
            state = pipeline(return_state=True)
            if not (state.is_completed() or runner.failures or runner.stop_reason):
                raise BurnishError(f"Prefect ended the flow as {state.name}: {state.message}")
        except TerminationSignal:
            runner.stop_reason = runner.stop_reason or "Stopped by SIGTERM."
        except (RuntimeError, httpx.HTTPError) as error:
            raise BurnishError(f"Prefect at {url} cannot be used: {error}") from error
        finally:
            EventsWorker.drain_all(timeout=10)
            APILogWorker.drain_all(timeout=10)


def _final_state(futures: dict[str, Any], runner: JobRunner) -> Any:
    """Return the flow's Prefect state. A task that failed without the runner knowing is recorded as a failure."""
    if runner.stop_reason:
        return Cancelled(message=runner.stop_reason)
    for name, future in futures.items():
        if not future.state.is_completed() and not runner.failures:
            runner.failures[name] = BurnishError(f"{name}: {future.state.message}")
    failure = runner.first_failure()
    return Failed(message=str(failure)) if failure else Completed()


def _wait_or_cancel(futures: list[Any], runner: JobRunner) -> None:
    """Wait for the tasks, and stop the runner if the flow run is cancelled in Prefect's UI.

    Unless a worker started the flow, nothing else acts on that cancellation.
    """
    run_id = get_run_context().flow_run.id
    last_poll = time.monotonic()
    while wait(futures, timeout=0.5).not_done:
        if time.monotonic() > last_poll + _SECONDS_BETWEEN_POLLS and not runner.stop_reason:
            last_poll = time.monotonic()
            try:
                with get_client(sync_client=True) as client:
                    state = client.read_flow_run(run_id).state
            except httpx.HTTPError:
                continue  # an API that is down for a while is no reason to stop training
            if state.is_cancelling() or state.is_cancelled():
                runner.stop("Cancelled in Prefect.")


def _keep_off_the_terminal() -> None:
    """Silence Prefect's console logging. Its logs still reach its API."""
    loggers = [logging.root, *(logging.getLogger(name) for name in logging.root.manager.loggerDict)]
    for logger in loggers:
        for handler in logger.handlers:
            if handler.name == "console":
                handler.setLevel(logging.CRITICAL + 1)
