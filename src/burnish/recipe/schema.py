"""Build the JSON Schema of recipes, for completion in editors. `burnish check` remains the judge of what is valid."""

import dataclasses
import json
from collections.abc import Container
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from burnish.kinds.registry import kind_names, load_kind
from burnish.kinds.stage import Stage
from burnish.kinds.training import TrainingStage
from burnish.recipe.loading import EntrySettings, TopLevel


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def description_of(model: type[BaseModel], name: str) -> str:
    """Return a setting's description, or an empty string if it has none.

    Pydantic forgets the description when a subclass only changes a field's default, so the bases are searched too.
    """
    for base in model.__mro__:
        field = base.model_fields.get(name) if issubclass(base, BaseModel) else None
        if field and field.description:
            return field.description
    return ""


def trainer_config_class(kind: type[TrainingStage]) -> Any:
    """Return the dataclass whose fields a kind's `trainer` takes. This imports the trainer."""
    return kind.model_construct().method().config_class  # type: ignore[call-arg]


def schema_text() -> str:
    """Return the schema with one definition on each line, which keeps the file short and its changes easy to see."""
    schema = recipe_schema()
    definitions = schema.pop("$defs")
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(definition)}" for name, definition in definitions.items())
    return json.dumps(schema).removesuffix("}") + ', "$defs": {\n' + lines + "\n}}\n"


def recipe_schema() -> dict[str, Any]:
    """Return the JSON Schema of a recipe, with every kind that is installed."""
    kinds = {name: load_kind(name) for name in kind_names()}
    models: list[Any] = [(model, "validation") for model in (TopLevel, *kinds.values())]
    references, generated = models_json_schema(models, schema_generator=_WithoutTitles)
    definitions = generated["$defs"]
    by_kind = []
    for name, kind in kinds.items():
        reference = references[kind, "validation"]
        definition = definitions[reference["$ref"].rpartition("/")[2]]
        _complete_kind(name, kind, definition["properties"], definitions)
        is_this_kind = {"type": "object", "properties": {"kind": {"const": name}}, "required": ["kind"]}
        by_kind.append({"if": is_this_kind, "then": reference})
    for definition in definitions.values():
        _make_optional(definition)
    top = definitions.pop(TopLevel.__name__)
    stage = {"type": ["object", "null"], "properties": {"kind": {"enum": list(kinds)}}, "allOf": by_kind}
    top["properties"]["stages"] = {
        "type": "object",
        "additionalProperties": stage,
        "description": description_of(TopLevel, "stages"),
    }
    return {"$schema": GenerateJsonSchema.schema_dialect, **top, "title": "burnish recipe", "$defs": definitions}


def _complete_kind(name: str, kind: type[Stage], properties: dict[str, Any], definitions: dict[str, Any]) -> None:
    """Add to a kind's `properties` what its Pydantic model does not state."""
    properties["kind"] = {"const": name}
    properties["frozen"] = {"type": "boolean"}
    properties["resources"] = {"$ref": "#/$defs/Resources"}
    if issubclass(kind, TrainingStage):
        properties |= _training_properties(kind, definitions)
    for setting, schema in properties.items():
        if description := description_of(EntrySettings, setting) or description_of(kind, setting):
            schema["description"] = description


def _training_properties(kind: type[TrainingStage], definitions: dict[str, Any]) -> dict[str, Any]:
    """Return the schemas of `validation`, `bema`, `trainer` and `lora`, with the keys of TRL and PEFT."""
    from peft import LoraConfig

    from burnish.models.lora import OWNED
    from burnish.training.config import owned_fields

    config = trainer_config_class(kind)
    definitions["Lora"] = {"type": ["object", "boolean", "null"], "properties": _settable(LoraConfig, OWNED)}
    return {
        "validation": {"anyOf": [{"$ref": "#/$defs/Validation"}, {"type": ["boolean", "null"]}]},
        "bema": {"anyOf": [{"$ref": "#/$defs/Bema"}, {"type": ["boolean", "null"]}]},
        "trainer": {"type": "object", "properties": _settable(config, owned_fields(config))},
        "lora": {"$ref": "#/$defs/Lora"},
    }


def _settable(config: Any, owned: Container[str]) -> dict[str, bool]:
    """Return the fields of a dataclass that burnish does not set itself. The schema `True` accepts any value."""
    return {field.name: True for field in dataclasses.fields(config) if field.init and field.name not in owned}


def _make_optional(definition: dict[str, Any]) -> None:
    """Let every key be missing or null, since a recipe that extends another says only what differs."""
    definition.pop("required", None)
    for schema in definition.get("properties", {}).values():
        if schema is not True and isinstance(schema.get("type"), str):
            schema["type"] = [schema["type"], "null"]
