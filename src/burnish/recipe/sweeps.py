"""Turn a sweep's `KEY=a,b,c` and `KEY=low..high` arguments into the `--set` assignments of each trial."""

import math
import re
from collections.abc import Sequence
from itertools import product

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from ruamel.yaml import YAML, YAMLError

from burnish.errors import UserError

_NUMBER = r"-?\d*\.?\d+(?:e-?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER})")
# Drawing gives up after this many repeats in a row, since a narrow range may hold too few distinct values.
_MOST_REPEATS = 200

optuna.logging.set_verbosity(optuna.logging.WARNING)


def trials_of(axes: Sequence[str], budget: int | None, seed: int) -> list[list[str]]:
    """Return the assignments of each trial: the whole grid, or `budget` distinct random draws from it."""
    values = _parse_axes(axes)
    ranges = [key for key, texts in values.items() if _RANGE.fullmatch(",".join(texts))]
    if ranges and budget is None:
        raise UserError(f"{ranges[0]} has a range, from which only --random N or --search N can draw.")
    if budget is None or (not ranges and budget >= math.prod(map(len, values.values()))):
        return [[f"{key}={text}" for key, text in zip(values, one, strict=True)] for one in product(*values.values())]
    return Search(axes, optuna.samplers.RandomSampler(seed)).ask(budget)


class Search:
    """Draw distinct trials with one of Optuna's samplers, which may learn from the scores that it is told."""

    def __init__(self, axes: Sequence[str], sampler: optuna.samplers.BaseSampler) -> None:
        self._space = {key: _distribution(texts) for key, texts in _parse_axes(axes).items()}
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._drawn: dict[tuple[str, ...], optuna.Trial] = {}

    def ask(self, count: int) -> list[list[str]]:
        """Return the assignments of `count` new trials, or of fewer if no more can be found."""
        new: list[list[str]] = []
        repeats = 0
        while len(new) < count and repeats < _MOST_REPEATS:
            trial = self._study.ask(self._space)
            texts = (
                f"{value:.3g}" if isinstance(value, float) else value for value in map(trial.params.get, self._space)
            )
            assignments = [f"{key}={text}" for key, text in zip(self._space, texts, strict=True)]
            if self._drawn.setdefault(tuple(assignments), trial) is trial:
                new.append(assignments)
                repeats = 0
            else:
                # As the worst of scores, which turns the sampler to other values.
                self._study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                repeats += 1
        return new

    def tell(self, assignments: Sequence[str], score: float | None) -> None:
        """Record a trial's score, of which more is better. None stands for a trial that failed or was stopped."""
        state = optuna.trial.TrialState.PRUNED if score is None else optuna.trial.TrialState.COMPLETE
        self._study.tell(self._drawn[tuple(assignments)], score, state)


def _parse_axes(axes: Sequence[str]) -> dict[str, list[str]]:
    values = dict(map(_parse_axis, axes))
    if len(values) < len(axes) or not axes:
        raise UserError("Give each key to sweep once, as in dpo.trainer.beta=0.05,0.1,0.2.")
    return values


def _parse_axis(argument: str) -> tuple[str, list[str]]:
    """Return an argument's key and the text of each distinct value. Commas in brackets or quotes do not split."""
    key, _, listed = argument.partition("=")
    text = f"[{listed}]"
    try:
        nodes = YAML(typ="safe", pure=True).compose(text).value
    except YAMLError:
        nodes = []
    if not (key and nodes):
        raise UserError(f"{argument}: write KEY=a,b,c, such as dpo.trainer.beta=0.05,0.1,0.2.")
    return key, list(dict.fromkeys(text[node.start_mark.index : node.end_mark.index] for node in nodes))


def _distribution(texts: list[str]) -> BaseDistribution:
    """Return an axis's values. A range is logarithmic if it spans a factor of ten, and whole if both ends are."""
    match = _RANGE.fullmatch(",".join(texts))
    if match is None:
        return CategoricalDistribution(texts)
    low, high = sorted(map(float, match.groups()))
    is_wide = 0 < 10 * low <= high
    if all(end.lstrip("-").isdecimal() for end in match.groups()):
        return IntDistribution(int(low), int(high), log=is_wide)
    return FloatDistribution(low, high, log=is_wide)
