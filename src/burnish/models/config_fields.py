"""Check a recipe's options against a library's own dataclass, so that burnish need not mirror it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from burnish.errors import SettingError, suggest


def check_fields(options: Mapping[str, Any], config: type, title: str, owned: Mapping[str, str]) -> dict[str, Any]:
    """Check `options` against the dataclass `config`, and return them converted to their fields' types.

    `owned` lists the fields that burnish sets itself, each with advice on what to use instead.
    """
    known = {field.name for field in dataclasses.fields(config) if field.init}
    types = _types(config)
    checked = {}
    for name, value in options.items():
        if name in owned:
            raise SettingError((name,), f"is set by burnish. {owned[name]}")
        if name not in known:
            raise SettingError((name,), f"is not a {title} setting.{suggest(name, known - set(owned))}")
        checked[name] = _converted(name, value, types[name])
    return checked


def _types(config: type) -> dict[str, Any]:
    types = {field.name: field.type for field in dataclasses.fields(config)}
    return get_type_hints(config) if any(isinstance(hint, str) for hint in types.values()) else types


def _converted(name: str, value: Any, hint: Any) -> Any:
    adapter = TypeAdapter(list[hint], config=ConfigDict(arbitrary_types_allowed=True))
    problems = []
    # Libraries take one item where they declare a list.
    for candidate in (value, [value]):
        try:
            return adapter.validate_python([candidate])[0]
        except ValidationError as error:
            problems.append(error.errors()[0]["msg"])
    raise SettingError((name,), f"cannot be {value!r}. {problems[0]}.")
