from types import SimpleNamespace

import pytest
from optuna.samplers import TPESampler

from burnish.recipe.sweeps import Search
from burnish.runner.pipeline.pruning import is_hopeless
from burnish.system.storage import write_json


def job(folder, kind="sft", **settings):
    return SimpleNamespace(job="stage", kind=kind, folder=folder, inputs={}, chat=None, settings=settings)


def finished(root, name, kind="sft", metric="validation/loss", **settings):
    """A job of 100 steps whose score is 1 throughout."""
    write_json(root / name / "curves.json", [{"step": step, metric: 1.0} for step in range(20, 101, 20)])
    return job(name, kind, **settings)


@pytest.mark.parametrize(
    ("step", "loss", "hopeless"), [(4, 2.0, True), (4, 0.5, False), (2, 2.0, False), (10, 2.0, False)]
)
def test_a_job_behind_the_finished_ones_is_hopeless_except_at_its_start_and_its_end(tmp_path, step, loss, hopeless):
    others = [finished(tmp_path, name, trainer={"learning_rate": name}) for name in "ab"]
    assert is_hopeless(job("c"), {"step": step, "validation/loss": loss}, 10, others, tmp_path) is hopeless


def test_only_scores_that_mean_the_same_are_compared(tmp_path):
    logs = {"step": 4, "validation/loss": 2.0}
    assert not is_hopeless(
        job("c"), logs, 10, [finished(tmp_path, "a"), finished(tmp_path, "b", train_on="all")], tmp_path
    )
    assert not is_hopeless(job("c", "dpo"), logs, 10, [finished(tmp_path, name, "dpo") for name in "ab"], tmp_path)


@pytest.mark.parametrize(("reward", "hopeless"), [(0.5, True), (2.0, False)])
def test_more_reward_is_better(tmp_path, reward, hopeless):
    others = [finished(tmp_path, name, "grpo", "validation/reward") for name in "ab"]
    assert is_hopeless(job("c", "grpo"), {"step": 4, "validation/reward": reward}, 10, others, tmp_path) is hopeless


def test_a_search_closes_in_on_the_best_value_and_ends_when_none_is_left():
    search, misses = Search(["a=0.0..1.0"], TPESampler(n_startup_trials=5, seed=0)), []
    for _ in range(30):
        (trial,) = search.ask(1)
        misses.append(abs(float(trial[0].removeprefix("a=")) - 0.2))
        search.tell(trial, -misses[-1])
    assert sorted(misses[15:])[7] < 0.12
    assert sorted(Search(["a=1,2"], TPESampler(seed=0)).ask(3)) == [["a=1"], ["a=2"]]
