"""What a stage is given when it runs."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from burnish.core.reporter import Reporter
from burnish.core.settings import Resources, Settings
from burnish.core.watch import Watch
from burnish.core.world import World
from burnish.data.sources import matching_files
from burnish.data.tokenization.chat import ChatFormat
from burnish.models.source import ModelSource
from burnish.system.storage import digest, try_lock
from burnish.tracking.versions import Version
from burnish.user_code.imports import imported_by

if TYPE_CHECKING:
    from burnish.kinds.stage import Stage
    from burnish.models.hardware import Hardware


class Location(Settings):
    """Where an input is: a path from the workspace, or a pinned commit on the Hub."""

    stage: str | None = None
    path: str | None = None
    hub: str | None = None
    commit: str | None = None
    is_foreign: bool = False  # made by a stage that does not know the recipe's chat format
    has_own_format: bool = False  # a released model, which is judged in the format with which it is served
    content: str | None = None  # stands for its hash
    base: "Location | None" = None  # for an adapter, the model into which it is merged

    def chain(self) -> "list[Location]":
        return [self, *(self.base.chain() if self.base else ())]


class ModelRegistry(Protocol):
    def find(self, name: str, digest: str) -> int | None: ...

    def register(
        self,
        name: str,
        digest: str,
        folder: Path,
        card: str,
        tags: Mapping[str, str],
        scores: Mapping[str, dict[str, Any]] | None = None,
    ) -> int:
        """Store a copy of `folder` as a new version, with its `scores` by split and metric."""

    def set_alias(self, name: str, version: int, alias: str) -> None: ...

    def version(self, name: str, number_or_alias: int | str) -> Version | None: ...

    def versions(self, name: str) -> list[Version]: ...

    def download(self, version: Version, scratch: Path) -> Path:
        """The model as a plain folder."""

    def tag(self, version: Version, key: str, value: str | None) -> None: ...

    def attach(self, version: Version, name: str, text: str) -> None: ...

    def attach_folder(self, version: Version, name: str, folder: Path) -> None: ...

    def attachment(self, version: Version, name: str) -> str | None: ...


@dataclass(frozen=True)
class Context:
    recipe: str
    root: Path  # the workspace
    out: Path
    scratch: Path  # survives a failure, and is shared only with runs of the same settings on the same inputs
    cache: Path  # shared by all stages, so key it by content
    reporter: Reporter
    registry: ModelRegistry | None = None  # `check` has none
    inputs: Mapping[str, Location] = field(default_factory=dict)
    training_data: Mapping[str, Location] = field(default_factory=dict)
    dataset_commits: Mapping[str, str | None] = field(default_factory=dict)
    seed: int = 0
    chat: ChatFormat = field(default_factory=ChatFormat)
    trust_remote_code: bool = False
    resources: Resources = field(default_factory=Resources)
    device: str = "cpu"
    watch: Watch = field(default_factory=Watch)
    extra_devices: Sequence[str] = ()  # as CUDA_VISIBLE_DEVICES takes them
    stages: "Mapping[str, Stage]" = field(default_factory=dict)  # those of the inputs `with_settings`
    is_smoke: bool = False  # a trial of the wiring, with models that have hardly been trained
    world: World = field(default_factory=World)  # of a kind that `shares_work`. Only the first rank's `out` is kept.

    def hardware(self) -> "Hardware":
        """Describe the stage's device and the precision in which it computes. This imports torch."""
        from burnish.models.hardware import Hardware

        return Hardware.named(self.device, self.resources.precision)

    def path(self, name: str) -> Path:
        """An adapter is merged first."""
        return self._path(self.inputs[name])

    def model(self, name: str) -> ModelSource:
        return self._source(self.inputs[name])

    def content_id(self, name: str) -> str:
        """The same text for inputs with the same content. An adapter's files name the content of its base."""
        return self._content_id(self.inputs[name])

    def _path(self, found: Location) -> Path:
        if found.base is None:
            return self.root / str(found.path)
        folder = self.scratch / "merged" / digest(found.path)[:16]
        # The stage's other ranks want it too.
        with try_lock(folder.with_suffix(".lock"), patience=inf):
            if not folder.exists():
                from burnish.models.lora_merge import merge_lora

                merge_lora(self.root / str(found.path), self._source(found.base), self._content_id(found.base), folder)
        return folder

    def _source(self, found: Location) -> ModelSource:
        return ModelSource(found.hub or str(self._path(found)), found.commit, self.trust_remote_code, found.path)

    def _content_id(self, found: Location) -> str:
        return found.content or found.commit or self.file_id(str(found.path))

    def file_id(self, pattern: str) -> str:
        """Return the same text for a file, a folder or a glob with the same content, imported modules included."""
        own, *modules = map(self._file_hash, [pattern, *imported_by(self.root, [pattern])])
        return digest(own, modules) if modules else own

    def _file_hash(self, pattern: str) -> str:
        if known := self.watch.hashes.get(whole := self.root / pattern):
            # A folder's hash leaves out linked folders and ignored files, which are watched apart.
            inside = [md5 for path, md5 in sorted(self.watch.hashes.items()) if whole in path.parents]
            return digest(known, inside) if inside else known
        hashes = []
        for path in matching_files(self.root, pattern):
            with path.open("rb") as file:
                hashes.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
        return digest(hashes)

    def is_foreign(self, name: str) -> bool:
        """Whether a model lacks the recipe's chat format."""
        found = self.inputs[name]
        return found.is_foreign or not (found.stage or found.has_own_format)

    def served_folder(self, name: str) -> Path:
        """A model with the chat format in which it is measured."""
        if not self.is_foreign(name):
            return self.path(name)
        from burnish.models.saving import save_with_format

        save_with_format(self.model(name), self.chat, self.scratch / "model")
        return self.scratch / "model"

    def adapter(self, name: str) -> Path | None:
        """A model's LoRA adapter, if it has one."""
        found = self.inputs[name]
        folder = self.root / str(found.path)
        if found.base:
            return folder
        return beside if found.stage and (beside := folder.with_name("adapter")).is_dir() else None

    def chat_for(self, name: str) -> ChatFormat:
        return ChatFormat() if self.inputs[name].has_own_format else self.chat
