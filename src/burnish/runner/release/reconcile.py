"""Check the champion's record against MLflow's registry and the workspace, before a model is judged or released.

The record is the source of truth. If MLflow is only behind it, MLflow is brought up to date. Any other disagreement
stops the command, because a wrong guess could make a rejected model the champion.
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
    """Make sure that the record of `name` is current, that the champion's weights are here, and that MLflow agrees.

    `for_gate` says that a gate is about to judge a candidate. `is_named` says whether that gate sets `name` itself,
    instead of taking the recipe's name.
    """
    root = registry.root
    record = read_or_adopt(registry, name)
    if record is None:
        if for_gate:
            _require_first_release(registry, name, is_named)
            # Write an empty record, so that a clone can tell "no champion yet" from "the record is lost".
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
        # If the recipe that started the record was renamed or deleted, this recipe takes it over.
        if record.recipe != registry.recipe and record.recipe not in _recipe_names(registry.workspace):
            record.recipe = registry.recipe
    registry.publish(name)


def refresh_receipts(registry: ProjectRegistry, name: str) -> None:
    """Check out the champion's weights and point the receipts at them, for a command that runs no gate.

    After `git pull` the weights may not be here yet. Also, a receipt from an earlier release of burnish points into a
    stage's folder, which the command may be about to overwrite.
    """
    try:
        record = read_or_adopt(registry, name)
        if record and record.champion is not None:
            registry.check_out(record, record.champion, WEIGHTS)
            point_receipts(registry.root)
    except BurnishError as error:  # nothing is judged or released, so the command can go on
        registry.note(f"The `path` in the receipt of {name} may not lead to the champion. {error}")


def read_or_adopt(registry: ProjectRegistry, name: str) -> ChampionRecord | None:
    """Return the record of `name`, or None if neither the workspace nor MLflow has that model.

    If only MLflow has it, as in a workspace from an earlier release of burnish, the record is made from MLflow.
    """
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
    """Rewrite the record to match MLflow's registry, and copy the versions that it lacked into DVC's cache."""
    mlflow = registry.mlflow
    champion, revision = mlflow.standing(name)
    with registry.editing(name) as record:
        recorded = record.by_number()
        record.versions = []
        for copy in sorted(mlflow.versions(name), key=lambda copy: copy.number):
            tags = {key: value for key, value in sorted(copy.tags.items()) if key != versions.PENDING}
            old = recorded.get(copy.number)
            if old and old.tags.get(versions.DIGEST) == copy.digest:  # the same model, so its files are known
                record.versions.append(old.model_copy(update={"tags": tags}))
                continue
            version = RecordedVersion(number=copy.number, tags=tags)
            record.versions.append(version)
            if not mlflow.lacks_files(copy):
                _copy_version(registry, record, version, copy)
            elif copy.number == champion:
                raise BurnishError(
                    f"The champion, version {champion} of {name}, has no files at {copy.source}. Put them back, or "
                    "to start again without any champion, give the `promote` stage another `name`."
                )
        record.champion = champion
        # Earlier releases kept no revision in MLflow. A champion implies at least one promotion.
        record.revision = revision or (0 if champion is None else 1)


def overrule_registry(registry: ProjectRegistry, name: str) -> None:
    """Rewrite MLflow's registry to match the record. A registered model that conflicts is renamed, not deleted."""
    with registry.editing(name) as record:
        if record.champion is not None:
            registry.check_out(record, record.champion, WEIGHTS)
    mlflow = registry.mlflow
    recorded = registry.versions(name)
    conflicts = bool(registry.difference(record))
    if not conflicts:
        # MLflow never reuses a number. If the champion's version was deleted, only a new model can have it again.
        copies = mlflow.fill_in(name, recorded, record.recipe)
        conflicts = record.champion is not None and record.champion not in copies
    if conflicts:
        new_name = mlflow.set_aside(name)
        registry.note(f"What MLflow had under {name} is now under {new_name}.")
    registry.publish(name)


def _copy_version(registry: ProjectRegistry, record: ChampionRecord, version: RecordedVersion, copy: Version) -> None:
    """Store the files of MLflow's `copy` as those of `version`, and fill in its scores from them."""
    for part in (WEIGHTS, ATTACHMENTS):
        registry.store_from_mlflow(record, version, part, copy)
    attachments = registry.root / record.folder(version.number, ATTACHMENTS)
    scores_file = attachments / versions.EXAM_FILE.format(copy.tags.get(versions.EXAM))
    if scores_file.exists():
        version.scores = Measurement.from_data(read_json(scores_file)).summaries()
    if copy.digest is None:  # it was registered by hand
        version.tags[versions.CONTENT] = version.files[WEIGHTS]


def _require_first_release(registry: ProjectRegistry, name: str, is_named: bool) -> None:
    """Raise if there are signs of an earlier champion, although neither the record nor MLflow has `name`.

    Otherwise the gate would release its candidate without comparing it with that champion.
    """
    unrecorded = list(_unrecorded_champions(registry.root))
    recorded = [(record.name, record.recipe) for record in read_records(registry.root) if record.champion]
    existing_recipes = _recipe_names(registry.workspace)
    if not is_named:
        # The model takes the recipe's name, so renaming a recipe would leave its champion behind.
        for model_name, recipe in (*recorded, *unrecorded):
            if model_name in (None, recipe) and recipe not in existing_recipes:
                raise UserError(
                    f"{recipe} has a champion, and its recipe is gone. If {name} is that recipe renamed, give its "
                    f"`promote` stage `name: {recipe}`. To start without a champion, give it `name: {name}`."
                )
    for model_name, recipe in unrecorded:
        if model_name == name or (model_name is None and recipe in (name, registry.recipe)):
            raise BurnishError(
                f"The gate of {recipe} has run before, but {record_path(name)} is missing, and MLflow at "
                f"{registry.mlflow.address} has no {name}. Run `burnish reconcile` in the workspace that has the "
                "champion, commit champions/ there, and pull it here. To start again without a champion, run "
                "`burnish reconcile --keep record` here."
            )


def _unrecorded_champions(root: Path) -> Iterator[tuple[str | None, str]]:
    """Yield the model's name and the recipe of each champion that may exist without a record.

    A clone without outputs knows of a gate only from dvc.lock, which does not hold the name. The name is then None.
    """
    records = read_records(root)
    # A receipt's path is out/RECIPE/JOB/receipt.json.
    for file, receipt in receipts(root):
        if receipt["version"] is not None and all(record.name != receipt["name"] for record in records):
            yield receipt["name"], file.parts[-3]
    for file in _locked_receipts(root):
        recipe = file.parts[-3]
        if file.exists() or any(recipe in (record.name, record.recipe) for record in records):
            continue
        # A gate's metrics have a "version" only if there was a champion.
        metrics = file.with_name("metrics.json")
        if not metrics.exists() or "version" in read_json(metrics):
            yield None, recipe


def _locked_receipts(root: Path) -> Iterator[Path]:
    """Yield the path of each receipt that a dvc.lock records, whether or not the file is here."""
    for lock in lock_files(root):
        for entry in read_lock(lock).values():
            yield from (root / out["path"] for out in entry["outs"] if Path(out["path"]).match(f"out/*/*/{RECEIPT}"))


def _recipe_names(workspace: Workspace) -> set[str]:
    files = *known_recipes(workspace), *workspace.root.glob("params/**/*.y*ml")
    return {file.stem for file in files if file.exists()}
