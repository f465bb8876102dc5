"""Run a recipe's jobs as the tasks of a Prefect flow."""

import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn
from uuid import UUID

import httpx
from prefect import flow
from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext
from prefect.events.worker import EventsWorker
from prefect.exceptions import TerminationSignal
from prefect.futures import wait
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Cancelled, Completed, Failed

from burnish.errors import BurnishError, Interrupted
from burnish.flows.artifacts import TaskArtifacts, logging_to_prefect, quiet_console, show_results, surviving_outage
from burnish.flows.events import announce
from burnish.flows.job_task import job_task
from burnish.flows.server import prefect_api
from burnish.runner.notifications import failure_event, pending_verdicts
from burnish.runner.pipeline.scheduler import JobRunner
from burnish.runner.processes.lifecycle import STOPPED_BY_SIGNAL, on_stop_signals
from burnish.system.secrets import redact

_SECONDS_BETWEEN_POLLS = 5
_SECONDS_FOR_IDLE_TASKS = 10
# Set where a flow run is to be queued again after SIGTERM, as Prefect's Kubernetes worker does for a pod.
_EVICTABLE = "PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR"
EVICTED = "The flow run was told to end."


class Evicted(Interrupted):
    """Prefect ended the flow run on SIGTERM, as when a pod is evicted, and may have queued it again."""


def schedule(runner: JobRunner) -> None:
    """Run the runner's jobs in a new flow run, as `burnish run` does. The outcomes are left in the runner."""
    recipe = runner.graph.recipe

    @flow(name=f"burnish {recipe.name}", flow_run_name=lambda: runner.title, persist_result=False)
    def pipeline() -> Any:
        with logging_to_prefect(runner.display):
            run_tasks(runner)
        failure = None if runner.stop_reason else runner.first_failure()
        if not runner.is_experiment:
            for event in pending_verdicts(runner.graph):
                announce(recipe.name, event)
            if failure:
                announce(recipe.name, failure_event(recipe.name, failure))
        if runner.stop_reason:
            return Cancelled(message=runner.stop_reason)
        return Failed(message=redact(str(failure))) if failure else Completed()

    on_stop_signals(runner.stop)
    with (
        quiet_console(),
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


def name_flow_run(name: str) -> None:
    """Rename the current flow run."""
    flow_run = FlowRunContext.get().flow_run
    if flow_run.name != name:
        with get_client(sync_client=True) as client:
            client.set_flow_run_name(flow_run.id, name)
        flow_run.name = name  # from which events take it


def run_tasks(runner: JobRunner) -> None:
    """Run the runner's jobs as tasks of the current flow run, each as soon as those that it waits for are done."""
    # Prefect has put in its own handler, which would end the flow before the jobs had saved. An evictable pod keeps
    # it, or else Prefect kills the flow at once. Only the main thread can have handlers.
    if not os.environ.get(_EVICTABLE) and threading.current_thread() is threading.main_thread():
        on_stop_signals(runner.stop)
    with surviving_outage(runner.display, "the run's name"):
        name_flow_run(runner.title)
    artifacts = TaskArtifacts(runner)
    fresh = list(runner.outcomes)
    later = [name for name in runner.todo if name not in runner.early]
    futures: dict[str, Any] = {}
    try:
        for name in (*fresh, *runner.early, *later):
            earlier = {*runner.graph.jobs[name].needs, *(() if name in fresh else runner.waits_for(name))}
            wait_for = [futures[other] for other in futures if other in earlier]
            futures[name] = job_task(runner, name, artifacts).submit(wait_for=wait_for)
        _wait(list(futures.values()), runner, artifacts)
    except TerminationSignal:
        runner.stop(EVICTED, Evicted)
        wait(list(futures.values()))
        return
    except BaseException:
        # Cancelling does not reach the processes of submitted tasks.
        runner.stop("Stopped by Prefect.")
        raise
    if not runner.stop_reason:
        _record_crashes(futures, runner)
        show_results(runner)


def _record_crashes(futures: Mapping[str, Any], runner: JobRunner) -> None:
    """Record as failures the tasks that ended badly without the runner knowing, as when Prefect gave no slot."""
    for name, future in futures.items():
        state = future.state
        is_explained = runner.failures and (name in runner.failures or state.is_pending() or not runner.keeps_going)
        if not (state.is_completed() or is_explained):
            runner.failures[name] = BurnishError(f"{runner.labels[name]}: {state.message}")


def _wait(futures: list[Any], runner: JobRunner, artifacts: TaskArtifacts) -> None:
    """Wait for the tasks and show their progress. Stop the runner if the flow run is cancelled in Prefect's UI.

    Unless a worker started the flow, nothing else acts on that cancellation.
    """
    run_id = FlowRunContext.get().flow_run.id
    last_poll = last_active = time.monotonic()
    while wait(futures, timeout=0.5).not_done:
        if not (artifacts.is_idle() and (runner.stop_reason or "").startswith(STOPPED_BY_SIGNAL)):
            last_active = time.monotonic()
        elif time.monotonic() > last_active + _SECONDS_FOR_IDLE_TASKS:
            _exit_at_once(runner, run_id)
        if time.monotonic() > last_poll + _SECONDS_BETWEEN_POLLS and not runner.stop_reason:
            # An API that is down for a while is no reason to stop training.
            with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
                state = client.read_flow_run(run_id).state
                if state.is_cancelling() or state.is_cancelled():
                    runner.stop("Cancelled in Prefect.")
                artifacts.refresh()
            last_poll = time.monotonic()


def _exit_at_once(runner: JobRunner, run_id: UUID) -> NoReturn:
    """End the process after a stop signal, while tasks are still waiting for a slot or a retry.

    Prefect cannot interrupt either wait, and would hold up a normal exit too. No job is running, so nothing is lost.
    """
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        client.set_flow_run_state(run_id, Cancelled(message=runner.stop_reason), force=True)
    runner.display.say(f"{runner.stop_reason} Run again to go on from where it stopped.")
    runner.display.console.show_cursor()
    os._exit(Interrupted.exit_status)
