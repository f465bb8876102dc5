"""A mean with its 95% interval."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri, stdtrit


def estimate(scores: Sequence[float], prompts: Sequence[int]) -> dict[str, float | None]:
    """Answers to one prompt are not independent, so the variance is clustered by prompt.

    Scores of 0 or 1 get Wilson's interval at the effective sample size, which stays honest near 0% and 100%.
    Others get Student's, which needs two prompts.
    """
    values = np.asarray(scores, dtype=float)
    mean = float(values.mean())
    residuals = np.bincount(np.unique(prompts, return_inverse=True)[1], weights=values - mean)
    clusters = len(residuals)
    variance = float((residuals**2).sum()) / len(values) ** 2
    low = high = None
    if np.isin(values, (0, 1)).all():
        size = min(mean * (1 - mean) / variance, len(values)) if variance > 1e-18 else clusters
        low, high = _wilson(mean, size)
    elif clusters > 1:
        margin = float(stdtrit(clusters - 1, 0.975)) * (variance * clusters / (clusters - 1)) ** 0.5
        low, high = mean - margin, mean + margin
    return {"mean": mean, "low": low, "high": high, "n": len(values)}


def _wilson(share: float, size: float) -> tuple[float, float]:
    pull = float(ndtri(0.975)) ** 2 / size
    centre = (share + pull / 2) / (1 + pull)
    margin = (pull * share * (1 - share) + pull**2 / 4) ** 0.5 / (1 + pull)
    return min(share, max(0.0, centre - margin)), max(share, min(1.0, centre + margin))
