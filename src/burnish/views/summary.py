"""Sum a run up for MLflow and Prefect: what it changed, what came of that, and its main model's completions."""

import json
from collections.abc import Iterator
from math import ceil
from typing import Any

from burnish.metrics.measurement import Measurement
from burnish.metrics.tables import as_change, comparison
from burnish.system import markdown
from burnish.tracking.history import Run, summarize_run
from burnish.views.diagnosis import diagnose

_CURVES = ("loss", "reward", "validation/loss", "validation/reward")
_MOST_POINTS = 100  # of a curve
_MOST_COMPLETIONS = 200


def what_changed(run: Run) -> str:
    """Say how a run's settings, code and data differ from its baseline's. For a try, give its assignments."""
    record = run.record
    if record.is_try:
        return " ".join(record.assignments) or "nothing"
    baseline = run.baseline()
    if baseline is None:
        return "first run"
    old, new = baseline.record.settings, record.settings
    changes = []
    for name in old | new:
        stage, _, key = name.partition(".")
        if key and (f"{stage}.kind" in old) != (f"{stage}.kind" in new):
            changes.append(f"{stage} {'added' if name in new else 'removed'}")
        elif old.get(name, ...) != new.get(name, ...):
            changes.append(f"{name} {old.get(name, 'default')} → {new.get(name, 'default')}")
    old_files = baseline.record.data | baseline.record.code
    for path, md5 in (record.data | record.code).items():
        if old_files.get(path, md5) != md5:
            changes.append(f"{path} edited")
    return "; ".join(dict.fromkeys(changes)) or "no setting or file"


def changes_since_baseline(run: Run) -> dict[str, Any]:
    """Return, for each split, the paired change of the main metric from the baseline's main model to this run's."""
    baseline = run.baseline()
    if baseline is None:
        return {}
    metric = summarize_run(run)["metric"]
    before, after = _main_measurements(baseline), _main_measurements(run)
    changes = {}
    for split in after:
        if split in before and metric in before[split].scores[split] and metric in after[split].scores[split]:
            changes[split] = after[split].scores[split][metric].minus(before[split].scores[split][metric])
    return {split: change for split, change in changes.items() if change}


def _main_measurements(run: Run) -> dict[str, Measurement]:
    """Return, for each split, the measurement of the model that stands for the run."""
    model = summarize_run(run)["model"]
    measurements = [run.measurements(stage).get(model) for stage in run.stages("evaluation")]
    return {split: measurement for measurement in measurements if measurement for split in measurement.scores}


def results(run: Run) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """Yield the title, the header and the rows of a table for each split of each evaluation."""
    for stage in run.stages("evaluation"):
        for split, models in run.read(stage, "metrics.json").items():
            yield f"{stage}, {split}", *comparison(models)


def description(run: Run) -> str:
    """Return Markdown with the gate's verdict, what the run changed and to what effect, and the diagnosis."""
    escape = markdown.escape
    blocks = []
    if run.record.error:
        blocks.append(f"**The run did not finish.** {escape(run.record.error)}")
    for stage in run.stages("release"):
        receipt = run.read(stage, "receipt.json")
        blocks.append(
            f"**{escape(stage)}: {escape(receipt.get('outcome', ''))}.** {escape(receipt.get('summary', ''))}"
        )
        checks = receipt.get("checks", ())
        blocks.append("\n".join(f"- {'Passed' if c['passed'] else 'Failed'}: {escape(c['says'])}" for c in checks))
    if baseline := run.baseline():
        metric = summarize_run(run)["metric"]
        blocks.append(f"**Changed since run {baseline.record.number}:** {escape(run.record.changed)}")
        changes = changes_since_baseline(run).items()
        blocks.append("\n".join(f"- {escape(metric)} on {split}: {as_change(change)}" for split, change in changes))
    for finding in diagnose(run):
        blocks.append(f"**{escape(finding.stage)}:** {escape(finding)}")
    return "\n\n".join(filter(None, blocks))


def completions_table(run: Run) -> dict[str, list[Any]]:
    """Return the columns of a table of the main model's first completions on each split.

    Two runs then have the same prompts, by which MLflow lines their tables up.
    """
    metric = summarize_run(run)["metric"]
    measurements = _main_measurements(run)
    rows = []
    for split, measurement in measurements.items():
        answers = [answer for answer in measurement.answers if answer["split"] == split]
        for answer in answers[: _MOST_COMPLETIONS // len(measurements)]:
            solution = answer["columns"].get("solution", "")
            rows.append(
                {
                    "prompt": answer["prompt"][-1]["content"],
                    "completion": answer["answer"],
                    "solution": solution if isinstance(solution, str) else json.dumps(solution, ensure_ascii=False),
                    "score": answer["scores"].get(metric),
                    "split": split,
                }
            )
    return {name: [row[name] for row in rows] for name in rows[0]} if rows else {}


def main_curves(run: Run) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield the points of each training stage's loss and reward, as a step and a value under STAGE/METRIC."""
    for stage in run.stages():
        steps = run.read(stage, "curves.json") or []
        for metric in _CURVES:
            points = [step for step in steps if metric in step]
            stride = max(1, ceil(len(points) / _MOST_POINTS))
            for point in points[::-stride]:  # from the end, so that the last step is among them
                yield point["step"], {f"{stage}/{metric}": point[metric]}
