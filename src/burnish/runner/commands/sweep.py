"""`burnish sweep`: run the trials, and rank them on the validation split."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from optuna.samplers import TPESampler

from burnish.errors import BurnishError, Pruned, UserError, suggest
from burnish.evaluation.stages import EvaluationStage
from burnish.metrics.measurement import GateSeries, Series, with_unscored_at_worst
from burnish.metrics.tables import as_change, with_interval
from burnish.recipe.graph import Graph
from burnish.recipe.sweeps import Search
from burnish.runner.pipeline.experiments import Experiments, Trial
from burnish.system.markdown import table
from burnish.tracking.outputs import record_card

_SPLIT = "validation"
# What an evaluation measures on preference pairs, without the recipe naming it.
_PAIR_METRIC = "pair_accuracy"
_RANDOM_TRIALS = 5  # the most with which a search starts


@dataclass(frozen=True)
class Ranking:
    """A table of a sweep's trials, best first."""

    header: list[str]
    rows: list[list[str]]
    adoption: str  # the command that writes the winner's settings into the recipe


class _Measured(NamedTuple):
    """One model of one trial, with its validation scores."""

    trial: Trial
    model: str
    job: str | None  # the job that evaluated it
    series: Series

    def merit(self) -> float:
        """Return its mean, with the sign chosen so that higher is better."""
        mean = self.series.summary()["mean"]
        return -mean if self.series.is_cost else mean


def search(
    trying: Experiments, axes: Sequence[str], budget: int, seed: int, metric: str | None, command: str
) -> Ranking:
    """Run a sweep of `budget` trials. The first are random, and Optuna's TPE chooses the others one at a time."""
    at_first = min(_RANDOM_TRIALS, (budget + 1) // 2)
    searching = Search(axes, TPESampler(n_startup_trials=at_first, seed=seed))
    ended: list[Trial] = []

    def more(trials: list[Trial]) -> list[list[str]]:
        ended.extend(trials)
        merits = {id(best.trial): best.merit() for best in _best_models(ended, metric)}
        for trial in trials:
            searching.tell(trial.assignments, merits.get(id(trial)))
        return searching.ask(min(1, budget - len(ended)))

    return sweep(trying, searching.ask(at_first), metric, command, more)


def sweep(
    trying: Experiments,
    variants: Sequence[Sequence[str]],
    metric: str | None,
    command: str,
    more: Callable[[list[Trial]], Sequence[Sequence[str]]] | None = None,
) -> Ranking:
    """Run a trial for each variant's `--set` assignments, rank the trials, and log the ranking to MLflow."""
    with trying.many(variants, command, lambda graph: _ranked_by(graph, metric), more) as (trials, journal):
        ranked = sorted(_best_models(trials, metric), key=_Measured.merit, reverse=True)
        failed = [trial for trial in trials if trial.error]
        if not ranked:
            cause = failed[0].error if failed else ""
            raise BurnishError(f"No trial has a score on the validation split, so none can be ranked. {cause}")
        best = ranked[0]
        assert best.trial.graph is not None
        _, metric_name = _ranked_by(best.trial.graph, metric)
        header = ["rank", "run", "settings", "model", f"{metric_name} on {_SPLIT}", "against the first"]
        rows = []
        for rank, (trial, model, _, series) in enumerate(ranked, 1):
            gap = as_change(series.minus(best.series)) if rank > 1 else ""
            rows.append([str(rank), *_identify(trial), model, with_interval(series.summary()), gap])
        for trial in failed:
            outcome = "stopped early" if isinstance(trial.error, Pruned) else "failed"
            rows.append(["", *_identify(trial), "", outcome, str(trial.error)[:200]])

        adoption = shlex.join(["burnish", "run", best.trial.graph.recipe.document.name, *best.trial.flags])
        columns = zip(*rows, strict=True)
        journal.write("table", name="ranking.json", columns=dict(zip(header, columns, strict=True)))
        record_card(journal, f"{table(header, rows)}\n\nTo adopt the best trial:\n\n    {adoption}\n")
        summary = best.series.summary()
        journal.metrics({"best": summary, "candidate": {_SPLIT: {metric_name: summary["mean"]}}})
    return Ranking(header, rows, adoption)


def _identify(trial: Trial) -> list[str]:
    """Return a trial's run number and settings, as cells of the table."""
    number = str(trial.run.record.number) if trial.run else ""
    return [number, " ".join(trial.assignments)]


def _ranked_by(graph: Graph, asked: str | None) -> tuple[str, str]:
    """Return the evaluation stage and the metric to rank by. By default they are those of the recipe's gate."""
    stages = {name: entry.stage for name, entry in graph.recipe.entries.items()}
    # For each evaluation that a gate reads, the gate's metric.
    gated = {getattr(stage, "evaluation", None): getattr(stage, "metric", None) for stage in stages.values()}
    gated_first = sorted(stages.items(), key=lambda item: item[0] not in gated)
    evaluations = {
        name: stage.metric_names() or [_PAIR_METRIC]
        for name, stage in gated_first
        if isinstance(stage, EvaluationStage) and stage.measures_validation()
    }
    if not evaluations:
        raise UserError("A sweep ranks on the validation split, so the recipe needs an `evaluate` stage that reads it.")
    for name, metrics in evaluations.items():
        metric = asked or gated.get(name) or metrics[0]
        if metric in metrics or metric == _PAIR_METRIC:
            return name, metric
    known = {metric for metrics in evaluations.values() for metric in metrics}
    raise UserError(f"--metric {asked}: no evaluation measures it.{suggest(str(asked), known)}")


def _best_models(trials: list[Trial], asked: str | None) -> list[_Measured]:
    """Return each trial's best model, of those that the sweep changes. A model that all trials share would tie them."""
    by_trial = _measured_models([trial for trial in trials if not trial.error], asked)
    shared_jobs = set()
    if len(by_trial) > 1:
        jobs_by_trial = [{model.job for model in models} for models in by_trial]
        shared_jobs = set.intersection(*jobs_by_trial)
    best = []
    for models in by_trial:
        candidates = [model for model in models if model.job not in shared_jobs] or models
        if candidates:
            best.append(max(reversed(candidates), key=_Measured.merit))  # a tie goes to the model listed last
    return best


def _measured_models(trials: list[Trial], asked: str | None) -> list[list[_Measured]]:
    """Return each trial's models that have validation scores on the metric to rank by.

    As at the gate, an unscored completion counts as the worst score.
    """
    by_trial = [_validation_scores(trial, asked) for trial in trials]
    filled = iter(with_unscored_at_worst([series for scores in by_trial for series in scores.values()]))
    return [
        [_Measured(trial, model, job, next(filled)) for model, job in scores]
        for trial, scores in zip(trials, by_trial, strict=True)
    ]


def _validation_scores(trial: Trial, asked: str | None) -> dict[tuple[str, str | None], GateSeries]:
    """Return a trial's scores on the metric to rank by, for each model and the job that evaluated it."""
    assert trial.graph is not None and trial.run is not None
    evaluation, metric = _ranked_by(trial.graph, asked)
    # The evaluation's own job gathers one job for each model.
    parts = next(job for job in trial.graph.jobs.values() if job.spec.job == evaluation).spec.inputs
    return {
        (model, parts[model].stage): measurement.for_gate(_SPLIT)[metric]
        for model, measurement in trial.run.measurements(evaluation).items()
        if metric in measurement.scores.get(_SPLIT, {})
    }
