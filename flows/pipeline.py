"""The Prefect flow of a recipe: a task for each step. DVC decides what is stale, so Prefect caches nothing."""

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

from burnish.errors import BurnishError
from burnish.flows.server import prefect_api
from burnish.runner.pipeline.scheduler import JobRunner
from burnish.runner.processes.lifecycle import on_stop_signals

_SECONDS_BETWEEN_POLLS = 5
# Set for a job whose run is to be tried again after SIGTERM, as by Prefect's Kubernetes worker.
_EVICTABLE = "PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR"
EVICTED = "The job was told to end."


def schedule(runner: JobRunner) -> None:
    """Run the steps, each as soon as those that it waits for are done. The runner holds the outcome."""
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
        # Again, since Prefect has put in a handler that would end the flow before its stages had saved.
        # An evictable job keeps that one: without it Prefect kills the flow at once, and the job ends with it.
        if not os.environ.get(_EVICTABLE):
            on_stop_signals(runner.stop)
        try:
            for name in sorted(runner.todo, key=lambda name: name not in runner.early):
                earlier = [futures[other] for other in runner.waits_for(name)]
                futures[name] = run_job.with_options(name=name, task_run_name=name).submit(name, wait_for=earlier)
            _wait_or_cancel(list(futures.values()), runner)
        except TerminationSignal:
            runner.stop(EVICTED)
            wait(list(futures.values()))
            raise
        except BaseException:
            # Cancelling does not reach the processes of submitted tasks.
            runner.stop("Stopped by Prefect.")
            raise
        if runner.stop_reason:
            return Cancelled(message=runner.stop_reason)
        for name, future in futures.items():
            if not (future.state.is_completed() or runner.failures):
                runner.failures[name] = BurnishError(f"{name}: {future.state.message}")
        return Failed(message=str(next(iter(runner.failures.values())))) if runner.failures else Completed()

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


def _wait_or_cancel(futures: list[Any], runner: JobRunner) -> None:
    """Nothing else acts on a cancel in Prefect's UI, unless a worker started the flow."""
    run_id, polled = get_run_context().flow_run.id, time.monotonic()
    while wait(futures, timeout=0.5).not_done:
        if time.monotonic() > polled + _SECONDS_BETWEEN_POLLS and not runner.stop_reason:
            polled = time.monotonic()
            try:
                with get_client(sync_client=True) as client:
                    state = client.read_flow_run(run_id).state
            except httpx.HTTPError:
                continue  # an API that is down for a while is no reason to stop training
            if state.is_cancelling() or state.is_cancelled():
                runner.stop("Cancelled in Prefect.")


def _keep_off_the_terminal() -> None:
    """Prefect's logs still reach its API."""
    loggers = [logging.root, *(logging.getLogger(name) for name in logging.root.manager.loggerDict)]
    for handler in {handler for logger in loggers for handler in logger.handlers if handler.name == "console"}:
        handler.setLevel(logging.CRITICAL + 1)
