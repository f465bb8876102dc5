"""Read a recipe, and check every setting that can be checked quickly."""

import os
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import Field

from burnish import plugins
from burnish.core.settings import Resources
from burnish.data.tokenization.chat import ChatFormat
from burnish.errors import SettingError, UserError, suggest, under
from burnish.kinds.registry import kind_names, load_kind
from burnish.kinds.stage import BASE, Stage
from burnish.recipe.document import Document
from burnish.recipe.validation import validated
from burnish.recipe.workspace import Workspace

PLAN = "plan"
PART_SEPARATOR = "--"
_RESERVED = {BASE: "the recipe's model", PLAN: "the DVC stage that reads the recipe"}


class TopLevel(ChatFormat):
    extends: str | None = None  # `read_document` has followed it
    model: str = Field(min_length=1)
    seed: int = Field(0, ge=0, lt=2**32)
    trust_remote_code: bool = False
    resources: Resources = Resources()
    plugins: list[str] = Field(default_factory=list)
    stages: dict[Any, Any] = Field(min_length=1)


@dataclass(frozen=True)
class Entry:
    """One of a recipe's stages."""

    kind: str
    stage: Stage
    resources: Resources
    is_frozen: bool = False


@dataclass(frozen=True)
class Recipe:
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
        return self.file.stem

    def placing(self, stage: str) -> AbstractContextManager[None]:
        return self.document.placing("stages", stage)


def read_document(workspace: Workspace, file: Path) -> Document:
    return _with_parents(workspace, Document.read(file, workspace.relative(file)))


def _with_parents(workspace: Workspace, document: Document, children: tuple[str, ...] = ()) -> Document:
    if (named := document.data.get("extends")) is None:
        return replace(document, parent=None) if document.parent else document
    known = {workspace.relative(one): one for one in workspace.recipes()}
    file = next((one for one in known.values() if named in (one.stem, one.name)), workspace.root / str(named))
    name = workspace.relative(Path(os.path.normpath(file)))
    with document.placing("extends"):
        if not file.is_file():
            raise SettingError((), f"is {named}, which is not a recipe's file.{suggest(str(named), known)}")
        if name in (*children, document.name):
            raise SettingError((), f"is {named}, which makes a circle.")
    return replace(document, parent=_with_parents(workspace, Document.read(file, name), (*children, document.name)))


def load_recipe(workspace: Workspace, file: Path, edited: Document | None = None) -> Recipe:
    """The working folder must be the workspace, from which a recipe's paths count."""
    document = _with_parents(workspace, edited) if edited else read_document(workspace, file)
    with document.placing():
        top = validated(TopLevel, document.whole, "recipe")
        chat = ChatFormat(**top.model_dump(include=set(ChatFormat.model_fields)))
        chat.verify()
        plugins.activate(workspace.root, top.plugins)
        _check_replacements()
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


def _check_replacements() -> None:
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
    if not isinstance(settings, dict):
        raise SettingError((), "should be a mapping of settings, such as {kind: sft, data: data}.")
    if "kind" not in settings:
        for misspelt in (key for key in settings if suggest(str(key), ["kind"]).startswith(" Did")):
            raise SettingError((misspelt,), "is not a setting. Did you mean kind?")
        raise SettingError(("kind",), f"is missing. Choose from: {', '.join(kind_names())}.")
    own = dict(settings)
    kind, overrides = str(own.pop("kind")), own.pop("resources", {})
    if not isinstance(is_frozen := own.pop("frozen", False), bool):
        raise SettingError(("frozen",), f"is {is_frozen!r:.40}. It should be true or false.")
    with under("resources"):
        for name in overrides if isinstance(overrides, dict) else ():
            if name not in Resources.model_fields and name in load_kind(kind).model_fields:
                raise SettingError((name,), f"is a setting of the {kind} stage itself. Move it out of `resources`.")
        changes = validated(Resources, overrides, "resources").model_dump(exclude_unset=True)
    return Entry(
        kind,
        validated(load_kind(kind), own, kind, ["resources", "frozen"]),
        shared.model_copy(update=changes),
        is_frozen,
    )
