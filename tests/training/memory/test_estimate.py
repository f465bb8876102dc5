"""The estimate of memory and the advice, from configs alone. benchmarks/memory.py sets them against real peaks."""

import re
import shutil
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from stage_runs import ROOT, context, edit_json, painting_pairs, stage, store
from transformers import GPT2Config

from burnish.kinds import generating
from burnish.models.hardware import Hardware
from burnish.models.source import ModelSource
from burnish.runner.commands.memory_advice import MemoryAdviser
from burnish.runner.launch import devices
from burnish.training.memory.estimate import inference_memory, memory_for, training_footprint
from burnish.training.memory.model_dims import ModelDims

GB = 2**30
SMALL, LARGE = (ROOT / "benchmarks" / "shapes" / f"llama-3.1-{name}" for name in ("8b", "70b"))
WEIGHTS = 8_030_261_248
GPU, CPU = Hardware.planned(), Hardware.named("cpu")
LORA, QLORA = {"lora": True}, {"lora": True, "quantize": "nf4"}
REWARDED = {"rewards": ["json_match"]}
FSDP = {"strategy": "fsdp", "devices": 8}
READ_ONCE = cache(ModelDims.of)


@pytest.fixture
def planned(tmp_path, monkeypatch):
    monkeypatch.setattr(ModelDims, "of", READ_ONCE)

    def plan(kind, settings, resources, model=SMALL):
        made = stage(kind, settings)
        given = context(tmp_path, resources={"sampler": "builtin"} | resources, base=model, other=SMALL)
        return made, given, made.estimate_from_config(given).workload

    return plan


@pytest.fixture
def memory(planned):
    def of(kind="sft", settings=None, hardware=GPU, capacity=0, **resources):
        _, given, work = planned(kind, settings or {}, resources)
        return memory_for(work, hardware, given.resources, capacity)

    return of


@pytest.fixture
def advice(planned):
    def of(capacity, kind="sft", settings=None, model=SMALL, hardware=GPU, **resources):
        check = partial(devices.checked, device_type=hardware.device.type)
        changes = MemoryAdviser(
            *planned(kind, settings or {}, resources, model), hardware, int(capacity * GB), check
        ).advice()
        assert all(change.memory.needed <= capacity * GB for change in changes)
        return [change.settings | change.resources for change in changes]

    return of


def for_each_weight(more, less):
    return pytest.approx((more.device - less.device) / WEIGHTS, abs=0.05)


def test_a_model_is_read_by_its_shapes():
    model = ModelDims.of(ModelSource(str(SMALL)), "language")
    assert (model.weights, model.blocks, model.rest, model.cached) == (WEIGHTS, 32, 2 * 128256 * 4096 + 4096, 2048)


@pytest.mark.parametrize(
    ("function", "expected"), [("silu", (0, True)), ("gelu", (0, False)), ("gelu_new", (3, False))]
)
def test_an_activation_function_is_read_by_what_it_keeps(tmp_path, function, expected):
    GPT2Config(n_layer=2, activation_function=function).save_pretrained(tmp_path)
    model = ModelDims.of(ModelSource(str(tmp_path)), "language")
    assert (model.steps, model.has_silu) == expected


def test_each_way_of_training_holds_less_than_the_one_before(memory):
    ways = [{}, {"trainer": {"optim": "adamw_bnb_8bit"}}, {"trainer": {"optim": "sgd"}}, LORA, QLORA]
    found = [memory("sft", settings) for settings in ways]
    assert [one.device for one in found] == sorted({one.device for one in found}, reverse=True)
    assert for_each_weight(found[0], found[2]) == 8
    assert 18 * WEIGHTS < found[0].device < 20 * WEIGHTS


def test_only_sharding_divides_the_weights(memory):
    alone, ddp = memory(micro_batch=1), memory(micro_batch=1, devices=8)
    zero, fsdp = (memory(micro_batch=1, devices=8, strategy=name) for name in ("deepspeed", "fsdp"))
    assert alone.device == ddp.device > zero.device > 6 * WEIGHTS > fsdp.device > 2 * WEIGHTS


def test_context_parallelism_and_offloading_shrink_a_long_row(memory):
    long = partial(memory, "sft", {"max_length": 2**17}, **FSDP)
    assert long(context_parallel=8).device < long().device / 2
    assert long(activation_offloading=True).device < long().device < long(gradient_checkpointing=False).device
    assert long(activation_offloading=True).host > long().host


def test_second_models_are_counted_as_they_are_held(memory):
    grpo, kept_near = REWARDED, REWARDED | {"trainer": {"beta": 0.1}}
    assert for_each_weight(memory("grpo", kept_near), memory("grpo", grpo)) == 2
    synced = REWARDED | {"trainer": {"beta": 0.1, "sync_ref_model": True}}
    assert for_each_weight(memory("grpo", synced), memory("grpo", grpo)) == 4
    assert memory("grpo", kept_near | LORA) == memory("grpo", grpo | LORA)
    scored = {"rewards": [{"model": "other"}]}
    assert for_each_weight(memory("grpo", scored, **FSDP), memory("grpo", grpo, **FSDP)) == 1.87  # it has no LM head
    taught = partial(memory, "distill", {"teacher": "other"})
    assert 20 * WEIGHTS < taught().device < 24 * WEIGHTS
    assert taught(**FSDP).device < 7 * WEIGHTS
    assert memory("ppo", REWARDED | {"value_model": "other"}).device > memory("ppo", REWARDED).device + 16 * WEIGHTS
    assert memory("ppo", REWARDED | {"train_layers": 2}).device < memory("ppo", REWARDED).device / 2


def test_an_evaluation_holds_its_rewards_beside_the_model_and_its_judge_after_it(memory):
    plain = memory("evaluate", REWARDED)
    assert (
        memory("evaluate", {"judge": "other"})
        == plain
        == memory("evaluate", REWARDED, **FSDP)._replace(host=plain.host)
    )
    assert for_each_weight(memory("evaluate", {"rewards": [{"model": "other"}]}), plain) == 1.87
    assert 2 * WEIGHTS < memory("evaluate", {"metrics": ["loss"]}).device < 2.5 * WEIGHTS


def test_vllm_takes_its_share_of_the_device(memory):
    settings = REWARDED | LORA
    beside = memory("grpo", settings, capacity=80 * GB, sampler="vllm", sampler_memory=0.5)
    assert beside.device > 40 * GB + 2 * WEIGHTS > memory("grpo", settings, sampler="vllm", sampler_devices=1).device


@pytest.mark.parametrize(("settings", "resources"), [(LORA, {}), (QLORA, {}), ({}, FSDP)])
def test_vllm_is_sized_from_the_model_and_sleeps_during_a_step(memory, settings, resources):
    small, large = (
        memory("grpo", REWARDED | settings, capacity=size * GB, sampler="vllm", **resources) for size in (48, 80)
    )
    assert small == large
    assert 2 * WEIGHTS < small.device < 48 * GB
    long = REWARDED | settings | {"generation": {"max_new_tokens": 8000}}
    asleep, without = (
        memory("grpo", long, sampler=name, gradient_checkpointing=False, **resources) for name in ("vllm", "builtin")
    )
    assert 0 < asleep.device - without.device < 2 * GB


def test_an_evaluation_counts_its_model_in_the_type_of_its_files(planned):
    def weights(kind, stored, **resources):
        _, given, work = planned(kind, REWARDED, resources)
        work = replace(work, model=replace(work.model, stored=stored))
        return memory_for(work, GPU, given.resources).device // WEIGHTS

    assert weights("evaluate", torch.float32) >= 4
    assert weights("evaluate", torch.bfloat16) == weights("sample", torch.float32) == 2
    assert weights("evaluate", torch.float32, precision="bfloat16") == 2


def test_ranks_on_a_cpu_add_up(memory):
    found = memory(hardware=CPU, devices=2)
    assert found.needed == pytest.approx(2 * found.device)


@pytest.mark.parametrize("kind", ["reward", "dpo", "kto", "orpo", "cpo", "bco", "prm", "rloo", "online_dpo"])
def test_every_training_kind_has_an_estimate(memory, kind):
    settings = REWARDED if kind in ("rloo", "online_dpo") else {}
    assert 15 * WEIGHTS < memory(kind, settings).device < 26 * WEIGHTS


@pytest.mark.parametrize("kind", ["dpo", "reward"])
def test_a_pair_is_one_row_whose_prompt_is_computed_once(tmp_path, tiny, kind):
    given = context(tmp_path, base=tiny, data=store(tmp_path / "pairs", train=painting_pairs()))
    rows = stage(kind, {}).estimate_on_data(given).workload.training.rows
    assert 0 < rows.common < rows.mean * rows.shared < rows.mean / 2 < rows.longest


def test_a_plugin_can_still_ask_for_a_figure(tmp_path, tiny):
    job = (sft := stage("sft", {})).job(context(tmp_path, base=tiny))
    assert 0 < training_footprint(job, "language", 80, 10).memory < sft.estimate_without_rows(job).memory
    assert inference_memory(job.source, job.hardware) > 0


def test_the_advice_is_the_cheapest_change_that_fits(advice, memory):
    assert advice(memory().device / GB - 0.1) == [{"micro_batch": 2}]
    assert advice(150, gradient_checkpointing=False) == [{"gradient_checkpointing": True}]
    assert advice(80, devices=8) == [{"strategy": "fsdp"}]
    assert advice(80) == [LORA, {"devices": 2, "strategy": "fsdp"}]
    assert advice(16)[0] == QLORA
    assert advice(24, model=LARGE)[0].items() >= (QLORA | {"strategy": "fsdp"}).items()


def test_the_advice_for_one_long_row_is_to_offload_and_then_to_spread_it(advice):
    long = {"max_length": 2**17}
    assert advice(80, "sft", long, **FSDP) == [{"activation_offloading": True}]
    assert advice(40, "sft", long, **FSDP)[-1]["context_parallel"] > 1


def test_a_model_that_fits_no_device_is_evaluated_over_several(advice, memory, monkeypatch):
    monkeypatch.setattr(generating, "find_spec", lambda _: True)
    vllm = {"sampler": "vllm", "precision": "bfloat16"}
    whole, halved = (memory("evaluate", REWARDED, tensor_parallel=size, **vllm) for size in (1, 2))
    assert for_each_weight(whole, halved) == 1
    large = partial(advice, kind="evaluate", model=LARGE, **vllm)
    assert large(80, settings=REWARDED) == large(80, settings=REWARDED, devices=8) == [{"tensor_parallel": 2}]
    # Three devices would hold it, and cannot share its 64 heads.
    assert large(60, settings={"metrics": ["loss"]}, devices=6) == [{"devices": 4, "tensor_parallel": 4}]
    assert large(80, settings={"metrics": ["kl"]}) == []


def test_nothing_is_advised_that_would_be_refused(advice, memory):
    assert advice(40, "ppo", REWARDED | {"train_layers": 16}, devices=8) == []
    assert advice(80, "sft", {"trainer": {"optim": "adamw_bnb_8bit"}}, devices=8) == [LORA]
    assert advice(80, "dpo", {"trainer": {"sync_ref_model": True}})[0]["strategy"] == "fsdp"
    assert advice(80, "evaluate", REWARDED, model=LARGE) == []
    recomputed = {"hardware": CPU, "gradient_checkpointing": True, "micro_batch": 1}
    assert advice(memory(**recomputed).device / GB - 0.1, **recomputed) == [LORA]  # a CPU cannot offload
    assert advice(memory(**recomputed).needed / GB + 0.1, **recomputed, devices=2) == [{"devices": 1}]


RECIPE = """\
model: small
resources: {devices: 8}
stages:
  data: {kind: prepare, sources: [{path: rows.jsonl}], test: 0.1}
  sft:  {kind: sft, data: data, batch_size: 64}
  eval: {kind: evaluate, models: [sft], data: data, rewards: [json_match]}
"""


def test_check_plans_for_gpus_that_are_not_here_from_a_config_alone(burnish):
    shutil.copytree(SMALL, "small")
    said = burnish("check", "--gpu-memory", 80, recipe=RECIPE)
    assert said.status == 0, said.err
    assert re.search(r"eval--sft +[\d.]+ GB of 80.0 GB +no rows were read, since small has no tokenizer", said.out)
    assert re.search(r"With `resources: {strategy: fsdp}` it needs about [\d.]+ GB. Its results stay the", said.out)
    too_small = burnish("check", "--gpu-memory", 2).out
    assert re.search(r"warning: sft may need .*\n.* would make it fit", too_small)
    assert re.search(r"warning: eval--sft may need .*\n.* `tensor_parallel` can split the model", too_small)
    assert burnish("check", "--gpu-memory", 0).status == burnish("check", "--gpu-memory", "nan").status == 2
    assert "tokenizer" in burnish("check").err


def test_check_plans_an_evaluation_for_the_type_in_which_its_model_will_be_saved(burnish):
    shutil.copytree(SMALL, "small")
    recipe = RECIPE.replace("[sft]", "[sft, wide, after]") + (
        "  wide:  {kind: sft, data: data, batch_size: 64, save_dtype: float32}\n"
        "  after: {kind: sft, data: data, batch_size: 64, model: wide}\n"
    )
    said = burnish("check", "--gpu-memory", 800, recipe=recipe).out
    needs = {name: float(size) for name, size in re.findall(r"eval--(\w+) +([\d.]+) GB of", said)}
    assert needs["sft"] + 2 * WEIGHTS / GB <= needs["wide"] == needs["after"]


@pytest.mark.parametrize("setting", ["tensor_parallel", "sampler_devices"])
def test_check_refuses_a_split_that_does_not_suit_the_key_heads(burnish, monkeypatch, setting):
    monkeypatch.setattr(generating, "find_spec", lambda _: True)
    shutil.copytree(SMALL, "small")
    edit_json(Path("small/config.json"), num_attention_heads=40, hidden_size=5120)
    recipe = RECIPE.replace("resources: {devices: 8}\n", "").replace(
        "rewards:", f"resources: {{sampler: vllm, {setting}: 5}}, rewards:"
    )
    said = burnish("check", "--gpu-memory", 800, recipe=recipe)
    assert f"{setting} is 5, and vLLM cannot split the 40 attention heads and 8 key heads" in said.err
    assert "Choose from: 1, 2, 4, 8, 40." in said.err


@pytest.fixture
def tiny_recipe(burnish, tiny):
    shutil.copytree(tiny, "small")
    return RECIPE.replace("{devices: 8}", "RESOURCES")


def test_check_says_that_it_cannot_see_a_cluster(burnish, tiny_recipe, monkeypatch):
    monkeypatch.setattr(devices, "is_on_cluster", lambda _: True)
    said = burnish("check", recipe=tiny_recipe.replace("RESOURCES", "{devices: 8}"))
    assert "The cluster's devices cannot be seen from here" in said.out
    assert re.search(r"sft +\d+ +[\d,]+ +8 +[\d.]+ [MG]B of 80.0 GB", burnish("check", "--gpu-memory", 80).out)


def test_check_warns_if_the_ram_cannot_hold_what_the_gpus_have_trained(burnish, tiny_recipe, monkeypatch):
    monkeypatch.setattr(devices, "_cuda", lambda: [devices.Device("cuda", f"GPU-{index}") for index in range(2)])
    monkeypatch.setattr(devices, "memory_of", lambda device: 80 * GB if device.type == "cuda" else 8 * GB)
    shutil.copy(SMALL / "config.json", Path("small"))
    said = burnish(
        "check", recipe=tiny_recipe.replace("RESOURCES", "{devices: 2, strategy: fsdp}").replace("64", "8, lora: true")
    )
    assert re.search(r"sft may run out of RAM. This machine needs about 1\d.\d GB of RAM, and has 8.0 GB", said.out)
