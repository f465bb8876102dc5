"""Turn a sweep's `KEY=a,b,c` and `KEY=low..high` arguments into the `--set` assignments of each trial."""

import math
import random
import re
from collections.abc import Sequence
from itertools import product

from ruamel.yaml import YAML, YAMLError

from burnish.errors import UserError

_NUMBER = r"-?\d*\.?\d+(?:e-?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER})")
# Drawing gives up after this many draws for each trial, since a narrow range may hold too few distinct values.
_DRAWS_PER_TRIAL = 1000


def trials_of(axes: Sequence[str], budget: int | None, seed: int) -> list[list[str]]:
    """Return the assignments of each trial: the whole grid, or `budget` distinct random draws from it."""
    values = dict(map(_parse_axis, axes))
    if len(values) < len(axes) or not axes:
        raise UserError("Give each key to sweep once, as in dpo.trainer.beta=0.05,0.1,0.2.")
    ranges = {}
    for key, texts in values.items():
        if match := _RANGE.fullmatch(",".join(texts)):
            ranges[key] = match.groups()
    if ranges and budget is None:
        raise UserError(f"{next(iter(ranges))} has a range, from which only --random N can draw.")
    grid_size = math.prod(map(len, values.values()))
    if budget is None or (not ranges and budget >= grid_size):
        trials = list(product(*values.values()))
    else:
        trials = _draw_trials(values, ranges, budget, random.Random(seed))
    return [[f"{key}={text}" for key, text in zip(values, trial, strict=True)] for trial in trials]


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


def _draw_trials(
    values: dict[str, list[str]], ranges: dict[str, tuple[str, ...]], budget: int, rng: random.Random
) -> list[tuple[str, ...]]:
    trials: dict[tuple[str, ...], None] = {}  # a set that keeps its order
    for _ in range(_DRAWS_PER_TRIAL * budget):
        trial = tuple(
            _draw_from_range(rng, *ranges[key]) if key in ranges else rng.choice(texts) for key, texts in values.items()
        )
        trials[trial] = None
        if len(trials) == budget:
            break
    return list(trials)


def _draw_from_range(rng: random.Random, *ends: str) -> str:
    """Draw a number: log-uniformly if the range spans a factor of ten, and a whole one if both ends are whole."""
    low, high = sorted(map(float, ends))
    is_wide = 0 < 10 * low <= high
    value = math.exp(rng.uniform(math.log(low), math.log(high))) if is_wide else rng.uniform(low, high)
    is_whole = all(end.lstrip("-").isdecimal() for end in ends)
    return str(round(value)) if is_whole else f"{value:.3g}"
