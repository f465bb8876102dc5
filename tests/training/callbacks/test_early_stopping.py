"""Validation during training, kept steps, and stages that store only their adapter."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from stage_runs import CHAT, SHORT, Recorder, context, painting_pairs, painting_rows, run, stage, store, turn
from transformers import AutoModelForCausalLM

from burnish.core.watch import Watch
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import Interrupted, SettingError, UserError
from burnish.kinds.context import Location
from burnish.system.storage import read_json

STEADY = {"learning_rate": 1e-2, "lr_scheduler_type": "constant"}


def validations(ran, name="validation/loss"):
    return {point["step"]: point[name] for point in read_json(ran.out / "curves.json") if name in point}


def same_weights(ours, theirs):
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (ours, theirs))
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.fixture(scope="module")
def few_rows(tmp_path_factory):
    """So few that the model soon learns them by heart."""
    rows = painting_rows()
    return store(tmp_path_factory.mktemp("few"), train=rows[:8], validation=rows[104:124])


def test_training_stops_early_keeps_its_best_step_and_does_the_same_after_a_kill(tmp_path, tiny, few_rows):
    settings, inputs = (
        {"trainer": STEADY | {"max_steps": 200}, "validation": {"every": 5, "patience": 3}},
        {"base": tiny, "data": few_rows},
    )
    ran = run("sft", settings, tmp_path / "whole", resources={"micro_batch": 3}, **inputs)
    figures, best = validations(ran), ran.metrics["kept_step"]
    assert figures[best] == min(figures.values()) == ran.metrics["validation/loss"]
    assert ran.metrics["steps"] == max(figures) == best + 15 < 200
    assert ran.reporter.said(f"has not improved since step {best}")

    plain = run(
        "sft", {"trainer": STEADY | {"max_steps": best}}, tmp_path / "plain", resources={"micro_batch": 3}, **inputs
    )
    assert ran.weights == plain.weights
    encoder, model = Encoder.load(tiny, CHAT), AutoModelForCausalLM.from_pretrained(ran.out / "model")
    rows = [encoder.demonstration(row)[0] for row in painting_rows()[104:124]]
    counts = torch.tensor([sum(label >= 0 for label in row.labels) for row in rows])
    losses = torch.stack([model(torch.tensor([ids]), labels=torch.tensor([labels])).loss for ids, labels in rows])
    assert figures[best] == pytest.approx(((losses * counts).sum() / counts.sum()).item(), rel=1e-5)

    # A hard kill goes back to a checkpoint from before the best step, and a stop to one from after it.
    def kill(step):
        if step == best + 1:
            raise KeyboardInterrupt

    resources, watch = {"micro_batch": 3, "checkpoint_steps": best - 2}, Watch()
    with pytest.raises(KeyboardInterrupt):
        run("sft", settings, tmp_path / "broken", resources=resources, reporter=Recorder(on_step=kill), **inputs)
    with pytest.raises(Interrupted):
        reporter = Recorder(on_step=lambda step: step == best + 7 and watch.stop("Stopped."))
        run("sft", settings, tmp_path / "broken", resources=resources, reporter=reporter, watch=watch, **inputs)
    resumed = run("sft", settings, tmp_path / "broken", resources=resources, **inputs)
    assert (resumed.weights, validations(resumed)) == (ran.weights, figures)


@pytest.mark.parametrize("kind", ["reward", "dpo", "kto", "orpo", "grpo"])
def test_validation_improves_and_leaves_training_as_it_was(tmp_path, tuned, requests_data, kind):
    settings, name = {"trainer": {"learning_rate": 1e-3}}, "validation/loss"
    inputs = {
        "base": tuned,
        "data": store(tmp_path / "pairs", train=painting_pairs()[:48], validation=painting_pairs()[48:68]),
    }
    if kind == "grpo":
        settings = {
            "rewards": ["json_fields"],
            "generation": SHORT,
            "trainer": {"learning_rate": 1e-3, "num_train_epochs": 2},
        }
        inputs["data"], name = requests_data, "validation/reward"
    ran = run(
        kind,
        settings | {"validation": {"every": 1 if kind != "grpo" else 5, "keep": "last"}},
        tmp_path / "with",
        **inputs,
    )
    first, *_, last = validations(ran, name).values()
    assert last > first if kind == "grpo" else last < first
    assert ran.weights == run(kind, settings, tmp_path / "without", **inputs).weights


def test_validation_needs_rows_which_another_stage_may_have(tmp_path, tuned, pairs_data):
    with pytest.raises(SettingError, match="needs validation rows, and data has none"):
        run("dpo", {"validation": True}, tmp_path, base=tuned, data=pairs_data)
    other = store(tmp_path / "other", validation=painting_pairs()[48:56])
    assert validations(
        run("dpo", {"validation": {"data": "other"}}, tmp_path, base=tuned, data=pairs_data, other=other)
    )


def merged(folder, adapter, base, chat=CHAT):
    given = context(folder, chat=chat)
    return replace(given, inputs={"it": Location(path=str(adapter), base=Location(path=str(base)))}).path("it")


@pytest.mark.parametrize("lora", [None, {"r": 4}])
def test_a_kept_step_is_the_model_of_that_step(tmp_path, tiny, requests_data, lora):
    def trained(name, steps, **settings):
        return run(
            "sft",
            {"lora": lora, "trainer": STEADY | {"max_steps": steps}, **settings},
            tmp_path / name,
            base=tiny,
            data=requests_data,
        ).out

    out = trained("keeping", 9, keep_checkpoints=2)
    assert sorted(one.name for one in (out / "checkpoints").iterdir()) == ["step-3", "step-6"]
    kept = merged(tmp_path, out / "checkpoints/step-3", tiny) if lora else out / "checkpoints/step-3"
    assert same_weights(kept, trained("short", 3) / "model")
    assert same_weights(out / "model", trained("long", 9) / "model")


@pytest.mark.parametrize(("kind", "template"), [("sft", None), ("sft", "chatml"), ("reward", None)])
def test_an_adapter_alone_merges_to_the_very_model(tmp_path, tiny, tuned, pairs_data, kind, template):
    chat, settings = CHAT.model_copy(update={"chat_template": template}), {"lora": True, "trainer": STEADY}
    whole = run(kind, settings, tmp_path / "whole", chat=chat, base=tuned, data=pairs_data).out / "model"
    out = run(kind, settings | {"save": "adapter"}, tmp_path / "alone", chat=chat, base=tuned, data=pairs_data).out
    assert sorted(one.name for one in out.iterdir()) == sorted(stage(kind, settings | {"save": "adapter"}).outputs())
    folder = merged(tmp_path / "user", out / "adapter", tuned)
    assert same_weights(folder, whole)
    for file in whole.glob("*.j*"):
        assert (folder / file.name).read_text() == file.read_text(), file.name
    with pytest.raises(UserError, match="trained on another model"):
        merged(tmp_path / "mistaken", out / "adapter", tiny)


def test_kto_learns_from_unpaired_labels(tmp_path, tuned):
    rows = [
        {
            "prompt": pair["prompt"],
            "completion": pair["chosen"] if index % 2 else [turn("assistant", "I want")],
            "label": bool(index % 2),
        }
        for index, pair in enumerate(painting_pairs()[:64])
    ]
    ran = run(
        "kto",
        {"trainer": {"learning_rate": 1e-3, "num_train_epochs": 2}},
        tmp_path,
        base=tuned,
        data=store(tmp_path / "data", train=rows),
    )
    assert ran.curve("loss")[0] == pytest.approx(0.5, abs=1e-5)
    assert ran.metrics["final/rewards/margins"] > 0.1
