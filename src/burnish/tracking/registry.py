"""MLflow's model registry, which holds a copy of each released model and of what is attached to it."""

import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.errors import BurnishError
from burnish.system.markdown import without_front_matter
from burnish.system.secrets import redact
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
from burnish.tracking.versions import ALIAS, CARD, DIGEST, PENDING, REVISION, Version

if TYPE_CHECKING:
    from mlflow import MlflowClient

_ATTACHED = "release"


class MlflowRegistry:
    def __init__(
        self, stores: Path, journal: Journal | None = None, check_inputs: Callable[[], None] = lambda: None
    ) -> None:
        """Only registering needs a `journal`: a version belongs to the run of the stage that released it.

        `check_inputs` raises if the stage's inputs have been edited. It is called between a copy and its upload.
        """
        self._stores, self._journal, self.check_inputs = stores, journal, check_inputs
        self.address = redact(os.environ.get("MLFLOW_REGISTRY_URI") or tracking_uri(stores))

    def find(self, name: str, digest: str) -> int | None:
        with self._reaching():
            found = self._client.search_model_versions(f"tags.`{DIGEST}` = '{digest}'")
            return max((int(version.version) for version in found if version.name == name), default=None)

    def register(self, name: str, digest: str, folder: Path, card: str, tags: Mapping[str, str]) -> int:
        """Store a copy of `folder` as a new version. One that pointed at the folder would change with it."""
        from mlflow.exceptions import MlflowException

        with self._reaching():
            if self._journal is None or (run_id := self._journal.run_id()) is None:
                raise MlflowException("it does not have this stage's run")
            source = f"{self._client.get_run(run_id).info.artifact_uri}/model"
        self._upload_model(run_id, folder, card)
        with self._reaching():
            description = without_front_matter(card)[:5000]
            return self._create_version(name, source, run_id, {**tags, DIGEST: digest}, description).number

    def set_alias(self, name: str, version: int, alias: str) -> None:
        with self._reaching():
            self._client.set_registered_model_alias(name, alias, str(version))

    def version(self, name: str, number_or_alias: int | str) -> Version | None:
        from mlflow.exceptions import MlflowException

        with self._reaching():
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
        quoted = f'"{name}"' if "'" in name else f"'{name}'"
        with self._reaching():
            return [_version(one) for one in self._client.search_model_versions(f"name = {quoted}")]

    def download(self, version: Version, scratch: Path) -> Path:
        """MLflow's wrapping stays around the folder, with the card as model_card.md."""
        from mlflow.artifacts import download_artifacts

        with self._transferring():
            # From a store on this machine it needs no copy.
            target = None if version.source.startswith(("file:", "/")) else str(scratch)
            whole = Path(download_artifacts(version.source, dst_path=target, tracking_uri=tracking_uri(self._stores)))
        if not (whole / "model").is_dir():
            raise BurnishError(f"Version {version.number} of {version.name} holds no Transformers model.")
        return whole / "model"

    def download_attachments(self, version: Version, scratch: Path) -> Path:
        """Return a folder with all that is attached to a version, and its card."""
        from mlflow.artifacts import download_artifacts

        (folder := self._fetch(version, _ATTACHED, scratch) or scratch / _ATTACHED).mkdir(exist_ok=True)
        if not (folder / CARD).exists():
            (folder / CARD).touch()
            if CARD in self._files(version):
                with self._reaching():
                    download_artifacts(f"{version.source}/{CARD}", None, None, str(folder), tracking_uri(self._stores))
        return folder

    def lacks_files(self, version: Version) -> bool:
        """Return whether a version's files were never uploaded, or have been deleted."""
        return PENDING in version.tags or "model" not in self._files(version)

    def upload(self, version: Version, model: Path, attachments: Path) -> None:
        """Give a version that `lacks_files` its files."""
        self.tag(version, PENDING, "true")
        self._upload_model(version.run_id, model, (attachments / CARD).read_text(encoding="utf-8"))
        self._upload_folder(version.run_id, attachments, _ATTACHED)
        with self._reaching():
            self._client.delete_model_version_tag(version.name, str(version.number), PENDING)

    def fill_in(self, name: str, recorded: Sequence[Version], experiment: str) -> dict[int, Version]:
        """Create the recorded versions that are newer than MLflow's, without their files. Return all versions.

        MLflow numbers versions itself, and counts deleted ones. So one that gets an unwanted number is deleted.
        """
        copies = {version.number: version for version in self.versions(name)}
        last, by_number = max(copies, default=0), {version.number: version for version in recorded}
        while last < max(by_number, default=0):
            wanted = by_number.get(last + 1)
            with self._reaching():
                place = experiment_id(self._client, experiment, self._stores)
                run = self._client.create_run(place, run_name=f"{name} v{last + 1}").info
                self._client.set_terminated(run.run_id)
                tags = {**(wanted.tags if wanted else {}), PENDING: "true"}
                made = self._create_version(name, f"{run.artifact_uri}/model", run.run_id, tags)
                if wanted and made.number == wanted.number:
                    copies[made.number] = made
                else:
                    self._client.delete_model_version(name, str(made.number))
                    self._client.delete_run(run.run_id)
            last = made.number
        return copies

    def standing(self, name: str) -> tuple[int | None, int]:
        """Return the champion's number, and the revision of the record that the registry has followed."""
        from mlflow.exceptions import MlflowException

        with self._reaching():
            try:
                model = self._client.get_registered_model(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                return None, 0
        return int(model.aliases[ALIAS]) if ALIAS in model.aliases else None, int(model.tags.get(REVISION, 0))

    def set_revision(self, name: str, revision: int) -> None:
        with self._reaching():
            self._client.set_registered_model_tag(name, REVISION, str(revision))

    def set_aside(self, name: str) -> str:
        """Rename a registered model, and return its new name."""
        aside = f"{name}.before-{datetime.now(UTC):%Y%m%d-%H%M%S}"
        with self._reaching():
            self._client.rename_registered_model(name, aside)
        return aside

    def tag(self, version: Version, key: str, value: str | None) -> None:
        """None removes it."""
        with self._reaching():
            if value is not None:
                self._client.set_model_version_tag(version.name, str(version.number), key, value)
            elif key in version.tags:
                self._client.delete_model_version_tag(version.name, str(version.number), key)

    def attach(self, version: Version, name: str, text: str) -> None:
        """A version that someone registered by hand may have no run, and so nowhere to keep things."""
        with self._reaching():
            if version.run_id:
                self._client.log_text(version.run_id, text, f"{_ATTACHED}/{name}")

    def attach_folder(self, version: Version, name: str, folder: Path) -> None:
        self._upload_folder(version.run_id, folder, f"{_ATTACHED}/{name}")

    def attachment(self, version: Version, name: str) -> str | None:
        with tempfile.TemporaryDirectory() as scratch:
            file = self.fetch(version, name, Path(scratch))
            return file.read_text(encoding="utf-8") if file else None

    def fetch(self, version: Version, name: str, scratch: Path) -> Path | None:
        """An attached file or folder."""
        return self._fetch(version, f"{_ATTACHED}/{name}", scratch)

    def _fetch(self, version: Version, path: str, scratch: Path) -> Path | None:
        with self._reaching():
            listed = self._client.list_artifacts(version.run_id, path.rpartition("/")[0]) if version.run_id else ()
            if path not in [one.path for one in listed]:
                return None
        with self._transferring():
            return Path(self._client.download_artifacts(version.run_id, path, str(scratch)))

    @cached_property
    def _client(self) -> "MlflowClient":
        require_supported_registry()
        return open_client(self._stores)

    def _files(self, version: Version) -> list[str]:
        from mlflow.artifacts import list_artifacts

        with self._reaching():
            found = list_artifacts(version.source, tracking_uri=tracking_uri(self._stores))
        return [Path(one.path).name for one in found]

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

    def _upload_model(self, run_id: str | None, folder: Path, card: str) -> None:
        with self._transferring(), tempfile.TemporaryDirectory(dir=self._stores, prefix="snapshot-") as scratch:
            _save_for_mlflow(folder, snapshot := Path(scratch, "model"), card)
            self._upload(run_id, snapshot, "model")

    def _upload_folder(self, run_id: str | None, folder: Path, name: str) -> None:
        with self._transferring(), tempfile.TemporaryDirectory(dir=self._stores, prefix="snapshot-") as scratch:
            self._upload(run_id, shutil.copytree(folder, Path(scratch, "folder")), name)

    def _upload(self, run_id: str | None, snapshot: Path, name: str) -> None:
        self.check_inputs()
        # Weights in out/ are read-only, and MLflow copies modes. It could not repeat an upload after a kill.
        for file in snapshot.rglob("*"):
            file.chmod(file.stat().st_mode | stat.S_IWUSR)
        self._client.log_artifacts(run_id, str(snapshot), name)

    def _transferring(self) -> AbstractContextManager[None]:
        """Allow the time that weights take. Inside `_reaching` the shorter timeout would stay in force."""
        return self._reaching(TRANSFER_SECONDS)

    @contextmanager
    def _reaching(self, seconds: int | None = None) -> Iterator[None]:
        from mlflow.exceptions import MlflowException

        try:
            with request_timeout(seconds or CALL_SECONDS):
                yield
        except MlflowException as error:
            raise MlflowUnavailable(
                f"MLflow at {self.address} cannot be used: {redact(str(error))[:300]}. "
                "Finished stages are kept; run again when MLflow is back."
            ) from error


def _save_for_mlflow(folder: Path, snapshot: Path, card: str) -> None:
    """Copy a model's folder into MLflow's format. A plugin's model that is not Transformers' gets no flavour."""
    if (folder / "config.json").is_file():
        _save_transformers_flavour(folder, snapshot, card)
    else:
        shutil.copytree(folder, snapshot / "model")
    # MLflow's own copy of the card lacks the front matter.
    (snapshot / CARD).write_text(card, encoding="utf-8")


def _save_transformers_flavour(folder: Path, snapshot: Path, card: str) -> None:
    import mlflow.transformers
    from huggingface_hub import ModelCard

    requirements = [
        f"{one}=={installed_version(one).partition('+')[0]}" for one in ("torch", "transformers", "accelerate")
    ]
    mlflow.transformers.save_model(
        str(folder),
        str(snapshot),
        task="llm/v1/chat",
        model_card=ModelCard(card, ignore_metadata_errors=True),
        pip_requirements=requirements,
    )
    # MLflow takes the folder for a Hub id, and writes that it found no licence there.
    (snapshot / "LICENSE.txt").unlink(missing_ok=True)


def _version(found: Any) -> Version:
    return Version(found.name, int(found.version), found.run_id or None, found.source, dict(found.tags))
