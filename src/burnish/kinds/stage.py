"""The interface of a stage kind.

A kind is a subclass of `Stage`: its fields are the recipe's settings, and `run` does the work. Most other methods
are called by quick commands such as `status` too, so a kind imports torch only inside `verify`, `warm_up`, `run`
and the two `estimate_` methods.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from pydantic import Field

from burnish.core.settings import EffectiveSettings, Resources, Settings
from burnish.data.records import DatasetType, Shape
from burnish.errors import Key
from burnish.kinds.context import Context, Location
from burnish.plugins import Use

if TYPE_CHECKING:
    from burnish.training.memory.workload import Role, Workload

__all__ = ["Estimate", "Input", "Product", "Result", "Stage"]

BASE = "base"  # what stages call the recipe's model
RECEIPT = "receipt.json"  # a gate's verdict
ORIGIN = ".origin"  # the name of the input that `Input.with_origin` adds


class Product(StrEnum):
    """The type of thing that a stage makes. The values are the words that messages use."""

    dataset = "dataset"
    files = "folder of files"
    model = "model"
    reward_model = "reward model"
    evaluation = "evaluation"
    release = "release"

    @property
    def output(self) -> str:
        """The name of the file or folder that holds the product, on which later stages depend."""
        return _OUTPUTS[self]


_OUTPUTS = {
    Product.dataset: "data",
    Product.files: "files",
    Product.model: "model",
    Product.reward_model: "model",
    Product.evaluation: "metrics.json",
    Product.release: RECEIPT,
}


@dataclass(frozen=True)
class Input:
    """Something that a stage reads: another stage's product or, for a model, `base`, a Hub id or a folder."""

    key: Key  # the setting that names it
    name: str  # that setting's value
    accepts: tuple[Product, ...]
    dataset_type: DatasetType | None = None  # how a dataset is read
    with_training_data: bool = False  # also give the stage every dataset on which this model was trained
    passed_on: bool = False  # also give this input to stages that read this stage
    with_settings: bool = False  # also give the stage the settings, files and other outputs of the input's stage
    with_origin: bool = False  # also give the stage, as `ORIGIN`, the model from which this model was trained
    is_trained_on: bool = True  # whether a dataset counts as training data of the model that the stage makes


class HubDataset(NamedTuple):
    """A dataset on the Hub that a stage reads, and that the recipe's lock file therefore pins."""

    key: Key
    id: str
    revision: str | None

    @property
    def name(self) -> str:
        """The name under which it is pinned: `ID` or `ID@REVISION`."""
        return f"{self.id}@{self.revision}" if self.revision else self.id


@dataclass(frozen=True)
class Result:
    """What `Stage.run` returns: the stage's metrics, its card and a summary."""

    metrics: dict[str, Any] = field(default_factory=dict)
    card: str = ""  # Markdown
    summary: str = ""  # one line for the terminal
    # JSON for the manifest and the lineage. Training stages give their effective "settings", and `sft` its "labels".
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Estimate:
    """What `burnish check` can tell of a stage without running it."""

    rows: int | None = None
    tokens: int | None = None
    steps: int | None = None
    memory: int | None = None  # bytes on the device of the largest rank
    disk: int = 0
    workload: "Workload | None" = None  # lets `check` estimate the memory for other resources and devices
    settings: EffectiveSettings = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # such as what it will ask of an endpoint


class Stage(Settings):
    """The base class of every kind. An instance holds the settings of one stage of a recipe.

    A stage's identity is all that decides its outputs: its settings, its kind's revision and the content of what it
    reads. The stage runs again when its identity changes.
    """

    revision: ClassVar[int] = 1  # raise it when a change of code alters results
    uses_device: ClassVar[bool] = False  # whether it runs a model, and so takes a device
    shares_work: ClassVar[bool] = False  # whether `run` can be called by several ranks, with `context.world`
    uses_chat: ClassVar[bool] = True  # whether the recipe's seed and chat format are part of its identity
    runs_in_check: ClassVar[bool] = False  # whether `check` may run it in scratch space
    # For the memory estimate: how the auxiliary model that a setting names is held. The default is as a reward model.
    roles: ClassVar["Mapping[str, Role]"] = {}
    part_class: ClassVar["type[Stage] | None"] = None  # the class of its `parts`

    deps: list[str] = Field(
        default_factory=list, description="Further files, folders or globs whose change makes the stage run again."
    )

    @abstractmethod
    def product(self) -> Product:
        """Return the type of thing that the stage makes."""

    @abstractmethod
    def run(self, context: Context) -> Result:
        """Do the work, and write the stage's `outputs` into `context.out`."""

    def inputs(self) -> list[Input]:
        """Return the stages and models that the stage reads. The graph's edges follow from these."""
        return []

    def files(self) -> dict[Key, str]:
        """Return the user's files, folders and globs that the stage reads, by the setting that names each."""
        return {("deps", index): path for index, path in enumerate(self.deps)}

    def found_files(self, root: Path, cache: Path) -> dict[Key, str]:
        """Return further files and folders that it reads, which only the content of its `files` names."""
        return {}

    def plugin_uses(self) -> list[Use]:
        """Return the rewards, shapes and callbacks that it names. A plugin behind one is part of its identity."""
        return []

    def hub_datasets(self) -> list[HubDataset]:
        """Return the Hub datasets that the stage reads."""
        return []

    def outputs(self) -> list[str]:
        """Return the files and folders that `run` writes. metrics.json, manifest.json and README.md are implied."""
        return [self.product().output]

    def main_output(self) -> str:
        """Return the output on which later stages depend."""
        return self.product().output

    def merges_into(self, output: str) -> str | None:
        """Return the name of the input that `output` adapts, or None if that output is not a bare LoRA adapter."""
        return None

    def default_revisions(self) -> dict[str, int]:
        """Return, by setting, the revision of each changed default that it relies on. They are part of its identity."""
        return {}

    def for_smoke(self) -> Self:
        """Return the stage cut down to a few rows and steps, for a smoke run."""
        return self

    def uses_input_names(self) -> bool:
        """Return whether its outputs depend on what its input stages are called. If not, a rename reuses them."""
        return self.product().output != Product.model.output

    def fix_reused_paths(self, out: Path, inputs: Mapping[str, Location]) -> None:
        """Correct the paths inside outputs that were reused from another stage with the same inputs."""

    def shapes(self) -> set[Shape] | None:
        """Return the shapes of the rows that it makes, or None if its settings do not tell."""
        return None

    def parts(self) -> "dict[str, Stage]":
        """Return the pieces, by label, that run and are cached as separate jobs. `run` then gathers their outputs."""
        return {}

    def needs_registry(self) -> bool:
        """Return whether it is a gate: it registers models, and writes a receipt that names the champion."""
        return self.product() is Product.release

    def registered_name(self) -> str | None:
        """Return the name under which a gate registers models. None means the recipe's name."""
        return getattr(self, "name", None)

    def always_runs(self) -> bool:
        """Return whether the stage runs every time, even when nothing has changed."""
        return False

    def wired(self, name: str, stages: "Mapping[str, Stage]") -> Self:
        """Return the stage, which is called `name`, with the settings filled in that it takes from other stages."""
        return self

    def check_wiring(self, stages: "Mapping[str, Stage]") -> None:
        """Raise a `SettingError` if a setting does not suit the stages that this one reads."""

    def needs_verifying(self) -> bool:
        """Return whether `verify` has anything to check."""
        return False

    def verify(self, root: Path) -> None:
        """Raise a `SettingError` for mistakes that only slow imports can find. A success is cached."""

    def check_data(self, context: Context) -> None:
        """Raise a `UserError` for datasets that it will refuse. The context has only the inputs that are ready."""

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        """Raise a `SettingError` for resources that cannot be honoured, and return notes on the rest."""
        return []

    def extra_devices(self, resources: Resources, device_type: str) -> int:
        """Return how many devices the stage needs besides those of its ranks."""
        return 0

    def warm_up(self) -> None:
        """Import what `run` needs, while another stage may still hold the device."""

    def estimate_on_data(self, context: Context) -> Estimate:
        """Estimate the stage's size from its real rows, for `burnish check`."""
        return Estimate()

    def estimate_from_config(self, context: Context) -> Estimate:
        """Estimate the stage's size from its settings and its models' configs, without rows or a tokenizer."""
        return Estimate()
