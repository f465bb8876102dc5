"""Lay out an evaluation's metrics as tables of text."""

from collections.abc import Mapping
from typing import Any

from burnish.metrics.measurement import Series, is_by_class


def overall(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics without those of single classes, which would make a table too wide."""
    return {name: value for name, value in metrics.items() if not is_by_class(name)}


def by_class(summaries: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Return the header and rows of a table of one model's precision and recall, with a row for each class."""
    names = [name.split("/", 1) for name in summaries if is_by_class(name)]
    kinds = sorted({kind for kind, _ in names})
    rows = []
    for label in sorted({label for _, label in names}):
        found = [summaries.get(f"{kind}/{label}") for kind in kinds]
        rows.append([label, *(f"{with_interval(one)} of {one['n']}" if one else "" for one in found)])
    return ["class", *kinds], rows


def comparison(models: Mapping[str, Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """Return the header and rows of a table with a row for each model and a column for each metric.

    The last column, `n`, is the number of scores. If that differs between metrics, it lists each number once.
    """
    models = {model: overall(summaries) for model, summaries in models.items()}
    metrics = list(dict.fromkeys(metric for summaries in models.values() for metric in summaries))
    rows = []
    for model, summaries in models.items():
        cells = [with_interval(summaries[metric]) if metric in summaries else "" for metric in metrics]
        counts = dict.fromkeys(str(summary["n"]) for summary in summaries.values())
        rows.append([model, *cells, "/".join(counts)])
    return ["model", *metrics, "n"], rows


def changes(models: Mapping[str, Mapping[str, Series]]) -> tuple[list[str], list[list[str]]]:
    """Return the header and rows of a table of each later model's paired difference from the first."""
    (baseline_name, baseline), *others = ((model, overall(series)) for model, series in models.items())
    rows = []
    for model, series in others:
        if series.keys() & baseline.keys():
            cells = [
                as_change(series[metric].minus(baseline[metric])) if metric in series else "" for metric in baseline
            ]
            rows.append([model, *cells])
    return [f"change from {baseline_name}", *baseline], rows


def as_change(figure: Mapping[str, Any] | None) -> str:
    """Format a paired difference, such as "+0.120 (-0.010 to +0.250)". None gives an empty string."""
    if figure is None:
        return ""
    interval = "" if figure["low"] is None else f" ({figure['low']:+.3f} to {figure['high']:+.3f})"
    return f"{figure['mean']:+.3f}{interval}"


def with_interval(figure: Mapping[str, Any]) -> str:
    """Format a mean and its interval, such as "0.850 (0.790 to 0.900)"."""
    interval = "" if figure["low"] is None else f" ({figure['low']:.3f} to {figure['high']:.3f})"
    return f"{figure['mean']:.3f}{interval}"
