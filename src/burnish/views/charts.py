"""Where the marks of the report's drawings go. The template turns them into SVG."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from burnish.tracking.history import JobRecord

_MOST_POINTS = 200


def graph(jobs: Mapping[str, JobRecord]) -> dict[str, Any]:
    """Stages from left to right. An edge that a longer path implies is left out."""
    stages = {name: job for name, job in jobs.items() if name == job.stage}
    after = {
        name: {jobs[other].stage for one in jobs.values() if one.stage == name for other in one.after} - {name}
        for name in stages
    }
    behind: dict[str, set[str]] = {}
    places: dict[str, tuple[int, int]] = {}
    filled: Counter[int] = Counter()
    for name in stages:
        behind[name] = after[name].union(*(behind[other] for other in after[name]))
        column = 1 + max((places[other][0] for other in after[name]), default=-1)
        places[name] = column, filled[column]
        filled[column] += 1
    at = {name: (4 + 140 * column, 4 + 60 * row) for name, (column, row) in places.items()}
    direct = {name: after[name].difference(*(behind[other] for other in after[name])) for name in stages}
    return {
        "width": 140 * len(filled) - 20,
        "height": 60 * max(filled.values(), default=0) - 8,
        "nodes": [(name, job.outcome, *at[name]) for name, job in stages.items()],
        "edges": [
            (at[other][0] + 110, at[other][1] + 22, at[name][0], at[name][1] + 22)
            for name in stages
            for other in sorted(direct[name])
        ],
    }


def curve(title: str, points: Sequence[tuple[float, float]]) -> dict[str, Any]:
    """A long one is averaged over neighbouring steps."""
    size = -(-len(points) // _MOST_POINTS)
    chunks = [points[start : start + size] for start in range(0, len(points), size)]
    xs, ys = ([fmean(point[axis] for point in chunk) for chunk in chunks] for axis in (0, 1))
    line = [(_scaled(x, xs, 48, 272), _scaled(y, ys, 112, 10)) for x, y in zip(xs, ys, strict=True)]
    return {"title": title, "line": line, "steps": (points[0][0], points[-1][0]), "values": (min(ys), max(ys))}


def whiskers(title: str, figures: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Each model's mean and interval, on one scale."""
    spans = {
        name: [one["mean"] if one[key] is None else one[key] for key in ("low", "mean", "high")]
        for name, one in figures.items()
    }
    every = [value for span in spans.values() for value in span]
    rows = [(name, span[1], *(_scaled(value, every, 96, 226) for value in span)) for name, span in spans.items()]
    return {"title": title, "rows": rows}


def _scaled(value: float, among: Sequence[float], start: int, end: int) -> float:
    low, high = min(among), max(among)
    return round(start + (end - start) * ((value - low) / (high - low) if high > low else 0.5), 1)
