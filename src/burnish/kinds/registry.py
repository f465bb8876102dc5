"""Find stage kinds, built-in ones like any plugin's, by entry point."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from burnish.errors import SettingError, suggest
from burnish.kinds.stage import Stage


@cache
def _entry_points() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group="burnish.kinds")}


def kind_names() -> list[str]:
    return sorted(_entry_points())


def load_kind(name: str) -> type[Stage]:
    if name not in _entry_points():
        raise SettingError(("kind",), f"is {name!r}, which is not a kind of stage.{suggest(name, kind_names())}")
    return _entry_points()[name].load()
