"""`burnish ui`: start MLflow's and Prefect's own servers on the workspace's stores."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from burnish.flows import server as prefect
from burnish.runner.processes.lifecycle import stop_requests
from burnish.runner.processes.reaper import reaping
from burnish.system.servers import choose_port
from burnish.tracking import server as mlflow
from burnish.tracking.history import History
from burnish.tracking.journal import Outbox
from burnish.tracking.links import remember_port, runs_link, ui_address, ui_port
from burnish.tracking.runs_view import save_runs_view
from burnish.tracking.shipping import ship_leftovers
from burnish.tracking.store import is_served, open_client


def show(
    stores: Path,
    mlflow_port: int | None,
    prefect_port: int | None,
    say: Callable[[str], None],
    recipe: str | None = None,
) -> None:
    """Start both servers, print their addresses, and keep them running until a stop signal.

    If the user has configured a server of their own, its address is printed and none is started for it. MLflow's
    link opens the runs of `recipe`, or else of the recipe that ran last.
    """
    mlflow_port = choose_port(mlflow_port, ui_port(stores))
    prefect_port = choose_port(prefect_port, prefect.USUAL_PORT)
    users_api = prefect.configured_api()
    addresses = {"MLflow": "", "Prefect": users_api and users_api.removesuffix("/api")}
    stops = stop_requests()
    ship_leftovers(Outbox(stores), say)
    with reaping(), ExitStack() as stack:
        servers = []  # each with the route that answers once it is up
        if not users_api:
            servers.append((stack.enter_context(prefect.whole_server(stores, prefect_port)), prefect.HEALTH))
        if not is_served(stores):
            servers.append((stack.enter_context(mlflow.mlflow_server(stores, mlflow_port)), mlflow.HEALTH))
            remember_port(stores, mlflow_port)
        for server, health_route in servers:
            server.wait_until_up(health_route, lambda: stops)
            addresses[server.name] = server.url
        if not stops:
            addresses["MLflow"] = _mlflow_link(stores, recipe)
            lines = [f"{name}: {url}" for name, url in addresses.items()]
            if servers:
                lines.append("Press Ctrl-C to stop.")
            say("\n".join(lines))
        while servers and not stops:
            time.sleep(0.2)
            for server, _ in servers:
                server.check_alive()


def _mlflow_link(stores: Path, recipe: str | None) -> str:
    history = History(stores)
    if recipe is None and history.numbers():
        recipe = history.run(history.numbers()[-1]).record.recipe
    if recipe is None:
        return ui_address(stores)
    if not is_served(stores):  # runs of an earlier release have saved no view
        save_runs_view(open_client(stores), recipe, stores)
    return runs_link(stores, recipe)
