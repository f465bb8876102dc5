"""Build links into MLflow's web UI, without importing MLflow or contacting it."""

import os
from pathlib import Path
from urllib.parse import urlsplit

from burnish.system.servers import HOST
from burnish.system.storage import digest, write_text
from burnish.tracking.server import USUAL_PORT
from burnish.tracking.store import is_served, tracking_uri

RUNS_VIEW = "burnish"  # the key of the saved view of an experiment's runs


def ui_port(stores: Path) -> int:
    """Return the port on which `burnish ui` last served the workspace's MLflow. It tries that port first next time."""
    file = _port_file(stores)
    return int(file.read_text()) if file.exists() else USUAL_PORT


def remember_port(stores: Path, port: int) -> None:
    """Note the port of MLflow's UI, for later links."""
    write_text(_port_file(stores), str(port))


def remember_experiment(stores: Path, name: str, experiment_id: str) -> None:
    """Note an experiment's id, for later links."""
    write_text(_id_file(stores, name), experiment_id)


def ui_address(stores: Path) -> str:
    """Return the address of the tracking server, without any password, or else the one that `burnish ui` serves."""
    if not is_served(stores):
        return f"http://{HOST}:{ui_port(stores)}"
    address = urlsplit(tracking_uri(stores))
    return address._replace(netloc=address.netloc.rpartition("@")[2]).geturl().rstrip("/")


def run_link(stores: Path, run_id: str) -> str:
    """Return the link to a run's page."""
    return f"{ui_address(stores)}/#/runs/{run_id}"


def runs_link(stores: Path, experiment: str) -> str:
    """Return the link to an experiment's table of runs. Until a run has been logged there, it is the UI's address."""
    file = _id_file(stores, experiment)
    if not (file.exists() and ui_address(stores).startswith("http")):
        return ui_address(stores)
    query = f"viewStateShareKey={RUNS_VIEW}&workflowType=machine_learning"
    return f"{ui_address(stores)}/#/experiments/{file.read_text()}/runs?{query}"


def _port_file(stores: Path) -> Path:
    return stores / "mlflow" / "port"


def _id_file(stores: Path, experiment: str) -> Path:
    return stores / "mlflow" / "experiments" / digest(os.environ.get("MLFLOW_TRACKING_URI", ""), experiment)[:16]
