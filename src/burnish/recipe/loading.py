"""Read a recipe, and check every setting that can be checked quickly."""

import difflib
import os
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import Field

from burnish import plugins
from burnish.core.settings import Resources, Settings
from burnish.data.tokenization.chat import ChatFormat
from burnish.errors import SettingError, UserError, suggest, under
from burnish.kinds.registry import kind_names, load_kind
from burnish.kinds.stage import BASE, Stage
from burnish.recipe.document import Document
from burnish.recipe.validation import validated
from burnish.recipe.workspace import Workspace

PLAN = "plan"  # the DVC stage that writes the specs, and their folder
PART_SEPARATOR = "--"  # in the name of a part's job, as in eval--sft
_RESERVED = {BASE: "the recipe's model", PLAN: "the DVC stage that reads the recipe"}


class TopLevel(ChatFormat):
    """The keys at the top level of a recipe."""

    # `read_document` has already followed `extends`. It is a field so that hints and the schema know it.
    extends: str | None = Field(
        None,
        description="Another recipe, whose settings this one inherits. Mappings merge, `null` removes a key, and "
        "anything else replaces.",
    )
    model: str = Field(
        min_length=1,
        description="The model that stages call `base`: a Hub id (also as `ID@REVISION`), a folder, or a stage that "
        "makes a model.",
    )
    seed: int = Field(0, ge=0, lt=2**32, description="The seed for splits, samples of rows, shuffles and generation.")
    trust_remote_code: bool = Field(False, description="Whether a model's own Python files may run.")
    resources: Resources = Field(Resources(), description="How every stage uses the machine, unless it sets its own.")
    plugins: list[str] = Field(
        default_factory=list, description="Python files that add kinds, rewards, shapes, callbacks or trainers."
    )
    stages: dict[Any, Any] = Field(
        min_length=1,
        description="The stages, by names that you choose. Their order follows from the references between them.",
    )


class EntrySettings(Settings):
    """The keys that every stage has besides the settings of its kind.

    This declares them for the schema and the settings reference. `_entry` reads them, with messages of its own.
    """

    kind: str = Field(description="What the stage does: a built-in kind, or one that a plugin adds.")
    resources: Resources = Field(
        Resources(), description="How this stage uses the machine. Each key overrides that of the recipe's `resources`."
    )
    frozen: bool = Field(
        False, description="Keep the outputs of the stage's last run, whatever happens to its settings and inputs."
    )


@dataclass(frozen=True)
class Entry:
    """One of a recipe's stages, with the keys that are not settings of its kind."""

    kind: str
    stage: Stage
    resources: Resources
    is_frozen: bool = False


@dataclass(frozen=True)
class Recipe:
    """A recipe whose settings have been checked. The references between its stages are resolved by `build_graph`."""

    workspace: Workspace
    file: Path
    document: Document
    model: str
    seed: int
    chat: ChatFormat
    trust_remote_code: bool
    entries: dict[str, Entry]
    resources: Resources = field(default_factory=Resources)
    is_smoke: bool = False
    plugins: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The recipe's name, which is the stem of its file."""
        return self.file.stem

    def placing(self, stage: str) -> AbstractContextManager[None]:
        """Give any `SettingError` about this stage's settings its file and line."""
        return self.document.placing("stages", stage)


def read_document(workspace: Workspace, file: Path) -> Document:
    """Read a recipe file and those that it extends, without checking their settings."""
    return _with_parents(workspace, Document.read(file, workspace.relative(file)))


def _with_parents(workspace: Workspace, document: Document, children: tuple[str, ...] = ()) -> Document:
    """Return the document linked to the one that it extends. `children` are the files that have led to it."""
    named = document.data.get("extends")
    if named is None:
        return replace(document, parent=None) if document.parent else document
    known = {workspace.relative(recipe): recipe for recipe in workspace.recipes()}
    matches = [recipe for recipe in known.values() if named in (recipe.stem, recipe.name)]
    file = matches[0] if matches else workspace.root / str(named)
    name = workspace.relative(Path(os.path.normpath(file)))
    with document.placing("extends"):
        if not file.is_file():
            raise SettingError((), f"is {named}, which is not a recipe's file.{suggest(str(named), known)}")
        if name in (*children, document.name):
            raise SettingError((), f"is {named}, which makes a circle.")
    parent = _with_parents(workspace, Document.read(file, name), (*children, document.name))
    return replace(document, parent=parent)


def load_recipe(workspace: Workspace, file: Path, edited: Document | None = None) -> Recipe:
    """Read and check a recipe, and activate its plugins. `edited` is used in place of the file's text, if given.

    The working folder must be the workspace, from which a recipe's paths count.
    """
    document = _with_parents(workspace, edited) if edited else read_document(workspace, file)
    with document.placing():
        top = validated(TopLevel, document.whole, "recipe")
        chat = ChatFormat(**top.model_dump(include=set(ChatFormat.model_fields)))
        chat.verify()
        plugins.activate(workspace.root, top.plugins)
        _check_trainer_plugins()
    entries: dict[str, Entry] = {}
    for name, settings in top.stages.items():
        with document.placing("stages", name):
            _check_name(name, list(entries))
            entries[name] = _entry(settings, top.resources)
    return Recipe(
        workspace,
        file,
        document,
        top.model,
        top.seed,
        chat,
        top.trust_remote_code,
        entries,
        top.resources,
        plugins=tuple(top.plugins),
    )


def _check_trainer_plugins() -> None:
    for kind in plugins.added("trainer"):
        if kind not in kind_names() or not hasattr(load_kind(kind), "trainer_class"):
            raise UserError(f"A plugin replaces the trainer of {kind}, which is not a kind that trains.")


def _check_name(name: Any, earlier: list[str]) -> None:
    if not isinstance(name, str):
        raise SettingError((), "is not text. Put the stage's name in quotes.")
    if name.lower() in _RESERVED:
        raise SettingError((), f"takes the name of {_RESERVED[name.lower()]}. Rename the stage.")
    if not re.fullmatch(r"\w([\w -]{0,62}\w)?", name) or PART_SEPARATOR in name:
        raise SettingError((), "cannot name a DVC stage. Use up to 64 letters, digits, spaces, _ and single -.")
    if name.lower() in map(str.lower, earlier):
        raise SettingError((), "differs from another stage's name only in case, which some disks ignore.")


def _entry(settings: Any, shared: Resources) -> Entry:
    """Check one stage's settings. `shared` are the recipe's resources, which the stage's own override."""
    if not isinstance(settings, dict):
        raise SettingError((), "should be a mapping of settings, such as {kind: sft, data: data}.")
    if "kind" not in settings:
        for key in settings:
            if difflib.get_close_matches(str(key), ["kind"]):
                raise SettingError((key,), "is not a setting. Did you mean kind?")
        raise SettingError(("kind",), f"is missing. Choose from: {', '.join(kind_names())}.")
    kind_settings = dict(settings)
    kind = str(kind_settings.pop("kind"))
    overrides = kind_settings.pop("resources", {})
    is_frozen = kind_settings.pop("frozen", False)
    if not isinstance(is_frozen, bool):
        raise SettingError(("frozen",), f"is {is_frozen!r:.40}. It should be true or false.")
    with under("resources"):
        resources = _overridden(shared, overrides, kind)
    stage = validated(load_kind(kind), kind_settings, kind, also_known=["resources", "frozen"])
    return Entry(kind, stage, resources, is_frozen)


def _overridden(shared: Resources, overrides: Any, kind: str) -> Resources:
    if isinstance(overrides, dict):
        for name in overrides:
            if name not in Resources.model_fields and name in load_kind(kind).model_fields:
                raise SettingError((name,), f"is a setting of the {kind} stage itself. Move it out of `resources`.")
    changes = validated(Resources, overrides, "resources").model_dump(exclude_unset=True)
    return shared.model_copy(update=changes)
