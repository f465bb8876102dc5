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
    """Replace the old path of the folder `artifacts` by its present one, throughout MLflow's database at `uri`.

    `is_own` says that the database is inside the workspace, and so has moved with it. Any other database may serve
    several workspaces. There a path is changed only if its folder is gone and its runs are in `artifacts`.
    """
    from sqlalchemy import NullPool, create_engine, inspect, text

    here = artifacts.as_uri()
    with create_engine(uri, poolclass=NullPool).begin() as database:
        if not inspect(database).has_table("experiments"):  # an empty file, which MLflow has yet to fill
            return
        places = database.scalars(text("SELECT DISTINCT artifact_location FROM experiments")).all()
        for old in places:
            if old == here or not (old.startswith("file:") and old.endswith(_ARTIFACTS)):
                continue
            prefix = {"old": old, "size": len(old)}
            query = text("SELECT run_uuid FROM runs WHERE substr(artifact_uri, 1, :size) = :old")
            runs = database.scalars(query, prefix).all()
            old_folder = Path(url2pathname(urlsplit(old).path))
            if not is_own and (old_folder.exists() or not any((artifacts / run).exists() for run in runs)):
                continue
            for run in runs:
                _copy_missing(old_folder / run, artifacts / run)
            for table, column in _COLUMNS:
                update = f"UPDATE {table} SET {column} = :new || substr({column}, :size + 1)"
                database.execute(text(f"{update} WHERE substr({column}, 1, :size) = :old"), prefix | {"new": here})


def _copy_missing(source: Path, target: Path) -> None:
    """Copy the files that `target` lacks. Earlier releases kept writing to the old folder after a move."""
    for file in source.rglob("*"):
        copy = target / file.relative_to(source)
        if file.is_file() and not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            draft = copy.with_name(f".{copy.name}.arriving")
            shutil.copyfile(file, draft)
            draft.rename(copy)
