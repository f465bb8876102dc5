"""The gate's rules: what a candidate must show in order to replace the champion.

The rival is the model that the candidate is judged against: the champion, or `base` while there is none. The
`promote` kind, in `tasks/promote.py`, picks the candidate and its rivals, and refuses a version that was rolled back.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pydantic import Field, NonNegativeFloat

from burnish.core.settings import Settings
from burnish.metrics.measurement import GateSeries, Series
from burnish.metrics.tables import as_change

# A mean that misses its limit by no more than this counts as meeting it.
_ROUNDING = 1e-9
_SIDES = ("the candidate's", "its rival's")


class Check(NamedTuple):
    """The outcome of one rule, with a sentence that explains it."""

    passed: bool
    says: str


class Gate(Settings):
    """The rules that a candidate must pass. Without any settings it needs a significant gain in the primary metric."""

    margin: NonNegativeFloat | None = Field(
        None,
        description="Pass a candidate that is shown to be at most this much worse in `metric` than both the champion "
        "and the best earlier champion. By default it must be significantly better than the champion.",
    )
    min: dict[str, float] = Field(
        default_factory=dict, description="By metric, the lowest mean that the candidate may have."
    )
    max: dict[str, float] = Field(
        default_factory=dict, description="By metric, the highest mean that the candidate may have."
    )
    max_drop: dict[str, NonNegativeFloat] = Field(
        default_factory=dict, description="By metric, how much worse than the champion's the candidate's mean may be."
    )

    def checks(self, metric: str, ours: Mapping[str, Series], theirs: Mapping[str, Series], rival: str) -> list[Check]:
        """Apply every rule to the candidate's scores (`ours`) and the rival's (`theirs`), the primary `metric` first.

        A rule whose metric is missing fails.
        """
        check = self._check_primary_metric(metric, ours, theirs, rival)
        checks = [_noting_unscored(check, ours.get(metric), theirs.get(metric))]
        for name, limit, is_max in self._limits():
            mean = _mean(ours[name], theirs.get(name), is_max) if name in ours else None
            checks.append(_noting_unscored(_check_bound(name, mean, limit, is_max), ours.get(name)))
        for name, allowed in self.max_drop.items():
            check = _check_drop(name, allowed, ours, theirs, rival)
            checks.append(_noting_unscored(check, ours.get(name), theirs.get(name)))
        return checks

    def bounds(self, means: Mapping[str, float]) -> Iterator[Check]:
        """Check `min` and `max` alone, for an evaluation that keeps no scores by row."""
        return (_check_bound(name, means.get(name), limit, is_max) for name, limit, is_max in self._limits())

    def _limits(self) -> list[tuple[str, float, bool]]:
        """Return each rule of `min` and `max` as its metric, its limit, and whether that is a maximum."""
        minima = [(name, limit, False) for name, limit in self.min.items()]
        maxima = [(name, limit, True) for name, limit in self.max.items()]
        return minima + maxima

    def _check_primary_metric(
        self, name: str, ours: Mapping[str, Series], theirs: Mapping[str, Series], rival: str
    ) -> Check:
        """Pass if the whole interval of the gain lies above 0, or above `-margin`."""
        change = ours[name].minus(theirs[name]) if name in ours and name in theirs else None
        if change is None:
            return _unmeasured(name, rival)
        finding = f"{name} differs from {rival} by {as_change(change)} on {change['n']} rows"
        if change["low"] is None:
            return Check(False, f"{finding}, too few to tell a change from chance.")
        if ours[name].is_cost:
            least_gain, most_gain = -change["high"], -change["low"]
        else:
            least_gain, most_gain = change["low"], change["high"]
        if least_gain > 0:
            return Check(True, f"{finding}: a significant gain.")
        if self.margin is None:
            return Check(False, f"{finding}: {'significantly worse' if most_gain < 0 else 'no significant gain'}.")
        if least_gain >= -self.margin:
            return Check(True, f"{finding}: any loss is within the margin of {self.margin:g}.")
        return Check(False, f"{finding}: it may be worse by more than the margin of {self.margin:g}.")


def _mean(ours: Series, theirs: Series | None, is_max: bool) -> float:
    return ours.worst_mean(theirs, is_max) if isinstance(ours, GateSeries) else ours.mean()


def _check_bound(name: str, mean: float | None, limit: float, is_max: bool) -> Check:
    bound = "maximum" if is_max else "minimum"
    if mean is None:
        return Check(False, f"{name} was not measured, so its {bound} cannot be checked.")
    room = limit - mean if is_max else mean - limit
    if room >= -_ROUNDING:
        return Check(True, f"{name} is {mean:.3f}, which meets the {bound} of {limit:g}.")
    return Check(False, f"{name} is {mean:.3f}, {'above' if is_max else 'below'} the {bound} of {limit:g}.")


def _check_drop(
    name: str, allowed: float, ours: Mapping[str, Series], theirs: Mapping[str, Series], rival: str
) -> Check:
    """Judge the mean drop, and say when its interval leaves the verdict to chance."""
    change = ours[name].minus(theirs[name]) if name in ours and name in theirs else None
    if change is None:
        return _unmeasured(name, rival)
    worse = 1 if ours[name].is_cost else -1  # the sign of a change for the worse
    is_within = worse * change["mean"] <= allowed + _ROUNDING
    verdict = f"{'within' if is_within else 'beyond'} the drop of {allowed:g} that is allowed"
    says = f"{name} differs from {rival} by {as_change(change)} on {change['n']} rows, {verdict}."
    if change["low"] is None or change["low"] < worse * allowed < change["high"]:
        other = "larger" if is_within else "within it"
        says += f" That may be chance: on so few rows the true drop could be {other}. Add rows, or widen `max_drop`."
    return Check(is_within, says)


def _noting_unscored(check: Check, *sides: Series | None) -> Check:
    """Add to a check how many completions went unscored. `sides` are the candidate's and perhaps the rival's."""
    counts = [
        f"{len(series.unscored)} of {whose}"
        for series, whose in zip(sides, _SIDES, strict=False)
        if isinstance(series, GateSeries) and series.unscored
    ]
    if not counts:
        return check
    return Check(check.passed, f"{check.says} Unscored answers count as the worst score: {' and '.join(counts)}.")


def _unmeasured(name: str, rival: str) -> Check:
    return Check(False, f"{name} has no rows on which both the candidate and {rival} were measured.")
