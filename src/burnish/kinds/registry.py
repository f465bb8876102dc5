"""Find stage kinds by name, among the `burnish.kinds` entry points (the built-in kinds too) and the plugins."""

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
    """Return the name of every kind that a recipe can use, without importing any."""
    return sorted(_kinds())


def load_kind(name: str) -> type[Stage]:
    """Import and return the class of the kind with this name."""
    kind = _kinds().get(name)
    if kind is None:
        raise SettingError(("kind",), f"is {name!r}, which is not a kind of stage.{suggest(name, kind_names())}")
    return kind.load() if name in _entry_points() else kind
