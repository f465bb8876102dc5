"""A recipe as a deployment: served on a schedule by `burnish schedule`, or run by a work pool."""

import asyncio
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, chdir, suppress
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
from burnish.flows import pipeline
from burnish.flows.server import HEALTH, USUAL_PORT, configured_api, whole_server
from burnish.recipe.workspace import Workspace
from burnish.runner.display import Display
from burnish.runner.notifications import Hooks
from burnish.runner.pipeline.run import RunRequest, run_recipe
from burnish.runner.processes.lifecycle import stop_requests
from burnish.runner.processes.reaper import reaping
from burnish.system.environment import turn_off_usage_reports
from burnish.system.secrets import redact
from burnish.system.servers import Server, choose_port
from burnish.system.storage import try_lock

_POLL_SECONDS = 5


@flow(name="burnish", persist_result=False)
def scheduled_run(
    recipe: str,
    workspace: str = ".",
    on_failure: list[str] | None = None,
    on_promotion: list[str] | None = None,
    on_refusal: list[str] | None = None,
    remote: bool = True,
) -> Any:
    """`burnish run`, which here waits for any other run in the workspace."""
    turn_off_usage_reports()
    hooks, display = Hooks(on_failure or (), on_promotion or (), on_refusal or ()), Display()
    root = Path(workspace).resolve()
    try:
        with chdir(root):
            request = RunRequest(hooks=hooks, uses_remote=remote, waits=True, command="burnish schedule")
            run_recipe(Workspace(root), root / recipe, request, display, pipeline.schedule)
    except BurnishError as error:
        display.say(str(error))
        if str(error).startswith(pipeline.EVICTED):
            # A state of ours would overwrite the one with which Prefect has queued the run again.
            raise TerminationSignal(signal.SIGTERM) from error
        return (Cancelled if isinstance(error, Interrupted) else Failed)(message=redact(str(error)))
    return Completed()


def cron_schedule(cron: str, timezone: str) -> Any:
    try:
        ZoneInfo(timezone)
        return Cron(cron, timezone=timezone)
    except ZoneInfoNotFoundError as error:
        raise UserError(f"--timezone {timezone} is unknown. Name one such as Europe/Paris.") from error
    except ValueError as error:
        raise UserError(f"--cron {cron!r} is no schedule: {error}. '0 2 * * *' is every night at two.") from error


def serve_recipe(
    workspace: Workspace,
    file: Path,
    when: Any,
    hooks: Hooks,
    remote: bool,
    port: int | None,
    say: Callable[[str], None],
) -> None:
    """Until a signal. Prefect's temporary server schedules nothing, so without the user's it starts a whole one."""
    parameters = {"recipe": workspace.relative(file), "workspace": str(workspace.root), "remote": remote}
    parameters |= {f"on_{event}": list(targets) for event, targets in asdict(hooks).items()}
    with ExitStack() as stack:
        if not stack.enter_context(try_lock(workspace.state / "locks" / f"schedule-{file.stem}")):
            raise BurnishError(f"{file.stem} is being scheduled already, by another `burnish schedule`.")
        stack.enter_context(reaping())
        server, stops = None, stop_requests()
        if (api := configured_api()) is None:
            server = stack.enter_context(whole_server(workspace.stores, choose_port(port, USUAL_PORT)))
            server.wait_until_up(HEALTH, lambda: stops)
            api = os.environ["PREFECT_API_URL"] = f"{server.url}/api"
        stack.enter_context(temporary_settings({PREFECT_API_URL: api}))
        if stops:
            return
        # One at a time. Runs that fall due meanwhile follow, and find nothing to do.
        runner = Runner(limit=1, query_seconds=_POLL_SECONDS, prefetch_seconds=0)
        name, page = f"{workspace.root.name}-{file.stem}", api.removesuffix("/api")
        try:
            runner.add_flow(
                scheduled_run, name, schedule=when, parameters=parameters, entrypoint_type=EntrypointType.MODULE_PATH
            )
            say(f"{file.stem} runs at '{when.cron}' ({when.timezone}), until stopped. Prefect: {page}")
            asyncio.run(_serve(runner, server, stops))
        except (RuntimeError, httpx.HTTPError) as error:
            raise BurnishError(f"Prefect at {api} cannot be used: {error}") from error


async def _serve(runner: Runner, server: Server | None, stops: list[str]) -> None:
    """Without its server it would wait for ever and run nothing, so it fails, and a supervisor can start it again."""
    serving = asyncio.create_task(runner.start())
    try:
        while not (serving.done() or stops):
            await asyncio.sleep(0.2)
            if server:
                server.check_alive()
    finally:
        with suppress(RuntimeError):
            await runner.astop()
    await serving
