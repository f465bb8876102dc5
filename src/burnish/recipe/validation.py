"""Validate settings with Pydantic, and turn its errors into messages that name the key, the cause and the fix."""

from collections.abc import Iterable
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from burnish.core.settings import Resources
from burnish.errors import Key, SettingError, suggest

M = TypeVar("M", bound=BaseModel)


def validated(model: type[M], data: Any, title: str, also_known: Iterable[str] = ()) -> M:
    """Return `data` as an instance of `model`, or raise a `SettingError` for its first mistake.

    `title` is what messages call these settings. `also_known` are further keys to offer for a misspelt one.
    """
    try:
        return model.model_validate(data)
    except ValidationError as invalid:
        # A misspelt key also shows up as a missing one, so report unknown keys first.
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
    key = _written_part(error["loc"], data)
    message = error["msg"].removeprefix("Value error, ").rstrip(".")
    match error["type"]:
        case "extra_forbidden":
            owner = _model_at(model, key[:-1])
            if owner is model:
                raise _unknown_setting(key, title, [*model.model_fields, *also_known])
            raise _unknown_setting(key, owner.__name__.lower(), list(owner.model_fields))
        case "missing":
            raise SettingError(error["loc"], "is missing.")
        case "value_error":
            raise SettingError(key, f"is wrong: {message}.")
        case "model_type" | "dict_type":
            raise SettingError(key, f"is {_shown(error['input'])}, and should be a mapping of keys to values.")
    raise SettingError(key, f"is {_shown(error['input'])}. {message.replace('Input should', 'It should')}.")


def _unknown_setting(key: Key, title: str, known: list[str]) -> SettingError:
    is_resource = "resources" in known and key[-1] in Resources.model_fields
    hint = " Put it under `resources`." if is_resource else suggest(str(key[-1]), known)
    article = "an" if title[0] in "aeiou" else "a"
    return SettingError(key, f"is not {article} {title} setting.{hint}")


def _shown(value: Any) -> str:
    return "empty" if value is None else f"{value!r:.60}"


def _written_part(location: Key, data: Any) -> Key:
    """Return the keys of an error's location that the recipe has. Pydantic adds the names of a union's members."""
    key: list[str | int] = []
    for part in location:
        if (isinstance(data, dict) and part in data) or (isinstance(data, list) and part in range(len(data))):
            key.append(part)
            data = data[part]  # type: ignore[index]
    return tuple(key)


def _model_at(model: type[BaseModel], key: Key) -> type[BaseModel]:
    """Return the nested settings class that `key` leads to."""
    for part in key:
        if part in model.model_fields:
            model = _model_in(model.model_fields[str(part)].annotation) or model
    return model


def _model_in(annotation: Any) -> type[BaseModel] | None:
    """Return the first settings class in a type such as `list[Reward]`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
