"""Answers that went unscored, and verdicts that chance may have decided."""

import pytest

from burnish.evaluation.gate import Gate
from burnish.kinds.context import Context, Location
from burnish.kinds.registry import load_kind
from burnish.metrics.measurement import Measurement, pass_at, write_measurements


def measurement(values, completions_each=1):
    """Return an evaluation in which the reward `right` gave these scores, None included."""
    found = Measurement()
    for index, value in enumerate(values):
        row = index // completions_each
        found.answers.append({"split": "test", "row": str(row), "scores": {"right": value}})
        if value is not None:
            found.series("test", "right").add(str(row), row, value)
    for row, start in enumerate(range(0, len(values), completions_each)):
        if failed := [value < 1 for value in values[start : start + completions_each] if value is not None]:
            found.series("test", "pass@1").add(str(row), row, pass_at(1, failed))
    return found


def measured(values, completions_each=1):
    return measurement(values, completions_each).for_gate("test")


CHAMPION = measured([0] * 60 + [1] * 140)
EVASIVE = measured([1] * 40 + [None] * 160)


@pytest.mark.parametrize("metric", ["right", "pass@1"])
def test_unscored_answers_count_against_the_candidate_in_every_rule(metric):
    main, least, drop = Gate(min={metric: 0.95}, max_drop={metric: 0.1}).checks(metric, EVASIVE, CHAMPION, "v1")
    assert not (main.passed or least.passed or drop.passed)
    assert "by -0.500 (" in main.says
    assert "on 200 rows: significantly worse" in main.says
    assert "is 0.200, below the minimum" in least.says


@pytest.mark.parametrize(
    ("honest", "evasive"), [([0] * 60 + [1] * 140, [1] * 40 + [None] * 160), ([-5, 0, 0], [-1, None, None])]
)
def test_unscored_answers_do_not_win_the_choice_of_the_candidate(tmp_path, honest, evasive):
    models = {"honest": measurement(honest), "evasive": measurement(evasive)}
    write_measurements(tmp_path, models)
    results = {"test": {name: one.summaries()["test"] for name, one in models.items()}}
    given = {"inputs": {"eval": Location(path="metrics.json")}}
    given["stages"] = {"eval": load_kind("evaluate")(data="data", rewards=[{"name": "json_valid", "label": "right"}])}
    context = Context("test", tmp_path, tmp_path, tmp_path, tmp_path, None, **given)
    assert load_kind("promote")(evaluation="eval")._choose(results, context) == ("test", "right", "honest")


def test_rows_that_neither_side_scored_count_against_min_and_max():
    quiet = measured([0] * 40 + [None] * 160)
    _, least = Gate(min={"right": 0.95}).checks("right", EVASIVE, quiet, "v1")
    _, most = Gate(max={"right": 0.1}).checks("right", quiet, EVASIVE, "v1")
    assert least.says.startswith("right is 0.200, below")
    assert most.says.startswith("right is 0.800, above")
    assert most.says.endswith("Unscored answers count as the worst score: 160 of the candidate's.")


def test_a_rivals_unscored_answers_count_against_the_rival():
    (check,) = Gate().checks("right", CHAMPION, EVASIVE, "base")
    assert check.passed
    assert "160 of its rival's" in check.says


def test_rows_that_the_candidate_did_not_answer_count_against_it():
    (check,) = Gate().checks("right", measured([1] * 40), CHAMPION, "v1")
    assert "on 200 rows: significantly worse" in check.says


def test_one_scored_answer_does_not_stand_for_its_rows_others():
    ours = measured([1, None, None, None] * 50, completions_each=4)
    checks = Gate(min={"right": 0.3, "pass@1": 0.3}).checks("right", ours, measured([0] * 200, 4), "v1")
    assert ["is 0.250, below" in check.says for check in checks[1:]] == [True, True]


@pytest.mark.parametrize(
    ("right", "most", "passes", "is_unsure"),
    [(137, 0.01, False, True), (139, 0.01, True, True), (100, 0.01, False, False), (139, 0.1, True, False)],
)
def test_max_drop_says_when_chance_may_have_decided(right, most, passes, is_unsure):
    ours = measured([0] * (200 - right) + [1] * right)
    _, check = Gate(max_drop={"right": most}).checks("right", ours, CHAMPION, "v1")
    assert (check.passed, "That may be chance" in check.says) == (passes, is_unsure)
