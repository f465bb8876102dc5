"""MLflow's own server, on the workspace's store."""

import os
import sys
from contextlib import AbstractContextManager
from pathlib import Path

from burnish.system.servers import HOST, Server, started
from burnish.tracking.store import open_client, tracking_uri

HEALTH = "/health"
USUAL_PORT = 5000


def mlflow_server(stores: Path, port: int) -> AbstractContextManager[Server]:
    # It makes the database safely, which a run may be doing just now.
    open_client(stores)
    store = ["--artifacts-destination", str(stores / "mlflow" / "served")]
    # With its default workers and job runners it takes six times the memory.
    command = [
        sys.executable,
        "-P",
        "-m",
        "mlflow",
        "server",
        *store,
        "--host",
        HOST,
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **os.environ}
    # Not as an argument, where every user of the machine could read a database's password.
    environment["MLFLOW_BACKEND_STORE_URI"] = tracking_uri(stores)
    return started("MLflow", port, command, environment, stores / "logs" / f"mlflow-{port}.log")
