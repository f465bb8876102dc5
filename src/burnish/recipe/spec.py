"""A step's identity, as `plan` writes it and the stage process reads it."""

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


class Spec(Settings):
    """Defaults are left out of its text, so that a new setting does not make old stages stale."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: Literal[1]
    recipe: str
    stage: str
    job: str = Field(alias="step")  # the stored key, which is part of every job's identity
    folder: str
    kind: str
    revision: int
    settings: dict[str, Any]
    seed: int = 0
    chat: ChatFormat = ChatFormat()
    trust_remote_code: bool = False
    inputs: dict[str, Location] = Field(default_factory=dict)
    training_data: dict[str, Location] = Field(default_factory=dict)
    dataset_commits: dict[str, str | None] = Field(default_factory=dict)
    # The kind and settings of each input that is wanted with them.
    stages: dict[str, tuple[str, dict[str, Any]]] = Field(default_factory=dict)
    plugins: dict[str, str | None] = Field(default_factory=dict)  # packages with their versions, and files
    variant: str = ""  # for a step of a try, a hash of all that it reads
    is_smoke: bool = False
    # Every path whose content is part of the identity.
    deps: list[str] = Field(default_factory=list)

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            return cls.model_validate_json(file.read_bytes())
        except (OSError, ValidationError) as error:
            raise UserError(f"{file} is not a stage's spec. `burnish plan` writes the specs again.") from error

    @property
    def name(self) -> str:
        return f"{self.job}~{self.variant}" if self.variant else self.job

    @property
    def plan_folder(self) -> str:
        return f"{self.folder}/{PLAN}" if self.variant else f"out/{self.recipe}/{PLAN}"

    def data(self) -> dict[str, Any]:
        return _sorted(self.model_dump(mode="json", exclude_defaults=True))

    def text(self) -> str:
        return as_json(self.data())

    def activate_plugins(self, root: Path) -> None:
        """Load its plugins. From here on the user's code may import only the workspace modules in `deps`."""
        refuse_untracked_imports(root, self.deps)
        activate(root, [file for file, version in self.plugins.items() if version is None])

    def load_input_stages(self) -> dict[str, Stage]:
        return {name: load_kind(kind).model_validate(settings) for name, (kind, settings) in self.stages.items()}

    def load_stage(self) -> Stage:
        kind = load_kind(self.kind)
        if kind.revision != self.revision:
            raise UserError("Another version of burnish planned this stage. Run `burnish plan`, then try again.")
        is_part = self.job != self.stage
        return (kind.part_class if is_part and kind.part_class else kind).model_validate(self.settings)


def _sorted(value: Any, keep_order: bool = False) -> Any:
    """The order of keys in a recipe means nothing, except in what is handed on to templates and rewards."""
    if isinstance(value, dict):
        names = list(value) if keep_order else sorted(value)
        return {name: _sorted(value[name], keep_order or name in ("args", "template_args")) for name in names}
    return [_sorted(item, keep_order) for item in value] if isinstance(value, list) else value
