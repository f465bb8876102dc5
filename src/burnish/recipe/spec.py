"""A job's spec: the file that `burnish plan` writes, and that the job's process reads in place of the recipe."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError

from burnish.core.settings import Settings
from burnish.data.tokenization.chat import ChatFormat
from burnish.errors import UserError
from burnish.kinds.context import Location
from burnish.kinds.registry import load_kind
from burnish.kinds.stage import Stage
from burnish.plugins import activate
from burnish.recipe.loading import PLAN
from burnish.system.storage import as_json
from burnish.user_code.imports import refuse_untracked_imports

PLANNED_BY_ANOTHER_VERSION = "Another version of burnish planned this stage. Run `burnish plan`, then try again."
_ORDERED = ("args", "template_args", "json_schema")


class Spec(Settings):
    """All that decides a job's outputs, apart from the content of its `deps`.

    DVC reruns the job when the spec's text changes. Defaults are left out of that text, so that a new setting does
    not make old jobs stale.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: Literal[1]
    recipe: str
    stage: str
    job: str = Field(alias="step")  # the stored key, which is part of every job's identity
    folder: str  # of its outputs
    kind: str
    revision: int
    settings: dict[str, Any]
    defaults: dict[str, int] = Field(default_factory=dict)  # see `Stage.default_revisions`
    seed: int = 0
    chat: ChatFormat = ChatFormat()
    trust_remote_code: bool = False
    inputs: dict[str, Location] = Field(default_factory=dict)
    training_data: dict[str, Location] = Field(default_factory=dict)
    dataset_commits: dict[str, str | None] = Field(default_factory=dict)
    # The kind and settings of each input that is wanted with them.
    stages: dict[str, tuple[str, dict[str, Any]]] = Field(default_factory=dict)
    plugins: dict[str, str | None] = Field(default_factory=dict)  # packages with their versions, and files with None
    variant: str = ""  # for a job of a try, a hash of all that it reads
    is_smoke: bool = False
    # Every path whose content is part of the identity.
    deps: list[str] = Field(default_factory=list)

    @classmethod
    def read(cls, file: Path) -> Self:
        """Read a spec from the file that `burnish plan` wrote."""
        try:
            return cls.model_validate_json(file.read_bytes())
        except (OSError, ValidationError) as error:
            raise UserError(f"{file} is not a stage's spec. `burnish plan` writes the specs again.") from error

    @property
    def name(self) -> str:
        """The job's name in the graph. In a variant it ends with `~HASH`."""
        return f"{self.job}~{self.variant}" if self.variant else self.job

    @property
    def plan_folder(self) -> str:
        """The folder that holds this spec's file."""
        return f"{self.folder}/{PLAN}" if self.variant else f"out/{self.recipe}/{PLAN}"

    def data(self) -> dict[str, Any]:
        """Return the spec as JSON data, without defaults and with its keys sorted."""
        return _sorted(self.model_dump(mode="json", exclude_defaults=True))

    def text(self) -> str:
        """Return the content of the spec's file."""
        return as_json(self.data())

    def activate_plugins(self, root: Path) -> None:
        """Load its plugins. From here on the user's code may import only the workspace modules in `deps`."""
        refuse_untracked_imports(root, self.deps)
        activate(root, [file for file, version in self.plugins.items() if version is None])

    def load_input_stages(self) -> dict[str, Stage]:
        """Return the settings of the input stages that the job reads `with_settings`."""
        return {name: load_kind(kind).model_validate(settings) for name, (kind, settings) in self.stages.items()}

    def load_stage(self) -> Stage:
        """Return the job's settings as an instance of its kind, or of the kind's `part_class`."""
        kind = load_kind(self.kind)
        if kind.revision != self.revision:
            raise UserError(PLANNED_BY_ANOTHER_VERSION)
        is_part = self.job != self.stage
        stage_class = kind.part_class if is_part and kind.part_class else kind
        return stage_class.model_validate(self.settings)


def _sorted(value: Any, keep_order: bool = False) -> Any:
    """Sort the keys of nested data, so that reordering a recipe's keys reruns nothing.

    Those of `_ORDERED` keep their order, since rewards, templates and constrained completions depend on it.
    """
    if isinstance(value, dict):
        names = list(value) if keep_order else sorted(value)
        return {name: _sorted(value[name], keep_order or name in _ORDERED) for name in names}
    return [_sorted(item, keep_order) for item in value] if isinstance(value, list) else value
