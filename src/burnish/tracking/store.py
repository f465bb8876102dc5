"""Open the MLflow store: the one that MLFLOW_TRACKING_URI names, or else the workspace's own SQLite database."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from burnish.errors import BurnishError, UserError
from burnish.tracking.relocation import relocate_artifacts

if TYPE_CHECKING:
    from mlflow import MlflowClient

_SQLITE = "sqlite:///"
_POSTGRESQL = "postgresql"
_CONNECT_SECONDS = "20"
# Databricks' workspace registry and the open-source Unity Catalog have no aliases. Databricks' Unity Catalog
# cannot search versions by tag, and its tracking server takes only absolute paths as experiments' names.
_UNSUPPORTED = {"databricks": "Databricks", "databricks-uc": "Databricks", "uc": "Unity Catalog"}
# How long to wait for a server's reply. It replies to an upload only after it has stored the whole file.
CALL_SECONDS = 20
TRANSFER_SECONDS = 3600
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"


class MlflowUnavailable(BurnishError):
    """The error for an MLflow that is down, or that has refused a call."""


def tracking_uri(stores: Path) -> str:
    """Return MLFLOW_TRACKING_URI, or else the URI of the SQLite database under `stores`."""
    return _with_driver(os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{stores / 'mlflow' / 'mlflow.db'}")


def has_store(stores: Path) -> bool:
    """Return whether there is a store to read, without making one."""
    file = _sqlite_file(os.environ.get("MLFLOW_REGISTRY_URI") or tracking_uri(stores))
    return file is None or file.exists()


def is_served(stores: Path) -> bool:
    """Return whether the store is behind a tracking server, and not a database that we open ourselves."""
    return tracking_uri(stores).startswith(("http", "databricks"))


def require_supported_registry() -> None:
    """Refuse a store in which `promote` could not keep a champion, without contacting it."""
    for variable in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        scheme = os.environ.get(variable, "").partition(":")[0].lower()
        if scheme in _UNSUPPORTED:
            raise UserError(
                f"{variable} names {_UNSUPPORTED[scheme]}, where burnish cannot keep a champion, so `promote` would "
                "fail. Set it to an MLflow server or database, or unset it. `burnish export` writes a model as a "
                "folder that you can register there yourself."
            )


@contextmanager
def request_timeout(seconds: int) -> Iterator[None]:
    """Set the timeout of MLflow's HTTP requests within the block, unless the user has set one.

    MLflow has one variable for calls and transfers alike, and reads it at each request.
    """
    if _TIMEOUT in os.environ:
        yield
        return
    os.environ[_TIMEOUT] = str(seconds)
    try:
        yield
    finally:
        del os.environ[_TIMEOUT]


def open_client(stores: Path) -> "MlflowClient":
    """Return an MLflow client. A missing database is created, and that of a moved workspace is repaired."""
    # MLflow's own retries would block for minutes. The shipper retries in the background instead.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    from mlflow import MlflowClient

    uri = tracking_uri(stores)
    artifacts = stores / "mlflow" / "artifacts"
    if file := _sqlite_file(uri):
        if not file.exists():
            _create_database(file, stores)
        elif os.access(file, os.W_OK):
            relocate_artifacts(uri, artifacts, is_own=file.is_relative_to(stores.parent))
    registry = _with_driver(os.environ.get("MLFLOW_REGISTRY_URI") or uri)
    databases = {address for address in (uri, registry) if address.startswith(_POSTGRESQL)}
    if not databases:
        return MlflowClient(uri, registry)
    for database in databases:
        _try_postgresql(database)
    # The first client creates the tables, and two clients that do so at the same time crash.
    stores.mkdir(parents=True, exist_ok=True)
    with FileLock(stores / "mlflow.lock"):
        client = MlflowClient(uri, registry)
        if uri in databases:
            relocate_artifacts(uri, artifacts, is_own=False)
    return client


def experiment_id(client: "MlflowClient", name: str, stores: Path) -> str:
    """Return the id of the experiment `name`, after creating or restoring it if necessary."""
    stores.mkdir(parents=True, exist_ok=True)
    with FileLock(stores / "mlflow.lock"):
        if experiment := client.get_experiment_by_name(name):
            # A deleted experiment keeps its name, but accepts no runs.
            if experiment.lifecycle_stage == "deleted":
                client.restore_experiment(experiment.experiment_id)
            return experiment.experiment_id
        # A server has its own place for artifacts. A bare database would put them under the working folder.
        return client.create_experiment(name, None if is_served(stores) else (stores / "mlflow" / "artifacts").as_uri())


def _sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE)).absolute() if uri.startswith(_SQLITE) and "?" not in uri else None


def _with_driver(uri: str) -> str:
    """Make a bare `postgresql://` use psycopg 2, which the `postgres` extra installs, unless psycopg 3 is there.

    From version 2.1 on, SQLAlchemy's default driver is psycopg 3.
    """
    if uri.startswith(f"{_POSTGRESQL}://") and not find_spec("psycopg"):
        return uri.replace(_POSTGRESQL, f"{_POSTGRESQL}+psycopg2", 1)
    return uri


def _try_postgresql(uri: str) -> None:
    """Connect once, and raise a clear error if that fails.

    MLflow would retry for 100 seconds while a job waits, and then end in a traceback.
    """
    from sqlalchemy import NullPool, create_engine, make_url
    from sqlalchemy.exc import ArgumentError, DBAPIError

    os.environ.setdefault("PGCONNECT_TIMEOUT", _CONNECT_SECONDS)
    try:
        url = make_url(uri)
        # After a bare @ in a password, the rest of it would be looked up as a host, and shown in the driver's error.
        if "@" in f"{url.host}{url.database}":
            raise ValueError
        engine = create_engine(url, poolclass=NullPool)
    except (ArgumentError, ValueError):
        raise UserError(
            "MLflow's URI is not postgresql://USER:PASSWORD@HOST:PORT/DATABASE. Write an @ in a password as %40."
        ) from None
    except ImportError as error:
        raise UserError(
            f"MLflow on PostgreSQL needs {error.name}. Install burnish's `postgres` extra, and use postgresql://."
        ) from error
    try:
        engine.connect().close()
    except DBAPIError as error:
        raise MlflowUnavailable(f"MLflow's database cannot be used: {' '.join(str(error.orig).split())}") from error


def _create_database(file: Path, stores: Path) -> None:
    """Create MLflow's SQLite database, under a lock and under a temporary name.

    Two processes that create it at the same time crash, and one that is killed would leave it half made.
    """
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        if not file.exists():
            draft = file.with_name(f".{file.name}.draft")
            draft.unlink(missing_ok=True)
            SqlAlchemyStore(f"{_SQLITE}{draft}", (stores / "mlflow" / "artifacts").as_uri()).engine.dispose()
            draft.rename(file)
