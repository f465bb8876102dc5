"""Draw the report's charts with matplotlib, as SVG that goes inline in the page.

matplotlib is slow to import, so it is imported only when a chart is drawn.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import StringIO
from itertools import pairwise
from math import ceil
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from burnish.tracking.history import OUTCOME_WORDS, JobRecord
from burnish.views import dag

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 200
_INK, _FAINT, _RULE, _MARK = "#1d2430", "#667085", "#aab2c0", "#2457c5"
# The fill and the border of a stage's box, by its outcome.
_BOX_COLOURS = {"ran": ("#e9effc", _MARK), "failed": ("#fdf0f0", "#b42323")}
_OTHER_BOX_COLOURS = ("#f5f6f8", _RULE)
_STYLE = {
    "text.parse_math": False,  # a `$` in a name is not mathtext
    "svg.fonttype": "none",  # text stays text, which can be searched and has its secrets masked
    "svg.hashsalt": "burnish",  # the same chart gives the same SVG
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "text.color": _INK,
    "axes.edgecolor": _RULE,
    "axes.labelcolor": _FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.color": _RULE,
    "xtick.labelcolor": _FAINT,
    "ytick.color": _RULE,
    "ytick.labelcolor": _INK,
}


class Chart(NamedTuple):
    """A drawing and its caption."""

    title: str
    svg: str  # an <svg> element. matplotlib has escaped the text in it.


def graph(jobs: Mapping[str, JobRecord]) -> Chart:
    """Draw a run's stages from left to right, with their outcomes."""
    columns, routes = dag.layout(dag.stage_graph({name: (job.stage, job.after) for name, job in jobs.items()}))
    rows = max(map(len, columns), default=1)
    places = {name: (x, y) for x, column in enumerate(columns) for y, name in enumerate(column) if name is not None}
    longest_name = max(map(len, places), default=0)
    column_inches = max(1.3, 0.5 + 0.1 * longest_name)
    with _axes(width=column_inches * max(len(columns), 1), height=0.6 * rows) as axes:
        axes.set(xlim=(-0.5, max(len(columns), 1) - 0.5), ylim=(rows - 0.5, -0.5))
        axes.set_axis_off()
        boxes = {}
        for name, (x, y) in places.items():
            outcome = OUTCOME_WORDS.get(jobs[name].outcome, jobs[name].outcome)
            fill, border = _BOX_COLOURS.get(outcome, _OTHER_BOX_COLOURS)
            box = {"boxstyle": "round,pad=0.6", "facecolor": fill, "edgecolor": border}
            boxes[name] = axes.text(x, y, f"{name}\n{outcome}", ha="center", va="center", linespacing=1.4, bbox=box)
        for (source, target), gaps in routes.items():
            # From the middle of one box's right side, through each gap, to the middle of the other's left side.
            points: list[tuple[tuple[float, float], Any]] = [((1, 0.5), boxes[source])]
            points += [((x + side, y), "data") for x, y in gaps for side in (-0.35, 0.35)]
            points.append(((0, 0.5), boxes[target]))
            for (start, start_frame), (end, end_frame) in pairwise(points):
                arrow = {
                    "arrowstyle": "-" if end_frame == "data" else "->",
                    "color": _RULE,
                    "shrinkA": 0 if start_frame == "data" else 6,
                    "shrinkB": 0 if end_frame == "data" else 6,
                }
                axes.annotate("", end, start, end_frame, start_frame, arrowprops=arrow, zorder=1)
        return Chart("Stages", _svg(axes))


def curve(title: str, points: Sequence[tuple[float, float]]) -> Chart:
    """Draw a metric against the optimiser step. A long curve is averaged over neighbouring steps."""
    window = ceil(len(points) / _MOST_POINTS)
    chunks = [points[start : start + window] for start in range(0, len(points), window)]
    steps = [fmean(step for step, _ in chunk) for chunk in chunks]
    values = [fmean(value for _, value in chunk) for chunk in chunks]
    with _axes(width=2.3, height=1.2) as axes:
        # The last point has a marker, so that a curve of one point shows too.
        axes.plot(steps, values, color=_MARK, linewidth=1.2, marker="o", markersize=3, markevery=[-1])
        axes.locator_params(axis="x", nbins=4, integer=True, min_n_ticks=1)
        axes.locator_params(axis="y", nbins=4)
        axes.set_xlabel("step")
        return Chart(title, _svg(axes))


def whiskers(title: str, figures: Mapping[str, Mapping[str, Any]]) -> Chart:
    """Draw each model's mean and interval on one scale. `figures` holds a metric's summary for each model."""
    with _axes(width=1.8, height=0.22 * len(figures)) as axes:
        for row, summary in enumerate(figures.values()):
            if summary["low"] is not None:
                axes.plot([summary["low"], summary["high"]], [row, row], color=_MARK, linewidth=1.2, marker="|")
            axes.plot(summary["mean"], row, color=_MARK, marker="o", markersize=5)
            axes.text(1.04, row, f"{summary['mean']:.3g}", va="center", transform=axes.get_yaxis_transform())
        axes.set_yticks(range(len(figures)), list(figures))
        axes.set_ylim(len(figures) - 0.4, -0.6)  # the first model on top
        axes.tick_params(left=False)
        axes.spines["left"].set_visible(False)
        axes.locator_params(axis="x", nbins=3)
        return Chart(title, _svg(axes))


def line(title: str, points: Sequence[tuple[float, float]], across: str, up: str) -> Chart:
    """Draw a line through points, with a name for each axis."""
    with _axes(width=2.3, height=1.8) as axes:
        axes.plot(*zip(*points, strict=True), color=_MARK, linewidth=1.2, marker="o", markersize=3, markevery=[-1])
        axes.set(xlabel=across, ylabel=up)
        axes.locator_params(nbins=5)
        return Chart(title, _svg(axes))


def reliability(title: str, bins: Sequence[tuple[float, float, float]]) -> Chart:
    """Draw accuracy against confidence. Each bin has its mean confidence, its accuracy and its share of the rows."""
    confidences, accuracies, shares = zip(*bins, strict=True)
    with _axes(width=1.8, height=1.8) as axes:
        axes.plot([0, 1], [0, 1], color=_RULE, linewidth=1, linestyle="--")
        axes.scatter(confidences, accuracies, s=[8 + 200 * share for share in shares], color=_MARK, clip_on=False)
        axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1.03), ylim=(0, 1.03))
        return Chart(title, _svg(axes))


def confusion_matrix(title: str, labels: Sequence[str], predicted: Sequence[str], counts: list[list[int]]) -> Chart:
    """Draw how often each label got each prediction. A cell's shade is its share of its row."""
    shares = [[count / max(1, sum(row)) for count in row] for row in counts]
    with _axes(width=0.34 * len(predicted), height=0.26 * len(labels)) as axes:
        # Not `imshow`, whose embedded picture the page's content policy would block.
        axes.pcolormesh(range(len(predicted)), range(len(labels)), shares, cmap="Blues", vmin=0, vmax=1)
        for y, row in enumerate(counts):
            for x, count in enumerate(row):
                if count:
                    axes.text(x, y, str(count), ha="center", va="center", color="white" if shares[y][x] > 0.5 else _INK)
        axes.set_xticks(range(len(predicted)), [text[:30] for text in predicted], rotation=40, ha="right")
        axes.set_yticks(range(len(labels)), [text[:30] for text in labels])
        axes.set(xlabel="predicted", ylabel="label")
        axes.invert_yaxis()
        return Chart(title, _svg(axes))


@contextmanager
def _axes(width: float, height: float) -> Iterator["Axes"]:
    """Yield new axes of this size in inches, in the report's style, whatever the user's matplotlibrc says."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text with its own fonts, so it does not matter what matplotlib's font lacks.
        warnings.filterwarnings("ignore", message="Glyph .* missing from font")
        yield Figure(figsize=(width, height)).add_axes((0, 0, 1, 1))


def _svg(axes: "Axes") -> str:
    """Return the axes and their labels as an <svg> element, without a file's header or metadata."""
    file = StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(file, format="svg", bbox_inches="tight", pad_inches=0.04, metadata=no_metadata)
    document = file.getvalue()
    return document[document.index("<svg") :]
