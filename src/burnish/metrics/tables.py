"""An evaluation's figures, laid out for reading."""

from collections.abc import Mapping
from typing import Any

from burnish.metrics.measurement import Series


def comparison(models: Mapping[str, Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """The header and rows of one split's table of models against metrics."""
    metrics = list(dict.fromkeys(metric for measured in models.values() for metric in measured))
    rows = [
        [
            model,
            *(with_interval(measured[metric]) if metric in measured else "" for metric in metrics),
            "/".join(dict.fromkeys(str(figure["n"]) for figure in measured.values())),
        ]
        for model, measured in models.items()
    ]
    return ["model", *metrics, "answers"], rows


def changes(models: Mapping[str, Mapping[str, Series]]) -> tuple[list[str], list[list[str]]]:
    """The header and rows of a table of each later model's paired difference from the first."""
    (first, theirs), *others = models.items()
    rows = [
        [
            model,
            *(as_change(ours[metric].minus(series) if metric in ours else None) for metric, series in theirs.items()),
        ]
        for model, ours in others
        if ours.keys() & theirs.keys()
    ]
    return [f"change from {first}", *theirs], rows


def as_change(figure: Mapping[str, Any] | None) -> str:
    if figure is None:
        return ""
    interval = "" if figure["low"] is None else f" ({figure['low']:+.3f} to {figure['high']:+.3f})"
    return f"{figure['mean']:+.3f}{interval}"


def with_interval(figure: Mapping[str, Any]) -> str:
    interval = "" if figure["low"] is None else f" ({figure['low']:.3f} to {figure['high']:.3f})"
    return f"{figure['mean']:.3f}{interval}"
