"""Compute a mean, or the paired difference of two models, with its 95% confidence interval."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri, stdtrit

# A variance below this is rounding error.
_NO_VARIANCE = 1e-18


def estimate(scores: Sequence[float], prompts: Sequence[int], is_cost: bool = False) -> dict[str, float | None]:
    """Return the `mean` of the scores, its interval from `low` to `high`, and their number `n`.

    Completions of one prompt are not independent, so the variance is clustered by prompt.

    Scores from 0 to 1 get Wilson's interval at the effective sample size, which keeps its coverage near 0% and 100%.
    Other scores get Student's interval, which needs two prompts. With fewer, `low` and `high` are None.
    """
    values = np.asarray(scores, dtype=float)
    mean = float(values.mean())
    variance, clusters = _clustered_variance(values, np.asarray(prompts))
    low = high = None
    if _are_binary(values):
        effective_size = min(mean * (1 - mean) / variance, len(values)) if variance > _NO_VARIANCE else clusters
        low, high = _wilson(mean, effective_size)
    elif clusters > 1:
        margin = student_margin(variance, clusters)
        low, high = mean - margin, mean + margin
        if _are_proportions(values) and not is_cost and variance > _NO_VARIANCE:
            # The sample size at which a proportion would have Student's margin.
            effective_size = mean * (1 - mean) * (float(ndtri(0.975)) / margin) ** 2
            low, high = _wilson(mean, effective_size)
    return {"mean": mean, "low": low, "high": high, "n": len(values)}


def from_variance(value: float, variance: float, clusters: int, rows: int, is_cost: bool) -> dict[str, float | None]:
    """Return a statistic from 0 to 1 with its interval, given its variance: Student's for a cost, else Wilson's."""
    low = high = None
    if clusters > 1 and is_cost:
        margin = student_margin(variance, clusters)
        low, high = max(0.0, value - margin), min(1.0, value + margin)
    elif clusters > 1:
        varies = variance > _NO_VARIANCE and 0 < value < 1
        low, high = _wilson(value, min(value * (1 - value) / variance, rows) if varies else clusters)
    return {"mean": value, "low": low, "high": high, "n": rows}


def paired(
    ours: Sequence[float], theirs: Sequence[float], prompts: Sequence[int], is_cost: bool = False
) -> dict[str, float | None]:
    """Return the mean of `ours` minus `theirs`, row by row, with Student's interval clustered by prompt.

    When two models seldom differ, the differences seen understate how much they can. So for scores from 0 to 1, the
    interval counts one more prompt won outright and one more lost, as Bonett and Price's does for proportions.
    """
    both = np.array([ours, theirs], dtype=float)
    differences = both[0] - both[1]
    cluster_ids = np.unique(prompts, return_inverse=True)[1]
    clusters = int(cluster_ids.max()) + 1
    mean = float(differences.mean())
    rows = len(differences)
    if clusters == 1:
        return {"mean": mean, "low": None, "high": None, "n": rows}

    # A cost such as a loss may lie between 0 and 1 by chance, so it is a proportion only if it is always 0 or 1.
    are_proportions = _are_binary(both) if is_cost else _are_proportions(both)
    if are_proportions:
        rows_per_prompt = round(rows / clusters)
        differences = np.append(differences, [1, -1] * rows_per_prompt)
        cluster_ids = np.append(cluster_ids, [-1, -2] * rows_per_prompt)
    centre = float(differences.mean())
    margin = student_margin(*_clustered_variance(differences, cluster_ids))
    low, high = min(mean, centre - margin), max(mean, centre + margin)
    if are_proportions:
        low, high = max(low, -1.0), min(high, 1.0)
    return {"mean": mean, "low": low, "high": high, "n": rows}


def _are_binary(values: np.ndarray) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _are_proportions(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _clustered_variance(values: np.ndarray, prompts: np.ndarray) -> tuple[float, int]:
    """Return the variance of the mean with one cluster for each prompt, and the number of clusters."""
    cluster_ids = np.unique(prompts, return_inverse=True)[1]
    residuals = np.bincount(cluster_ids, weights=values - values.mean())
    return float((residuals**2).sum()) / len(values) ** 2, len(residuals)


def student_margin(variance: float, clusters: int) -> float:
    """Return half the width of Student's 95% interval."""
    return float(stdtrit(clusters - 1, 0.975)) * (variance * clusters / (clusters - 1)) ** 0.5


def _wilson(proportion: float, size: float) -> tuple[float, float]:
    """Return Wilson's 95% interval for a proportion in a sample of `size`, which need not be a whole number."""
    pull = float(ndtri(0.975)) ** 2 / size  # how strongly the centre is pulled towards one half
    centre = (proportion + pull / 2) / (1 + pull)
    margin = (pull * proportion * (1 - proportion) + pull**2 / 4) ** 0.5 / (1 + pull)
    low = max(0.0, centre - margin)
    high = min(1.0, centre + margin)
    return min(proportion, low), max(proportion, high)
