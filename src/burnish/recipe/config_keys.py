"""Keep account of the keys of a config that is being imported."""

from collections.abc import Callable
from typing import Any

# Takes a path from the config, and returns it as the recipe must name it, or None if it is not on this machine.
Local = Callable[[Any], str | None]


class Keys:
    """A config's keys. Each ends up taken into the recipe, refused with a reason, or left."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.left = dict(config)
        self.refused: dict[str, str] = {}

    def take(self, *names: str, default: Any = None) -> Any:
        """Remove and return the value of the first of these keys that is given."""
        for name in names:
            if self.left.get(name) is not None:
                return self.left.pop(name)
        return default

    def refuse(self, name: str, why: str) -> None:
        """Record why a key cannot be carried over."""
        self.left.pop(name, None)
        self.refused[name] = why

    def refuse_rest_of(self, place: str, inner: "Keys", why: str) -> None:
        """Record what was not taken of the mapping at `place`. `why` is for the keys that have no reason yet."""
        not_carried = inner.refused | dict.fromkeys(inner.left, why)
        self.refused |= {f"{place}.{name}": reason for name, reason in not_carried.items()}


def without_none(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that have a value."""
    return {name: value for name, value in settings.items() if value is not None}
