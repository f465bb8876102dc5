"""Move the champion's alias back, for good."""

from datetime import UTC, datetime

from burnish.errors import UserError
from burnish.tracking.registry import MlflowRegistry
from burnish.tracking.versions import ALIAS, REJECTED, REPLACED, Version


def roll_back(registry: MlflowRegistry, name: str, to: int | None) -> tuple[Version, Version]:
    """The rejected version, and the new champion."""
    if (champion := registry.version(name, ALIAS)) is None:
        raise UserError(f"{name} has no champion in the registry, so there is nothing to roll back.")
    known = {version.number: version for version in registry.versions(name)}
    if to is not None and to not in known:
        raise UserError(f"--to {to}: {name} has the versions {', '.join(map(str, sorted(known)))}.")
    if to == champion.number:
        raise UserError(f"Version {to} of {name} is the champion already.")
    target = known[to] if to is not None else _before(champion, known)
    # In this order a kill never leaves a model that could be promoted again.
    registry.tag(champion, REJECTED, f"rolled back on {datetime.now(UTC):%Y-%m-%d}")
    registry.tag(target, REJECTED, None)
    registry.set_alias(name, target.number, ALIAS)
    return champion, target


def _before(champion: Version, known: dict[int, Version]) -> Version:
    """The one that it replaced, or failing that the newest older one. Never one that was rejected."""
    numbers = [int(champion.tags.get(REPLACED, 0)), *range(champion.number - 1, 0, -1)]
    for number in (number for number in numbers if number in known and not known[number].is_rejected):
        return known[number]
    raise UserError(f"Version {champion.number} of {champion.name} has no earlier champion to go back to.")
