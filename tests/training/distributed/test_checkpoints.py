"""Checkpoints, kept steps and little memory, under each layout."""

import pytest
import torch
from rank_jobs import held_while_loading
from safetensors.torch import load_file
from stage_runs import SHORT, run
from transformers import AutoModelForCausalLM
from worlds import gap, on_ranks, run_ranks, tensor_gap

from burnish.errors import Interrupted, SettingError
from burnish.models.loading import load_model
from burnish.models.source import ModelSource

ADAM = {"learning_rate": 1e-3, "max_steps": 5, "adam_epsilon": 1e-4}
ONE, DDP = {"devices": 1}, {"devices": 2}
FSDP, ZERO = DDP | {"strategy": "fsdp"}, DDP | {"strategy": "deepspeed"}
SFT = "sft", {"trainer": ADAM}


def wide(*case):
    return pytest.param(*case, marks=pytest.mark.wide)


def stop(method, folder, resources, given):
    with pytest.raises(Interrupted, match="SIGTERM"):
        run_ranks(*method, folder, resources=resources, stop_after=2, **given)
    return folder / "scratch" / "checkpoints" / "checkpoint-2"


@pytest.mark.parametrize(
    ("method", "first", "then"),
    [
        (SFT, FSDP, FSDP),
        wide(SFT, DDP, DDP),
        wide(SFT, ZERO, ZERO),
        wide(SFT, ONE, FSDP),
        wide(SFT, FSDP, ONE),
        wide(SFT, FSDP, FSDP | {"devices": 3}),
        wide(("sft", {"trainer": ADAM, "lora": True, "quantize": "nf4"}), FSDP, ONE),
        wide(("sft", {"trainer": ADAM | {"optim": "adamw_bnb_8bit"}}), DDP, DDP),
        wide(("dpo", {"trainer": ADAM | {"sync_ref_model": True, "ref_model_sync_steps": 2}}), FSDP, FSDP),
        wide(("grpo", {"trainer": ADAM, "rewards": ["json_fields"], "generation": SHORT}), FSDP, FSDP),
    ],
    ids=str,
)
def test_a_stage_goes_on_under_the_same_or_other_resources(tmp_path, inputs, method, first, then):
    given = inputs(method[0])
    checkpoint = stop(method, tmp_path, first, given)
    is_sharded = first == FSDP and "lora" not in method[1]
    assert len(list(checkpoint.glob("*/*.distcp"))) == (4 if is_sharded else 0)
    resumed = run_ranks(*method, tmp_path, resources=then, **given)
    assert [step for step in resumed.reporter.points if step] == [3, 4, 5]
    unbroken = run_ranks(*method, tmp_path / "unbroken", resources=then, **given)
    assert gap(resumed.out / "model", unbroken.out / "model") <= (0 if first == then else 1e-5)


@pytest.mark.slow
def test_deepspeeds_checkpoint_is_kept_when_it_does_not_fit_the_resources(tmp_path, inputs):
    checkpoint = stop(SFT, tmp_path, ZERO, inputs("sft"))
    with pytest.raises(SettingError, match="needs `strategy: deepspeed` on 2 ranks"):
        run(*SFT, tmp_path, **inputs("sft"))
    # Each rank's file has Adam's two moments for half of the weights.
    weights = (checkpoint / "trained.safetensors").stat().st_size
    assert all(weights < file.stat().st_size < 2 * weights for file in checkpoint.glob("zero-*-of-2.pt"))


@pytest.mark.slow
def test_a_checkpoint_that_lacks_a_shard_is_skipped(tmp_path, inputs):
    next(stop(SFT, tmp_path, FSDP, inputs("sft")).glob("optimizer/__1_*")).unlink()
    resumed = run_ranks(*SFT, tmp_path, resources=FSDP, **inputs("sft"))
    assert resumed.reporter.said("step 2, which is not whole")
    assert 1 in resumed.reporter.points


@pytest.mark.wide
@pytest.mark.parametrize("lora", [None, {"r": 4}])
@pytest.mark.parametrize("resources", [DDP, FSDP, ZERO], ids=str)
def test_the_best_and_the_kept_steps_are_those_of_one_process(tmp_path, inputs, resources, lora):
    trainer = {"optim": "sgd", "learning_rate": 0.3, "lr_scheduler_type": "constant", "max_steps": 4}
    settings = {"trainer": trainer, "validation": {"every": 1}, "keep_checkpoints": 1, "lora": lora}
    alone = run("sft", settings, tmp_path / "alone", **inputs("sft"))
    together = run_ranks("sft", settings, tmp_path, resources=resources, **inputs("sft"))
    assert together.metrics == pytest.approx(alone.metrics, rel=1e-3)
    assert gap(together.out / "model", alone.out / "model") < 1e-5
    ours, theirs = (load_file(next(one.out.glob("checkpoints/step-2/*model.safetensors"))) for one in (together, alone))
    assert tensor_gap(ours, theirs) < 1e-5


def test_qlora_trains_on_4_bits_and_is_merged_into_the_full_weights(tmp_path, tiny, requests_data):
    trainer = {"learning_rate": 2e-2, "optim": "adamw_bnb_8bit", "num_train_epochs": 1, "warmup_steps": 0}
    lora = {"target_modules": ["q_proj", "down_proj"], "lora_alpha": 8}
    settings = {"lora": lora, "quantize": "nf4", "trainer": trainer}
    ran = run("sft", settings, tmp_path, base=tiny, data=requests_data)
    assert ran.curve("loss")[-1] < ran.curve("loss")[0] - 0.1
    # Four bits move this random model's outputs by 0.08 to 0.19, depending on the CPU. Without them it would be 0.
    assert 0.03 < ran.metrics["quantisation_gap"] < 0.3
    before, after = (AutoModelForCausalLM.from_pretrained(one).state_dict() for one in (tiny, ran.out / "model"))
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"q_proj", "down_proj"}


@pytest.mark.slow
def test_each_block_is_sharded_as_it_arrives(tmp_path, inputs, tuned):
    model = load_model(ModelSource(str(tuned)), "language", "auto", torch.device("cpu"))
    block = sum(weight.numel() for weight in model.model.layers[0].parameters())
    for *blocks, whole in on_ranks(2, held_while_loading, tmp_path, inputs("sft") | {"resources": FSDP}):
        assert blocks == [block // 2] * 2
        assert whole == pytest.approx(model.num_parameters() / 2, rel=0.01)
