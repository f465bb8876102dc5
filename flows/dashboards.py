"""`burnish ui`: MLflow's and Prefect's own servers, on the workspace's stores."""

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
    """Until a signal. A server that the user has set is only named."""
    ports = choose_port(mlflow_port, mlflow.USUAL_PORT), choose_port(prefect_port, prefect.USUAL_PORT)
    addresses = {
        "MLflow": tracking_uri(stores),
        "Prefect": (api := prefect.configured_api()) and api.removesuffix("/api"),
    }
    stops, servers = stop_requests(), {}
    ship_leftovers(Outbox(stores), say)
    with reaping(), ExitStack() as stack:
        if not api:
            servers[stack.enter_context(prefect.whole_server(stores, ports[1]))] = prefect.HEALTH
        if not is_served(stores):
            servers[stack.enter_context(mlflow.mlflow_server(stores, ports[0]))] = mlflow.HEALTH
        for server, route in servers.items():
            server.wait_until_up(route, lambda: stops)
            addresses[server.name] = server.url
        if not stops:
            say("\n".join([*(f"{name}: {url}" for name, url in addresses.items()), *["Ctrl-C stops."] * bool(servers)]))
        while servers and not stops:
            time.sleep(0.2)
            for server in servers:
                server.check_alive()
