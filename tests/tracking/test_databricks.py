"""A registry that cannot keep a champion is refused before any work."""

import pytest

from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.plan import read_graph
from burnish.runner.release.versions import check_registry

RECIPE = """\
model: model
stages:
  data: {kind: prepare, sources: [{path: rows.jsonl}], validation: 0.2, test: 0.2}
  eval: {kind: evaluate, models: [base], data: data, metrics: [loss]}
  release: {kind: promote, evaluation: eval}
"""


@pytest.fixture(autouse=True)
def no_steps(monkeypatch):
    """Stop a command that is not refused before it can start a step or MLflow's client."""

    def fail(*_):
        pytest.fail("The command went on to its steps.")

    monkeypatch.setattr("burnish.runner.pipeline.run._write_plan", fail)
    monkeypatch.setattr("burnish.runner.commands.check.recover_if_idle", fail)


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize(
    ("variable", "uri"),
    [
        ("MLFLOW_TRACKING_URI", "databricks"),
        ("MLFLOW_TRACKING_URI", "databricks://profile"),
        ("MLFLOW_REGISTRY_URI", "databricks-uc"),
    ],
)
def test_a_recipe_that_promotes_is_refused(burnish, monkeypatch, command, variable, uri):
    monkeypatch.setenv(variable, uri)
    monkeypatch.setattr("burnish.runner.dvc.plan.verify_stages", lambda *_: None)  # it would import torch each time
    said = burnish(command, recipe=RECIPE)
    assert said.status == 2
    assert f"{variable} names Databricks" in said.err


def test_steps_that_release_nothing_are_not_refused(burnish, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "databricks")
    (file := tmp_path / "params" / "mine.yaml").write_text(RECIPE)
    graph = read_graph(Workspace(tmp_path), file)
    check_registry(graph, graph.upstream(["eval"]))
