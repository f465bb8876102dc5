"""A mean, or a paired difference, with its 95% interval."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri, stdtrit


def estimate(scores: Sequence[float], prompts: Sequence[int], is_cost: bool = False) -> dict[str, float | None]:
    """Answers to one prompt are not independent, so the variance is clustered by prompt.

    Scores from 0 to 1 get Wilson's interval at the effective sample size, which stays honest near 0% and 100%.
    Others get Student's, which needs two prompts.
    """
    values = np.asarray(scores, dtype=float)
    mean = float(values.mean())
    variance, clusters = _clustered_variance(values, np.asarray(prompts))
    low = high = None
    if np.isin(values, (0, 1)).all():
        size = min(mean * (1 - mean) / variance, len(values)) if variance > 1e-18 else clusters
        low, high = _wilson(mean, size)
    elif clusters > 1:
        margin = _student_margin(variance, clusters)
        low, high = mean - margin, mean + margin
        if _are_shares(values) and not is_cost and variance > 1e-18:
            # The size at which a share would have Student's margin.
            low, high = _wilson(mean, mean * (1 - mean) * (float(ndtri(0.975)) / margin) ** 2)
    return {"mean": mean, "low": low, "high": high, "n": len(values)}


def paired(
    ours: Sequence[float], theirs: Sequence[float], prompts: Sequence[int], is_cost: bool = False
) -> dict[str, float | None]:
    """Student's interval on the rows' differences, clustered by prompt.

    Where two models seldom differ, the differences seen understate how far they can. So for scores between 0 and 1
    the interval counts one more prompt won outright and one more lost, as Bonett and Price's does for proportions.
    """
    both = np.array([ours, theirs], dtype=float)
    values, groups = both[0] - both[1], np.unique(prompts, return_inverse=True)[1]
    mean, rows, low, high = float(values.mean()), len(values), None, None
    # A loss may happen to lie between 0 and 1 too.
    are_shares = np.isin(both, (0, 1)).all() if is_cost else _are_shares(both)
    if (clusters := int(groups.max()) + 1) > 1:
        if are_shares:
            size = round(rows / clusters)
            values, groups = np.append(values, [1, -1] * size), np.append(groups, [-1, -2] * size)
        centre, margin = float(values.mean()), _student_margin(*_clustered_variance(values, groups))
        low, high = min(mean, centre - margin), max(mean, centre + margin)
        if are_shares:
            low, high = max(low, -1.0), min(high, 1.0)
    return {"mean": mean, "low": low, "high": high, "n": rows}


def _are_shares(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _clustered_variance(values: np.ndarray, prompts: np.ndarray) -> tuple[float, int]:
    """Of the mean, and the number of clusters."""
    residuals = np.bincount(np.unique(prompts, return_inverse=True)[1], weights=values - values.mean())
    return float((residuals**2).sum()) / len(values) ** 2, len(residuals)


def _student_margin(variance: float, clusters: int) -> float:
    return float(stdtrit(clusters - 1, 0.975)) * (variance * clusters / (clusters - 1)) ** 0.5


def _wilson(share: float, size: float) -> tuple[float, float]:
    pull = float(ndtri(0.975)) ** 2 / size
    centre = (share + pull / 2) / (1 + pull)
    margin = (pull * share * (1 - share) + pull**2 / 4) ** 0.5 / (1 + pull)
    return min(share, max(0.0, centre - margin)), max(share, min(1.0, centre + margin))
