"""The rules by which a candidate replaces the champion."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import NamedTuple

from pydantic import Field, NonNegativeFloat

from burnish.scoring.measurement import Series
from burnish.scoring.tables import as_change
from burnish.settings import Settings

_ROUNDING = 1e-9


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
        checks = [self._main(metric, ours, theirs, rival)]
        checks += self.bounds({name: fmean(series.values) for name, series in ours.items()})
        for name, most in self.max_drop.items():
            if name not in ours or name not in theirs or (change := ours[name].minus(theirs[name])) is None:
                checks.append(_unmeasured(name, rival))
                continue
            is_within = (change["mean"] if ours[name].is_cost else -change["mean"]) <= most + _ROUNDING
            verdict = f"{'within' if is_within else 'beyond'} the drop of {most:g} that is allowed"
            checks.append(Check(is_within, f"{name} differs from {rival} by {as_change(change)}, {verdict}."))
        return checks

    def bounds(self, means: Mapping[str, float]) -> Iterator[Check]:
        for limits, sign, word, beyond in ((self.min, 1, "minimum", "below"), (self.max, -1, "maximum", "above")):
            for name, limit in limits.items():
                if name not in means:
                    yield Check(False, f"{name} was not measured, so its {word} cannot be checked.")
                    continue
                is_met = sign * (means[name] - limit) >= -_ROUNDING
                verdict = "which meets" if is_met else beyond
                yield Check(is_met, f"{name} is {means[name]:.3f}, {verdict} the {word} of {limit:g}.")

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


def _unmeasured(name: str, rival: str) -> Check:
    return Check(False, f"{name} has no rows on which both the candidate and {rival} were measured.")
