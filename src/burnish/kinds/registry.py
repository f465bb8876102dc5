"""Find stage kinds: built-in ones like any package's, by entry point, and those of plugins."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from burnish import plugins
from burnish.errors import SettingError, suggest
from burnish.kinds.stage import Stage


@cache
def _entry_points() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group="burnish.kinds")}


def _kinds() -> dict[str, Any]:
    return plugins.with_built_in("kind", _entry_points())


def kind_names() -> list[str]:
    return sorted(_kinds())


def load_kind(name: str) -> type[Stage]:
    if (found := _kinds().get(name)) is None:
        raise SettingError(("kind",), f"is {name!r}, which is not a kind of stage.{suggest(name, kind_names())}")
    return found.load() if name in _entry_points() else found
