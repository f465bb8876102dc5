import json
import shutil

import pytest
from workspaces import CHAIN, SHORT_CHAIN, Shell, wait_until

from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.plan import read_graph
from burnish.runner.dvc.reuse import SharedResult
from burnish.runner.job_files import JobFiles, drop_recorded_work

RUN, RECIPE = ("burnish", "run"), "params/toy.yaml"


def weights(shell, stage, recipe="toy"):
    return shell.read(f"out/{recipe}/{stage}/model/weights.txt")


@pytest.mark.slow
@pytest.mark.warm
def test_a_try_replaces_nothing_is_adopted_without_work_and_is_undone_by_restore(shell):
    recipe = SHORT_CHAIN.replace("name: sft", "name: sft, deps: [code.py]")
    shell.write(RECIPE, recipe)
    shell.write("code.py", "first = 1\n")
    shell(*RUN)
    shell.ran()
    lock = shell.read("dvc.lock")

    shell.write("code.py", "second = 2\n")
    for ran in (["sft"], []):
        assert "burnish compare 1 " in shell(*RUN, "--try", "--set", "sft.beta=0.5")
        assert shell.ran() == ran
    assert (shell.read(RECIPE), shell.read("dvc.lock"), weights(shell, "sft")) == (recipe, lock, "a b sft=0.1")
    main, tried, _ = (run.data for run in shell.runs() if "mlflow.parentRunId" not in run.data.tags)
    assert [(one.params["stages.sft.beta"], one.metrics["sft/beta"]) for one in (main, tried)] == [
        ("0.1", 0.1),
        ("0.5", 0.5),
    ]
    compared = shell("burnish", "compare", "1", "2")
    assert "sft.beta default 0.5" in " ".join(compared.split())
    assert "-first = 1\n+second = 2" in compared

    shell(*RUN, "--set", "sft.beta=0.5")
    assert (shell.ran(), weights(shell, "sft")) == ([], "a b sft=0.5")
    assert [run["is_try"] for run in json.loads(shell("burnish", "history", "--json"))] == [False, True, True, False]

    shell.write("data/rows.txt", "c\n")
    assert "not committed: code.py, params/toy.yaml" in shell("burnish", "restore", "1", status=2)
    assert weights(shell, "sft") == "a b sft=0.5"
    (shell.root / "data/rows.txt").rename(shell.root / "rows.txt")
    assert "data/rows.txt" in shell("burnish", "restore", "1", "--set-aside", status=2)
    assert (shell.read("code.py"), list(shell.root.glob("**/*.aside-*"))) == ("second = 2\n", [])
    (shell.root / "rows.txt").rename(shell.root / "data/rows.txt")
    shell("burnish", "restore", "1", "--set-aside")
    assert (shell.read(RECIPE), shell.read("code.py"), shell.read("code.py.aside-1")) == (
        recipe,
        "first = 1\n",
        "second = 2\n",
    )
    assert (shell.ran(), weights(shell, "sft"), shell.read("data/rows.txt")) == ([], "a b sft=0.1", "c\n")
    assert shell.status()["rows"]["why"] == ["data/rows.txt changed"]
    shell.write("data/rows.txt", "a\nb\n")
    assert shell.stale() == shell.dvc_stale() == []


@pytest.mark.slow
@pytest.mark.warm
def test_frozen_stages_past_models_and_extended_recipes(shell):
    shell.write(RECIPE, SHORT_CHAIN.replace("name: sft", "name: sft, frozen: true"))
    assert "frozen is set, but the stage has to run: it has not run" in shell(*RUN, status=2)
    shell(*RUN, "--set", "sft.frozen=false")
    shell.ran()

    shell.write("params/more.yaml", "extends: toy\nstages:\n  dpo: {kind: toy-fit, name: dpo, after: sft}\n")
    shell("burnish", "plan", "more")
    shell("dvc", "repro", "pipelines/more/dvc.yaml")
    assert (shell.ran(), weights(shell, "dpo", "more")) == (["dpo"], "a b sft=0.1 dpo=0.1")

    shell.write("data/rows.txt", "c\n")
    shell(*RUN, "--set", "sft.frozen=true", "--set", "sft.beta=0.7")
    assert (shell.ran(), weights(shell, "sft"), shell.stale()) == (["rows"], "a b sft=0.1", [])
    assert "is frozen" in shell(*RUN, "--try", "--set", "sft.beta=0.8", status=2)
    assert "trained with another `system`" in shell(*RUN, "--set", "system=Hello", status=2)

    shell.write(
        RECIPE, SHORT_CHAIN + "  again: {kind: command, cmd: cp $BURNISH_IN_SFT_1/* $BURNISH_OUT, reads: [sft@9]}\n"
    )
    assert "params/toy.yaml:5: stages.again.reads.0 is sft@9. This workspace has no run 9" in shell(*RUN, status=2)
    shell.edit(RECIPE, "sft@9", "sft@1")
    shutil.rmtree(shell.root / "out" / "more")
    shell(*RUN, "--stage", "sft")
    shutil.rmtree(shell.root / "out" / ".past")
    shutil.rmtree(shell.root / ".burnish" / "history")
    shell(*RUN)
    assert (weights(shell, "sft"), shell.read("out/toy/again/files/weights.txt")) == ("c sft=0.1", "a b sft=0.1")


@pytest.mark.slow
@pytest.mark.warm
def test_a_result_that_is_being_taken_survives_another_jobs_clearing_up(shell):
    shell.write(RECIPE, "model: base-model\nstages:\n  one: {kind: command, cmd: echo a > $BURNISH_OUT/a}\n")
    shell.write("params/more.yaml", "extends: toy\n")
    shell("burnish", "plan", "toy")
    shell("dvc", "repro", "--all-pipelines")
    workspace = Workspace(shell.root)
    job = read_graph(workspace, shell.root / "params/more.yaml").jobs["one"]
    draft = JobFiles(workspace, "more", "one").work("0").draft
    assert SharedResult(workspace, job.spec, job.stage, {}).take(draft)
    drop_recorded_work(workspace)
    assert (draft / "files" / "a").read_text() == "a\n"


@pytest.mark.slow
@pytest.mark.warm
def test_a_try_leaves_stale_outputs_alone_and_can_be_restored_and_cleaned(shell):
    shell(*RUN)
    shell.commit()
    shell.write("data/rows.txt", "c\n")
    shell.ran()
    shell(*RUN, "--try", "--set", "dpo.beta=0.2", "--stage", "dpo")
    assert (shell.ran(), weights(shell, "sft")) == (["rows", "sft", "dpo"], "a b sft=0.1")
    shell("burnish", "restore", "2")
    assert (shell.read(RECIPE), weights(shell, "dpo")) == (CHAIN.replace("0.1", "0.2"), "c sft=0.1 dpo=0.2")
    assert shell.stale() == shell.dvc_stale() == ["grpo"]
    shell(*RUN, "--stage", "dpo", "--force")
    shell(*RUN, "--try", "--set", "grpo.beta=3")
    assert shell.ran() == ["dpo", "grpo"]
    shell("burnish", "clean", "--keep", "1", "--yes")
    assert [one.name.partition("~")[0] for one in (shell.root / "out/toy/.tries").iterdir()] == ["grpo"]


@pytest.mark.slow
@pytest.mark.warm
def test_an_edit_during_a_try_fails_the_job_that_would_read_it(shell):
    shell.write(RECIPE, SHORT_CHAIN.replace("name: sft", "name: sft, deps: [code.py]"))
    shell.write("code.py", "first = 1\n")
    (shell.home / "hold-rows").touch()
    running = shell.start(*RUN, "--try")
    wait_until(shell.ledger)
    shell.write("code.py", "second = 2\n")
    shell.release("rows")
    assert "code.py has changed since this try began" in shell.finish(running, 1)


@pytest.mark.slow
@pytest.mark.warm
def test_a_pinned_try_reaches_a_clone(shell, tmp_path):
    shell.write(RECIPE, SHORT_CHAIN)
    shell(*RUN, "--try", "--set", "sft.beta=0.5")
    shell("dvc", "remote", "add", "--default", "folder", str(tmp_path / "remote"))
    shell.write(RECIPE, SHORT_CHAIN + "  dpo: {kind: toy-fit, name: dpo, after: sft@1}\n")
    shell(*RUN)
    for folder in ("out", ".burnish", ".dvc/cache"):
        shutil.rmtree(shell.root / folder)
    shell(*RUN, "--set", "dpo.beta=2")
    assert weights(shell, "dpo") == "a b sft=0.5 dpo=2.0"


@pytest.mark.slow
def test_the_loop_on_the_smoke_recipe(tmp_path, warm_env):
    """As docs/guides/experiments.md teaches it."""
    Shell(tmp_path)("burnish", "init", "workspace", "--recipe", "smoke")
    shell, seen = Shell(tmp_path / "workspace", warm_env), set()

    def computed(*command, status=0):
        """The jobs that the command computed, and did not take from elsewhere."""
        computed.said = shell("burnish", *command, status=status)
        runs = [run for run in shell.runs() if run.info.run_id not in seen and "burnish.stage" in run.data.tags]
        seen.update(run.info.run_id for run in runs)
        # The job that gathers an evaluation computes nothing.
        runs = [run for run in runs if run.info.run_name.split()[0] != "eval"]
        return sorted(
            run.info.run_name.split()[0]
            for run in runs
            if not {"burnish.restored_from", "burnish.reused_from"} & run.data.tags.keys()
        )

    evaluations = ["eval--base", "eval--dpo", "eval--grpo", "eval--sft"]
    every = sorted(["tiny", "data", "sft", "pairs", "reward", "dpo", "grpo", *evaluations, "release"])
    shell.write(
        "rewards.py", "def short(completions):\n    return [len(one[0]['content']) < 35 for one in completions]\n"
    )
    assert computed("run", "--smoke") == every
    assert not (shell.root / "out/smoke/sft").exists()
    assert shell.mlflow().search_model_versions() == []
    assert computed("run") == [name for name in every if name not in ("tiny", "data")]
    shell.commit()
    first = (shell.root / "out/smoke/grpo/model/model.safetensors").read_bytes()

    assert computed("run", "--try", "--set", "dpo.trainer.beta=0.3") == [
        "dpo",
        "eval--dpo",
        "eval--grpo",
        "grpo",
    ]
    assert shell("git", "status", "--porcelain") == ""
    assert computed("compare", "1", "2") == []
    assert "dpo.trainer.beta 0.1 0.3" in " ".join(computed.said.split())

    # A rate too small to change a weight fails in training, and one of 0 is refused before it.
    assert computed("sweep", "grpo.trainer.learning_rate=1e-3,3e-3,1e-30,0") == sorted(
        ["grpo", "eval--grpo"] * 2 + ["grpo", "eval--base", "eval--sft", "eval--dpo"]
    )
    # The models that the sweep leaves alone are only scored again, on the validation split.
    assert computed.said.count("Reusing 19 completions") == 3
    assert computed.said.count(" failed ") == 2
    adoption = computed.said.splitlines()[-1].split()
    sweep = next(run for run in shell.runs() if " sweep " in run.info.run_name)
    assert adoption[-1] in sweep.data.tags["mlflow.note.content"]
    assert "eval--grpo (grpo.trainer.learning_rate=3e-3): done" in computed.said
    assert (
        "test" not in computed.said.replace(str(shell.root), "") and "~" not in computed.said.partition("best first")[2]
    )
    trials = [run for run in shell.runs() if run.data.tags.get("mlflow.parentRunId") == sweep.info.run_id]
    assert "grpo (grpo.trainer.learning_rate=3e-3)" in [run.info.run_name for run in trials]
    assert not [name for run in trials for name in run.data.metrics if "test/" in name]
    # The adopted trial has yet to be measured on the test split.
    assert computed(*adoption[1:]) == ["eval--grpo", "release"]

    assert computed("score", "rewards.py:short", "--on", "eval") == []
    assert "grpo, test" in computed.said
    assert computed(
        "run",
        "--stage",
        "eval",
        "--set",
        "eval.rewards=[json_fields, rewards.py:short]",
        "--set",
        "eval.models=[grpo, grpo@1]",
    ) == ["eval--grpo", "eval--grpo_1"]
    assert computed.said.count("Reusing 38 completions") == 2

    assert computed("restore", "1", "--set-aside") == []
    assert (shell.root / "out/smoke/grpo/model/model.safetensors").read_bytes() == first
    assert shell.stale() == ["release"]
    assert [run["run"] for run in json.loads(shell("burnish", "history", "--json"))] == [1, 2, 3, 4, 5, 6, 7]
    assert "change from version 1" in shell("burnish", "compare", "v1", "2")


@pytest.mark.slow
def test_a_search_draws_its_trials_in_rounds_and_pruning_stops_the_hopeless_one(shell):
    shell("burnish", "init", ".", "--recipe", "smoke")
    shell.write(
        "params/short.yaml",
        "extends: params/smoke.yaml\n"
        "stages: {pairs: null, reward: null, dpo: null, grpo: null, eval: {models: [sft]}}\n",
    )
    sweep = ("burnish", "sweep", "params/short.yaml", "--prune", "--search", "3")
    said = " ".join(shell(*sweep, "sft.trainer.learning_rate=1e-2,8e-3,1e-5", "--seed", "1").split())
    assert said.count("jobs to run") == 2
    assert "sft (sft.trainer.learning_rate=1e-5): At step" in said
    assert "eval--sft (sft.trainer.learning_rate=1e-5): started" not in said
    assert "1e-5 stopped early" in said.partition("best first")[2]
    history = json.loads(shell("burnish", "history", "--json"))
    assert [run["status"] for run in history] == ["finished", "finished", "stopped"]
    assert len([run for run in shell.runs() if " sweep " in run.info.run_name]) == 1
