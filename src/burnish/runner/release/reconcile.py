"""Check the champion's record against MLflow's registry and the workspace, before anything is judged or shipped.

The record rules. A registry that is behind it is brought up to date. Anything else stops the command, since to
guess could make a refused model the champion.
"""

from collections.abc import Iterator
from pathlib import Path

from burnish.errors import BurnishError, UserError
from burnish.kinds.stage import RECEIPT
from burnish.metrics.measurement import Measurement
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.receipts import point_receipts, receipts
from burnish.runner.dvc.recipe_files import known_recipes
from burnish.runner.dvc.repo import git, lock_files, read_lock
from burnish.runner.release.registry import WHICH_TO_KEEP, ProjectRegistry
from burnish.system.storage import read_json
from burnish.tracking import versions
from burnish.tracking.champions import (
    ATTACHMENTS,
    WEIGHTS,
    ChampionRecord,
    RecordedVersion,
    read_record,
    read_records,
    record_path,
)
from burnish.tracking.versions import Version


def reconcile(registry: ProjectRegistry, name: str, for_gate: bool = False, is_named: bool = True) -> None:
    """Make sure that the record is current, that the champion's weights are here, and that MLflow agrees.

    `for_gate` says that a stage is about to judge a candidate, and `is_named` whether that stage sets `name`.
    """
    root = registry.root
    if (record := read_or_adopt(registry, name)) is None:
        if for_gate:
            _require_first_release(registry, name, is_named)
            # Even without a champion, so that a clone can tell "none yet" from "lost".
            with registry.editing(name):
                pass
        return
    if git(root, "check-ignore", record_path(name)):
        registry.note(f"git ignores {record_path(name)}, so a clone would have no champion. Edit .gitignore.")
    require_current(record, registry.workspace)
    if record.champion is not None:
        registry.check_out(record, record.champion, WEIGHTS)
    point_receipts(root)
    registry.require_agreement(record)
    with registry.editing(name) as record:
        if record.recipe != registry.recipe and record.recipe not in _recipe_names(registry.workspace):
            record.recipe = registry.recipe
    registry.publish(name)


def refresh_receipts(registry: ProjectRegistry, name: str) -> None:
    """Make the receipts lead to the champion's weights, for a command that may overwrite a model but runs no gate.

    After `git pull` the weights may not be here yet. A receipt from an earlier burnish names a stage's folder.
    """
    try:
        if (record := read_or_adopt(registry, name)) and record.champion is not None:
            registry.check_out(record, record.champion, WEIGHTS)
            point_receipts(registry.root)
    except BurnishError as error:  # nothing is judged or shipped, so the command can go on
        registry.note(f"The `path` in the receipt of {name} may not lead to the champion. {error}")


def read_or_adopt(registry: ProjectRegistry, name: str) -> ChampionRecord | None:
    """Return the record. If there is none, as in a workspace from an earlier burnish, make it from MLflow."""
    if read_record(registry.root, name) is None and registry.mlflow.versions(name):
        registry.note(f"Recording the versions of {name} from MLflow in {record_path(name)}. Commit it.")
        adopt_registry(registry, name)
    return read_record(registry.root, name)


def require_current(record: ChampionRecord, workspace: Workspace) -> None:
    """Raise if a receipt names a version that the record lacks, as when only dvc.lock was committed."""
    for file, receipt in receipts(workspace.root):
        if receipt["name"] == record.name and receipt["version"] not in (None, *record.by_number()):
            raise BurnishError(
                f"{workspace.relative(file)} has version {receipt['version']} as the champion, which "
                f"{record_path(record.name)} lacks. Commit the record in the workspace that promoted it, and pull it "
                f"here. Otherwise {WHICH_TO_KEEP}"
            )


def adopt_registry(registry: ProjectRegistry, name: str) -> None:
    """Make the record what MLflow's registry says, and copy the versions that it lacks into DVC."""
    mlflow = registry.mlflow
    champion, revision = mlflow.standing(name)
    with registry.editing(name) as record:
        known, record.versions = record.by_number(), []
        for copy in sorted(mlflow.versions(name), key=lambda one: one.number):
            tags = {key: value for key, value in sorted(copy.tags.items()) if key != versions.PENDING}
            if (old := known.get(copy.number)) and old.tags.get(versions.DIGEST) == copy.digest:
                record.versions.append(old.model_copy(update={"tags": tags}))
                continue
            record.versions.append(version := RecordedVersion(number=copy.number, tags=tags))
            if not mlflow.lacks_files(copy):
                _copy_version(registry, record, version, copy)
            elif copy.number == champion:
                raise BurnishError(
                    f"The champion, version {champion} of {name}, has no files at {copy.source}. Put them back, or "
                    "to start again without any champion, give the `promote` stage another `name`."
                )
        record.champion, record.revision = champion, revision or int(champion is not None)


def overrule_registry(registry: ProjectRegistry, name: str) -> None:
    """Make MLflow's registry what the record says. A registered model that does not fit is renamed, not deleted."""
    with registry.editing(name) as record:
        if record.champion is not None:
            registry.check_out(record, record.champion, WEIGHTS)
    mlflow, recorded = registry.mlflow, registry.versions(name)
    # MLflow may also have lost the champion's number, by a deletion.
    if registry.difference(record) or record.champion not in (None, *mlflow.fill_in(name, recorded, record.recipe)):
        registry.note(f"What MLflow had under {name} is now under {mlflow.set_aside(name)}.")
    registry.publish(name)


def _copy_version(registry: ProjectRegistry, record: ChampionRecord, version: RecordedVersion, copy: Version) -> None:
    for part in (WEIGHTS, ATTACHMENTS):
        registry.store_from_mlflow(record, version, part, copy)
    attachments = registry.root / record.folder(version.number, ATTACHMENTS)
    if (exam := attachments / versions.EXAM_FILE.format(copy.tags.get(versions.EXAM))).exists():
        version.scores = Measurement.from_data(read_json(exam)).figures()
    if copy.digest is None:  # it was registered by hand
        version.tags[versions.CONTENT] = version.files[WEIGHTS]


def _require_first_release(registry: ProjectRegistry, name: str, is_named: bool) -> None:
    """Raise if there are signs of a champion that neither the record nor MLflow has under this name."""
    unrecorded = list(_unrecorded_champions(registry.root))
    recorded = [(record.name, record.recipe) for record in read_records(registry.root) if record.champion]
    existing = _recipe_names(registry.workspace)
    for earlier, recipe in () if is_named else (*recorded, *unrecorded):
        if earlier in (None, recipe) and recipe not in existing:
            raise UserError(
                f"{recipe} has a champion, and its recipe is gone. If {name} is that recipe renamed, give its "
                f"`promote` stage `name: {recipe}`. To start without a champion, give it `name: {name}`."
            )
    for earlier, recipe in unrecorded:
        if earlier == name or (earlier is None and recipe in (name, registry.recipe)):
            raise BurnishError(
                f"The gate of {recipe} has run before, but {record_path(name)} is missing, and MLflow at "
                f"{registry.mlflow.address} has no {name}. Run `burnish reconcile` in the workspace that has the "
                "champion, commit champions/ there, and pull it here. To start again without a champion, run "
                "`burnish reconcile --keep record` here."
            )


def _unrecorded_champions(root: Path) -> Iterator[tuple[str | None, str]]:
    """Yield the name and the recipe of each champion that may exist without a record.

    A clone may know of a gate only from dvc.lock, which does not hold the name. It is None then.
    """
    records = read_records(root)
    for file, receipt in receipts(root):
        if receipt["version"] is not None and all(record.name != receipt["name"] for record in records):
            yield receipt["name"], file.parts[-3]
    outs = (out for lock in lock_files(root) for entry in read_lock(lock).values() for out in entry["outs"])
    for file in (root / out["path"] for out in outs if Path(out["path"]).match(f"out/*/*/{RECEIPT}")):
        recipe, metrics = file.parts[-3], file.with_name("metrics.json")
        is_known = file.exists() or any(recipe in (record.name, record.recipe) for record in records)
        if not is_known and (not metrics.exists() or "version" in read_json(metrics)):
            yield None, recipe


def _recipe_names(workspace: Workspace) -> set[str]:
    files = *known_recipes(workspace), *workspace.root.glob("params/**/*.y*ml")
    return {file.stem for file in files if file.exists()}
