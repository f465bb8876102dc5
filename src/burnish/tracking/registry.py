"""MLflow's model registry: the released models, and what is stored with each."""

import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.errors import BurnishError
from burnish.markdown import without_front_matter
from burnish.secrets import redact
from burnish.tracking.journal import Journal
from burnish.tracking.store import (
    CALL_SECONDS,
    TRANSFER_SECONDS,
    open_client,
    request_timeout,
    require_supported_registry,
    tracking_uri,
)
from burnish.tracking.versions import DIGEST, Version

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
        self._stores, self._journal, self._check_inputs = stores, journal, check_inputs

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
        with self._transferring(), tempfile.TemporaryDirectory(dir=self._stores, prefix="snapshot-") as scratch:
            snapshot = Path(scratch, "model")
            _save_for_mlflow(folder, snapshot, card)
            self._upload(run_id, snapshot, "model")
        with self._reaching():
            try:
                self._client.create_registered_model(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
            tags = {**tags, DIGEST: digest}
            return int(
                self._client.create_model_version(
                    name, source, run_id, tags, description=without_front_matter(card)[:5000]
                ).version
            )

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
        if not (whole / "model" / "config.json").is_file():
            raise BurnishError(f"Version {version.number} of {version.name} holds no Transformers model.")
        return whole / "model"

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
        with self._transferring(), tempfile.TemporaryDirectory(dir=self._stores, prefix="snapshot-") as scratch:
            self._upload(version.run_id, shutil.copytree(folder, Path(scratch, "folder")), f"{_ATTACHED}/{name}")

    def attachment(self, version: Version, name: str) -> str | None:
        with tempfile.TemporaryDirectory() as scratch:
            file = self.fetch(version, name, Path(scratch))
            return file.read_text(encoding="utf-8") if file else None

    def fetch(self, version: Version, name: str, scratch: Path) -> Path | None:
        """An attached file or folder."""
        path = f"{_ATTACHED}/{name}"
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

    def _upload(self, run_id: str | None, snapshot: Path, name: str) -> None:
        self._check_inputs()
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
            raise BurnishError(
                f"MLflow at {redact(tracking_uri(self._stores))} cannot be used: {redact(str(error))[:300]}. "
                "Finished stages are kept; run again when MLflow is back."
            ) from error


def _save_for_mlflow(folder: Path, snapshot: Path, card: str) -> None:
    """Copy a model's folder into MLflow's format."""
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
    # It has dropped the card's front matter.
    (snapshot / "model_card.md").write_text(card, encoding="utf-8")


def _version(found: Any) -> Version:
    return Version(found.name, int(found.version), found.run_id or None, found.source, dict(found.tags))
