"""Render a run's report, or a comparison, as one HTML page that needs no other file."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from burnish.data.image_files import data_url
from burnish.data.images import IMAGES_FOLDER, ImageStore
from burnish.metrics.measurement import BENCHMARKS, Measurement, MetricSummary
from burnish.metrics.tables import changes, comparison, overall
from burnish.system.secrets import redact
from burnish.tracking.history import Run
from burnish.tracking.outputs import at_step_zero
from burnish.views import charts
from burnish.views.classes import classes_section
from burnish.views.completions import side_by_side
from burnish.views.diagnosis import diagnose
from burnish.views.effective import settings_table
from burnish.views.gains import changes_from_input, input_models
from burnish.views.teachers import compared_with_endpoints, provenance

_CURVES = ("loss", "reward", "accuracy", "rewards/accuracies", "kl", "validation/loss", "validation/reward")
# The sections that a page may leave out.
_OPTIONAL_SECTIONS = (
    "error",
    "graph",
    "receipts",
    "findings",
    "differences",
    "results",
    "classes",
    "curves",
    "settings",
    "completions",
    "thumbnails",
)
# How many worse, better and tied completions are shown, of each.
_MOST_OF_A_KIND = 40
_THUMBNAIL_PIXELS = 128


def run_report(run: Run) -> str:
    """Return a run's report: the gate's verdict, the stages, the results, the curves and the changed completions."""
    record = run.record
    receipts = {name: run.read(name, "receipt.json") for name in run.stages("release")}
    commit = ""
    if record.git:
        commit = f"commit {record.git['commit'][:10]}"
        if record.git["is_dirty"]:
            commit += ", with uncommitted changes"
    completions = _completions(run, receipts)
    return page(
        title=f"{record.recipe}, run {record.number}" if record.number else record.recipe,
        facts=[record.started.replace("T", " "), record.command, commit, record.status],
        error=record.error,
        receipts=receipts,
        findings=diagnose(run),
        graph=charts.graph(record.jobs),
        results=list(_results(run)),
        classes=list(filter(None, _classes(run, receipts))),
        curves=list(_curves(run)),
        settings=settings_table(run.effective_settings()),
        completions=completions,
        thumbnails=_thumbnails(completions, run),
    )


def page(**sections: Any) -> str:
    """Render report.html.jinja with these sections, and mask any secrets. `title` and `facts` are required."""
    return redact(_template().render(dict.fromkeys(_OPTIONAL_SECTIONS) | sections))


def results_section(
    title: str, split: str, models: dict[str, Measurement], inputs: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Return one split's section: a chart for each metric, and tables of the means, the changes and any breakdowns.

    `inputs` gives the model from which each stage started.
    """
    series = {name: model.scores[split] for name, model in models.items() if split in model.scores}
    summaries = {}
    by_metric: dict[str, dict[str, MetricSummary]] = defaultdict(dict)
    for name, metrics in series.items():
        summaries[name] = {metric: values.summary() for metric, values in overall(metrics).items()}
        for metric, summary in summaries[name].items():
            by_metric[metric][name] = summary

    tables = [comparison(summaries), changes(series)]
    header, rows = changes_from_input(series, inputs or {})
    if any(source != next(iter(series)) for _, source, *_ in rows):  # or else the table above says the same
        tables.append((header, rows))
    if split != BENCHMARKS:
        tables += compared_with_endpoints(models, split)
        first_model = next(iter(models.values()))
        for column in first_model.groups:
            groups = {}
            for name in series:
                for value, group_summaries in models[name].breakdown(split, column).items():
                    groups[f"{name}, {column} {value}"] = group_summaries
            tables.append(comparison(groups))
    return {
        "title": f"{title}: {split}",
        "notes": provenance(models),
        "charts": [charts.whiskers(metric, by_model) for metric, by_model in by_metric.items()],
        "tables": [(header, rows) for header, rows in tables if rows],
    }


def completions_section(title: str, sides: dict[str, Measurement], metric: str | None = None) -> dict[str, Any] | None:
    """Return the section of completions that differ between the first model and the last.

    It shows the last split that was measured, which is the test split if there is one, and ranks by `metric` or else
    by the first metric. Return None unless two models have completions.
    """
    names = [name for name, model in sides.items() if model.answers]
    if len(names) < 2:
        return None
    before, after = sides[names[0]], sides[names[-1]]
    split = after.answers[-1]["split"]
    measured = after.scores.get(split, {})
    if not metric or metric not in measured:
        metric = next(iter(measured), "no score")
    rows = side_by_side(before, after, split, metric)
    worse = [row for row in rows if row.gain < 0]
    better = [row for row in rows if row.gain > 0]
    tied = [row for row in rows if row.gain == 0]
    return {
        "title": f"{title}: {split}",
        "names": (names[0], names[-1]),
        "metric": metric,
        "counts": [len(worse), len(better), len(tied)],
        "rows": worse[:_MOST_OF_A_KIND] + better[:_MOST_OF_A_KIND] + tied[:_MOST_OF_A_KIND],
    }


def _thumbnails(sections: list[dict[str, Any]], run: Run) -> dict[str, str]:
    """Return a data URL for each image in these sections of completions that the run's datasets still hold."""
    root = run.history.stores.parent
    datasets = [root / run.record.jobs[name].folder / "data" for name in run.stages("dataset")]
    store = ImageStore(tuple(dataset / IMAGES_FOLDER for dataset in datasets))
    names = {name for section in sections for row in section["rows"] for name in row.images}
    return {name: data_url(file, _THUMBNAIL_PIXELS) for name in names if (file := store.find(name))}


def _results(run: Run) -> Iterator[dict[str, Any]]:
    for stage in (*run.stages("release"), *run.stages("evaluation")):
        models = run.measurements(stage)
        splits = dict.fromkeys(split for model in models.values() for split in model.scores)
        for split in splits:
            yield results_section(stage, split, models, input_models(run))


def _classes(run: Run, receipts: dict[str, Any]) -> Iterator[dict[str, Any] | None]:
    """Yield a section for each evaluation, on the model that a gate picked or else the last one that is no endpoint."""
    candidates = [receipt.get("candidate") for receipt in receipts.values()]
    for stage in run.stages("evaluation"):
        models = run.measurements(stage)
        if models:
            name = max(reversed(models), key=lambda name: (name in candidates, "endpoint" not in models[name].details))
            yield classes_section(stage, name, models[name])


def _curves(run: Run) -> Iterator[charts.Chart]:
    for stage in run.stages():
        steps = run.read(stage, "curves.json") or []
        if steps:
            steps.insert(0, {"step": 0} | at_step_zero(run.read(stage, "metrics.json")))
        for metric in _CURVES:
            points = [(step["step"], step[metric]) for step in steps if metric in step]
            if points:
                yield charts.curve(f"{stage}: {metric}", points)


def _completions(run: Run, receipts: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the sections that set each gate's candidate against its rival, or else those of the evaluations."""
    sections = [
        completions_section(gate, run.measurements(gate), receipt["metric"]) for gate, receipt in receipts.items()
    ]
    if not any(sections):
        sections = [completions_section(stage, run.measurements(stage)) for stage in run.stages("evaluation")]
    return [section for section in sections if section]


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string((files("burnish.views") / "report.html.jinja").read_text(encoding="utf-8"))
