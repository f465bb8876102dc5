"""The metrics of a classifier, against scikit-learn's, with their intervals and the gate."""

import json
from dataclasses import replace

import numpy as np
import pytest
from labelling import COLOURS, colour_rows
from sklearn.metrics import f1_score, precision_recall_fscore_support
from stage_runs import run, store, turn

from burnish.evaluation.gate import Gate
from burnish.metrics import statistics
from burnish.metrics.classification import Prediction, class_metrics
from burnish.metrics.measurement import Measurement, read_measurements
from burnish.scoring import builtin
from burnish.views.classes import classes_section
from burnish.views.report import page

ALL = ["macro_f1", "precision", "recall", "calibration_error", "accuracy@50"]
SHARES = {"a": 0.6, "b": 0.3, "c": 0.1}


def simulated(rows, accuracy, seed=0):
    random = np.random.default_rng(seed)
    labels = random.choice(list(SHARES), rows, p=list(SHARES.values())).tolist()
    guesses, is_kept = random.choice([*SHARES, "nonsense"], rows).tolist(), random.random(rows) < accuracy
    return [
        Prediction(str(row), row, label, label if is_kept[row] else guesses[row], float(random.random()))
        for row, label in enumerate(labels)
    ]


def for_gate(predictions):
    data = json.loads(json.dumps(Measurement({"test": class_metrics(predictions, ALL)}).as_data()))
    return Measurement.from_data(data).for_gate("test")


def test_the_values_are_those_of_scikit_learn():
    predictions = simulated(300, 0.7)
    means = {name: series.summary()["mean"] for name, series in class_metrics(predictions, ALL).items()}
    truth, predicted = zip(*((one.label, one.predicted) for one in predictions), strict=True)
    assert means["macro_f1"] == pytest.approx(f1_score(truth, predicted, labels=list(SHARES), average="macro"))
    precision, recall, *_ = precision_recall_fscore_support(truth, predicted, labels=list(SHARES))
    assert [means[f"precision/{label}"] for label in SHARES] == pytest.approx(precision)
    assert [means[f"recall/{label}"] for label in SHARES] == pytest.approx(recall)


def test_calibration_and_coverage_worked_by_hand():
    outcomes = [(0.95, "a"), (0.95, "a"), (0.95, "a"), (0.95, "b"), (0.55, "b"), (0.55, "b")]
    predictions = [Prediction(str(row), row, "a", text, sure) for row, (sure, text) in enumerate(outcomes)]
    metrics = class_metrics(predictions, ALL)
    assert metrics["calibration_error"].mean() == pytest.approx((4 * 0.2 + 2 * 0.55) / 6)
    assert metrics["accuracy@50"].summary()["mean"] == 0.75  # a threshold cannot part equal confidences


def test_the_intervals_of_macro_f1_cover_the_truth(monkeypatch):
    monkeypatch.setattr(statistics, "_RESAMPLES", 200)

    def macro_f1(rows, accuracy, seed=0):
        return class_metrics(simulated(rows, accuracy, seed), ["macro_f1"])["macro_f1"]

    better, worse = macro_f1(100_000, 0.85).mean(), macro_f1(100_000, 0.75).mean()
    covered = []
    for seed in range(200):
        ours = macro_f1(150, 0.85, seed)
        alone, change = ours.summary(), ours.minus(macro_f1(150, 0.75, seed))
        covered.append((alone["low"] <= better <= alone["high"], change["low"] <= better - worse <= change["high"]))
    assert all(0.9 <= share < 1 for share in np.mean(covered, axis=0))


@pytest.mark.parametrize("metric", ["macro_f1", "precision/b", "recall/a", "accuracy@50"])
def test_each_can_gate_a_release(metric):
    good, poor = for_gate(simulated(400, 0.95)), for_gate(simulated(400, 0.5))
    assert [check.passed for check in Gate(min={metric: 0.8}).checks(metric, good, poor, "base")] == [True, True]
    assert [check.passed for check in Gate(min={metric: 0.8}).checks(metric, poor, good, "base")] == [False, False]
    assert not Gate().checks(metric, good, good, "base")[0].passed


def test_a_model_cannot_raise_its_macro_f1_by_leaving_rows_out():
    rival = simulated(400, 0.7)
    change = for_gate([one for one in rival if one.is_right])["macro_f1"].minus(for_gate(rival)["macro_f1"])
    assert change["n"] == 400
    assert (
        for_gate([one for one in rival if one.is_right])["macro_f1"].worst_mean(for_gate(rival)["macro_f1"], False)
        < 0.9
    )


def test_token_f1_rouge_and_chrf():
    def score(reward, text, solution, **args):
        return reward([[turn("assistant", text)]], [solution], **args)[0]

    assert score(builtin.token_f1, "The red door!", "a red gate") == 0.5
    assert score(builtin.rouge, "door red the", "the red door", variant="rouge1") == 1
    assert score(builtin.rouge, "красная дверь", "красная стена") == 0.5
    assert (
        0
        == score(builtin.chrf, "xyz", "door")
        < score(builtin.chrf, "doors", "door")
        < score(builtin.chrf, "a", "a")
        == 1
    )


def test_an_evaluation_finds_wrong_labels_and_the_report_shows_them(tmp_path, labeller):
    rows = colour_rows()
    for row in (rows[3], rows[130]):
        was = row["messages"][1]["content"]
        row["messages"][0] = turn("user", row["messages"][0]["content"].replace(".", "<b>"))
        row["messages"][1] = turn("assistant", COLOURS[COLOURS.index(was) - 1])
    settings = {"metrics": ALL, "generation": {"choices": "labels"}, "splits": ["test"], "by": ["Thing", "answer"]}
    ran = run(
        "evaluate", settings, tmp_path, base=labeller, data=store(tmp_path / "rows", train=rows[:104], test=rows[104:])
    )
    (model,) = read_measurements(ran.out / "scores.json", ran.out / "answers.jsonl").values()
    assert list(model.scores["test"])[:2] == ["macro_f1", "precision/black"]
    assert list(model.breakdown("test", "answer")) == COLOURS and "door" in model.breakdown("test", "Thing")
    for split, row in (("train", rows[3]), ("test", rows[130])):
        assert model.details["suspects"][split]["rows"][0]["prompt"] == row["messages"][0]["content"]

    html = page(title="", facts=[], classes=[classes_section("eval", "sft", model)])
    assert html.count("<svg") == 3 and "Labels in train that may be wrong" in html
    assert "<b>" not in html and "<image" not in html
    assert classes_section("eval", "sft", replace(model, details={})) is None
