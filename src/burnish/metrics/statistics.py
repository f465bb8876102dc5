"""Compute the metrics that are not a mean over fixed rows, with intervals from a bootstrap over prompts.

A `Series` names one of these in its `statistic`. Its values say whether each prediction was right.

- `macro_f1`: each outcome is a row's label and its prediction.
- `calibration_error`: each outcome is the prediction's probability.
- `subset`: a mean over rows that the model itself has picked, as precision is. Two models pick different rows.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from burnish.metrics.intervals import estimate, from_variance, student_margin

CALIBRATION_BINS = 10
_RESAMPLES = 1000
# Takes a weight for each row. The result is NaN if they leave no row.
_Statistic = Callable[[np.ndarray], float]


class _Rows(Protocol):
    """What this module reads of a `Series`."""

    rows: list[str]
    prompts: list[int]
    values: list[float]
    is_cost: bool
    statistic: str | None
    outcomes: list[Any]


def value(series: _Rows) -> float:
    """Return the statistic over all of the series' rows."""
    return _function(series)(np.ones(len(series.values)))


def summary(series: _Rows) -> dict[str, Any]:
    """Return the statistic as `mean`, with its 95% interval."""
    if series.statistic == "subset":
        return estimate(series.values, series.prompts)
    (resampled,), clusters = _bootstrap([series])
    return from_variance(value(series), float(np.nanvar(resampled)), clusters, len(series.values), series.is_cost)


def difference(ours: _Rows, theirs: _Rows) -> dict[str, Any] | None:
    """Return our statistic minus theirs, with its 95% interval, or None if they have no rows to compare on."""
    if ours.statistic != theirs.statistic or not (ours.rows and theirs.rows):
        return None
    mean, rows = value(ours) - value(theirs), len({*ours.rows, *theirs.rows})
    (first, second), clusters = _bootstrap([ours, theirs])
    if clusters == 1:
        return {"mean": mean, "low": None, "high": None, "n": rows}
    # As in `intervals.paired`, one more prompt counts as won and one as lost, in case the models seldom differ.
    margin = student_margin(float(np.nanvar(first - second)) + 2 / (clusters + 2) ** 2, clusters)
    return {"mean": mean, "low": max(mean - margin, -1.0), "high": min(mean + margin, 1.0), "n": rows}


def calibration_bins(confidences: Sequence[float]) -> np.ndarray:
    """Return the bin of each confidence, out of `CALIBRATION_BINS` of equal width."""
    return np.minimum((np.asarray(confidences) * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)


def _bootstrap(sides: Sequence[_Rows]) -> tuple[np.ndarray, int]:
    """Return each side's statistic on the same resamples of the prompts, and the number of prompts."""
    prompts = np.unique([prompt for side in sides for prompt in side.prompts])
    functions = [(_function(side), prompts.searchsorted(side.prompts)) for side in sides]
    random = np.random.default_rng(0)
    results = []
    for _ in range(_RESAMPLES):
        draws = np.bincount(random.integers(len(prompts), size=len(prompts)), minlength=len(prompts))
        results.append([function(draws[clusters]) for function, clusters in functions])
    return np.array(results).T, len(prompts)


def _function(series: _Rows) -> _Statistic:
    is_right = np.array(series.values)
    if series.statistic == "macro_f1":
        return _macro_f1(series.outcomes, is_right)
    if series.statistic == "calibration_error":
        bins, gaps = calibration_bins(series.outcomes), is_right - np.array(series.outcomes)
        return lambda weights: _ratio(np.abs(np.bincount(bins, weights * gaps)).sum(), weights.sum())
    return lambda weights: _ratio(weights @ is_right, weights.sum())


def _macro_f1(outcomes: Sequence[Sequence[str | None]], is_right: np.ndarray) -> _Statistic:
    """Average F1 over the classes that the rows' labels have. Any other prediction is just wrong."""
    classes = {label: index for index, label in enumerate(dict.fromkeys(label for label, _ in outcomes))}
    labels, predictions = np.array([[classes.get(text, len(classes)) for text in outcome] for outcome in outcomes]).T

    def macro_f1(weights: np.ndarray) -> float:
        true, predicted, right = (
            np.bincount(indices, counts, len(classes) + 1)
            for indices, counts in ((labels, weights), (predictions, weights), (labels, weights * is_right))
        )
        occurs = true > 0
        return _ratio((2 * right[occurs] / (true + predicted)[occurs]).sum(), occurs.sum())

    return macro_f1


def _ratio(total: float, count: float) -> float:
    return float(total / count) if count else np.nan
