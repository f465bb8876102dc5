"""A recipe's JSON Schema, for completion in editors. `check` remains the judge of what is valid."""

import dataclasses
import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from burnish.kinds.registry import kind_names, load_kind
from burnish.kinds.training import TrainingStage
from burnish.recipe.loading import TopLevel


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_text() -> str:
    """A definition a line, which keeps the file short and its changes easy to see."""
    schema = recipe_schema()
    definitions = ",\n".join(f"{json.dumps(name)}: {json.dumps(one)}" for name, one in schema.pop("$defs").items())
    return f'{json.dumps(schema)[:-1]}, "$defs": {{\n{definitions}\n}}}}\n'


def recipe_schema() -> dict[str, Any]:
    """Nothing is required and anything may be null, since a recipe that extends another says only what differs."""
    kinds = {name: load_kind(name) for name in kind_names()}
    models: list[Any] = [(model, "validation") for model in (TopLevel, *kinds.values())]
    references, whole = models_json_schema(models, schema_generator=_Untitled)
    definitions = whole["$defs"]
    by_kind = []
    for name, kind in kinds.items():
        properties = definitions[(reference := references[kind, "validation"])["$ref"].rpartition("/")[2]]["properties"]
        properties |= {
            "kind": {"const": name},
            "frozen": {"type": "boolean"},
            "resources": {"$ref": "#/$defs/Resources"},
        }
        if issubclass(kind, TrainingStage):
            properties |= _library_fields(kind, definitions)
        by_kind.append(
            {"if": {"type": "object", "properties": {"kind": {"const": name}}, "required": ["kind"]}, "then": reference}
        )
    for definition in definitions.values():
        definition.pop("required", None)
        for field in definition.get("properties", {}).values():
            if field is not True and isinstance(field.get("type"), str):
                field["type"] = [field["type"], "null"]
    top = definitions.pop(TopLevel.__name__)
    stage = {"type": ["object", "null"], "properties": {"kind": {"enum": list(kinds)}}, "allOf": by_kind}
    top["properties"]["stages"] = {"type": "object", "additionalProperties": stage}
    return {"$schema": GenerateJsonSchema.schema_dialect, **top, "title": "burnish recipe", "$defs": definitions}


def _library_fields(kind: type[TrainingStage], definitions: dict[str, Any]) -> dict[str, Any]:
    """Names alone, from the installed TRL and PEFT."""
    from peft import LoraConfig

    from burnish.models.lora import OWNED
    from burnish.training.config import owned_fields

    def names(config: Any, owned: Any) -> dict[str, bool]:
        return {field.name: True for field in dataclasses.fields(config) if field.init and field.name not in owned}

    config = kind.model_construct().method().config_class  # type: ignore[call-arg]
    definitions["Lora"] = {"type": ["object", "boolean", "null"], "properties": names(LoraConfig, OWNED)}
    validation = {"anyOf": [{"$ref": "#/$defs/Validation"}, {"type": ["boolean", "null"]}]}
    return {
        "validation": validation,
        "trainer": {"type": "object", "properties": names(config, owned_fields(config))},
        "lora": {"$ref": "#/$defs/Lora"},
    }
