"""A run as one HTML page that needs no other file."""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from burnish.metrics.measurement import BENCHMARKS, Measurement
from burnish.metrics.tables import changes, comparison
from burnish.system.secrets import redact
from burnish.tracking.history import Run
from burnish.views import charts
from burnish.views.completions import side_by_side

_CURVES = ("loss", "reward", "accuracy", "rewards/accuracies", "kl", "validation/loss", "validation/reward")
_MOST_OF_A_KIND = 40


def run_report(run: Run) -> str:
    record = run.record
    receipts = {name: run.read(name, "receipt.json") for name in run.stages("release")}
    commit = f"commit {record.git['commit'][:10]}{', with changes' * record.git['is_dirty']}" if record.git else ""
    return page(
        title=f"{record.recipe}, run {record.number}" if record.number else record.recipe,
        facts=[record.started.replace("T", " "), record.command, commit, record.status],
        error=record.error,
        receipts=receipts,
        graph=charts.graph(record.jobs),
        results=list(_results(run)),
        curves=list(_curves(run)),
        answers=list(_answers(run, receipts)),
    )


def page(**sections: Any) -> str:
    empty = dict.fromkeys(("error", "graph", "receipts", "differences", "results", "curves", "answers"))
    return redact(_template().render(empty | sections))


def results_section(title: str, split: str, models: dict[str, Measurement]) -> dict[str, Any]:
    series = {name: found.scores[split] for name, found in models.items() if split in found.scores}
    figures = {name: {metric: one.figure() for metric, one in found.items()} for name, found in series.items()}
    tables = [comparison(figures), changes(series)]
    for column in next(iter(models.values())).groups if split != BENCHMARKS else ():
        groups = {
            f"{name}, {column} {value}": one
            for name in series
            for value, one in models[name].breakdown(split, column).items()
        }
        tables.append(comparison(groups))
    metrics = dict.fromkeys(metric for found in figures.values() for metric in found)
    drawn = [
        charts.whiskers(one, {name: found[one] for name, found in figures.items() if one in found}) for one in metrics
    ]
    return {"title": f"{title}: {split}", "charts": drawn, "tables": [table for table in tables if table[1]]}


def completions_section(title: str, sides: dict[str, Measurement], metric: str | None = None) -> dict[str, Any] | None:
    """Of the first model and the last, on the test split if they have it."""
    names = [name for name, found in sides.items() if found.answers]
    if len(names) < 2:
        return None
    before, after = sides[names[0]], sides[names[-1]]
    split = after.answers[-1]["split"]
    scored = after.scores.get(split, {})
    metric = metric if metric and metric in scored else next(iter(scored), "no score")
    rows = side_by_side(before, after, split, metric)
    kinds = [
        [one for one in rows if one.gain < 0],
        [one for one in rows if one.gain > 0],
        [one for one in rows if not one.gain],
    ]
    return {
        "title": f"{title}: {split}",
        "names": (names[0], names[-1]),
        "metric": metric,
        "counts": list(map(len, kinds)),
        "rows": [one for kind in kinds for one in kind[:_MOST_OF_A_KIND]],
    }


def _results(run: Run) -> Iterator[dict[str, Any]]:
    for name in (*run.stages("release"), *run.stages("evaluation")):
        models = run.measurements(name)
        splits = dict.fromkeys(split for found in models.values() for split in found.scores)
        yield from (results_section(name, split, models) for split in splits)


def _curves(run: Run) -> Iterator[dict[str, Any]]:
    for stage in run.stages():
        steps = run.read(stage, "curves.json") or []
        for name in _CURVES:
            if points := [(step["step"], step[name]) for step in steps if name in step]:
                yield charts.curve(f"{stage}: {name}", points)


def _answers(run: Run, receipts: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Against the champion where a gate has compared with it."""
    judged = [
        completions_section(name, run.measurements(name), receipt["metric"]) for name, receipt in receipts.items()
    ]
    if not any(judged):
        judged = [completions_section(name, run.measurements(name)) for name in run.stages("evaluation")]
    return filter(None, judged)


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string((files("burnish.views") / "report.html.jinja").read_text(encoding="utf-8"))
