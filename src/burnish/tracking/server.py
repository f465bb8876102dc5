"""Start MLflow's own server, with its web UI, on the workspace's store."""

import os
import sys
from contextlib import AbstractContextManager
from pathlib import Path

from burnish.system.servers import HOST, Server, started
from burnish.tracking.store import open_client, tracking_uri

HEALTH = "/health"
USUAL_PORT = 5000


def mlflow_server(stores: Path, port: int) -> AbstractContextManager[Server]:
    """Return a context manager that runs MLflow's server on `port` of the loopback interface."""
    # Create the database under our lock. The server would take none, and a run may be creating it right now.
    open_client(stores)
    command = [sys.executable, "-P", "-m", "mlflow", "server"]
    command += ["--artifacts-destination", str(stores / "mlflow" / "served"), "--host", HOST, "--port", str(port)]
    # With its default workers and job runners, the server takes six times the memory.
    command += ["--workers", "1"]
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **os.environ}
    # The URI may hold a password, and every user of the machine can read a command's arguments.
    environment["MLFLOW_BACKEND_STORE_URI"] = tracking_uri(stores)
    return started("MLflow", port, command, environment, stores / "logs" / f"mlflow-{port}.log")
