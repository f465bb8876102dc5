"""The metrics of a classifier: macro-F1, precision and recall by class, calibration, and accuracy at a coverage."""

import re
from collections.abc import Iterable, Sequence
from math import ceil
from typing import Any, NamedTuple

from burnish.data.records import prompt_key
from burnish.metrics.measurement import Measurement, Series
from burnish.scoring.builtin import solution_text

BY_CLASS = ("precision", "recall")  # each stands for one metric for each class, such as `recall/billing`
CLASS_METRICS = ("macro_f1", *BY_CLASS, "calibration_error")
# The accuracy on that percentage of the rows on which the model is surest.
_AT_COVERAGE = re.compile(r"accuracy@(100|[1-9]\d?)")


class Prediction(NamedTuple):
    """One completion of a row that has a label."""

    row: str
    prompt: int  # its key
    label: str
    predicted: str
    confidence: float | None  # the prediction's probability among the choices

    @property
    def is_right(self) -> bool:
        """Whether the prediction is the label."""
        return self.predicted == self.label


def is_class_metric(name: str) -> bool:
    """Return whether `name`, under an evaluation's `metrics`, is a metric of a classifier."""
    return name in CLASS_METRICS or bool(_AT_COVERAGE.fullmatch(name))


def needs_probabilities(name: str) -> bool:
    """Return whether the metric reads how sure the model is."""
    return name == "calibration_error" or bool(_AT_COVERAGE.fullmatch(name))


def reply_of(line: dict[str, Any]) -> str:
    """Return the completion in a line of answers.jsonl, without its reasoning."""
    return (line["parts"]["reply"] if "parts" in line else line["answer"]).strip()


def predictions_of(measurement: Measurement, split: str) -> list[Prediction]:
    """Return a split's completions as predictions, leaving out refusals and rows without a solution."""
    predictions = []
    for line in measurement.answers:
        solution = line["columns"].get("solution")
        if line["split"] == split and solution not in (None, "") and "refusal" not in line:
            reply, key = reply_of(line), prompt_key({"prompt": line["prompt"]})
            confidence = line.get("probabilities", {}).get(reply)
            predictions.append(Prediction(line["row"], key, solution_text(solution), reply, confidence))
    return predictions


def class_metrics(predictions: Sequence[Prediction], names: Iterable[str]) -> dict[str, Series]:
    """Return the series of these metrics. A class that is never predicted has no precision."""
    labels = sorted({one.label for one in predictions})
    with_confidence = [one for one in predictions if one.confidence is not None]
    metrics = {}
    for name in names:
        if name == "macro_f1":
            metrics[name] = _series(predictions, name, [[one.label, one.predicted] for one in predictions])
        elif name == "calibration_error":
            metrics[name] = _series(with_confidence, name, [one.confidence for one in with_confidence])
            metrics[name].is_cost = True
        elif name == "recall":
            for label in labels:
                metrics[f"recall/{label}"] = _series([one for one in predictions if one.label == label])
        elif name == "precision":
            for label in labels:
                metrics[f"precision/{label}"] = _series(
                    [one for one in predictions if one.predicted == label], "subset"
                )
        else:
            metrics[name] = _series(surest(with_confidence, int(name.removeprefix("accuracy@"))), "subset")
    return {name: series for name, series in metrics.items() if series.values}


def surest(predictions: Sequence[Prediction], percent: float) -> list[Prediction]:
    """Return the predictions at or above the highest threshold of confidence that keeps `percent` of them."""
    ranked = sorted(predictions, key=lambda one: -(one.confidence or 0))
    if not ranked:
        return []
    threshold = ranked[ceil(len(ranked) * percent / 100) - 1].confidence or 0
    return [one for one in ranked if (one.confidence or 0) >= threshold]


def _series(predictions: Sequence[Prediction], statistic: str | None = None, outcomes: Sequence[Any] = ()) -> Series:
    series = Series(statistic=statistic)
    for index, one in enumerate(predictions):
        series.add(one.row, one.prompt, one.is_right, outcomes[index] if outcomes else None)
    return series
