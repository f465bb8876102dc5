"""The MLflow store: the one that MLFLOW_TRACKING_URI names, or else the workspace's own."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

if TYPE_CHECKING:
    from mlflow import MlflowClient

_SQLITE = "sqlite:///"


def tracking_uri(stores: Path) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{stores / 'mlflow' / 'mlflow.db'}"


def is_served(stores: Path) -> bool:
    return tracking_uri(stores).startswith(("http", "databricks"))


def open_client(stores: Path) -> "MlflowClient":
    # MLflow's own retries last for minutes. Ours keep nobody waiting.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    from mlflow import MlflowClient

    uri = tracking_uri(stores)
    if uri.startswith(_SQLITE) and "?" not in uri:
        _create_database(Path(uri.removeprefix(_SQLITE)).absolute(), stores)
    return MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)


def experiment_id(client: "MlflowClient", name: str, stores: Path) -> str:
    stores.mkdir(parents=True, exist_ok=True)
    with FileLock(stores / "mlflow.lock"):
        if experiment := client.get_experiment_by_name(name):
            # MLflow keeps a deleted experiment's name, and takes no runs under it.
            if experiment.lifecycle_stage == "deleted":
                client.restore_experiment(experiment.experiment_id)
            return experiment.experiment_id
        # A server has its own place for artifacts. A bare database would put them under the working folder.
        return client.create_experiment(name, None if is_served(stores) else (stores / "mlflow" / "artifacts").as_uri())


def _create_database(file: Path, stores: Path) -> None:
    """Two processes that create it at once crash, and one that is killed leaves it half made."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        if not file.exists():
            draft = file.with_name(f".{file.name}.draft")
            draft.unlink(missing_ok=True)
            SqlAlchemyStore(f"{_SQLITE}{draft}", (stores / "mlflow" / "artifacts").as_uri()).engine.dispose()
            draft.rename(file)
