"""The context that a stage gets when it runs: its inputs, its folders, its device and its reporter."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from burnish.core.reporter import Reporter
from burnish.core.settings import Resources, Settings
from burnish.core.watch import Watch
from burnish.core.world import World
from burnish.data.images import IMAGES_FOLDER, ImageStore
from burnish.data.sources import matching_files
from burnish.data.tokenization.chat import ChatFormat
from burnish.models.source import ModelSource
from burnish.system.storage import digest, try_lock
from burnish.tracking.versions import Version
from burnish.user_code.imports import imported_by

if TYPE_CHECKING:
    from burnish.data.readers.images import ImageReader
    from burnish.kinds.stage import Stage
    from burnish.models.hardware import Hardware

__all__ = ["Context", "Location"]


class Location(Settings):
    """Where an input is: a path from the workspace, or a pinned commit on the Hub."""

    stage: str | None = None  # the job that makes it, if one does
    path: str | None = None
    hub: str | None = None
    commit: str | None = None
    is_foreign: bool = False  # made by a stage that does not know the recipe's chat format
    has_own_format: bool = False  # a released model, which is judged in the format with which it is served
    content: str | None = None  # its content id, if that is known without hashing the files
    base: "Location | None" = None  # for an adapter, the model into which it is merged

    def chain(self) -> "list[Location]":
        """Return this location, followed by its base, that one's base and so on."""
        return [self, *(self.base.chain() if self.base else ())]


class ModelRegistry(Protocol):
    """The store of released models, as a gate sees it. `name` is a registered model's name."""

    def find(self, name: str, digest: str) -> int | None:
        """Return the number of the version with this digest, if there is one."""

    def register(
        self,
        name: str,
        digest: str,
        folder: Path,
        card: str,
        tags: Mapping[str, str],
        scores: Mapping[str, dict[str, Any]] | None = None,
    ) -> int:
        """Store a copy of `folder` as a new version, with its `scores` by split and metric. Return its number."""

    def set_alias(self, name: str, version: int, alias: str) -> None:
        """Point an alias, such as `champion`, at a version."""

    def version(self, name: str, number_or_alias: int | str) -> Version | None:
        """Return the version with this number or alias, if there is one."""

    def versions(self, name: str) -> list[Version]:
        """Return every version of the model."""

    def download(self, version: Version, scratch: Path) -> Path:
        """Return a plain Transformers folder with the version's model."""

    def tag(self, version: Version, key: str, value: str | None) -> None:
        """Set a version's tag, or remove it if `value` is None."""

    def attach(self, version: Version, name: str, text: str) -> None:
        """Store a text file with a version."""

    def attach_folder(self, version: Version, name: str, folder: Path) -> None:
        """Store a copy of a folder with a version."""

    def attachment(self, version: Version, name: str) -> str | None:
        """Return the text of a file that `attach` stored, or None if there is none."""


@dataclass(frozen=True)
class Context:
    """Everything that a stage's `run` gets besides its own settings.

    Methods that take a `name` want an input as the recipe names it, such as `base` or an earlier stage.
    """

    recipe: str  # its name
    root: Path  # the workspace
    out: Path  # where the stage writes its outputs
    scratch: Path  # survives a failure, and is shared only with runs of the same settings on the same inputs
    cache: Path  # shared by all stages, so key it by content
    reporter: Reporter
    registry: ModelRegistry | None = None  # `check` has none
    inputs: Mapping[str, Location] = field(default_factory=dict)
    training_data: Mapping[str, Location] = field(default_factory=dict)  # see `Input.with_training_data`
    dataset_commits: Mapping[str, str | None] = field(default_factory=dict)  # the pin of each Hub dataset
    seed: int = 0
    chat: ChatFormat = field(default_factory=ChatFormat)
    trust_remote_code: bool = False
    resources: Resources = field(default_factory=Resources)
    device: str = "cpu"
    watch: Watch = field(default_factory=Watch)
    extra_devices: Sequence[str] = ()  # as CUDA_VISIBLE_DEVICES takes them
    stages: "Mapping[str, Stage]" = field(default_factory=dict)  # see `Input.with_settings`
    is_smoke: bool = False  # a trial of the wiring, with models that have hardly been trained
    world: World = field(default_factory=World)  # see `Stage.shares_work`. Only the main process's `out` is kept.

    def hardware(self) -> "Hardware":
        """Describe the stage's device and the precision in which it computes. This imports torch."""
        from burnish.models.hardware import Hardware

        return Hardware.named(self.device, self.resources.precision)

    def path(self, name: str) -> Path:
        """Return an input's file or folder. A LoRA adapter is first merged into its base, in scratch space."""
        return self._path(self.inputs[name])

    def model(self, name: str) -> ModelSource:
        """Return where to load an input model from, which is a folder or the Hub."""
        return self._source(self.inputs[name])

    def content_id(self, name: str) -> str:
        """Return an id that changes only with an input's content. An adapter's files hold the id of its base."""
        return self._content_id(self.inputs[name])

    def _path(self, location: Location) -> Path:
        if location.base is None:
            return self.root / str(location.path)
        folder = self.scratch / "merged" / digest(location.path)[:16]
        # The stage's other ranks want it too.
        with try_lock(folder.with_suffix(".lock"), patience=inf):
            if not folder.exists():
                from burnish.models.lora_merge import merge_lora

                adapter, base = self.root / str(location.path), location.base
                merge_lora(adapter, self._source(base), self._content_id(base), folder)
        return folder

    def _source(self, location: Location) -> ModelSource:
        id_or_folder = location.hub or str(self._path(location))
        return ModelSource(id_or_folder, location.commit, self.trust_remote_code, location.path, self.images)

    @cached_property
    def images(self) -> ImageStore:
        """The images of the stage's datasets, and those that it has itself put into `scratch`."""
        inputs = [self.root / location.path for location in self.inputs.values() if location.path]
        datasets = [folder for folder in inputs if (folder / "train.parquet").is_file()]
        folders = tuple(folder / IMAGES_FOLDER for folder in (*datasets, self.scratch))
        return ImageStore(folders, self.cache / "image_features", round(self.resources.image_cache_gb * 1e9))

    def image_reader(self) -> "ImageReader":
        """Return a reader for the images that the rows of the user's files name. It stores them in `scratch`."""
        from burnish.data.readers.images import ImageReader

        return ImageReader((self.root,), self.scratch / IMAGES_FOLDER, tuple(self.watch.hashes))

    def _content_id(self, location: Location) -> str:
        return location.content or location.commit or self.file_id(str(location.path))

    def file_id(self, pattern: str) -> str:
        """Return an id for the content of a file, a folder or a glob, and of the modules that it imports."""
        modules = imported_by(self.root, [pattern])
        file_hash = self._file_hash(pattern)
        module_hashes = [self._file_hash(module) for module in modules]
        return digest(file_hash, module_hashes) if module_hashes else file_hash

    def _file_hash(self, pattern: str) -> str:
        full_path = self.root / pattern
        if known := self.watch.hashes.get(full_path):
            # A folder's hash leaves out linked folders and ignored files, which are watched apart.
            inside = [md5 for path, md5 in sorted(self.watch.hashes.items()) if full_path in path.parents]
            return digest(known, inside) if inside else known
        hashes = []
        for path in matching_files(self.root, pattern):
            with path.open("rb") as file:
                hashes.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
        return digest(hashes)

    def is_foreign(self, name: str) -> bool:
        """Return whether a model lacks the recipe's chat format."""
        location = self.inputs[name]
        return location.is_foreign or not (location.stage or location.has_own_format)

    def served_folder(self, name: str) -> Path:
        """Return a folder that holds the model together with the chat format in which it is measured."""
        if not self.is_foreign(name):
            return self.path(name)
        from burnish.models.saving import save_with_format

        save_with_format(self.model(name), self.chat, self.scratch / "model")
        return self.scratch / "model"

    def adapter(self, name: str) -> Path | None:
        """Return the folder of a model's LoRA adapter, if it has one."""
        location = self.inputs[name]
        folder = self.root / str(location.path)
        if location.base:
            return folder
        if location.stage and folder.with_name("adapter").is_dir():
            return folder.with_name("adapter")
        return None

    def chat_for(self, name: str) -> ChatFormat:
        """Return the chat format to apply to a model: the recipe's, unless the model keeps its own."""
        return ChatFormat() if self.inputs[name].has_own_format else self.chat
