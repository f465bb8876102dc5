"""MLflow's model registry, which holds a copy of each released model and of what is attached to it."""

import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.errors import BurnishError
from burnish.system.markdown import without_front_matter
from burnish.system.secrets import redact
from burnish.tracking.flavours import save_for_mlflow
from burnish.tracking.journal import Journal
from burnish.tracking.store import (
    CALL_SECONDS,
    TRANSFER_SECONDS,
    MlflowUnavailable,
    experiment_id,
    open_client,
    request_timeout,
    require_supported_registry,
    tracking_uri,
)
from burnish.tracking.versions import ALIAS, CARD, DIGEST, GENERATION, PENDING, REVISION, Version

if TYPE_CHECKING:
    from mlflow import MlflowClient

_ATTACHED = "release"  # the folder of attachments, among the artifacts of a version's run


class MlflowRegistry:
    """A client for MLflow's model registry. Errors from MLflow come out as `MlflowUnavailable`."""

    def __init__(
        self, stores: Path, journal: Journal | None = None, check_inputs: Callable[[], None] = lambda: None
    ) -> None:
        """Prepare a client, without connecting yet.

        Only `register` needs a `journal`, because a version belongs to the run of the job that released it.
        `check_inputs` raises if that job's inputs have been edited. It is called after files have been copied and
        before the copy is uploaded.
        """
        self.stores = stores
        self._journal = journal
        self.check_inputs = check_inputs
        self.address = redact(os.environ.get("MLFLOW_REGISTRY_URI") or tracking_uri(stores))

    def find(self, name: str, digest: str) -> int | None:
        """Return the number of the newest version of `name` with this `digest`, or None."""
        with self._calling():
            matches = self._client.search_model_versions(f"tags.`{DIGEST}` = '{digest}'")
            return max((int(version.version) for version in matches if version.name == name), default=None)

    def register(self, name: str, digest: str, folder: Path, card: str, tags: Mapping[str, str]) -> int:
        """Upload a copy of `folder` as a new version, and return its number.

        A version that only pointed at the folder would change whenever the stage ran again.
        """
        from mlflow.exceptions import MlflowException

        with self._calling():
            run_id = self._journal.run_id() if self._journal else None
            if run_id is None:
                raise MlflowException("it does not have this stage's run")
            source = f"{self._client.get_run(run_id).info.artifact_uri}/model"
        self._upload_model(run_id, folder, card, tags)
        with self._calling():
            description = without_front_matter(card)[:5000]
            return self._create_version(name, source, run_id, {**tags, DIGEST: digest}, description).number

    def set_alias(self, name: str, version: int, alias: str) -> None:
        """Point `alias` at a version."""
        with self._calling():
            self._client.set_registered_model_alias(name, alias, str(version))

    def version(self, name: str, number_or_alias: int | str) -> Version | None:
        """Return a version by its number or alias, or None if there is none."""
        from mlflow.exceptions import MlflowException

        with self._calling():
            try:
                if isinstance(number_or_alias, int):
                    return _version(self._client.get_model_version(name, str(number_or_alias)))
                number = self._client.get_registered_model(name).aliases.get(number_or_alias)
                return self.version(name, int(number)) if number else None
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                return None

    def versions(self, name: str) -> list[Version]:
        """Return every version of `name`."""
        quoted = f'"{name}"' if "'" in name else f"'{name}'"
        with self._calling():
            return [_version(version) for version in self._client.search_model_versions(f"name = {quoted}")]

    def download(self, version: Version, scratch: Path) -> Path:
        """Return the folder of a version's Transformers model, downloaded into `scratch` if the store is remote.

        Its parent folder has the rest of MLflow's format, with the card as model_card.md.
        """
        from mlflow.artifacts import download_artifacts

        with self._transferring():
            # A store on this machine is read in place.
            target = None if version.source.startswith(("file:", "/")) else str(scratch)
            folder = Path(download_artifacts(version.source, dst_path=target, tracking_uri=tracking_uri(self.stores)))
        if not (folder / "model").is_dir():
            raise BurnishError(f"Version {version.number} of {version.name} holds no Transformers model.")
        return folder / "model"

    def download_attachments(self, version: Version, scratch: Path) -> Path:
        """Download a version's attachments and its card into `scratch`, and return their folder."""
        from mlflow.artifacts import download_artifacts

        folder = self._fetch(version, _ATTACHED, scratch) or scratch / _ATTACHED
        folder.mkdir(exist_ok=True)
        if not (folder / CARD).exists():
            (folder / CARD).touch()  # it stays empty if the version has no card
            if CARD in self._files(version):
                with self._calling():
                    download_artifacts(f"{version.source}/{CARD}", None, None, str(folder), tracking_uri(self.stores))
        return folder

    def lacks_files(self, version: Version) -> bool:
        """Return whether a version's files were never uploaded, or have been deleted."""
        return PENDING in version.tags or "model" not in self._files(version)

    def upload(self, version: Version, model: Path, attachments: Path) -> None:
        """Upload the files of a version that `lacks_files`. It is tagged as pending until they have all arrived."""
        self.tag(version, PENDING, "true")
        self._upload_model(version.run_id, model, (attachments / CARD).read_text(encoding="utf-8"), version.tags)
        self._upload_folder(version.run_id, attachments, _ATTACHED)
        with self._calling():
            self._client.delete_model_version_tag(version.name, str(version.number), PENDING)

    def fill_in(self, name: str, recorded: Sequence[Version], experiment: str) -> dict[int, Version]:
        """Create the `recorded` versions that are newer than MLflow's, without their files. Return all by number.

        MLflow chooses each number itself, counting up and never reusing a deleted one. So this creates versions until
        the numbers catch up, and deletes each that gets a number other than the one it was meant for.
        """
        copies = {version.number: version for version in self.versions(name)}
        by_number = {version.number: version for version in recorded}
        last = max(copies, default=0)
        while last < max(by_number, default=0):
            wanted = by_number.get(last + 1)
            with self._calling():
                # Each version needs a run to hold its files.
                in_experiment = experiment_id(self._client, experiment, self.stores)
                run = self._client.create_run(in_experiment, run_name=f"{name} v{last + 1}").info
                self._client.set_terminated(run.run_id)
                tags = {**(wanted.tags if wanted else {}), PENDING: "true"}
                created = self._create_version(name, f"{run.artifact_uri}/model", run.run_id, tags)
                if wanted and created.number == wanted.number:
                    copies[created.number] = created
                else:
                    self._client.delete_model_version(name, str(created.number))
                    self._client.delete_run(run.run_id)
            last = created.number
        return copies

    def standing(self, name: str) -> tuple[int | None, int]:
        """Return the number of MLflow's champion, and the `ChampionRecord.revision` that MLflow was last updated to."""
        from mlflow.exceptions import MlflowException

        with self._calling():
            try:
                model = self._client.get_registered_model(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                return None, 0
        champion = int(model.aliases[ALIAS]) if ALIAS in model.aliases else None
        return champion, int(model.tags.get(REVISION, 0))

    def set_revision(self, name: str, revision: int) -> None:
        """Note that MLflow now matches this revision of the record."""
        with self._calling():
            self._client.set_registered_model_tag(name, REVISION, str(revision))

    def set_aside(self, name: str) -> str:
        """Rename a registered model, and return its new name."""
        aside = f"{name}.before-{datetime.now(UTC):%Y%m%d-%H%M%S}"
        with self._calling():
            self._client.rename_registered_model(name, aside)
        return aside

    def tag(self, version: Version, key: str, value: str | None) -> None:
        """Set a tag of a version, or with None remove it."""
        with self._calling():
            if value is not None:
                self._client.set_model_version_tag(version.name, str(version.number), key, value)
            elif key in version.tags:
                self._client.delete_model_version_tag(version.name, str(version.number), key)

    def attach(self, version: Version, name: str, text: str) -> None:
        """Attach `text` to a version as the file `name`.

        Attachments are artifacts of the version's run. A version that was registered by hand may have no run, and
        then nothing is attached.
        """
        with self._calling():
            if version.run_id:
                self._client.log_text(version.run_id, text, f"{_ATTACHED}/{name}")

    def attach_folder(self, version: Version, name: str, folder: Path) -> None:
        """Attach a copy of `folder` to a version under `name`."""
        self._upload_folder(version.run_id, folder, f"{_ATTACHED}/{name}")

    def attachment(self, version: Version, name: str) -> str | None:
        """Return the text of an attached file, or None if there is none."""
        with tempfile.TemporaryDirectory() as scratch:
            file = self.fetch(version, name, Path(scratch))
            return file.read_text(encoding="utf-8") if file else None

    def fetch(self, version: Version, name: str, scratch: Path) -> Path | None:
        """Download an attached file or folder into `scratch`, and return its path, or None if there is none."""
        return self._fetch(version, f"{_ATTACHED}/{name}", scratch)

    def _fetch(self, version: Version, path: str, scratch: Path) -> Path | None:
        with self._calling():
            listed = self._client.list_artifacts(version.run_id, path.rpartition("/")[0]) if version.run_id else ()
            if path not in [artifact.path for artifact in listed]:
                return None
        with self._transferring():
            return Path(self._client.download_artifacts(version.run_id, path, str(scratch)))

    @cached_property
    def _client(self) -> "MlflowClient":
        require_supported_registry()
        return open_client(self.stores)

    def _files(self, version: Version) -> list[str]:
        from mlflow.artifacts import list_artifacts

        with self._calling():
            artifacts = list_artifacts(version.source, tracking_uri=tracking_uri(self.stores))
        return [Path(artifact.path).name for artifact in artifacts]

    def _create_version(
        self, name: str, source: str, run_id: str, tags: Mapping[str, str], description: str | None = None
    ) -> Version:
        from mlflow.exceptions import MlflowException

        try:
            self._client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        return _version(self._client.create_model_version(name, source, run_id, dict(tags), description=description))

    def _upload_model(self, run_id: str | None, folder: Path, card: str, tags: Mapping[str, str]) -> None:
        with self._transferring(), tempfile.TemporaryDirectory(dir=self.stores, prefix="snapshot-") as scratch:
            save_for_mlflow(folder, snapshot := Path(scratch, "model"), card, tags.get(GENERATION))
            self._upload(run_id, snapshot, "model")

    def _upload_folder(self, run_id: str | None, folder: Path, name: str) -> None:
        with self._transferring(), tempfile.TemporaryDirectory(dir=self.stores, prefix="snapshot-") as scratch:
            self._upload(run_id, shutil.copytree(folder, Path(scratch, "folder")), name)

    def _upload(self, run_id: str | None, snapshot: Path, name: str) -> None:
        self.check_inputs()
        # Weights in out/ are read-only, and MLflow copies file modes. After a kill it could not overwrite its copy.
        for file in snapshot.rglob("*"):
            file.chmod(file.stat().st_mode | stat.S_IWUSR)
        self._client.log_artifacts(run_id, str(snapshot), name)

    def _transferring(self) -> AbstractContextManager[None]:
        """Do as `_calling`, with a timeout long enough for weights.

        Do not use it inside `_calling`, whose shorter timeout would stay in force.
        """
        return self._calling(TRANSFER_SECONDS)

    @contextmanager
    def _calling(self, seconds: int | None = None) -> Iterator[None]:
        """Apply a request timeout within the block, and turn MLflow's errors into `MlflowUnavailable`."""
        from mlflow.exceptions import MlflowException

        try:
            with request_timeout(seconds or CALL_SECONDS):
                yield
        except MlflowException as error:
            raise MlflowUnavailable(
                f"MLflow at {self.address} cannot be used: {redact(str(error))[:300]}. "
                "Finished stages are kept; run again when MLflow is back."
            ) from error


def _version(entity: Any) -> Version:
    return Version(entity.name, int(entity.version), entity.run_id or None, entity.source, dict(entity.tags))
