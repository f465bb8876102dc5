"""MLflow's model registry, for the stage that releases a model."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import TYPE_CHECKING

from burnish.errors import BurnishError
from burnish.tracking.journal import Journal
from burnish.tracking.store import open_client, tracking_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient

_DIGEST_TAG = "burnish.digest"


class MlflowRegistry:
    def __init__(self, stores: Path, journal: Journal) -> None:
        self._stores, self._journal = stores, journal

    def find(self, name: str, digest: str) -> int | None:
        with self._reaching():
            found = self._client.search_model_versions(f"tags.`{_DIGEST_TAG}` = '{digest}'")
            return max((int(version.version) for version in found if version.name == name), default=None)

    def register(self, name: str, digest: str, folder: Path, card: str, tags: Mapping[str, str]) -> int:
        """A copy, since a version that pointed at a stage's folder would change when the stage reran."""
        import mlflow.transformers
        from huggingface_hub import ModelCard
        from mlflow.exceptions import MlflowException

        with self._reaching(), tempfile.TemporaryDirectory(dir=self._stores, prefix="snapshot-") as scratch:
            if (run_id := self._journal.run_id()) is None:
                raise MlflowException("it does not have this stage's run")
            requirements = [
                f"{one}=={installed_version(one).partition('+')[0]}" for one in ("torch", "transformers", "accelerate")
            ]
            snapshot = f"{scratch}/model"
            mlflow.transformers.save_model(
                str(folder),
                snapshot,
                task="llm/v1/chat",
                model_card=ModelCard(card, ignore_metadata_errors=True),
                pip_requirements=requirements,
            )
            # MLflow takes the folder for a Hub id, and writes that it found no licence there.
            Path(snapshot, "LICENSE.txt").unlink(missing_ok=True)
            self._client.log_artifacts(run_id, snapshot, "model")
            try:
                self._client.create_registered_model(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
            source = f"{self._client.get_run(run_id).info.artifact_uri}/model"
            tags = {**tags, _DIGEST_TAG: digest}
            return int(self._client.create_model_version(name, source, run_id, tags, description=card[:5000]).version)

    def set_alias(self, name: str, version: int, alias: str) -> None:
        with self._reaching():
            self._client.set_registered_model_alias(name, alias, str(version))

    @cached_property
    def _client(self) -> "MlflowClient":
        return open_client(self._stores)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        from mlflow.exceptions import MlflowException

        try:
            yield
        except MlflowException as error:
            raise BurnishError(
                f"MLflow at {tracking_uri(self._stores)} did not take the model: {str(error)[:300]}. "
                "Everything before this stage is kept; run again when MLflow is back."
            ) from error
