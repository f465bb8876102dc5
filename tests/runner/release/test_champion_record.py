"""The champion's record against DVC and MLflow, with the real gate in this process and models without torch."""

import json
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from stage_runs import Recorder, context
from toy.toy_evaluation import ToyEvaluate

from burnish.errors import BurnishError, UserError
from burnish.kinds.context import Location
from burnish.kinds.registry import load_kind
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc import repo
from burnish.runner.dvc.plan import read_graph
from burnish.runner.release import versions
from burnish.runner.release.reconcile import reconcile
from burnish.runner.release.registry import ProjectRegistry
from burnish.system.storage import read_json, write_json, write_text
from burnish.tracking.registry import MlflowRegistry
from burnish.tracking.store import experiment_id, open_client

_NIGHTS = count()


class Project:
    def __init__(self, root, recipe="test"):
        self.root, self.recipe, self.reporter = root, recipe, Recorder()
        self.stores = root / ".burnish"
        write_text(root / "start" / "config.json", "{}")
        write_text(root / "params" / f"{recipe}.yaml", "model: start\nstages:\n  a: {kind: command, cmd: 'true'}\n")

    @property
    def client(self):
        return open_client(self.stores)

    @property
    def graph(self):
        return read_graph(Workspace(self.root), self.root / "params" / f"{self.recipe}.yaml")

    def mlflow(self):
        run_id = self.client.create_run(experiment_id(self.client, "test", self.stores)).info.run_id
        return MlflowRegistry(self.stores, SimpleNamespace(run_id=lambda: run_id))

    def night(self, accuracy, rows=200, **gate):
        """Evaluate a model that is right on this share of the rows, and run the gate as its stage does."""
        night, folder = self.root.parent / f"night-{next(_NIGHTS)}", f"out/{self.recipe}/release"
        registry = ProjectRegistry(Workspace(self.root), self.recipe, self.reporter.note, mlflow=self.mlflow())
        reconcile(registry, gate.get("name", self.recipe), for_gate=True, is_named="name" in gate)
        write_text(model := self.root / "out" / self.recipe / "sft" / "model" / "weights.txt", f"sft={accuracy}")
        inputs = {"sft": Location(stage="sft", path=str(model.parent)), "base": Location(path="start")}
        evaluate, given = ToyEvaluate(models=["sft"], rows=rows), replace(context(night), root=self.root, inputs=inputs)
        write_json(figures := given.out / "metrics.json", evaluate.run(given).metrics)
        (self.root / folder).mkdir(exist_ok=True)
        inputs["eval"] = Location(path=str(figures))
        given = replace(given, recipe=self.recipe, out=self.root / folder, registry=registry, stages={"eval": evaluate})
        load_kind("promote")(evaluation="eval", **gate).run(replace(given, reporter=self.reporter))
        return self.receipt()

    def receipt(self):
        return read_json(self.root / "out" / self.recipe / "release" / "receipt.json")

    def shipped(self):
        return (self.root / self.receipt()["path"] / "weights.txt").read_text()

    def registered(self, name="test"):
        """Return the number and the weights of the champion, as a client of MLflow gets them."""
        from mlflow.utils.file_utils import local_file_uri_to_path

        client = self.client
        number = client.get_model_version_by_alias(name, "champion").version
        folder = Path(local_file_uri_to_path(client.get_model_version_download_uri(name, number)))
        assert folder.is_relative_to(self.root)
        return int(number), (folder / "model" / "weights.txt").read_text()

    def rollback(self, to=None):
        return [one.number for one in versions.rollback(self.graph, None, to, self.reporter.note)]

    def reconcile(self, keep=None):
        return versions.reconcile_release(self.graph, None, keep, self.reporter.note)

    def copy(self, name):
        return Project(shutil.copytree(self.root, self.root.parent / name), self.recipe)

    def forget_record(self):
        """Leave the champion in MLflow alone."""
        for folder in ("champions", "out/.champions", ".dvc/cache"):
            shutil.rmtree(self.root / folder)


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    repo.set_up(root := tmp_path_factory.mktemp("empty"))
    open_client(root / ".burnish")
    return root


@pytest.fixture
def project(tmp_path, empty):
    return Project(shutil.copytree(empty, tmp_path / "a workspace"))


@pytest.fixture
def other_store(tmp_path, empty):
    """The URI of an empty store. To make one takes seconds."""
    project = Project(shutil.copytree(empty, tmp_path / "elsewhere"))
    assert not project.client.search_registered_models()
    return f"sqlite:///{project.stores}/mlflow/mlflow.db"


@pytest.mark.parametrize("loss", ["new store", "no .burnish"])
def test_the_champion_and_the_rejections_outlive_the_store(project, loss, monkeypatch, empty, request):
    for accuracy in (0.6, 0.7, 0.9):
        project.night(accuracy)
    assert project.rollback() == [3, 2]
    if loss == "new store":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", request.getfixturevalue("other_store"))
    else:
        project = project.copy("anew")  # this process has the old database open
        shutil.rmtree(project.stores)
        shutil.copytree(empty / ".burnish", project.stores)
    assert "significantly worse. Version 2 of test stays" in project.night(0.4)["summary"]
    assert "version 3, which was rolled back" in project.night(0.9)["summary"]
    assert (project.shipped(), project.registered()) == ("sft=0.7", (2, "sft=0.7"))
    assert project.rollback() == [2, 1]
    assert (project.shipped(), project.registered()) == ("sft=0.6", (1, "sft=0.6"))
    assert project.night(0.8)["version"] == 4
    record = read_json(project.root / "champions" / "test.json")
    assert [one["scores"]["test"]["accuracy"]["mean"] for one in record["versions"]] == [0.6, 0.7, 0.9, 0.8]


@pytest.mark.parametrize("is_moved", [True, False], ids=["mv", "cp"])
def test_a_moved_or_copied_workspace_uses_its_own_folder(project, is_moved):
    project.night(0.6)
    new = project.copy("the new one")
    if is_moved:
        shutil.rmtree(project.root)
    before = sorted(project.root.rglob("*"))
    assert new.registered() == (1, "sft=0.6")
    new.night(0.8)
    assert (new.shipped(), new.registered()) == ("sft=0.8", (2, "sft=0.8"))
    assert sorted(project.root.rglob("*")) == before


def test_a_registry_from_before_the_record_is_taken_over_even_if_it_was_split_by_a_move(project):
    for accuracy in (0.6, 0.7, 0.9):
        project.night(accuracy)
    project.rollback()
    project.forget_record()
    project.client.delete_registered_model_tag("test", "burnish.revision")
    for card in project.stores.glob("mlflow/artifacts/*/artifacts/release/model_card.md"):
        card.unlink()
    moved = project.copy("moved")
    # Version 2 was promoted after the move, and so was written to the old folder.
    shutil.rmtree(moved.stores / "mlflow" / "artifacts" / project.client.get_model_version("test", "2").run_id)

    assert "version 3, which was rolled back" in moved.night(0.9)["summary"]
    shutil.rmtree(project.root)
    assert (moved.shipped(), moved.registered()) == ("sft=0.7", (2, "sft=0.7"))
    assert moved.night(0.65)["outcome"] == "refused"
    assert not moved.reporter.said("Measuring"), "its scores came along"
    assert "# test" in (moved.root / "out/.champions/test-v2/attachments/model_card.md").read_text()
    assert moved.rollback() == [2, 1]


def test_a_registry_that_is_ahead_or_edited_stops_everything_until_one_side_is_chosen(project, monkeypatch):
    project.night(0.6)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project.stores}/mlflow/mlflow.db")
    behind = project.copy("behind")
    project.night(0.8)
    commands = (
        lambda: behind.night(0.7),
        behind.rollback,
        lambda: versions.find_version(behind.graph, "champion", None, print),
    )
    for command in commands:
        with pytest.raises(BurnishError, match="MLflow's champion is version 2, and the record's is version 1"):
            command()
    assert behind.reconcile("mlflow").number == 2
    assert behind.shipped() == "sft=0.8"

    project.night(0.9)
    project.rollback()
    with pytest.raises(BurnishError, match="a promotion or a rollback that the record lacks"):
        behind.night(0.9)

    project.client.set_registered_model_alias("test", "champion", "1")
    with pytest.raises(BurnishError, match="MLflow's champion is version 1"):
        project.night(0.7)
    project.reconcile("record")
    assert project.registered() == (2, "sft=0.8")
    assert len(project.client.search_registered_models()) == 2, "nothing is deleted"


def test_two_clones_that_each_made_a_version_2_are_told(project):
    project.night(0.6)
    other = project.copy("other")
    project.night(0.8)
    other.night(0.9)
    for folder in ("champions", ".dvc/cache"):
        shutil.copytree(other.root / folder, project.root / folder, dirs_exist_ok=True, copy_function=copy_over)
    with pytest.raises(BurnishError, match="their versions 2 are different models"):
        project.night(0.7)
    project.reconcile("record")
    assert (project.shipped(), project.registered()) == ("sft=0.9", (2, "sft=0.9"))


def copy_over(source, target):
    Path(target).unlink(missing_ok=True)
    shutil.copy2(source, target)


def test_a_version_deleted_from_mlflow_keeps_its_number(project):
    for accuracy in (0.6, 0.7):
        project.night(accuracy)
    project.client.delete_model_version("test", "2")
    with pytest.raises(BurnishError, match="was deleted from MLflow"):
        project.night(0.65)
    project.reconcile("record")
    assert project.registered() == (2, "sft=0.7")


def test_lost_weights_come_back_from_mlflow_or_stop_the_gate(project):
    project.night(0.8)
    (project.root / project.receipt()["path"] / "weights.txt").write_text("sft=0.1")
    assert (project.night(0.4, rows=100)["outcome"], project.shipped()) == ("refused", "sft=0.8")

    def lose(*folders):
        for folder in folders:
            shutil.rmtree(project.root / folder)

    lose("out/.champions", ".dvc/cache")
    assert (project.night(0.5)["outcome"], project.shipped()) == ("refused", "sft=0.8")
    lose("out/.champions", ".dvc/cache", ".burnish/mlflow/artifacts")
    with pytest.raises(BurnishError, match="is not in DVC's cache, on a DVC remote or in MLflow"):
        project.night(0.5)


def test_a_champion_whose_weights_are_lost_can_be_rolled_back(project):
    for accuracy in (0.6, 0.8):
        project.night(accuracy)
    for folder in ("out/.champions/test-v2", ".dvc/cache", ".burnish/mlflow/artifacts"):
        shutil.rmtree(project.root / folder)
    assert (project.rollback(), project.registered()) == ([2, 1], (1, "sft=0.6"))


def test_plain_dvc_keeps_and_pushes_every_version(project, tmp_path):
    for accuracy in (0.6, 0.8):
        project.night(accuracy)
    for command in (("gc", "--workspace", "--force"), ("remote", "add", "-d", "store", str(tmp_path / "r")), ("push",)):
        repo.run_dvc(project.root, *command)
    for folder in ("out/.champions", ".dvc/cache", ".burnish/mlflow/artifacts"):
        shutil.rmtree(project.root / folder)
    project.rollback()
    assert (project.shipped(), project.registered()) == ("sft=0.6", (1, "sft=0.6"))


def test_a_missing_or_outdated_record_is_never_taken_for_a_first_release(project, monkeypatch, other_store):
    project.night(0.6)
    first = (record := project.root / "champions" / "test.json").read_text()
    project.night(0.8)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", other_store)

    record.write_text(f"<<<<<<< HEAD\n{first}")
    with pytest.raises(UserError, match=r"champions/test.json is damaged"):
        project.night(0.4)
    record.write_text(first)
    for command in (lambda: project.night(0.7), lambda: versions.find_version(project.graph, "champion", None, print)):
        with pytest.raises(BurnishError, match=r"has version 2 as the champion, which champions/test.json lacks"):
            command()
    project.forget_record()
    with pytest.raises(BurnishError, match=r"has run before, but champions/test.json is missing"):
        project.night(0.4)
    # As in a clone that has only dvc.lock.
    shutil.rmtree(project.root / "out")
    lock = {"stages": {"release": {"outs": [{"path": "out/test/release/receipt.json", "md5": "0" * 32}]}}}
    write_text(project.root / "dvc.lock", json.dumps(lock) + "\n")
    with pytest.raises(BurnishError, match="has run before"):
        project.night(0.4)
    assert project.reconcile("record") is None
    assert project.night(0.4)["version"] == 1


def test_a_renamed_recipe_must_say_which_champion_it_has(project):
    project.night(0.8)
    assert Project(project.root, "second").night(0.4)["version"] == 1
    (project.root / "params" / "test.yaml").unlink()
    renamed = Project(project.root, "renamed")
    with pytest.raises(UserError, match="give its `promote` stage `name: test`"):
        renamed.night(0.4)
    assert (renamed.night(0.4, name="test")["outcome"], renamed.shipped()) == ("refused", "sft=0.8")
    assert Project(project.root, "third").night(0.4)["version"] == 1


@pytest.mark.parametrize("sign", ["receipt", "dvc.lock"])
def test_a_renamed_recipe_does_not_hide_that_the_record_is_missing(project, sign):
    (project.root / "params" / "test.yaml").unlink()
    if sign == "receipt":
        write_json(
            project.root / "out/test/gate/receipt.json", {"name": "test", "version": 1, "path": "models:/test/1"}
        )
    else:
        lock = {"stages": {"gate": {"outs": [{"path": "out/test/gate/receipt.json", "md5": "0" * 32}]}}}
        write_json(project.root / "dvc.lock", lock)
    renamed = Project(project.root, "renamed")
    with pytest.raises(UserError, match="give its `promote` stage `name: test`"):
        renamed.night(0.4)
    with pytest.raises(BurnishError, match=r"has run before, but champions/test.json is missing"):
        renamed.night(0.4, name="test")
    assert renamed.night(0.4, name="renamed")["version"] == 1


def test_every_receipt_leads_to_the_champion_and_two_gates_do_not_take_turns(project):
    other = Project(project.root, "other")
    project.night(0.8, margin=0.1)
    other.night(0.81, margin=0.1, name="test")
    assert project.shipped() == "sft=0.81"
    assert "version 1, which another gate replaced" in project.night(0.8, margin=0.1)["summary"]
    other.night(0.82, margin=0.1, name="test")
    assert other.night(0.81, margin=0.1, name="test")["version"] == 2, "a gate may go back to its own"


@pytest.mark.parametrize("renewed", [0, 100], ids=["same rows", "new rows"])
def test_small_losses_do_not_add_up_past_the_margin(project, renewed):
    project.night(0.7)
    nights = [project.night(0.85 - 0.01 * night, 1000 + renewed * night, margin=0.045) for night in range(6)]
    assert [receipt["outcome"] for receipt in nights] == ["promoted"] * 4 + ["refused"] * 2
    assert "version 2, the best earlier champion" in nights[-1]["summary"]
    assert sum("version 1," in note for note in project.reporter.notes) <= 2, "only the best one is measured again"
    # A rejected version sets no standard.
    project.rollback(2)
    project.rollback(5)
    assert project.night(0.81, 1000, margin=0.045)["outcome"] == "promoted"


@pytest.mark.slow
def test_sixty_nights_of_tiny_losses_stop_at_the_margin(project):
    for night in range(60):
        project.night(round(0.85 - 0.002 * night, 3), 1000, margin=0.03)
    assert 0.82 <= float(project.shipped().removeprefix("sft=")) < 0.85


def test_a_record_that_git_ignores_is_reported(project):
    project.night(0.6)
    write_text(project.root / ".gitignore", "champions\n")
    project.reconcile()
    assert project.reporter.said("git ignores champions/test.json")
