"""Write the manual's settings reference from the Pydantic models.

Run it as `python -m burnish.recipe.settings_reference docs/reference/settings.md`.
"""

import argparse
import dataclasses
import inspect
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from burnish.core.settings import Shorthand
from burnish.kinds.dataset import DatasetStage
from burnish.kinds.generating import GeneratingStage
from burnish.kinds.online import OnlineStage
from burnish.kinds.registry import kind_names, load_kind
from burnish.kinds.stage import Stage
from burnish.kinds.training import OfflineStage, PairStage, TrainingStage
from burnish.recipe.loading import EntrySettings, TopLevel
from burnish.recipe.schema import description_of, trainer_config_class

Model = type[BaseModel]

# The base classes whose settings are listed once, for all of their kinds. Each comes after its own bases.
_SHARED: dict[Model, str] = {
    DatasetStage: "Reading a dataset",
    TrainingStage: "Training",
    OfflineStage: "Offline training",
    PairStage: "Training on pairs",
    OnlineStage: "Online training",
}
_PASSED_THROUGH = "Trainer and LoRA settings"
_TYPE_NAMES = {"string": "text", "integer": "integer", "number": "number", "boolean": "boolean"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}

_INTRODUCTION = """\
<!-- Generated from the code by burnish.recipe.settings_reference. Edit the fields' descriptions, not this file. -->

# Settings

This page lists every key that a recipe can hold. An unknown key is an error. An empty default means that the \
setting is unset, and its description says what happens then.

Wherever a setting names a model, it takes `base`, a stage, a Hub id (also as `ID@REVISION`), a folder, \
`STAGE@RUN` for an earlier run's model, or `STAGE/step-N` for a kept step. Paths count from the workspace."""

# The fields whose default in the config's class a stage never gets.
_CHOSEN = ("learning_rate", "value_learning_rate")
_PASSED_THROUGH_TEXT = """\
`trainer` and `lora` pass their keys on to other libraries, so the installed versions decide which keys exist.

- `trainer` takes the fields of the config class that each kind names above. All of these extend Transformers' \
`TrainingArguments`, which has `learning_rate`, `lr_scheduler_type`, `warmup_steps`, `max_steps` and `optim`. \
The defaults are those of the class, except that `disable_dropout` is true and that burnish \
[chooses](../concepts/defaults.md) the learning rate, the warm-up and the epochs.
- `lora` takes the fields of `peft.LoraConfig`, such as `r` and `lora_alpha`. The defaults are PEFT's, except that \
`target_modules` is every linear layer but the head and `lora_alpha` is 32.

To read a class's fields with their defaults, give its name to pydoc:

    python -m pydoc trl.DPOConfig

burnish sets some fields itself: those for saving, logging, evaluation, seeds, lengths, precision, batches per \
device, distribution and vLLM. `burnish check` refuses them, and names the setting to use instead. `burnish schema` \
prints a JSON Schema that lists the accepted keys of each kind, from which an editor can complete them."""


def settings_page() -> str:
    """Return the whole reference as Markdown. This imports every trainer."""
    kinds = built_in_kinds()
    nested = nested_models([TopLevel, *kinds.values()])
    blocks = [_INTRODUCTION, _contents(kinds, nested)]
    blocks += ["## Top level", _table(_rows(TopLevel))]
    blocks += ["## Every stage", _table(_rows(EntrySettings) + _rows(Stage))]
    blocks.append("## Kinds")
    for name, kind in kinds.items():
        blocks += _kind_section(name, kind)
    blocks.append("## Shared settings")
    for base, title in _SHARED.items():
        users = ", ".join(_kind_link(name) for name, kind in kinds.items() if issubclass(kind, base))
        blocks += [f"### {title}", f"For {users}.", _table(_unshared_rows(base))]
    blocks.append("## Nested settings")
    for model in nested:
        blocks += _nested_section(model)
    blocks += [f"## {_PASSED_THROUGH}", _PASSED_THROUGH_TEXT]
    return "\n\n".join(blocks) + "\n"


def built_in_kinds() -> dict[str, type[Stage]]:
    """Return the kinds that ship with burnish, by name, leaving out those of other installed packages."""
    kinds = {name: load_kind(name) for name in kind_names()}
    return {name: kind for name, kind in kinds.items() if kind.__module__.startswith("burnish.tasks.")}


def nested_models(models: Iterable[Model]) -> list[Model]:
    """Return the settings classes that the fields of these hold, at any depth, sorted by name."""
    nested: set[Model] = set()
    unread = list(models)
    while unread:
        for field in unread.pop().model_fields.values():
            new = set(_models_in(field.annotation)) - nested
            nested |= new
            unread += new
    return sorted(nested, key=lambda model: model.__name__)


def _models_in(annotation: Any) -> Iterator[Model]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _contents(kinds: Iterable[str], nested: Iterable[Model]) -> str:
    lines = [
        f"{_link('Top level')} and {_link('Every stage', 'every stage')}",
        "Kinds: " + ", ".join(map(_kind_link, kinds)),
        "Shared settings: " + ", ".join(_link(title, title.lower()) for title in _SHARED.values()),
        "Nested settings: " + ", ".join(_nested_link(model.__name__) for model in nested),
        _link(_PASSED_THROUGH) + ", which go to TRL, Transformers and PEFT",
    ]
    return "\n".join(f"- {line}" for line in lines)


def _kind_section(name: str, kind: type[Stage]) -> list[str]:
    """Return a kind's heading, what it does, the shared settings that it takes, and a table of its own."""
    sentences = [_summary(kind)]
    shared = [_link(title, title.lower()) for base, title in _SHARED.items() if issubclass(kind, base)]
    if shared:
        sentences.append(f"It takes the shared settings for {_listed(shared, 'and')}.")
    if issubclass(kind, GeneratingStage):
        sentences.append(f"Its default `generation.temperature` is {kind.default_temperature:g}.")
    blocks = [f"### `{name}`", " ".join(sentences)]
    if issubclass(kind, TrainingStage):
        blocks.append(_trainer_note(trainer_config_class(kind)))
    if rows := _unshared_rows(kind):
        blocks.append(_table(rows))
    return blocks


def _trainer_note(config: Any) -> str:
    """Return a sentence that says which fields a kind's `trainer` takes."""
    trainer = _link(_PASSED_THROUGH, "`trainer`")
    if not config.__module__.startswith("burnish."):
        # Where TRL exports the class, such as trl or trl.experimental.orpo.
        package = config.__module__.rpartition(".")[0].removesuffix(".trainer")
        return f"Its {trainer} takes the fields of `{package}.{config.__name__}`."
    declared = inspect.get_annotations(config)
    fields = [field for field in dataclasses.fields(config) if field.name in declared and field.name not in _CHOSEN]
    if not fields:
        return f"Its {trainer} takes the fields of `TrainingArguments`."
    defaults = ", ".join(f"`{field.name}: {_as_yaml(field.default)}`" for field in fields)
    return (
        f"Its {trainer} takes the fields of `{config.__module__}.{config.__name__}`, which adds these defaults to "
        f"`TrainingArguments`: {defaults}."
    )


def _nested_section(model: Model) -> list[str]:
    summary = _summary(model)
    if issubclass(model, Shorthand):
        summary += f" In place of the mapping, a recipe can write the value of `{model.bare_field}` alone."
    return [f"### {model.__name__} settings", summary.strip(), _table(_rows(model))]


def _summary(model: Model) -> str:
    """Return the first paragraph of a class's own docstring, on one line."""
    return " ".join((model.__doc__ or "").partition("\n\n")[0].split())


def _unshared_rows(model: Model) -> list[str]:
    """Return the rows of the settings that a class adds to its shared bases, or in which it differs from them."""
    candidates: list[Model] = [Stage, *_SHARED]
    bases = [base for base in candidates if base is not model and issubclass(model, base)]
    shared = {row for base in bases for row in _rows(base)}
    return [row for row in _rows(model) if row not in shared]


def _rows(model: Model) -> list[str]:
    """Return a table row for each of a class's settings, the required ones first."""
    schemas = model.model_json_schema()["properties"]
    fields = sorted(model.model_fields.items(), key=lambda item: not item[1].is_required())
    rows = []
    for name, field in fields:
        cells = [f"`{name}`", _type(schemas[name]), _default(field), description_of(model, name)]
        rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return rows


def _table(rows: list[str]) -> str:
    return "\n".join(["| key | type | default | description |", "|---|---|---|---|", *rows])


def _type(schema: dict[str, Any]) -> str:
    """Describe in words the values that a JSON Schema accepts. Null, which leaves a setting unset, is left out."""
    if "anyOf" in schema:
        return " or ".join(_type(option) for option in schema["anyOf"] if option.get("type") != "null")
    if "$ref" in schema:
        return _nested_link(schema["$ref"].rpartition("/")[2])
    if "enum" in schema:
        return _listed([f"`{_as_yaml(choice)}`" for choice in schema["enum"]], "or")
    if schema["type"] == "array":
        return f"list of {_type(schema['items'])}"
    if schema["type"] == "object":
        return "mapping"
    bounds = ", ".join(f"{sign} {schema[key]}" for key, sign in _BOUNDS.items() if key in schema)
    return f"{_TYPE_NAMES[schema['type']]} {bounds}".strip()


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    # The defaults of nested settings are in their own table.
    if isinstance(default, BaseModel) or default in (None, "", [], {}):
        return ""
    return f"`{_as_yaml(default)}`"


def _as_yaml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _listed(items: list[str], conjunction: str) -> str:
    *leading, last = items
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def _link(heading: str, text: str | None = None) -> str:
    return f"[{text or heading}](#{heading.lower().replace(' ', '-')})"


def _kind_link(name: str) -> str:
    return _link(name, f"`{name}`")


def _nested_link(class_name: str) -> str:
    return _link(f"{class_name} settings", class_name.lower())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path, help="the Markdown file to write")
    parser.parse_args().page.write_text(settings_page(), encoding="utf-8")
