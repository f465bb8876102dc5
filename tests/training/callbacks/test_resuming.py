import shutil
from types import SimpleNamespace

import pytest
from method_cases import EPOCHS, GRPO, METHODS, stopped_after
from stage_runs import SHORT, Recorder, edit_json, run
from transformers import MixtralConfig, MixtralForCausalLM

from burnish.core.watch import Watch
from burnish.errors import Interrupted
from burnish.training.callbacks import checkpoints
from burnish.training.trainer import BaseTrainer


@pytest.fixture
def inputs(tmp_path, tiny, tuned, requests_data, pairs_data):
    """With dropout, which a resumed run must also repeat."""
    base = shutil.copytree(tuned, tmp_path / "base")
    edit_json(base / "config.json", attention_dropout=0.1)
    on_pairs = ("reward", "dpo", "kto", "orpo", "bco")
    return lambda kind: {"base": base, "tiny": tiny, "data": pairs_data if kind in on_pairs else requests_data}


QUICK = (
    "sft with lora",
    "reward",
    "dpo",
    "ppo, reusing answers",
    "grpo with a reference",
    "grpo with chosen groups",
    "sft with bema",
)


@pytest.mark.parametrize("method", [x if x in QUICK else pytest.param(x, marks=pytest.mark.wide) for x in METHODS])
def test_a_resumed_run_ends_with_the_unbroken_runs_weights(tmp_path, inputs, method):
    kind, settings = METHODS[method]
    unbroken = run(kind, settings, tmp_path / "unbroken", **inputs(kind))
    # At the end of an epoch, and inside a later one. Reused answers are first used up.
    stops, resumed_at = ((3, 13), 15) if "reusing" in method else ((3, 7), 7)
    for step in stops:
        stopped_after(step, kind, settings, tmp_path / "broken", **inputs(kind))
    shutil.rmtree(tmp_path / "broken" / "cache", ignore_errors=True)
    resumed = run(kind, settings, tmp_path / "broken", **inputs(kind))
    assert resumed.reporter.said(f"Resuming from step {resumed_at}.")
    assert min(resumed.reporter.points.keys() - {0}) == resumed_at + 1  # at 0, the input model is validated
    assert resumed.weights == unbroken.weights
    assert resumed.curve("loss") == unbroken.curve("loss")


def test_experts_whose_names_change_on_disk_are_resumed_too(tmp_path, tiny, requests_data):
    base = shutil.copytree(tiny, tmp_path / "base")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_local_experts": 3}
    config = MixtralConfig(vocab_size=512, num_attention_heads=4, num_key_value_heads=2, **sizes)
    MixtralForCausalLM(config).save_pretrained(base)
    settings, given = {"limit": 24, "trainer": {"learning_rate": 1e-2}}, {"base": base, "data": requests_data}
    stopped_after(2, "sft", settings, tmp_path, **given)
    assert run("sft", settings, tmp_path, **given).weights == run("sft", settings, tmp_path / "whole", **given).weights


@pytest.mark.parametrize("damage", ["unfinished", "cut short"])
def test_a_half_written_checkpoint_is_skipped(tmp_path, inputs, damage):
    kind, settings = METHODS["sft"]
    stopped_after(5, kind, settings, tmp_path, resources={"checkpoint_steps": 2, "keep_checkpoints": 2}, **inputs(kind))
    checkpoints = tmp_path / "scratch" / "checkpoints"
    assert sorted(folder.name for folder in checkpoints.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-5"]
    if damage == "unfinished":
        (checkpoints / "checkpoint-5" / "complete.json").unlink()
    (checkpoints / "checkpoint-5" / "optimizer.pt").write_bytes(b"PK")
    resumed = run(kind, settings, tmp_path, **inputs(kind))
    assert resumed.reporter.said("Skipping the checkpoint of step 5")
    assert resumed.weights == run(kind, settings, tmp_path / "unbroken", **inputs(kind)).weights


def test_an_edit_of_a_file_that_a_reward_reads_never_reaches_the_weights(tmp_path, inputs):
    word = tmp_path / "word.txt"
    word.write_text("red")
    (tmp_path / "likes.py").write_text(
        f"def word(completions, **_):\n"
        f"    return [open({str(word)!r}).read() in c[0]['content'] for c in completions]\n"
    )
    settings = GRPO | {"rewards": [f"{tmp_path}/likes.py:word"], "trainer": EPOCHS}
    unbroken = run("grpo", settings, tmp_path / "unbroken", **inputs("grpo"))
    reporter = Recorder(on_step=lambda step: step == 4 and word.write_text("green"))
    with pytest.raises(Interrupted, match=r"word\.txt was edited"):
        run(
            "grpo",
            settings,
            tmp_path,
            reporter=reporter,
            watch=Watch([word], lambda path: path.read_text()),
            **inputs("grpo"),
        )
    word.write_text("red")
    resumed = run("grpo", settings, tmp_path, **inputs("grpo"))
    assert resumed.reporter.said("Resuming from step 4.")
    assert resumed.weights == unbroken.weights


@pytest.mark.parametrize("kind", ["sample", "evaluate"])
def test_finished_answers_are_kept(tmp_path, tuned, requests_data, kind):
    settings = {"rewards": ["json_fields"], "generation": SHORT | {"temperature": 1}, "n": 3, "limit": 10}
    given = {"base": tuned, "data": requests_data}
    watch = Watch()
    reporter = Recorder(on_progress=lambda done, *_: done > 26 and watch.stop("Stopped by SIGTERM."))
    with pytest.raises(Interrupted):
        run(kind, settings, tmp_path, watch=watch, reporter=reporter, **given)
    counts = []
    resumed = run(
        kind, settings, tmp_path, reporter=Recorder(on_progress=lambda done, *_: counts.append(done)), **given
    )
    assert min(counts) == 28
    assert resumed.answers == run(kind, settings, tmp_path / "unbroken", **given).answers


def test_another_seed_gives_other_weights(tmp_path, inputs):
    settings = {"trainer": {"max_steps": 2}}
    assert len({run("sft", settings, tmp_path / str(seed), seed=seed, **inputs("sft")).weights for seed in (0, 1)}) == 2


@pytest.mark.parametrize(
    ("resources", "save_seconds", "steps"),
    [
        ({}, 1, [2, 4, 6]),
        ({}, 12, [2, 6]),
        ({"checkpoint_minutes": 3}, 12, [3, 6]),
        ({"checkpoint_minutes": 10}, 1, []),
    ],
    ids=str,
)
def test_the_interval_follows_the_cost_of_a_checkpoint_unless_it_is_set(
    tmp_path, tiny, requests_data, monkeypatch, resources, save_seconds, steps
):
    """On a clock of the test's own, by which a step takes a minute."""
    now, saved, save = [0], [], BaseTrainer._save_checkpoint

    def slow_save(trainer, *arguments):
        saved.append(trainer.state.global_step)
        now.append(now[-1] + save_seconds)
        save(trainer, *arguments)

    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=lambda: now[-1]))
    monkeypatch.setattr(BaseTrainer, "_save_checkpoint", slow_save)
    reporter = Recorder(on_step=lambda step: now.append(now[-1] + (60 if step else 0)))
    settings = {"batch_size": 1, "trainer": {"max_steps": 7}}
    run("sft", settings, tmp_path, resources=resources, reporter=reporter, base=tiny, data=requests_data)
    assert saved == steps
