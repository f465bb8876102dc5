"""A recipe as a Prefect deployment, which `burnish schedule` serves or a work pool runs."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import httpx
from prefect import flow
from prefect.exceptions import TerminationSignal
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Cancelled, Completed, Failed
from prefect.types.entrypoint import EntrypointType

from burnish.errors import BurnishError, Interrupted, UserError
from burnish.flows.data_watch import DataWatch
from burnish.flows.events import announce_new_data, new_data_trigger
from burnish.flows.in_flow import run_in_flow
from burnish.flows.pipeline import Evicted
from burnish.flows.server import HEALTH, USUAL_PORT, configured_api, whole_server
from burnish.recipe.workspace import Workspace
from burnish.runner.notifications import Hooks
from burnish.runner.pipeline.run import RunRequest
from burnish.runner.processes.lifecycle import stop_requests
from burnish.runner.processes.reaper import reaping
from burnish.system.secrets import redact
from burnish.system.servers import Server, choose_port
from burnish.system.storage import try_lock

__all__ = ["scheduled_run"]

_POLL_SECONDS = 5


# Users' deployments store this function's import path and its parameters' names.
@flow(name="burnish", persist_result=False)
def scheduled_run(
    recipe: str,
    workspace: str = ".",
    on_failure: list[str] | None = None,
    on_promotion: list[str] | None = None,
    on_refusal: list[str] | None = None,
    remote: bool = True,
    stage: str | None = None,
    force: bool = False,
    settings: dict[str, Any] | None = None,
    is_try: bool = False,
) -> Any:
    """Run a recipe as `burnish run` does, but first wait for any other run in the workspace to end.

    Args:
        recipe: The recipe's file, from the workspace.
        workspace: The workspace's folder.
        on_failure: URLs to post to, or commands to run, if the run fails.
        on_promotion: The same, when a model becomes the champion.
        on_refusal: The same, when the gate refuses a model.
        remote: Pull from and push to DVC's default remote, if there is one.
        stage: Run only this stage, and the stale stages that it needs.
        force: Rerun the stage, or else every stage, even if it is up to date.
        settings: Values by dotted key, such as {"sft.batch_size": 16}. Unless this is a try, they are written into
            the recipe's file.
        is_try: Apply the settings to this run only. Nothing is promoted, and no hook is called.
    """
    hooks = Hooks(on_failure or (), on_promotion or (), on_refusal or ())
    request = RunRequest(stage or None, force, hooks=hooks, uses_remote=remote, command="burnish schedule")
    root = Path(workspace).resolve()
    try:
        run_in_flow(Workspace(root), root / recipe, request, settings, is_try)
    except Evicted as error:
        # Returning a state would overwrite the one with which Prefect has queued the run again.
        raise TerminationSignal(signal.SIGTERM) from error
    except BurnishError as error:
        message = redact(str(error))
        return Cancelled(message=message) if isinstance(error, Interrupted) else Failed(message=message)
    return Completed()


def cron_schedule(cron: str, timezone: str) -> Any:
    """Return Prefect's schedule for --cron and --timezone, or raise a `UserError` if either is wrong."""
    try:
        ZoneInfo(timezone)
        return Cron(cron, timezone=timezone)
    except ZoneInfoNotFoundError as error:
        raise UserError(f"--timezone {timezone} is unknown. Name one such as Europe/Paris.") from error
    except ValueError as error:
        raise UserError(
            f"--cron {cron!r} is not a cron expression: {error}. For example, '0 2 * * *' is every night at 02:00."
        ) from error


def serve_recipe(
    workspace: Workspace,
    file: Path,
    when: Any,
    hooks: Hooks,
    remote: bool,
    port: int | None,
    say: Callable[[str], None],
    on_new_data: bool = False,
) -> None:
    """Serve a recipe's deployment until a stop signal. It runs on the schedule `when`, which may be None.

    Prefect's temporary server schedules nothing. So unless the user has configured a server, this starts a full one.
    """
    parameters = {"recipe": workspace.relative(file), "workspace": str(workspace.root), "remote": remote}
    parameters |= {f"on_{event}": list(targets) for event, targets in asdict(hooks).items()}
    watch = DataWatch(workspace, file, say) if on_new_data else None
    if watch and not watch.paths:
        raise UserError(f"--on-new-data has nothing to watch, since {file.stem} makes its data from no file of yours.")
    occasions = [f"at '{when.cron}' ({when.timezone})"] if when else []
    if watch:
        occasions.append(f"when {', '.join(watch.paths)} changes")
    with ExitStack() as stack:
        has_lock = stack.enter_context(try_lock(workspace.state / "locks" / f"schedule-{file.stem}"))
        if not has_lock:
            raise BurnishError(
                f"{file.stem} is being scheduled already, by another `burnish schedule`. Stop that first."
            )
        stack.enter_context(reaping())
        stops = stop_requests()
        server = None
        api = configured_api()
        if api is None:
            server = stack.enter_context(whole_server(workspace.stores, choose_port(port, USUAL_PORT)))
            server.wait_until_up(HEALTH, lambda: stops)
            api = f"{server.url}/api"
            os.environ["PREFECT_API_URL"] = api  # for the runs' processes
        stack.enter_context(temporary_settings({PREFECT_API_URL: api}))
        if stops:
            return
        # One run at a time. Those that fall due meanwhile start afterwards, and find nothing to do.
        runner = Runner(limit=1, query_seconds=_POLL_SECONDS, prefetch_seconds=0)
        name = f"{workspace.root.name}-{file.stem}"
        ui_url = api.removesuffix("/api")
        try:
            runner.add_flow(
                scheduled_run,
                name,
                schedule=when,
                triggers=[new_data_trigger(file.stem)],
                parameters=parameters,
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
            how = " and ".join(occasions) or "when you start it in Prefect"
            say(f"{file.stem} runs {how}, until stopped. Prefect: {ui_url}")
            asyncio.run(_serve(runner, server, stops, watch))
        except (RuntimeError, httpx.HTTPError) as error:
            raise BurnishError(f"Prefect at {api} cannot be used: {error}") from error


async def _serve(runner: Runner, server: Server | None, stops: list[str], watch: DataWatch | None) -> None:
    """Run Prefect's runner until a stop signal, and fail if our server dies.

    Without its server the runner would wait for ever and run nothing. After a failure, a supervisor can restart it.
    """
    serving = asyncio.create_task(runner.start())
    last_look = time.monotonic()
    try:
        while not (serving.done() or stops):
            await asyncio.sleep(0.2)
            if watch and time.monotonic() > last_look + _POLL_SECONDS:
                if paths := watch.changed():
                    announce_new_data(watch.file.stem, paths)
                last_look = time.monotonic()
            if server:
                server.check_alive()
    finally:
        with suppress(RuntimeError):
            await runner.astop()
    await serving
