"""The project's own model registry: a record in git and files in DVC, with a copy of both in MLflow."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.cache import DvcCache
from burnish.runner.dvc.receipts import point_receipts
from burnish.runner.dvc.remote import Remote
from burnish.runner.dvc.shared_weights import share_weights
from burnish.runner.job_files import remove
from burnish.system.storage import try_lock, write_text
from burnish.tracking import versions
from burnish.tracking.champions import (
    ATTACHMENTS,
    WEIGHTS,
    ChampionRecord,
    RecordedVersion,
    read_record,
    record_path,
    write_record,
)
from burnish.tracking.registry import MlflowRegistry
from burnish.tracking.store import MlflowUnavailable
from burnish.tracking.versions import ALIAS, Version

WHICH_TO_KEEP = "run `burnish reconcile --keep mlflow` if MLflow is right, or `--keep record` if the record is."


class ProjectRegistry:
    """The registry that a gate uses, as `context.registry`.

    It reads from the record, and writes both to the record and to MLflow. Throughout, `name` is a registered model's
    name, `part` is one of a version's two folders (`WEIGHTS` or `ATTACHMENTS`), and a `copy` is a version as MLflow
    has it.
    """

    def __init__(
        self,
        workspace: Workspace,
        recipe: str,
        note: Callable[[str], None],
        remote: Remote | None = None,
        mlflow: MlflowRegistry | None = None,
    ) -> None:
        # The copies that `dvc exp run --temp` makes share the real workspace's champion.
        self.root = workspace.stores.parent
        self.workspace = Workspace(self.root)
        self.recipe = recipe
        self.note = note
        self.mlflow = mlflow or MlflowRegistry(workspace.stores)
        self._remote = remote or Remote(self.workspace, note)
        self._cache = DvcCache(self.root)

    def record(self, name: str) -> ChampionRecord:
        """Read the record of `name`, or return an empty one if there is none."""
        return read_record(self.root, name) or ChampionRecord(name=name, recipe=self.recipe)

    @contextmanager
    def editing(self, name: str) -> Iterator[ChampionRecord]:
        """Yield the record under a lock, and write it atomically if the block succeeds. Do not nest calls."""
        with try_lock(self.workspace.state / "locks" / "champions.lock", patience=math.inf):
            record = self.record(name)
            yield record
            write_record(self.root, record)

    def find(self, name: str, digest: str) -> int | None:
        """Return the number of the newest version with this `digest`, which identifies a model by its content."""
        return max((version.number for version in self.versions(name) if version.digest == digest), default=None)

    def version(self, name: str, number_or_alias: int | str) -> Version | None:
        """Return a version by its number or alias, or None. Aliases other than `champion` exist only in MLflow."""
        record = self.record(name)
        if isinstance(number_or_alias, int):
            return record.version(number_or_alias)
        if number_or_alias == ALIAS:
            return record.version(record.champion)
        copy = self.mlflow.version(name, number_or_alias)
        return record.version(copy.number) if copy else None

    def versions(self, name: str) -> list[Version]:
        """Return every version in the record."""
        record = self.record(name)
        return [version for entry in record.versions if (version := record.version(entry.number))]

    def register(
        self,
        name: str,
        digest: str,
        folder: Path,
        card: str,
        tags: Mapping[str, str],
        scores: Mapping[str, dict[str, Any]] | None = None,
    ) -> int:
        """Store `folder` as a new version, and return its number. It does not become the champion yet.

        MLflow chooses the number, because it cannot be told which one to use.
        """
        # MLflow has the version already if an earlier run was killed before it wrote the record.
        number = self.mlflow.find(name, digest) or self.mlflow.register(name, digest, folder, card, tags)
        with self.editing(name) as record:
            if number in record.by_number():
                raise BurnishError(f"MLflow has given out version {number} of {name} twice. Run `burnish reconcile`.")
            new = RecordedVersion(number=number, tags={**tags, versions.DIGEST: digest}, scores=dict(scores or {}))
            record.versions.append(new)
            self.store(record, new, WEIGHTS, folder)
            with self.scratch() as attachments:
                write_text(attachments / versions.CARD, card)
                self.store(record, new, ATTACHMENTS, attachments)
            self.mlflow.check_inputs()
        return number

    def store(self, record: ChampionRecord, version: RecordedVersion, part: str, source: Path) -> None:
        """Copy `source` into a version's checkout and into DVC's cache, and note its hash in `version`."""
        target = self.root / record.folder(version.number, part)
        remove(target)
        shutil.copytree(source, target, copy_function=shutil.copyfile)
        target.chmod(target.parent.stat().st_mode)  # `source` may be a temporary folder, which only we can read
        self._commit(record, version, part)

    def store_from_mlflow(self, record: ChampionRecord, version: RecordedVersion, part: str, copy: Version) -> None:
        """Download one folder of MLflow's `copy`, and `store` it."""
        download = self.mlflow.download if part == WEIGHTS else self.mlflow.download_attachments
        with self.scratch() as scratch:
            self.store(record, version, part, download(copy, scratch))

    def set_alias(self, name: str, version: int, alias: str) -> None:
        """Point `alias` at a version. For `champion` this is the promotion, which takes effect in the record first."""
        if alias != ALIAS:
            self.mlflow.set_alias(name, version, alias)
            return
        with self.editing(name) as record:
            # Another clone that shares MLflow's registry may have promoted a model in the meantime.
            self.require_agreement(record)
            if record.champion != version:
                record.set_champion(version)
                self.check_out(record, version, WEIGHTS)
        point_receipts(self.root)
        self.publish(name)

    def tag(self, version: Version, key: str, value: str | None) -> None:
        """Set a tag, or with None remove it. MLflow gets it from the next `publish`."""
        with self.editing(version.name) as record:
            tags = record.by_number()[version.number].tags
            if value is None:
                tags.pop(key, None)
            else:
                tags[key] = value

    def attach(self, version: Version, name: str, text: str) -> None:
        """Attach `text` to a version as the file `name`, here and in MLflow."""
        with self._attaching(version) as folder:
            write_text(folder / name, text)
        if copy := self.mlflow.version(version.name, version.number):
            self.mlflow.attach(copy, name, text)

    def attach_folder(self, version: Version, name: str, folder: Path) -> None:
        """Attach a copy of `folder` to a version under `name`, here and in MLflow."""
        with self._attaching(version) as attachments:
            remove(attachments / name)
            shutil.copytree(folder, attachments / name, copy_function=shutil.copyfile)
            self.mlflow.check_inputs()
        if copy := self.mlflow.version(version.name, version.number):
            self.mlflow.attach_folder(copy, name, folder)

    def attachment(self, version: Version, name: str) -> str | None:
        """Return the text of an attached file, or None if there is none."""
        with tempfile.TemporaryDirectory() as scratch:
            file = self.fetch(version, name, Path(scratch))
            return file.read_text(encoding="utf-8") if file else None

    def fetch(self, version: Version, name: str, scratch: Path) -> Path | None:
        """Return the path of an attached file or folder, or None. Only a read-only workspace needs `scratch`."""
        path = self.check_out(self.record(version.name), version.number, ATTACHMENTS, scratch) / name
        return path if path.exists() else None

    def download(self, version: Version, scratch: Path) -> Path:
        """Return the model's folder. Only a read-only workspace needs `scratch`."""
        return self.check_out(self.record(version.name), version.number, WEIGHTS, scratch)

    def check_out(self, record: ChampionRecord, number: int, part: str, scratch: Path | None = None) -> Path:
        """Return the path of one of a version's folders, restoring it first if it is missing or was edited.

        It comes from DVC's cache, or else from the DVC remote, or else from MLflow. In a read-only workspace it can
        come only from the cache, and goes into `scratch`.
        """
        path = record.folder(number, part)
        md5 = record.by_number()[number].files.get(part)
        if md5 is None:
            raise BurnishError(f"Version {number} of {record.name} has no files: MLflow had lost them.")
        if self._cache.hash_of(path) == md5:
            return self.root / path
        is_writable = not self.workspace.is_read_only()
        target = self.root / path if is_writable or scratch is None else scratch / part
        if is_writable and not self._cache.is_cached(md5):
            self._remote.fetch([md5])
        if self._cache.is_cached(md5):
            self._cache.fetch(md5, path, target)
        elif not (is_writable and self._take_from_mlflow(record, number, part)):
            raise BurnishError(
                f"{path}, of version {number} of {record.name}, is not in DVC's cache, on a DVC remote or in MLflow. "
                "Set a default remote, and run `dvc push` in a workspace that has it. To start again without any "
                "champion, give the `promote` stage another `name`."
            )
        if is_writable:
            share_weights(self.workspace, self.note, [path])
        return target

    def publish(self, name: str) -> None:
        """Bring MLflow's registry up to date with the record.

        Versions that MLflow lacks are created without files. Only the champion's files are uploaded.
        """
        record = self.record(name)
        if record.champion is None:
            return
        recorded = record.by_number()
        copies = self.mlflow.fill_in(name, self.versions(name), record.recipe)
        champion = copies.get(record.champion)
        if champion is None:
            raise BurnishError(
                f"Version {record.champion} of {name}, the champion in {record_path(name)}, was deleted from MLflow, "
                "which never reuses a version number. Run `burnish reconcile --keep record`."
            )
        for number in copies.keys() & recorded.keys():
            self._publish_tags(recorded[number], copies[number])
        if self.mlflow.lacks_files(champion):
            self.note(f"Copying the champion, version {champion.number} of {name}, to MLflow.")
            model = self.check_out(record, champion.number, WEIGHTS)
            attachments = self.check_out(record, champion.number, ATTACHMENTS)
            self.mlflow.upload(champion, model, attachments)
        if self.mlflow.standing(name) != (record.champion, record.revision):
            self.mlflow.set_alias(name, record.champion, ALIAS)
            self.mlflow.set_revision(name, record.revision)

    def _publish_tags(self, version: RecordedVersion, copy: Version) -> None:
        """Give `copy` the recorded tags. Of its other tags only the `CHANGING` ones go, so a user's own stay."""
        for key in version.tags.keys() | (copy.tags.keys() & versions.CHANGING):
            value = version.tags.get(key)
            if value != copy.tags.get(key):
                self.mlflow.tag(copy, key, value)

    def require_agreement(self, record: ChampionRecord) -> None:
        """Raise if MLflow's registry contradicts the record."""
        if difference := self.difference(record):
            raise BurnishError(
                f"{record_path(record.name)} and MLflow at {self.mlflow.address} disagree: {difference}. "
                "If another clone has promoted or rolled back, commit the record there and pull it here. "
                f"Otherwise {WHICH_TO_KEEP}"
            )

    def difference(self, record: ChampionRecord) -> str | None:
        """Describe how MLflow's registry contradicts the record. Return None if it agrees, or is only behind."""
        champion, revision = self.mlflow.standing(record.name)
        copies = self.mlflow.versions(record.name)
        known = record.by_number()
        for copy in copies:
            if copy.number in known and copy.digest != known[copy.number].tags.get(versions.DIGEST):
                return f"their versions {copy.number} are different models"
        is_behind = revision < record.revision and champion in (None, *known)
        if is_behind:
            return None
        if champion not in (None, record.champion):
            ours = f"version {record.champion}" if record.champion else "none"
            return f"MLflow's champion is version {champion}, and the record's is {ours}"
        if revision > record.revision:
            return "MLflow has had a promotion or a rollback that the record lacks"
        for copy in copies:
            if copy.is_rejected and copy.number in known and versions.REJECTED not in known[copy.number].tags:
                return f"only MLflow has version {copy.number} as rejected"
        return None

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield a temporary folder under .burnish/."""
        self.workspace.state.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.workspace.state, prefix="snapshot-") as folder:
            yield Path(folder)

    @contextmanager
    def _attaching(self, version: Version) -> Iterator[Path]:
        """Yield a version's folder of attachments for editing, and record its new hash afterwards."""
        with self.editing(version.name) as record:
            yield self.check_out(record, version.number, ATTACHMENTS)
            self._commit(record, record.by_number()[version.number], ATTACHMENTS)

    def _commit(self, record: ChampionRecord, version: RecordedVersion, part: str) -> None:
        """Add one of a version's folders to DVC's cache, and note its hash in `version`."""
        path = record.folder(version.number, part)
        version.files[part] = self._cache.add(path)
        share_weights(self.workspace, self.note, [path])

    def _take_from_mlflow(self, record: ChampionRecord, number: int, part: str) -> bool:
        """Restore one of a version's folders from MLflow, and return whether that gave the recorded hash."""
        path = record.folder(number, part)
        fetched = RecordedVersion(number=number, tags={})  # receives the download's hash, leaving the record alone
        try:
            copy = self.mlflow.version(record.name, number)
            if copy is None or self.mlflow.lacks_files(copy):
                return False
            self.store_from_mlflow(record, fetched, part, copy)
        except MlflowUnavailable as error:
            self.note(str(error))
            return False
        if fetched.files[part] != record.by_number()[number].files[part]:
            remove(self.root / path)
            return False
        self.note(f"{path} is back, from MLflow's copy.")
        return True
