"""Pydantic's findings as messages that name the key, the cause and the mend."""

from collections.abc import Iterable
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from burnish.core.settings import Resources
from burnish.errors import Key, SettingError, suggest

M = TypeVar("M", bound=BaseModel)


def validated(model: type[M], data: Any, title: str, also_known: Iterable[str] = ()) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as invalid:
        # A misspelt key is also a missing one, and the spelling is the news.
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
    key = _written_part(error["loc"], data)
    message = error["msg"].removeprefix("Value error, ").rstrip(".")
    match error["type"]:
        case "extra_forbidden":
            owner = _model_at(model, key[:-1])
            known = [*owner.model_fields, *(also_known if owner is model else ())]
            what = title if owner is model else owner.__name__.lower()
            is_resource = "resources" in known and key[-1] in Resources.model_fields
            hint = " Put it under `resources`." if is_resource else suggest(str(key[-1]), known)
            raise SettingError(key, f"is not {'an' if what[0] in 'aeiou' else 'a'} {what} setting.{hint}")
        case "missing":
            raise SettingError(error["loc"], "is missing.")
        case "value_error":
            raise SettingError(key, f"is wrong: {message}.")
        case "model_type" | "dict_type":
            raise SettingError(key, f"is {_shown(error['input'])}, and should be a mapping of keys to values.")
    raise SettingError(key, f"is {_shown(error['input'])}. {message.replace('Input should', 'It should')}.")


def _shown(value: Any) -> str:
    return "empty" if value is None else f"{value!r:.60}"


def _written_part(location: Key, data: Any) -> Key:
    """Without the names of a union's members, which Pydantic puts among the keys."""
    key: list[str | int] = []
    for part in location:
        if (isinstance(data, dict) and part in data) or (isinstance(data, list) and part in range(len(data))):
            key.append(part)
            data = data[part]  # type: ignore[index]
    return tuple(key)


def _model_at(model: type[BaseModel], key: Key) -> type[BaseModel]:
    for part in key:
        if part in model.model_fields:
            model = _model_in(model.model_fields[str(part)].annotation) or model
    return model


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
