import cProfile
import pstats
import re
import runpy
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from stage_runs import ROOT

from burnish.errors import UserError
from burnish.recipe.document import Document
from burnish.recipe.dvc_file import dvc_text
from burnish.recipe.editing import with_setting
from burnish.recipe.graph import build_graph
from burnish.recipe.pins import read_pins
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.plan import read_graph

SMOKE = (ROOT / "params" / "smoke.yaml").read_text().replace("params/smoke/requests.jsonl", "rows.jsonl")


def graph_of(text):
    Path("params/mine.yaml").write_text(text)
    return read_graph(Workspace(Path.cwd()), Path.cwd() / "params" / "mine.yaml")


def changed(old, new):
    assert old in SMOKE
    before, after = graph_of(SMOKE).jobs, graph_of(SMOKE.replace(old, new)).jobs
    return [name for name in after if name not in before or before[name].spec.text() != after[name].spec.text()]


def test_the_committed_dvc_yaml_is_the_default_recipes():
    with chdir(ROOT):
        workspace, file = Workspace.of_recipe(None)
        assert file.name == "quickstart.yaml"
        assert dvc_text(read_graph(workspace, file)) == (ROOT / "dvc.yaml").read_text()


def test_the_quickstarts_data_is_what_its_generator_writes():
    folder = ROOT / "params" / "quickstart"
    assert runpy.run_path(str(folder / "generate.py"))["text"]() == (folder / "requests.jsonl").read_text()


def documented_recipes():
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    blocks = [block for page in pages for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)]
    return [block for block in blocks if re.search("^model:", block, re.MULTILINE) and "\nstages:" in block]


@pytest.mark.parametrize(
    "text",
    [*(file.read_text() for file in sorted(ROOT.glob("params/*.yaml"))), *documented_recipes()],
    ids=lambda text: text[:30],
)
def test_every_shipped_and_documented_recipe_is_valid(burnish, text):
    for path in re.findall(r"(?:data|params)/[\w/.]+", text):
        if "." not in path:
            path += "/file.json"
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes((ROOT / path).read_bytes() if (ROOT / path).is_file() else b"")
    if "game.py" in text:
        page = (ROOT / "docs" / "guides" / "agents.md").read_text()
        Path("game.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    for entry in graph_of(text).recipe.entries.values():
        entry.stage.verify(Path.cwd())


def test_a_workspace_is_made_before_its_data_is_there(burnish):
    said = burnish("init", "new", "--recipe", "snips")
    assert said.status == 0, said.err
    assert "No file matches data/snips" in said.out
    assert Path("new/params/snips/convert.py").exists()


def test_an_edit_changes_the_identity_of_its_own_steps_alone(burnish):
    assert changed("beta: 0.1", "beta: 0.2") == ["dpo"]
    assert changed("[base, sft, dpo, grpo]", "[base, sft, grpo]") == ["eval", "release"]
    assert changed("seed: 0", "resources: {micro_batch: 1}  # the default seed") == []
    assert changed("learning_rate: 1e-3, beta: 0.1", "beta: 0.10, learning_rate: 0.001") == []
    assert changed("kind: dpo,", "kind: dpo, batch_size: 8, resources: {shared_prefix: false},") == []
    assert changed("Reply in JSON.", "Be brief.") == [name for name in graph_of(SMOKE).jobs if name != "tiny"]


def test_each_model_is_evaluated_apart_and_checked_against_the_data_behind_it(burnish):
    steps = graph_of(SMOKE).jobs
    assert set(steps["eval--base"].needs) == {"data", "tiny"}
    assert set(steps["eval--sft"].spec.training_data) == {"data"}
    assert set(steps["eval--grpo"].spec.training_data) == {"data", "pairs"}
    assert "out/mine/grpo/model" in steps["release"].spec.deps


def test_a_glob_is_watched_through_its_folder(burnish):
    Path("data/2026").mkdir(parents=True)
    Path("data/2026/week.jsonl").touch()
    assert "data" in graph_of(SMOKE.replace("rows.jsonl", "'data/*/*.jsonl'")).jobs["data"].spec.deps


def calls_to_build(rounds):
    stages = ["data: {kind: prepare, sources: [rows.jsonl]}", "dpo0: {kind: sft, data: data}"]
    for n in range(rounds):
        stages.append(f"pairs{n}: {{kind: sample, model: dpo{n}, data: data, rewards: [json_valid]}}")
        stages.append(f"dpo{n + 1}: {{kind: dpo, model: dpo{n}, data: pairs{n}}}")
    stages.append(f"eval: {{kind: evaluate, models: [dpo{rounds}], data: data, rewards: [json_valid]}}")
    recipe = graph_of("model: model\nstages:\n  " + "\n  ".join(stages)).recipe
    with cProfile.Profile() as profile:
        graph = build_graph(recipe, read_pins(recipe))
    assert len(graph.jobs[f"eval--dpo{rounds}"].spec.training_data) == rounds + 1
    return pstats.Stats(profile).total_calls


def test_twice_the_rounds_take_at_most_four_times_the_work_to_plan(burnish):
    assert calls_to_build(12) < 4 * calls_to_build(6)


def test_yaml_is_read_as_dvc_reads_it():
    assert Document("r", "rate: 1e-5\nword: no").data == {"rate": 1e-5, "word": "no"}


TEXT = "# top\nstages:\n  dpo:   {kind: dpo,   trainer: {beta: 0.1}}  # why\n  eval:\n    models: [a, b]\n"


def test_set_changes_only_the_value():
    assert with_setting(Document("r", TEXT), "stages.dpo.trainer.beta=2e-1").text == TEXT.replace("0.1", "2e-1")
    assert with_setting(Document("r", TEXT), "eval.models.1=c").text == TEXT.replace("b]", "c]")


def test_set_adds_keys_and_keeps_comments():
    edited = with_setting(with_setting(Document("r", TEXT), "dpo.lora.r=4"), "dpo.kind=a, b")
    assert edited.data["stages"]["dpo"] == {"kind": "a, b", "trainer": {"beta": 0.1}, "lora": {"r": 4}}
    assert "# top" in edited.text
    assert "# why" in edited.text


@pytest.mark.parametrize("assignment", ["beta", "stages.dp.beta=1", "dpo.kind.x=1", "dpo.kind=[", "eval.models.5=c"])
def test_a_wrong_assignment_is_refused(assignment):
    with pytest.raises(UserError, match="--set"):
        with_setting(Document("r", TEXT), assignment)


def test_status_imports_nothing_heavy(burnish):
    graph_of(SMOKE)
    command = [sys.executable, "-X", "importtime", "-m", "burnish", "status"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "burnish.tasks.grpo" in imported or "burnish.kinds.training" in imported
    assert not set(re.findall(r"\| +(\w+)$", imported, re.MULTILINE)) & {
        "torch",
        "transformers",
        "prefect",
        "mlflow",
        "pyarrow",
    }
