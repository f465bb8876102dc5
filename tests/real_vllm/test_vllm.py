"""Against a real vLLM: `make test-vllm`."""

import os
import signal
import sys
import time

import psutil
import pytest
import torch
from games import CHATML, GAME, SETTINGS, asks_to_paint, train_painter
from harness_tasks import every_kind_of_request, row_scores
from method_cases import stopped_after
from openai import OpenAI
from stage_runs import CHAT, SHORT, Recorder, reward_file, run, turn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workspaces import Shell, wait_until
from worlds import run_ranks

from burnish.models.hardware import Hardware
from burnish.models.loading import load_encoder
from burnish.models.source import ModelSource
from burnish.sampling.generation import Generation, SampleRequest
from burnish.sampling.vllm.base import VllmArgs, VllmFailure
from burnish.sampling.vllm.server import VllmServer
from burnish.system.servers import free_port
from burnish.training.rl.weight_sync import VllmWeightSync

pytestmark = pytest.mark.vllm
MODES = {"colocated": {"sampler": "vllm"}, "server": {"sampler_devices": 1}}
GRPO = {"rewards": ["json_fields"], "generation": SHORT | {"temperature": 0.8}, "batch_size": 8}
LEARNING = {"learning_rate": 3e-3, "num_train_epochs": 2}
RED = "def red(completions):\n    return [float('red' in c[0]['content']) for c in completions]\n"
FSDP = {"devices": 2, "strategy": "fsdp"}


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny, requests_data):
    """As `tuned`, with heads wide enough for vLLM's kernels."""
    base = tmp_path_factory.mktemp("wide")
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(tiny, head_dim=32)
    AutoModelForCausalLM.from_config(config).save_pretrained(base)
    AutoTokenizer.from_pretrained(tiny).save_pretrained(base)
    settings = {"trainer": {"learning_rate": 1e-2, "num_train_epochs": 8, "warmup_steps": 0}}
    return run("sft", settings, tmp_path_factory.mktemp("tuned"), base=base, data=requests_data).out / "model"


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")


def servers():
    return [one for one in psutil.Process().children() if "--host" in one.cmdline()]


@pytest.mark.parametrize("mode", MODES)
def test_greedy_answers_are_those_of_the_built_in_sampler(tmp_path, model, requests_data, mode):
    settings, given = {"rewards": ["json_fields"], "generation": SHORT}, {"base": model, "data": requests_data}
    ran = run("evaluate", settings, tmp_path, resources=MODES[mode], **given)
    assert ran.reporter.said("Sampling with vLLM")
    assert ran.answers == run("evaluate", settings, tmp_path / "builtin", **given).answers
    assert not servers()


@pytest.mark.parametrize("split", [1, 2])
def test_benchmarks_and_a_split_model_score_as_on_transformers(tmp_path, model, requests_data, monkeypatch, split):
    monkeypatch.chdir(tmp_path)
    settings = {"rewards": ["json_fields"], "metrics": ["loss"], "generation": SHORT, "splits": ["test"]}
    settings["benchmarks"], given = every_kind_of_request(tmp_path), {"base": model, "data": requests_data}
    expected = row_scores(run("evaluate", settings, tmp_path, **given))
    resources = MODES["colocated"] | {"tensor_parallel": split}
    ran = run("evaluate", settings, tmp_path, resources=resources, **given)
    assert sum("Sampling with vLLM" in note for note in ran.reporter.notes) == (2 if split == 1 else 3)
    assert row_scores(ran) == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert not servers()


@pytest.mark.parametrize(
    ("mode", "lora"), [("colocated", None), ("colocated", {"r": 8}), ("server", {"r": 8})], ids=str
)
def test_grpo_learns_and_the_sampler_follows(tmp_path, model, requests_data, mode, lora):
    reward_file(tmp_path, RED)
    settings = GRPO | {
        "lora": lora,
        "rewards": ["rewards.py:red"],
        "trainer": LEARNING,
    }
    ran = run("grpo", settings, tmp_path, resources=MODES[mode], base=model, data=requests_data)
    rewards = ran.curve("reward")
    print(f"{mode}, LoRA {lora}: the largest gap is {max(ran.curve('sampler_gap')):.1e}")
    assert sum(rewards[-5:]) > sum(rewards[:5]) + 0.5
    assert max(ran.curve("sampler_gap")) < 1e-4
    assert max(ran.curve("sampling/sampling_logp_difference/mean")) < 1e-4
    assert not servers()


@pytest.mark.parametrize(
    ("settings", "resources", "largest_gap"),
    [
        ({}, FSDP, 1e-4),
        ({"lora": {"r": 8}, "quantize": "nf4"}, {}, 1e-4),
        ({"lora": {"r": 8}, "quantize": "nf4"}, FSDP | {"precision": "bfloat16"}, 0.1),
    ],
    ids=["fsdp", "qlora", "fsdp-qlora-bfloat16"],
)
def test_the_sampler_follows_sharded_and_quantised_weights(
    tmp_path, model, requests_data, settings, resources, largest_gap
):
    reward_file(tmp_path, RED)
    settings = GRPO | settings | {"rewards": ["rewards.py:red"], "trainer": LEARNING}
    runner = run_ranks if "devices" in resources else run
    ran = runner("grpo", settings, tmp_path, resources=MODES["colocated"] | resources, base=model, data=requests_data)
    print(f"the largest gap is {max(ran.curve('sampler_gap')):.1e}")
    assert sum(ran.curve("reward")[-5:]) > sum(ran.curve("reward")[:5]) + 0.25
    assert max(ran.curve("sampler_gap")) < largest_gap


def test_weights_that_stop_arriving_stop_the_stage(tmp_path, model, requests_data, monkeypatch):
    reporter = Recorder(on_step=lambda step: step == 2 and monkeypatch.setattr(VllmWeightSync, "_send", lambda _: None))
    settings = GRPO | {"trainer": {"learning_rate": 1e-5}}
    with pytest.raises(VllmFailure, match="have stopped following the trainer's: at step 2"):
        run("grpo", settings, tmp_path, resources=MODES["colocated"], reporter=reporter, base=model, data=requests_data)


def test_a_dead_server_stops_the_stage_and_its_work_is_kept(tmp_path, model, requests_data):
    reporter = Recorder(on_step=lambda step: step == 2 and servers()[0].kill())
    settings, given = GRPO | {"limit": 32}, {"base": model, "data": requests_data}
    with pytest.raises(VllmFailure, match="The vLLM server died"):
        run("grpo", settings, tmp_path, resources=MODES["server"], reporter=reporter, **given)
    assert run("grpo", settings, tmp_path, **given).reporter.said("Resuming from step 2.")


def test_seeds_repeat_and_a_silent_server_is_an_error(tmp_path, model):
    source = ModelSource(str(model))
    launch = VllmArgs(source, Hardware.named("cpu"), load_encoder(source, CHAT).stop_ids, 64, 0.3)
    server = VllmServer(launch, [], 300, tmp_path / "vllm.log")
    try:
        requests = [SampleRequest([5, 6, 7], (seed,)) for seed in range(8)]
        answers = server(requests, hot := Generation(max_new_tokens=8, temperature=2))
        assert len(set(map(tuple, answers))) > 4
        assert server(requests[3:5], hot) == answers[3:5]
        (listener,) = psutil.Process(server.process.pid).net_connections()[:1]
        assert listener.laddr.ip == "127.0.0.1"

        server.timeout, stopped = 3, time.monotonic()
        os.killpg(server.process.pid, signal.SIGSTOP)
        with pytest.raises(VllmFailure, match=r"was silent for resources.sampler_timeout \(3 s\)"):
            server(requests, hot)
        assert time.monotonic() >= stopped + 3
        assert server.process.poll() is not None
    finally:
        server.close()


def test_burnish_serves_a_model_with_vllm(tmp_path, model):
    shell, port = Shell(tmp_path), free_port()
    shell.write("params/mine.yaml", f"model: {model}\nstages:\n  none: {{kind: command, cmd: 'true'}}\n")
    server = shell.start(sys.executable, "-m", "burnish", "serve", "base", "--engine", "vllm", "--port", str(port))
    try:
        assert "Serving the model base with vllm" in server.stdout.readline()
        client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        reply = client.chat.completions.create(
            model="base", messages=[turn("user", "Paint the door red.")], temperature=0, max_tokens=24
        )
        assert (reply.choices[0].message.content[:8], reply.choices[0].finish_reason) == ('{"thing"', "stop")
    finally:
        server.terminate()
    shell.finish(server)
    wait_until(lambda: not shell.processes(), 30)


def test_each_rank_has_a_vllm_of_its_own(tmp_path, model, requests_data):
    given, resources = {"base": model, "data": requests_data}, MODES["colocated"] | {"devices": 2}
    settings = {"rewards": ["json_fields"], "generation": SHORT}
    ran = run_ranks("evaluate", settings, tmp_path / "evaluate", resources=resources, **given)
    assert ran.reporter.said("Sampling with vLLM")
    assert ran.answers == run("evaluate", settings, tmp_path / "builtin", **given).answers

    reward_file(tmp_path, RED)
    settings = GRPO | {"rewards": ["rewards.py:red"], "trainer": LEARNING}
    ran = run_ranks("grpo", settings, tmp_path, resources=resources, **given)
    assert sum(ran.curve("reward")[-5:]) > sum(ran.curve("reward")[:5]) + 0.5
    assert max(ran.curve("sampler_gap")) < 1e-4


@pytest.mark.parametrize("mode", MODES)
def test_constraints_give_what_the_built_in_sampler_gives(tmp_path, model, requests_data, mode):
    schema = {"type": "object", "properties": {"thing": {"enum": ["door", "gate"]}}, "required": ["thing"]}
    constraints = [
        {"choices": ['{"thing": "door", "colour": "red"}', '{"thing": "door", "colour": "blue"}', "no"]},
        {"json_schema": schema | {"additionalProperties": False}},
    ]
    for constraint in constraints:
        settings = {"rewards": ["json_valid"], "generation": SHORT | constraint, "splits": ["test"], "limit": 8}
        given = {"base": model, "data": requests_data}
        ours = run("evaluate", settings, tmp_path, resources={"sampler": "builtin"}, **given).answers
        theirs = run("evaluate", settings, tmp_path, resources=MODES[mode], **given).answers
        assert [line["answer"] for line in theirs] == [line["answer"] for line in ours]
        for line, expected in zip(theirs, ours, strict=True):
            assert line.get("probabilities", {}) == pytest.approx(expected.get("probabilities", {}), abs=1e-3)


@pytest.mark.parametrize("kind", ["rloo", "ppo", "online_dpo", "distill"])
def test_the_sampler_follows_every_online_kind(tmp_path, model, requests_data, kind):
    reward_file(tmp_path, RED)
    settings = {"generation": GRPO["generation"], "batch_size": 16, "trainer": {"learning_rate": 3e-3, "max_steps": 4}}
    settings |= {"teacher": "teacher"} if kind == "distill" else {"rewards": ["rewards.py:red"]}
    options = {"trainer": {"learning_rate": 1e-2, "max_steps": 2}}
    teacher = run("sft", options, tmp_path / "teacher", base=model, data=requests_data).out / "model"
    ran = run(kind, settings, tmp_path, resources=MODES["colocated"], base=model, teacher=teacher, data=requests_data)
    gaps = [step["sampler_gap"] for step in ran.reporter.points.values() if "sampler_gap" in step]
    assert len(gaps) >= 2 and max(gaps) < 1e-4


def test_grpo_plays_episodes(tmp_path, model):
    reward_file(tmp_path, GAME, "game.py")
    given = {
        "chat": CHATML,
        "base": train_painter(tmp_path / "painter", model),
        "data": asks_to_paint(tmp_path / "asks"),
    }
    options = {"optim": "sgd", "learning_rate": 0.25, "max_steps": 10, "num_generations": 12, "temperature": 0.6}
    ran = run("grpo", SETTINGS | {"batch_size": 2, "trainer": options}, tmp_path, resources=MODES["colocated"], **given)
    assert sum(ran.curve("reward")[-3:]) > sum(ran.curve("reward")[:3]) + 0.5
    assert min(ran.curve("turns")) > 1 and max(ran.curve("sampling/sampling_logp_difference/mean")) < 1e-4


def test_asynchronous_grpo_learns_and_resumes(tmp_path, model, requests_data):
    reward_file(tmp_path, RED)
    settings = GRPO | {"rewards": ["rewards.py:red"], "max_staleness": 1, "trainer": LEARNING}
    given = {"resources": MODES["server"], "base": model, "data": requests_data}
    stopped_after(3, "grpo", settings, tmp_path, **given)
    ran = run("grpo", settings, tmp_path, **given)
    assert ran.reporter.said("Resuming from step 3.") and set(ran.curve("sampled/staleness")[1:]) == {1}
    assert sum(ran.curve("reward")[-5:]) > sum(ran.curve("reward")[:5]) + 0.5
    assert not servers()
