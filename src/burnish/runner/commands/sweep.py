"""`burnish sweep`: run the trials, and rank them on the validation split."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from burnish.errors import BurnishError, UserError, suggest
from burnish.evaluation.stages import EvaluationStage
from burnish.metrics.measurement import Series
from burnish.metrics.tables import as_change, with_interval
from burnish.recipe.graph import Graph
from burnish.runner.pipeline.experiments import Experiments, Trial
from burnish.system.markdown import table
from burnish.tracking.outputs import record_card

_SPLIT = "validation"


@dataclass(frozen=True)
class Ranking:
    header: list[str]
    rows: list[list[str]]
    adoption: str  # the command that makes the winner the recipe


def sweep(trying: Experiments, variants: Sequence[Sequence[str]], metric: str | None, command: str) -> Ranking:
    with trying.many(variants, command, lambda graph: _ranked_by(graph, metric)) as (trials, journal):
        scored = sorted(
            _scored(trials, metric), key=lambda one: one[2].figure()["mean"] * (1 if one[2].is_cost else -1)
        )
        if not scored:
            raise BurnishError(
                f"No trial gave a figure on validation. {next((one.error for one in trials if one.error), '')}"
            )
        (winner, _, best), rows = scored[0], []
        for rank, (trial, model, series) in enumerate(scored, 1):
            behind = as_change(series.minus(best)) if rank > 1 else ""
            rows.append(
                [str(rank), _number(trial), " ".join(trial.assignments), model, with_interval(series.figure()), behind]
            )
        rows += [
            ["", _number(one), " ".join(one.assignments), "", "failed", str(one.error)[:200]]
            for one in trials
            if one.error
        ]
        assert winner.graph is not None
        header = [
            "rank",
            "run",
            "settings",
            "model",
            f"{_ranked_by(winner.graph, metric)[1]} on {_SPLIT}",
            "against the first",
        ]
        adoption = shlex.join(["burnish", "run", winner.graph.recipe.document.name, *winner.flags])
        journal.write("table", name="ranking.json", columns=dict(zip(header, zip(*rows, strict=True), strict=True)))
        record_card(journal, f"{table(header, rows)}\n\nTo adopt the first:\n\n    {adoption}\n")
        journal.metrics({"best": best.figure()})
    return Ranking(header, rows, adoption)


def _ranked_by(graph: Graph, asked: str | None) -> tuple[str, str]:
    """The evaluation and the metric: by default, those by which the recipe releases."""
    stages = {name: entry.stage for name, entry in graph.recipe.entries.items()}
    gates = {getattr(stage, "evaluation", None): getattr(stage, "metric", None) for stage in stages.values()}
    found = {
        name: stage.metric_names() or ["pair_accuracy"]
        for name, stage in sorted(stages.items(), key=lambda item: item[0] not in gates)
        if isinstance(stage, EvaluationStage) and stage.data and _SPLIT in stage.splits
    }
    if not found:
        raise UserError("A sweep ranks on the validation split, so the recipe needs an `evaluate` stage that reads it.")
    for name, metrics in found.items():
        if (metric := asked or gates.get(name) or metrics[0]) in (*metrics, "pair_accuracy"):
            return name, metric
    known = {one for many in found.values() for one in many}
    raise UserError(f"--metric {asked}: no evaluation measures it.{suggest(str(asked), known)}")


def _scored(trials: list[Trial], asked: str | None) -> list[tuple[Trial, str, Series]]:
    """Each trial's best model, of those that the sweep changes. One that all trials share would tie them."""
    measured = []
    for trial in (trial for trial in trials if not trial.error):
        assert trial.graph is not None and trial.run is not None
        name, metric = _ranked_by(trial.graph, asked)
        found = {model: one.scores.get(_SPLIT, {}).get(metric) for model, one in trial.run.measurements(name).items()}
        parts = next(job for job in trial.graph.jobs.values() if job.spec.job == name).spec.inputs
        measured.append((trial, {model: (series, parts[model].stage) for model, series in found.items() if series}))
    shared = (
        set.intersection(*({job for _, job in models.values()} for _, models in measured))
        if len(measured) > 1
        else set()
    )
    scored = []
    for trial, models in (one for one in measured if one[1]):
        own = {model: series for model, (series, job) in models.items() if job not in shared}
        own = own or {model: series for model, (series, _) in models.items()}
        best = max(reversed(own), key=lambda model: own[model].figure()["mean"] * (-1 if own[model].is_cost else 1))
        scored.append((trial, best, own[best]))
    return scored


def _number(trial: Trial) -> str:
    return str(trial.run.record.number) if trial.run else ""
