"""The report's section on a classifier: its confusions, its calibration, when to abstain, and doubtful labels."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from burnish.metrics.classification import BY_CLASS, Prediction, class_metrics, predictions_of, surest
from burnish.metrics.measurement import Measurement
from burnish.metrics.tables import by_class, with_interval
from burnish.views import charts

_MOST_CLASSES_DRAWN = 40
_OTHER = "(other)"
_COVERAGES = (100, 95, 90, 80, 70, 50)


def classes_section(stage: str, name: str, model: Measurement) -> dict[str, Any] | None:
    """Return the section for one model on the last split measured, or None if its completions are not labels."""
    if "is_classifier" not in model.details:
        return None
    split = model.answers[-1]["split"]
    predictions = predictions_of(model, split)
    if not predictions:
        return None
    summaries = {metric: series.summary() for metric, series in class_metrics(predictions, BY_CLASS).items()}
    drawings, tables = [_confusion_matrix(predictions)], [by_class(summaries)]
    if sure := [one for one in predictions if one.confidence is not None]:
        drawings += [_calibration(sure), _accuracy_against_coverage(sure)]
        tables.append(_thresholds(sure))
    return {
        "title": f"{stage}: {name} on {split}",
        "charts": drawings,
        "tables": tables,
        "suspects": model.details.get("suspects", {}),
    }


def _confusion_matrix(predictions: Sequence[Prediction]) -> charts.Chart:
    """Draw the commonest classes. The rest, and predictions that are no class, share a row and a column."""
    labels = sorted(label for label, _ in Counter(one.label for one in predictions).most_common(_MOST_CLASSES_DRAWN))
    cells = Counter(
        tuple(text if text in labels else _OTHER for text in (one.label, one.predicted)) for one in predictions
    )
    rows, columns = (labels + [_OTHER] * any(cell[side] == _OTHER for cell in cells) for side in (0, 1))
    counts = [[cells[row, column] for column in columns] for row in rows]
    return charts.confusion_matrix("confusion matrix", rows, columns, counts)


def _calibration(predictions: Sequence[Prediction]) -> charts.Chart:
    from burnish.metrics.statistics import calibration_bins  # SciPy is slow to import

    bins: dict[int, list[Prediction]] = {}
    for index, one in zip(calibration_bins([one.confidence or 0 for one in predictions]), predictions, strict=True):
        bins.setdefault(index, []).append(one)
    points = [
        (fmean(one.confidence or 0 for one in group), _accuracy(group), len(group) / len(predictions))
        for group in bins.values()
    ]
    return charts.reliability("calibration: a larger dot holds more rows", sorted(points))


def _accuracy_against_coverage(predictions: Sequence[Prediction]) -> charts.Chart:
    kept = (surest(predictions, percent) for percent in range(2, 101, 2))
    points = sorted({(len(group) / len(predictions), _accuracy(group)) for group in kept})
    return charts.line("accuracy against coverage", points, "share of rows answered", "accuracy")


def _thresholds(predictions: Sequence[Prediction]) -> tuple[list[str], list[list[str]]]:
    rows = {}
    for percent in _COVERAGES:
        kept = surest(predictions, percent)
        (series,) = class_metrics(kept, ["accuracy@100"]).values()
        rows[len(kept)] = [
            f"{kept[-1].confidence:.4f}",
            f"{len(kept) / len(predictions):.0%}",
            with_interval(series.summary()),
        ]
    return ["answer only at a confidence of at least", "rows answered", "their accuracy"], list(rows.values())


def _accuracy(predictions: Sequence[Prediction]) -> float:
    return fmean(one.is_right for one in predictions)
