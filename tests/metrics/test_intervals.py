"""Simulated evaluations whose true means are known. Each prompt has a difficulty, which its answers share."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from burnish.evaluation.gate import Gate
from burnish.metrics.intervals import estimate, paired
from burnish.metrics.measurement import Series

TRIALS = 1500  # the coverage of a true 95% interval then has a standard error of 0.6%
CASES = {
    # Prompts, answers to each, and how a prompt's chance of success is drawn.
    "balanced": (100, 1, (2, 2)),
    "nearly solved": (100, 1, (19, 1)),
    "few prompts": (20, 1, (2, 2)),
    "alike answers": (50, 8, (0.5, 0.5)),
    "alike and mostly right": (100, 4, (1.8, 0.2)),
}


def draw(random, case):
    prompts, answers, shape = CASES[case]
    return np.repeat(random.beta(*shape, prompts), answers), np.repeat(range(prompts), answers), shape[0] / sum(shape)


def coverage(trial):
    random = np.random.default_rng(0)
    return np.mean([one["low"] <= truth <= one["high"] for one, truth in (trial(random) for _ in range(TRIALS))])


@pytest.mark.parametrize("fields", [1, 4], ids=["right or wrong", "partial credit"])
@pytest.mark.parametrize("case", CASES)
def test_a_means_interval_covers_as_it_claims(case, fields):
    def trial(random):
        chances, prompts, truth = draw(random, case)
        return estimate(random.binomial(fields, chances) / fields, prompts), truth

    assert 0.93 <= coverage(trial) <= 0.98


def test_ignoring_the_prompts_would_not_cover():
    def trial(random):
        chances, prompts, truth = draw(random, "alike answers")
        return estimate(random.binomial(1, chances), range(len(prompts))), truth

    assert coverage(trial) < 0.8


@pytest.mark.parametrize("lost", [0, 0.02, 0.2])
@pytest.mark.parametrize("redrawn", [0, 1], ids=["models that mostly agree", "independent answers"])
@pytest.mark.parametrize("case", CASES)
def test_a_differences_interval_covers_as_it_claims(case, redrawn, lost):
    """The second model loses a share of the prompts outright."""

    def trial(random):
        chances, prompts, truth = draw(random, case)
        theirs = random.binomial(1, chances)
        ours = (random.binomial(1, chances) if redrawn else theirs) * (random.random(prompts[-1] + 1) >= lost)[prompts]
        return paired(ours, theirs, prompts), -lost * truth

    assert 0.93 <= coverage(trial) <= (0.985 if redrawn and case == "balanced" else 1)


def test_unbounded_scores_get_scipys_paired_interval():
    theirs, noise = np.random.default_rng(0).normal(3, 1, (2, 40))
    change = paired(ours := theirs + noise / 10, theirs, range(40))
    assert (change["low"], change["high"]) == pytest.approx(tuple(ttest_rel(ours, theirs).confidence_interval()))


def series(values, is_cost=False, first=0):
    rows = range(first, first + len(values))
    return Series(list(map(str, rows)), list(rows), list(values), is_cost)


RIGHT = {count: series([1] * count + [0] * (200 - count)) for count in (150, 168, 170, 172, 190)}


@pytest.mark.parametrize(
    ("right", "rules", "passes", "words"),
    [
        (190, {}, True, "+0.100 (+0.0"),
        (172, {}, False, "no significant gain"),
        (150, {}, False, "significantly worse"),
        (168, {"margin": 0.05}, True, "within the margin of 0.05"),
        (168, {"margin": 0.02}, False, "may be worse"),
        (170, {"margin": 0.001}, False, "may be worse"),
        (190, {"min": {"right": 0.95}}, True, "meets the minimum"),
        (190, {"min": {"right": 0.96}}, False, "0.950, below the minimum of 0.96"),
        (190, {"max": {"loss": 2}}, False, "above the maximum"),
        (190, {"max_drop": {"loss": 0.5}}, True, "within the drop"),
        (190, {"max_drop": {"loss": 0.4}}, False, "beyond the drop"),
        (190, {"max_drop": {"other": 1}}, False, "has no rows"),
        (190, {"min": {"other": 0}}, False, "was not measured"),
    ],
)
def test_the_gates_rules(right, rules, passes, words):
    ours = {"right": RIGHT[right], "loss": series([3, 4], is_cost=True)}
    checks = Gate(**rules).checks("right", ours, {"right": RIGHT[170], "loss": series([2, 4], is_cost=True)}, "v1")
    assert all(check.passed for check in checks) == passes
    assert words in checks[-1].says


def test_a_cost_gains_by_falling_and_only_shared_rows_are_compared():
    ours, theirs = series([2.0, 2.1, 2.2, 9], True, first=1), series([0, 3.0, 3.2, 3.1], True)
    (check,) = Gate().checks("loss", {"loss": ours}, {"loss": theirs}, "v1")
    assert check.passed
    assert "-1.000" in check.says
    assert "on 3 rows" in check.says
