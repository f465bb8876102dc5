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
from burnish.tracking.journal import Outbox
from burnish.tracking.shipping import ship_leftovers
from burnish.tracking.store import is_served, tracking_uri


def show(stores: Path, mlflow_port: int | None, prefect_port: int | None, say: Callable[[str], None]) -> None:
    """Start both servers, print their addresses, and keep them running until a stop signal.

    If the user has configured a server of their own, its address is printed and none is started for it.
    """
    mlflow_port = choose_port(mlflow_port, mlflow.USUAL_PORT)
    prefect_port = choose_port(prefect_port, prefect.USUAL_PORT)
    users_api = prefect.configured_api()
    addresses = {"MLflow": tracking_uri(stores), "Prefect": users_api and users_api.removesuffix("/api")}
    stops = stop_requests()
    ship_leftovers(Outbox(stores), say)
    with reaping(), ExitStack() as stack:
        servers = []  # each with the route that answers once it is up
        if not users_api:
            servers.append((stack.enter_context(prefect.whole_server(stores, prefect_port)), prefect.HEALTH))
        if not is_served(stores):
            servers.append((stack.enter_context(mlflow.mlflow_server(stores, mlflow_port)), mlflow.HEALTH))
        for server, health_route in servers:
            server.wait_until_up(health_route, lambda: stops)
            addresses[server.name] = server.url
        if not stops:
            lines = [f"{name}: {url}" for name, url in addresses.items()]
            if servers:
                lines.append("Press Ctrl-C to stop.")
            say("\n".join(lines))
        while servers and not stops:
            time.sleep(0.2)
            for server, _ in servers:
                server.check_alive()
