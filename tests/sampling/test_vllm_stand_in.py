"""burnish's side of vLLM: its environment, its memory, and the weights that it gets."""

import os
from dataclasses import replace

import fake_vllm
import pytest
import torch
from harness_tasks import row_scores
from peft import LoraConfig, get_peft_model
from stage_runs import CHAT, ROOT, Recorder, painting_rows, reward_file, run, store
from transformers import AutoModelForCausalLM
from worlds import on_ranks

from burnish.core.settings import Resources
from burnish.models.hardware import Hardware
from burnish.models.loading import load_encoder
from burnish.models.source import ModelSource
from burnish.sampling.vllm.base import LOOPBACK, VllmArgs, VllmFailure
from burnish.sampling.vllm.colocated import ColocatedVllm
from burnish.sampling.vllm.memory import OVERHEAD
from burnish.sampling.vllm.start import VllmLauncher
from burnish.sampling.vllm.worker import rounded_for
from burnish.training.rl.weight_sync import weights_for_vllm

GB = 2**30
SMALL = ModelSource(str(ROOT / "benchmarks" / "shapes" / "llama-3.1-8b"))
VLLM = {"sampler": "vllm"}
GRPO = {
    "rewards": ["rewards.py:varied"],
    "generation": {"max_new_tokens": 3, "temperature": 1},
    "batch_size": 2,
    "trainer": {"learning_rate": 1e-2, "max_steps": 3, "num_generations": 2},
}
VARIED = "def varied(completions):\n    return list(range(len(completions)))\n"


@pytest.fixture
def engines(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    return fake_vllm.install(monkeypatch.setitem)


def test_loopback_is_a_default_that_ends_with_the_start(engines, tiny, monkeypatch):
    for name in LOOPBACK:
        monkeypatch.delenv(name, raising=False)
    launch = VllmArgs(ModelSource(str(tiny)), Hardware.named("cpu"), [0], 64, 0.3)
    ColocatedVllm(launch)
    assert LOOPBACK.items() <= engines[-1].environment.items()
    assert not LOOPBACK.keys() & os.environ.keys()

    ColocatedVllm(replace(launch, has_other_ranks=True))
    assert "NCCL_SOCKET_IFNAME" not in engines[-1].environment

    chosen = {"NCCL_SOCKET_IFNAME": "ib0", "GLOO_SOCKET_IFNAME": "eth0"}
    for name, value in chosen.items():
        monkeypatch.setenv(name, value)
    ColocatedVllm(launch)
    assert chosen.items() <= engines[-1].environment.items()
    assert chosen.items() <= os.environ.items()


@pytest.fixture
def arguments_on_gpu(tmp_path, tiny, monkeypatch):
    """Start vLLM for the 8B model beside a trainer, on a card with that much free memory."""
    monkeypatch.setattr(ColocatedVllm, "_start", lambda _: None)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    encoder = load_encoder(ModelSource(str(tiny)), CHAT)

    def start(free, total, reserved=0, **resources):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free * GB, total * GB))
        plan = VllmLauncher(
            SMALL, encoder, Hardware.planned(), Resources(**VLLM, **resources), (), tmp_path, Recorder()
        )
        return plan.start(1024, lambda _: None, 64, reserved * GB).launch.engine_arguments()

    return start


def test_the_share_of_a_gpu_follows_from_the_model(arguments_on_gpu):
    def cache(free, total, **more):
        return (arguments_on_gpu(free, total, **more)["gpu_memory_utilization"] * total * GB - fixed) / GB

    fixed = 2 * 8_030_261_248 + OVERHEAD
    # 64 answers of 1,024 tokens have 8 GB of keys and values.
    assert cache(32, 48) == pytest.approx(8) == cache(64, 80)
    assert 2 < cache(24, 40) < 3
    assert cache(64, 80, reserved=60) == pytest.approx(8 / 64)
    assert arguments_on_gpu(32, 48)["enable_sleep_mode"]
    assert arguments_on_gpu(32, 48, sampler_memory=0.6)["gpu_memory_utilization"] == 0.6
    with pytest.raises(VllmFailure, match=r"needs 18\.0 GB of the device for this model, and 8\.0 GB are free"):
        arguments_on_gpu(8, 24)


def kept_share(before, exact, sent):
    """Return how much of the update, along its own direction, is in the weights that were sent."""
    wanted = torch.cat([(exact[name] - before[name].float()).flatten() for name in sent])
    got = torch.cat([(sent[name].float() - before[name].float()).flatten() for name in sent])
    return float(got @ wanted / (wanted @ wanted))


@pytest.mark.parametrize("lora", [{}, {"use_dora": True}, None], ids=["lora", "dora", "full"])
def test_a_small_update_reaches_vllm_in_bfloat16(tiny, lora):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.bfloat16).float()
    before = {name: weight.data.clone() for name, weight in model.named_parameters()}
    if lora is not None:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", **lora))
    for name, weight in model.named_parameters():
        if lora is None or "lora_B" in name:
            weight.data += (1e-5 if lora is None else 5e-5) * torch.randn_like(weight)
        elif not weight.requires_grad:
            weight.data = weight.data.bfloat16()
    held = {name: weight.clone() for name, weight in model.state_dict().items()}
    with torch.autocast("cpu", torch.bfloat16):
        sent = dict(weights_for_vllm(model, torch.bfloat16))
    assert all(torch.equal(weight, held[name]) for name, weight in model.state_dict().items())

    exact = (model if lora is None else model.float().merge_and_unload()).state_dict()
    assert sent.keys() == before.keys()
    assert {weight.dtype for weight in sent.values()} == {torch.bfloat16}
    assert kept_share(before, exact, {name: exact[name].bfloat16() for name in sent}) < 0.5
    assert 0.9 < kept_share(before, exact, sent) < 1.1


def test_float32_files_keep_their_update_as_vllm_loads_them():
    torch.manual_seed(0)
    before = {name: torch.randn(200, 200).bfloat16() for name in ("0.weight", "1.weight")}
    exact = {name: weight.float() + 3e-4 for name, weight in before.items()}
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, dtype=torch.bfloat16), torch.nn.Linear(1, 1))
    loaded = dict(rounded_for(model, exact.items(), torch.bfloat16))
    assert loaded.pop("1.weight") is exact["1.weight"]
    assert loaded["0.weight"].dtype == torch.bfloat16
    assert 0.9 < kept_share(before, exact, loaded) < 1.1


def test_vllm_sleeps_through_each_step_and_follows_qlora(engines, tmp_path, tiny, requests_data, monkeypatch):
    launch = VllmLauncher._launch
    monkeypatch.setattr(VllmLauncher, "_launch", lambda *given: replace(launch(*given), sleeps=True))
    reward_file(tmp_path, VARIED)
    seen = []
    reporter = Recorder(on_step=lambda _: seen.append(len(engines[0].asleep)))
    settings = GRPO | {"lora": {"r": 4}, "quantize": "nf4", "validation": {"every": 2, "limit": 2}}
    ran = run("grpo", settings, tmp_path, resources=VLLM, reporter=reporter, base=tiny, data=requests_data)
    assert set(seen) == {2}
    assert max(ran.curve("sampler_gap")) < 1e-4


def test_vllm_has_room_for_a_validation_prompt_that_is_longer_than_any_in_training(engines, tmp_path, tiny):
    reward_file(tmp_path, VARIED)
    long = {"messages": [{"role": "user", "content": "Paint " * 100}, {"role": "assistant", "content": "No."}]}
    data = store(tmp_path / "rows", train=painting_rows()[:6], validation=[long])
    ran = run("grpo", GRPO | {"validation": {"every": 3}}, tmp_path, resources=VLLM, base=tiny, data=data)
    assert engines[0].arguments["max_model_len"] > 100 + GRPO["generation"]["max_new_tokens"]
    assert "validation/reward" in ran.metrics


@pytest.mark.parametrize(
    "settings", [{}, {"lora": {"r": 4}, "quantize": "nf4"}, {"lora": {"r": 4, "use_dora": True}}], ids=str
)
def test_vllm_follows_fsdp(tmp_path, tiny, requests_data, settings):
    reward_file(tmp_path, VARIED)
    options = {"resources": VLLM | {"devices": 2, "strategy": "fsdp"}, "base": tiny, "data": requests_data}
    gaps = on_ranks(2, fake_vllm.gaps_in_grpo, GRPO | settings, tmp_path, options)[0]
    assert len(gaps) == 3, gaps
    assert max(gaps) < 1e-4


def test_one_ranks_failure_reaches_the_other_in_the_middle_of_a_gather(tmp_path, tiny, requests_data):
    reward_file(tmp_path, VARIED)
    options = {"resources": VLLM | {"devices": 2, "strategy": "fsdp"}, "base": tiny, "data": requests_data}
    first, second = on_ranks(2, fake_vllm.gaps_in_grpo, GRPO, tmp_path, options, 1)
    assert first == second
    assert first.startswith("vLLM cannot take this model's weights (TypeError")


MEASURED = {"rewards": ["json_fields"], "metrics": ["loss"], "generation": {"max_new_tokens": 6}, "limit": 3}
SPLIT = VLLM | {"tensor_parallel": 2}


def test_every_two_ranks_hold_one_copy_of_a_split_model(tmp_path, tuned, requests_data):
    given = {"base": tuned, "data": requests_data}
    expected = run("evaluate", MEASURED, tmp_path / "whole", **given)
    options = given | {"resources": SPLIT | {"devices": 4}}
    ran, servers = zip(*on_ranks(4, fake_vllm.with_servers, "evaluate", MEASURED, tmp_path, options), strict=True)
    # One server for the answers, and one for the loss.
    assert servers == ([["GPU-0", "GPU-1"]] * 2, [], [["GPU-2", "GPU-3"]] * 2, [])
    assert ran[0].answers == expected.answers
    assert row_scores(ran[0]) == pytest.approx(row_scores(expected), abs=1e-4)


def test_one_process_splits_a_model_over_its_own_device_and_those_it_holds(tmp_path, tuned, requests_data):
    options = {"base": tuned, "data": requests_data, "resources": SPLIT}
    settings = {"rewards": ["json_fields"], "generation": {"max_new_tokens": 20}, "keep": "best", "n": 1, "limit": 4}
    ((ran, servers),) = on_ranks(1, fake_vllm.with_servers, "sample", settings, tmp_path, options)
    assert servers == [["GPU-0", "GPU-held"]]
    assert ran.reporter.said("split over 2 devices")
