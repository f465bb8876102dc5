"""The gate in this process, on a real registry."""

import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard
from stage_runs import SHORT, context, painting_rows, run, store

from burnish import plugins
from burnish.errors import UserError
from burnish.evaluation.champion import ChampionComparison
from burnish.kinds.registry import load_kind
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc import repo
from burnish.runner.release.reconcile import reconcile
from burnish.runner.release.registry import ProjectRegistry
from burnish.system.servers import free_port
from burnish.system.storage import read_json, write_json
from burnish.tracking import server
from burnish.tracking.registry import MlflowRegistry
from burnish.tracking.rollback import roll_back
from burnish.tracking.store import experiment_id, open_client, tracking_uri

ASK = """
import mlflow
model = mlflow.pyfunc.load_model("models:/test@champion")
messages = [{"role": "user", "content": "Paint the door red."}]
print(model.predict({"messages": messages, "max_tokens": 24, "temperature": 0.01}))
"""


@pytest.fixture(scope="module")
def better(tmp_path_factory, tuned, requests_data):
    settings = {"trainer": {"learning_rate": 5e-3, "num_train_epochs": 8}}
    return run("sft", settings, tmp_path_factory.mktemp("better"), base=tuned, data=requests_data).out / "model"


class Nights:
    def __init__(self, folder, base, data):
        self.folder, self.base, self.data, self.numbers = folder, base, data, count()
        repo.set_up(folder)
        self.stores, self.registry = folder / ".burnish", ProjectRegistry(Workspace(folder), "test", print)

    def __call__(self, models, evaluation=None, trained_on=None, **gate):
        """Evaluate the models, and then run the gate."""
        night, client = self.folder / f"night-{next(self.numbers)}", open_client(self.stores)
        settings = {"data": "data", "models": list(models), "rewards": ["json_fields"], "generation": SHORT}
        evaluate = load_kind("evaluate").model_validate(settings | (evaluation or {}))
        inputs = {"base": self.base, "data": self.data, **models}
        for name, part in evaluate.parts().items():
            given = context(night / name, **inputs)
            write_json(given.out / "metrics.json", part.run(given).metrics)
        given = context(night / "eval", **{name: night / name / "out" for name in models})
        write_json(figures := given.out / "metrics.json", evaluate.run(given).metrics)

        run_id = client.create_run(experiment_id(client, "test", self.stores)).info.run_id
        mlflow = MlflowRegistry(self.stores, SimpleNamespace(run_id=lambda: run_id))
        reconcile(registry := ProjectRegistry(Workspace(self.folder), "test", print, mlflow=mlflow), "test")
        given = context(night / "release", eval=figures, training_data=trained_on, **inputs)
        self.last = (
            load_kind("promote")(evaluation="eval", **gate),
            replace(given, registry=registry, stages={"eval": evaluate}),
        )
        return self.again()

    def again(self):
        stage, given = self.last
        stage.run(given)
        self.said = given.reporter.said
        return read_json(given.out / "receipt.json")

    def champion(self):
        return self.registry.mlflow.version("test", "champion")

    def roll_back(self, to):
        with self.registry.editing("test") as record:
            record.roll_back(to)
        self.registry.publish("test")


@pytest.fixture
def nights(tmp_path, tiny, requests_data):
    return Nights(tmp_path, tiny, requests_data)


def ask_the_champion(stores):
    program = f"import mlflow; mlflow.set_tracking_uri({tracking_uri(stores)!r})\n{ASK}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout


def test_a_model_must_beat_base_then_the_champion_and_a_rollback_is_for_good(nights, tiny, tuned, better, tmp_path):
    refused = nights({"base": tiny})
    assert (refused["outcome"], refused["version"], refused["path"], nights.champion()) == ("refused", None, None, None)
    with pytest.raises(UserError, match="has no champion"):
        nights.roll_back(None)

    assert "no significant gain" in nights({"sft": tuned})["summary"]
    first = nights({"sft": tuned}, margin=0.1)
    assert (first["outcome"], first["version"], first["model"]) == ("promoted", 1, "sft")
    assert nights.said("Measuring base on test")
    assert nights.again()["outcome"] == "promoted", "after a kill before DVC had recorded it"
    assert nights({"sft": tuned})["outcome"] == "unchanged"
    with pytest.raises(UserError, match="no earlier champion"):
        nights.roll_back(None)

    held_back = nights({"sft": better}, {"metrics": ["length"]}, max={"length": 2})
    assert [check["passed"] for check in held_back["checks"]] == [True, False]
    assert held_back["version"] == 1
    shipped = nights.last[1].root / held_back["path"]
    assert (shipped / "model.safetensors").read_bytes() == (tuned / "model.safetensors").read_bytes()
    assert nights({"dpo": better, "sft": tuned})["summary"] == "dpo is version 2 of test"
    assert not nights.said("Measuring")
    worse = nights({"sft": tuned})
    assert "significantly worse. Version 2 of test stays the champion." in worse["summary"]

    nights.roll_back(None)
    assert "version 2, which was rolled back" in nights({"dpo": better})["summary"]
    assert nights.champion().number == 1
    with pytest.raises(UserError, match="has the versions 1, 2"):
        nights.roll_back(7)
    with pytest.raises(UserError, match="`--to` brings back a version that was rolled back: 2"):
        nights.roll_back(None)
    nights.roll_back(2)
    assert {one.number: one.is_rejected for one in nights.registry.mlflow.versions("test")} == {1: True, 2: False}

    old, new = roll_back(nights.registry.mlflow, "test", 1)  # as a program for the first release calls it
    assert (old.number, new.number, nights.champion().number, nights.registry.record("test").champion) == (2, 1, 1, 1)
    roll_back(nights.registry.mlflow, "test", 2)

    card = ModelCard.load(nights.registry.mlflow.download(nights.champion(), tmp_path).with_name("model_card.md"))
    assert {result.dataset_split for result in card.data.eval_results} == {"validation", "test"}
    assert "a significant gain" in card.text


def test_the_champion_is_measured_again_only_when_its_rows_change(nights, tuned, better, tmp_path):
    rows = painting_rows()
    assert (
        nights({"sft": tuned}, {"splits": ["validation"]}, margin=0.1, trained_on={"data": nights.data})["outcome"]
        == "promoted"
    )
    assert nights.said("Measuring sft on test")

    nights.data = store(tmp_path / "more", train=rows[:50], validation=rows[104:124], test=rows[124:])
    assert nights({"sft": better}, min={"json_fields": 2})["outcome"] == "refused"
    assert not nights.said("Measuring the champion")

    nights.data = store(tmp_path / "moved", train=rows[:50], validation=rows[104:120], test=[*rows[60:63], *rows[120:]])
    for is_measured in (True, False):
        assert "on 24 rows" in nights({"sft": better}, min={"json_fields": 2})["checks"][0]["says"]
        assert nights.said("Measuring the champion, version 1") == is_measured
        assert nights.said("leaves out 3 prompts that the champion was trained on")


def test_a_trained_prompt_is_left_out_even_if_the_champions_completion_went_unscored(nights, tuned, better, tmp_path):
    rows = painting_rows()
    trained = [row["messages"][:-1] for row in rows[60:63]]
    (file := tmp_path / "mine.py").write_text(
        f"def mine(prompts, **_):\n    return [None if prompt in {trained} else 1 for prompt in prompts]\n"
    )
    evaluation = {"rewards": [f"{file}:mine"], "splits": ["test"]}
    assert nights({"sft": tuned}, evaluation, margin=0.5, trained_on={"data": nights.data})["outcome"] == "promoted"

    nights.data = store(tmp_path / "moved", train=rows[:50], test=[*rows[60:63], *rows[124:]])
    says = nights({"sft": better}, evaluation)["checks"][0]["says"]
    assert f"on {len(rows[124:])} rows" in says
    assert "its rival's" not in says


def test_a_champions_scores_are_not_kept_across_an_edit_of_a_plugins_reward(nights, tuned, tmp_path, monkeypatch):
    exams, digest_of = [], ChampionComparison._digest
    monkeypatch.setattr(ChampionComparison, "_digest", lambda self: exams.append(digest_of(self)) or exams[-1])
    for factor in (1, 2):
        (file := tmp_path / "mine.py").write_text(
            f"from burnish import plugins\n@plugins.reward\n"
            f"def mine(completions):\n    return [{factor}] * len(completions)\n"
        )
        plugins.activate(tmp_path, [str(file)])
        nights({"a": tuned}, {"rewards": ["json_fields", "mine"], "limit": 8}, metric="json_fields")
    plugins.activate(tmp_path, [])
    assert len(set(exams)) == 2


def test_the_lowest_loss_wins_and_a_champion_from_the_first_release_is_judged(nights, tuned, better):
    """That release stored a model and two tags, and nothing else."""
    client = open_client(nights.stores)
    run_id = client.create_run(experiment_id(client, "test", nights.stores)).info.run_id
    registry = MlflowRegistry(nights.stores, SimpleNamespace(run_id=lambda: run_id))
    registry.set_alias(
        "test", registry.register("test", "0" * 64, tuned, "A card.", {"burnish.model": "sft"}), "champion"
    )
    receipt = nights({"long": better, "short": tuned}, {"rewards": [], "metrics": ["loss"]})
    assert (receipt["outcome"], receipt["model"], receipt["version"]) == ("promoted", "long", 2)
    assert receipt["checks"][0]["says"].startswith("loss differs from version 1 by -")


def test_a_reward_that_applies_to_no_test_row_does_not_stop_the_gate(nights, better, tmp_path):
    rows = painting_rows()
    nights.data = store(tmp_path / "rare", validation=[row | {"rare": 1} for row in rows[104:124]], test=rows[124:])
    assert (
        nights({"sft": better}, {"rewards": ["json_fields", {"name": "json_valid", "when": {"rare": 1}}]})["version"]
        == 1
    )


def test_an_evaluation_of_a_plugins_kind_is_held_to_its_bounds(nights, tuned):
    nights({"sft": tuned}, min={"json_fields": 2})
    stage, given = nights.last
    nights.last = stage, replace(given, stages={})
    assert nights.again()["outcome"] == "refused"
    assert nights.said("keeps no scores by row")


@pytest.mark.slow
@pytest.mark.parametrize("is_served", [False, True], ids=["sqlite", "server"])
def test_the_champion_loads_in_a_fresh_process_after_its_stage_has_run_again(
    nights, tiny, tuned, better, tmp_path, is_served, request, monkeypatch
):
    if is_served:
        serving = server.mlflow_server(tmp_path / "elsewhere", free_port())
        started = serving.__enter__()
        request.addfinalizer(lambda: serving.__exit__(None, None, None))
        started.wait_until_up(server.HEALTH, lambda: False)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", started.url)
    nights({"sft": tuned}, margin=0.1)
    output = shutil.copytree(better, tmp_path / "out" / "model")
    assert nights({"sft": output}, {"rewards": ["json_fields", "json_valid"]})["version"] == 2
    assert nights.said("Measuring the champion")
    shutil.rmtree(output)
    shutil.copytree(tiny, output)
    assert nights.champion().source.startswith("mlflow-artifacts:") == is_served
    assert '{"thing": "' in ask_the_champion(nights.stores)
