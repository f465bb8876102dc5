"""What a stage is given when it runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from burnish.data.chat import ChatFormat
from burnish.models.source import ModelSource
from burnish.reporting import Reporter
from burnish.settings import Resources, Settings
from burnish.watch import Watch


class Location(Settings):
    """Where an input is: a path from the workspace, or a pinned commit on the Hub."""

    stage: str | None = None
    path: str | None = None
    hub: str | None = None
    commit: str | None = None
    is_foreign: bool = False  # made by a stage that does not know the recipe's chat format


class ModelRegistry(Protocol):
    def find(self, name: str, digest: str) -> int | None: ...

    def register(self, name: str, digest: str, folder: Path, card: str, tags: Mapping[str, str]) -> int:
        """Store a copy of `folder` as a new version."""

    def set_alias(self, name: str, version: int, alias: str) -> None: ...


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

    def path(self, name: str) -> Path:
        return self.root / str(self.inputs[name].path)

    def model(self, name: str) -> ModelSource:
        found = self.inputs[name]
        return ModelSource(found.hub or str(self.path(name)), found.commit, self.trust_remote_code, found.path)

    def content_id(self, name: str) -> str:
        """The same text for inputs with the same content."""
        found = self.inputs[name]
        return str(found.commit or self.watch.hashes[self.path(name)])
