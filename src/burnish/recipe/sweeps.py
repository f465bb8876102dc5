"""A sweep's `KEY=a,b,c` arguments, as the `--set` assignments of each trial."""

import math
import random
import re
from collections.abc import Sequence
from itertools import product

from ruamel.yaml import YAML, YAMLError

from burnish.errors import UserError

_NUMBER = r"-?\d*\.?\d+(?:e-?\d+)?"


def trials_of(axes: Sequence[str], budget: int | None, seed: int) -> list[list[str]]:
    """The whole grid, or `budget` distinct draws from it."""
    values = dict(map(_axis, axes))
    if len(values) < len(axes) or not axes:
        raise UserError("Give each key to sweep once, as in dpo.trainer.beta=0.05,0.1,0.2.")
    ranges = {
        key: span
        for key, texts in values.items()
        if (span := re.fullmatch(f"({_NUMBER})\\.\\.({_NUMBER})", ",".join(texts)))
    }
    if ranges and budget is None:
        raise UserError(f"{next(iter(ranges))} has a range, from which only --random N can draw.")
    if budget is None or (not ranges and budget >= math.prod(map(len, values.values()))):
        chosen = list(product(*values.values()))
    else:
        chance = random.Random(seed)
        drawn: dict[tuple[str, ...], None] = {}
        for _ in range(1000 * budget):
            drawn[
                tuple(
                    _draw(chance, *ranges[key].groups()) if key in ranges else chance.choice(texts)
                    for key, texts in values.items()
                )
            ] = None
            if len(drawn) == budget:
                break
        chosen = list(drawn)
    return [[f"{key}={text}" for key, text in zip(values, one, strict=True)] for one in chosen]


def _axis(argument: str) -> tuple[str, list[str]]:
    """Commas inside brackets or quotes part nothing."""
    key, _, listed = argument.partition("=")
    try:
        nodes = YAML(typ="safe", pure=True).compose(text := f"[{listed}]").value
    except YAMLError:
        nodes = []
    if not (key and nodes):
        raise UserError(f"{argument}: write KEY=a,b,c, such as dpo.trainer.beta=0.05,0.1,0.2.")
    return key, list(dict.fromkeys(text[node.start_mark.index : node.end_mark.index] for node in nodes))


def _draw(chance: random.Random, *ends: str) -> str:
    """Evenly in the logarithm if the range spans a factor of ten."""
    low, high = sorted(map(float, ends))
    value = (
        math.exp(chance.uniform(math.log(low), math.log(high))) if 0 < 10 * low <= high else chance.uniform(low, high)
    )
    return str(round(value)) if all(end.lstrip("-").isdecimal() for end in ends) else f"{value:.3g}"
