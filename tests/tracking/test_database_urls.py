"""MLflow's URI as a database's URL, as far as that needs no database. tests/cluster has the rest."""

import sys

import pytest

from burnish.errors import UserError
from burnish.system.secrets import redact
from burnish.tracking.store import open_client


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("postgresql://me:wal/rus@db/mlflow", "postgresql://me:***@db/mlflow"),
        ("postgresql+psycopg2://me:wal@rus@db/mlflow", "postgresql+psycopg2://me:***@db/mlflow"),
        ("postgresql://db/mlflow?password=walrus&user=me", "postgresql://db/mlflow?password=***&user=me"),
        ("postgresql://db:5432/mlflow?password=wal@rus", "postgresql://db:5432/mlflow?password=***"),
        ("postgresql://me@db:5432/mlflow", "postgresql://me@db:5432/mlflow"),
    ],
)
def test_a_databases_password_is_masked_however_it_is_written(monkeypatch, uri, shown):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert redact(f"MLflow: {uri}") == f"MLflow: {shown}"


@pytest.mark.parametrize("password", ["wal@127.0.0.1:1/rus", "wal@127.0.0.1:rus/"])
def test_a_bare_at_sign_in_a_password_is_refused(monkeypatch, tmp_path, password):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"postgresql://me:{password}@127.0.0.1:1/mlflow")
    with pytest.raises(UserError, match="Write an @ in a password as %40"):
        open_client(tmp_path)


def test_a_missing_driver_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "psycopg2", None)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql+psycopg2://me@127.0.0.1:1/mlflow")
    with pytest.raises(UserError, match=r"needs psycopg2\. Install burnish's `postgres` extra"):
        open_client(tmp_path)
