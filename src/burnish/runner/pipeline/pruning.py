"""Decide whether a sweep's training job is hopeless, with Optuna's median pruner."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import optuna

from burnish.recipe.spec import Spec
from burnish.system.storage import read_json

_FINISHED_JOBS = 2  # that must be there to compare with
_TENTHS_SPARED = 3  # at the start of training, when a run that ends well may still be behind
# Any other setting may change what validation measures.
_MAY_DIFFER = ("trainer", "lora", "batch_size")
# The other kinds' losses depend on settings such as `beta`.
_KINDS_WITH_ONE_LOSS = ("sft", "reward")


def is_hopeless(job: Spec, logs: Mapping[str, float], steps: int, others: Iterable[Spec], root: Path) -> bool:
    """Return whether the validation score in a step's `logs` is worse than finished jobs' median at that point.

    `steps` is the length of the job's training. Of `others`, those count that differ only in how they train.
    """
    name = "validation/loss" if job.kind in _KINDS_WITH_ONE_LOSS else "validation/reward"
    if name not in logs or logs["step"] >= steps:
        return False
    study = optuna.create_study(
        direction="minimize" if name == "validation/loss" else "maximize",
        pruner=optuna.pruners.MedianPruner(_FINISHED_JOBS, _TENTHS_SPARED),
    )
    for folder in {other.folder for other in others if _task_of(other) == _task_of(job)}:
        if (file := root / folder / "curves.json").exists():
            curve = [row for row in read_json(file) if name in row]
            scores = {_tenths(row["step"], curve[-1]["step"]): row[name] for row in curve}
            if scores:
                study.add_trial(optuna.create_trial(value=curve[-1][name], intermediate_values=scores))
    trial = study.ask()
    trial.report(logs[name], _tenths(logs["step"], steps))
    return bool(trial.should_prune())


def _task_of(spec: Spec) -> tuple[object, ...]:
    settings = {key: value for key, value in spec.settings.items() if key not in _MAY_DIFFER}
    return spec.job, spec.kind, spec.inputs, spec.chat, settings


def _tenths(step: float, steps: float) -> int:
    """Return how far training has come. Jobs with different batch sizes or epochs have different numbers of steps."""
    return round(10 * step / steps)
