"""The interface of a stage kind.

A kind is a subclass of `Stage`: its fields are the recipe's settings, and `run` does the work. Everything else
here is asked for `status` too, so a kind imports torch only inside `verify`, `warm_up`, `run` and the two
`estimate_` methods.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from pydantic import Field

from burnish.core.settings import Resources, Settings
from burnish.data.records import DatasetType, Shape
from burnish.errors import Key
from burnish.kinds.context import Context, Location
from burnish.plugins import Use

if TYPE_CHECKING:
    from burnish.training.memory.workload import Role, Workload

BASE = "base"
RECEIPT = "receipt.json"
ORIGIN = ".origin"  # among a stage's inputs, the model from which its model was trained


class Product(StrEnum):
    dataset = "dataset"
    files = "folder of files"
    model = "model"
    reward_model = "reward model"
    evaluation = "evaluation"
    release = "release"

    @property
    def output(self) -> str:
        """The output of a stage on which later stages depend."""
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
    """A setting that names a stage or, for a model, `base`, a Hub id or a folder."""

    key: Key
    name: str
    accepts: tuple[Product, ...]
    dataset_type: DatasetType | None = None  # how a dataset is read
    with_training_data: bool = False  # also give the stage every dataset on which this model was trained
    passed_on: bool = False  # also give this input to stages that read this stage
    with_settings: bool = False  # also give the stage this stage's settings, files and other outputs
    with_origin: bool = False  # also give it `ORIGIN`


class HubDataset(NamedTuple):
    key: Key
    id: str
    revision: str | None

    @property
    def name(self) -> str:
        return f"{self.id}@{self.revision}" if self.revision else self.id


@dataclass(frozen=True)
class Result:
    metrics: dict[str, Any] = field(default_factory=dict)
    card: str = ""  # Markdown
    summary: str = ""  # one line for the terminal


@dataclass(frozen=True)
class Estimate:
    """What `burnish check` can tell of a stage without running it."""

    rows: int | None = None
    tokens: int | None = None
    steps: int | None = None
    memory: int | None = None  # bytes on the device of the largest rank
    disk: int = 0
    workload: "Workload | None" = None  # from which `check` works out other resources and other devices


class Stage(Settings):
    revision: ClassVar[int] = 1  # raise it when a change of code alters results
    uses_device: ClassVar[bool] = False
    shares_work: ClassVar[bool] = False  # whether `run` can be called by several ranks, with `context.team`
    uses_chat: ClassVar[bool] = True  # whether the recipe's seed and chat format are part of its identity
    runs_in_check: ClassVar[bool] = False  # whether `check` may run it in scratch space
    roles: ClassVar["Mapping[str, Role]"] = {}  # by setting, the second models that are not held as a reward model is
    part_class: ClassVar["type[Stage] | None"] = None

    deps: list[str] = Field(default_factory=list)

    @abstractmethod
    def product(self) -> Product: ...

    @abstractmethod
    def run(self, context: Context) -> Result:
        """Write `outputs` into `context.out`."""

    def inputs(self) -> list[Input]:
        return []

    def files(self) -> dict[Key, str]:
        """The user's files, folders and globs that it reads."""
        return {("deps", index): path for index, path in enumerate(self.deps)}

    def plugin_uses(self) -> list[Use]:
        """The rewards, shapes and callbacks that its settings name. A plugin behind one is part of its identity."""
        return []

    def hub_datasets(self) -> list[HubDataset]:
        return []

    def outputs(self) -> list[str]:
        """Besides metrics.json, manifest.json and README.md, which every stage has."""
        return [self.product().output]

    def main_output(self) -> str:
        """The one on which later stages depend."""
        return self.product().output

    def merges_into(self, output: str) -> str | None:
        """If this output is only an adapter, the input that it adapts."""
        return None

    def for_smoke(self) -> Self:
        """The stage cut down to a few rows and steps."""
        return self

    def uses_input_names(self) -> bool:
        """Return whether its outputs depend on what its input stages are called. If not, a rename reuses them."""
        return self.product().output != Product.model.output

    def moved(self, out: Path, inputs: Mapping[str, Location]) -> None:
        """Its outputs were made elsewhere, from the same inputs. Correct the paths that they hold."""

    def shapes(self) -> set[Shape] | None:
        """The shapes of the records that it makes, if its settings tell."""
        return None

    def parts(self) -> "dict[str, Stage]":
        """Pieces of `part_class` that DVC runs and caches one by one. `run` then only gathers their outputs."""
        return {}

    def needs_registry(self) -> bool:
        """Return whether it is a gate: it registers models, and writes a receipt that names the champion."""
        return self.product() is Product.release

    def registered_name(self) -> str | None:
        """Return the name under which a gate registers models. None means the recipe's name."""
        return getattr(self, "name", None)

    def always_runs(self) -> bool:
        return False

    def check_wiring(self, stages: "Mapping[str, Stage]") -> None:
        """Raise a `SettingError` if a setting does not suit the stages that this one reads."""

    def needs_verifying(self) -> bool:
        return False

    def verify(self, root: Path) -> None:
        """Raise a `SettingError` for what only slow imports can find. A pass is remembered."""

    def check_data(self, context: Context) -> None:
        """Raise a `UserError` for datasets that it will refuse. The context has only the inputs that are ready."""

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        """Raise a `SettingError` for those that cannot be honoured. Give what the user should know of the others."""
        return []

    def extra_devices(self, resources: Resources, device_type: str) -> int:
        """How many it needs besides its own."""
        return 0

    def warm_up(self) -> None:
        """Import what `run` needs, while another stage may still hold the device."""

    def estimate_on_data(self, context: Context) -> Estimate:
        return Estimate()

    def estimate_from_config(self, context: Context) -> Estimate:
        """What its settings and its models' configs tell, without rows or a tokenizer."""
        return Estimate()
