"""The rules by which a candidate replaces the champion."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import NamedTuple

from pydantic import Field, NonNegativeFloat

from burnish.core.settings import Settings
from burnish.metrics.measurement import GateSeries, Series
from burnish.metrics.tables import as_change

_ROUNDING = 1e-9
_SIDES = ("the candidate's", "its rival's")


class Check(NamedTuple):
    passed: bool
    says: str


class Gate(Settings):
    # With it, the candidate need only be shown to be no worse than this on the main metric.
    margin: NonNegativeFloat | None = None
    min: dict[str, float] = Field(default_factory=dict)
    max: dict[str, float] = Field(default_factory=dict)
    max_drop: dict[str, NonNegativeFloat] = Field(default_factory=dict)

    def checks(self, metric: str, ours: Mapping[str, Series], theirs: Mapping[str, Series], rival: str) -> list[Check]:
        """A metric that is missing fails its rule."""
        checks = [_noting_unscored(self._main(metric, ours, theirs, rival), ours.get(metric), theirs.get(metric))]
        for name, limit, is_max in self._limits():
            mean = _mean(ours[name], theirs.get(name), is_max) if name in ours else None
            checks.append(_noting_unscored(_bound(name, mean, limit, is_max), ours.get(name)))
        for name, most in self.max_drop.items():
            checks.append(_noting_unscored(_drop(name, most, ours, theirs, rival), ours.get(name), theirs.get(name)))
        return checks

    def bounds(self, means: Mapping[str, float]) -> Iterator[Check]:
        """Check `min` and `max` alone, for an evaluation that keeps no scores by row."""
        return (_bound(name, means.get(name), limit, is_max) for name, limit, is_max in self._limits())

    def _limits(self) -> list[tuple[str, float, bool]]:
        return [(*one, False) for one in self.min.items()] + [(*one, True) for one in self.max.items()]

    def _main(self, name: str, ours: Mapping[str, Series], theirs: Mapping[str, Series], rival: str) -> Check:
        if name not in ours or name not in theirs or (change := ours[name].minus(theirs[name])) is None:
            return _unmeasured(name, rival)
        found = f"{name} differs from {rival} by {as_change(change)} on {change['n']} rows"
        if change["low"] is None:
            return Check(False, f"{found}, too few to tell a change from chance.")
        least, most = (-change["high"], -change["low"]) if ours[name].is_cost else (change["low"], change["high"])
        if least > 0:
            return Check(True, f"{found}: a significant gain.")
        if self.margin is not None and least >= -self.margin:
            return Check(True, f"{found}: no worse, within the margin of {self.margin:g}.")
        if self.margin is not None:
            return Check(False, f"{found}: it may be worse by more than the margin of {self.margin:g}.")
        return Check(False, f"{found}: {'significantly worse' if most < 0 else 'no significant gain'}.")


def _mean(ours: Series, theirs: Series | None, is_max: bool) -> float:
    return ours.worst_mean(theirs, is_max) if isinstance(ours, GateSeries) else fmean(ours.values)


def _bound(name: str, mean: float | None, limit: float, is_max: bool) -> Check:
    word, beyond, sign = ("maximum", "above", -1) if is_max else ("minimum", "below", 1)
    if mean is None:
        return Check(False, f"{name} was not measured, so its {word} cannot be checked.")
    is_met = sign * (mean - limit) >= -_ROUNDING
    return Check(is_met, f"{name} is {mean:.3f}, {'which meets' if is_met else beyond} the {word} of {limit:g}.")


def _drop(name: str, most: float, ours: Mapping[str, Series], theirs: Mapping[str, Series], rival: str) -> Check:
    """Judge the mean drop, and say when its interval leaves the verdict to chance."""
    if name not in ours or name not in theirs or (change := ours[name].minus(theirs[name])) is None:
        return _unmeasured(name, rival)
    sign = 1 if ours[name].is_cost else -1
    is_within = sign * change["mean"] <= most + _ROUNDING
    verdict = f"{'within' if is_within else 'beyond'} the drop of {most:g} that is allowed"
    says = f"{name} differs from {rival} by {as_change(change)} on {change['n']} rows, {verdict}."
    if change["low"] is None or change["low"] < sign * most < change["high"]:
        other = "larger" if is_within else "within it"
        says += f" That may be chance: on so few rows the true drop could be {other}. Add rows, or widen `max_drop`."
    return Check(is_within, says)


def _noting_unscored(check: Check, *sides: Series | None) -> Check:
    counts = [len(one.unscored) if isinstance(one, GateSeries) else 0 for one in sides]
    if not any(counts):
        return check
    whose = " and ".join(f"{count} of {who}" for count, who in zip(counts, _SIDES, strict=False) if count)
    return Check(check.passed, f"{check.says} Unscored answers count as the worst score: {whose}.")


def _unmeasured(name: str, rival: str) -> Check:
    return Check(False, f"{name} has no rows on which both the candidate and {rival} were measured.")
