"""Repair MLflow's database after its workspace was moved or copied.

MLflow stores absolute paths, and has no API to change them.
"""

import shutil
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

_ARTIFACTS = "/mlflow/artifacts"
_COLUMNS = (
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
    ("experiments", "artifact_location"),
)


def relocate_artifacts(uri: str, artifacts: Path, is_own: bool) -> None:
    """Point the database at `artifacts`, wherever it names the place that this folder had before.

    A database that `is_own` has moved with the workspace. Any other may serve several workspaces, so there a path
    changes only if its folder is gone and its runs are here.
    """
    from sqlalchemy import NullPool, create_engine, inspect, text

    here = artifacts.as_uri()
    with create_engine(uri, poolclass=NullPool).begin() as database:
        if not inspect(database).has_table("experiments"):  # an empty file, which MLflow has yet to fill
            return
        places = database.scalars(text("SELECT DISTINCT artifact_location FROM experiments")).all()
        for old in (one for one in places if one != here and one.startswith("file:") and one.endswith(_ARTIFACTS)):
            prefix = {"old": old, "size": len(old)}
            query = text("SELECT run_uuid FROM runs WHERE substr(artifact_uri, 1, :size) = :old")
            runs, before = database.scalars(query, prefix).all(), Path(url2pathname(urlsplit(old).path))
            if not is_own and (before.exists() or not any((artifacts / run).exists() for run in runs)):
                continue
            for run in runs:
                _copy_missing(before / run, artifacts / run)
            for table, column in _COLUMNS:
                update = f"UPDATE {table} SET {column} = :new || substr({column}, :size + 1)"
                database.execute(text(f"{update} WHERE substr({column}, 1, :size) = :old"), prefix | {"new": here})


def _copy_missing(source: Path, target: Path) -> None:
    """Fetch what was written to the old place after the move, which an earlier burnish did not notice."""
    for file in (file for file in source.rglob("*") if file.is_file()):
        if not (copy := target / file.relative_to(source)).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, draft := copy.with_name(f".{copy.name}.arriving"))
            draft.rename(copy)
