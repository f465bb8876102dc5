"""The stages and the engine on one CUDA device, with its defaults: bfloat16 and checkpointing."""

import gc
import shutil
from collections import Counter
from contextlib import ExitStack
from functools import partial
from math import log
from statistics import fmean

import pytest
import stage_runs
import torch
from architectures import ARCHITECTURES, branching_sequences, gradient, padded, random_model
from method_cases import LIKES_RED, LORA, METHODS, ONE_LAYER, margin, stopped_after
from safetensors.torch import load_file
from stage_runs import SHORT, Recorder, painting_pairs, painting_rows, reward_file, store
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from transformers.models.llama import modeling_llama
from trl.trainer.utils import add_fused_lm_head

from burnish.engine.head import HeadOutputs, serve_plain, serve_shared
from burnish.engine.probe import try_attach_engine
from burnish.engine.varlen import Branches, varlen_fault
from burnish.errors import BurnishError
from burnish.kinds.stage import ORIGIN
from burnish.models.outputs import HALF_TOLERANCE, distance
from burnish.sampling import decoder
from burnish.sampling.generation import Generation, SampleRequest
from burnish.sampling.sampler import BuiltinSampler

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
run = partial(stage_runs.run, device=DEVICE)
FULL_AND_LORA = pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
# With a small beta, online DPO on this model sometimes collapses before it finds the reward.
STEADY_DPO = {"learning_rate": 1e-3, "beta": 1.0, "num_train_epochs": 8}


def bfloat16(enabled=True):
    return torch.autocast(DEVICE, torch.bfloat16, enabled=enabled)


def variant(tiny, folder, **changes):
    """Another random model with the same tokenizer. Its weights are exact in bfloat16, as published ones are."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny, **changes)).bfloat16().float()
    model.save_pretrained(shutil.copytree(tiny, folder))
    return model


@pytest.fixture
def deterministic():
    """Otherwise the order of a GPU's sums changes from run to run, and so do the last bits."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("shape", [(9, 3, 64), (32, 32, 64), (32, 8, 128), (8, 1, 256)], ids=str)
def test_the_kernel_serves_real_models_heads(shape):
    assert varlen_fault(torch.device(DEVICE), torch.bfloat16, *shape) is None


@pytest.mark.parametrize("is_half", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradients_equal_those_of_one_row_at_a_time(name, is_half):
    model, sequences = random_model(name).to(DEVICE), branching_sequences()

    def plain_gradient(is_half):
        with bfloat16(is_half):
            rows = [torch.tensor([ids], device=DEVICE) for ids in sequences]
            loss = sum(model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in rows)
        return gradient(model, loss)

    exact, rounded = plain_gradient(False), plain_gradient(is_half)
    add_fused_lm_head(model)
    engine = try_attach_engine(model, Recorder())
    assert (engine is not None) == ARCHITECTURES[name][1]
    serve_shared(engine, HeadOutputs()) if engine else serve_plain(model, ExitStack())
    batch = {key: value.to(DEVICE) for key, value in padded(sequences).items()}
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    with bfloat16(is_half):
        loss = -model(**batch, labels=labels, fused_lm_head=True).log_probs.sum()
    # Half precision may cost us about what it costs the plain pass.
    error, plain_error = (float((one - exact).norm() / exact.norm()) for one in (gradient(model, loss), rounded))
    assert error <= 1e-5 + 2 * plain_error


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_greedy_answers_equal_those_of_generate(name):
    model, prompts, stops = random_model(name).to(DEVICE), branching_sequences(), [2, 7, 11, 30]
    expected = [
        model.generate(torch.tensor([ids], device=DEVICE), max_new_tokens=10, do_sample=False, eos_token_id=stops)
        for ids in prompts
    ]
    sampler = BuiltinSampler(model, try_attach_engine(model, reporter := Recorder()), stops, 150)
    answers = sampler([SampleRequest(ids, [0]) for ids in prompts], Generation(max_new_tokens=10, temperature=0))
    assert [[ids + answer] for ids, answer in zip(prompts, answers, strict=True)] == [x.tolist() for x in expected]
    # A mixture's routing reads values from the GPU.
    assert not reporter.said("CUDA graph") or any("experts" in name for name, _ in model.named_parameters())


@pytest.mark.parametrize("is_half", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "gpt2"])
def test_a_graph_replays_the_passes_and_gives_their_probabilities(name, is_half, monkeypatch):
    """Rows are few, so that requests wait for them, and the graph is outgrown."""
    monkeypatch.setattr(decoder, "_GRAPH_COLUMNS", 16)
    model, passes, reporter = random_model(name).to(DEVICE), [], Recorder()
    sampler = BuiltinSampler(model, try_attach_engine(model, reporter), [2], 300)
    model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(None))
    requests = [SampleRequest(ids, [seed]) for ids in branching_sequences() for seed in range(2)]
    with bfloat16(is_half):
        answers = sampler(requests, Generation(max_new_tokens=16, temperature=1))
    assert not reporter.said("CUDA graph")
    with_graph = len(passes)
    monkeypatch.setattr(decoder, "_can_replay", lambda _: False)
    with bfloat16(is_half):
        plain = sampler(requests, Generation(max_new_tokens=16, temperature=1))
    assert with_graph < (len(passes) - with_graph) / 2
    same = [(one, other) for one, other in zip(answers, plain, strict=True) if one == other]
    assert len(same) >= len(requests) * (0.5 if is_half else 1)
    for one, other in same:
        assert log(one.confidence) == pytest.approx(log(other.confidence), abs=0.2 if is_half else 1e-3)


@pytest.mark.parametrize("fault", ["reads a value", "copies from the host"])
def test_a_model_that_a_graph_cannot_record_is_sampled_without_one_and_says_so(fault):
    model, reporter = random_model("llama").to(DEVICE), Recorder()
    sampler = BuiltinSampler(model, try_attach_engine(model, reporter), [2], 300)
    arguments = [SampleRequest(ids, [0]) for ids in branching_sequences()], Generation(max_new_tokens=8, temperature=0)
    expected = sampler(*arguments)

    def times_one(_module, _inputs, x):
        return x * (bool(x.any()) if fault == "reads a value" else torch.ones(1).to(x, non_blocking=True))

    model.get_decoder().layers[1].register_forward_hook(times_one)
    assert sampler(*arguments) == expected
    assert reporter.said("a CUDA graph cannot record this model")
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(8, device=DEVICE).any()


@FULL_AND_LORA
def test_training_attends_through_the_kernel_in_bfloat16_and_recomputes(
    tmp_path, tiny, requests_data, monkeypatch, lora
):
    calls, attend = [], Branches.__call__
    monkeypatch.setattr(Branches, "__call__", lambda *given: calls.append(given[3].dtype) or attend(*given))
    counts, reporter = [], Recorder(on_step=lambda _: counts.append(Counter(calls)) or calls.clear())
    settings, resources = {"lora": lora, "trainer": {"max_steps": 2}}, {"monitor_rows": 0}
    run("sft", settings, tmp_path, resources=resources, reporter=reporter, base=tiny, data=requests_data)
    # Two layers, each computed twice.
    assert counts[1] == {torch.bfloat16: 4}
    assert not reporter.said("kernel is not used")


@pytest.mark.parametrize(
    ("settings", "resources"),
    [({}, {}), ({"lora": LORA}, {}), ({"packing": True, "max_length": 100, "batch_size": 3}, {"shared_prefix": False})],
    ids=["full", "lora", "packed, without the engine"],
)
def test_sft_lowers_the_loss(tmp_path, tiny, requests_data, settings, resources):
    settings = settings | {"trainer": {"learning_rate": 1e-2}}
    losses = run("sft", settings, tmp_path, resources=resources, base=tiny, data=requests_data).curve("loss")
    assert losses[-1] < losses[0] - 0.3


@FULL_AND_LORA
def test_a_reward_model_ranks_unseen_pairs(tmp_path, tuned, pairs_data, lora):
    settings = {"lora": lora, "trainer": {"learning_rate": 3e-3, "num_train_epochs": 4}}
    folder = run("reward", settings, tmp_path, base=tuned, data=pairs_data).out / "model"
    model, tokenizer = (one.from_pretrained(folder) for one in (AutoModelForSequenceClassification, AutoTokenizer))

    def score(messages):
        return model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits.item()

    unseen = painting_pairs()[48:88]
    assert fmean(score(one["prompt"] + one["chosen"]) > score(one["prompt"] + one["rejected"]) for one in unseen) >= 0.9


@pytest.mark.parametrize(
    ("kind", "lora"),
    [("dpo", None), ("dpo", LORA), ("kto", None), ("cpo", None), ("bco", None)],
    ids=str,
)
def test_the_margin_widens_on_unseen_pairs(tmp_path, tuned, pairs_data, kind, lora):
    settings = {"lora": lora, "trainer": {"learning_rate": 2e-3, "num_train_epochs": 2}}
    assert margin(run(kind, settings, tmp_path, base=tuned, data=pairs_data).out / "model") > margin(tuned) + 1


def test_orpo_learns_the_chosen_answers_and_prefers_them(tmp_path, tiny, pairs_data):
    settings = {"trainer": {"learning_rate": 1e-2, "num_train_epochs": 3, "beta": 1}}
    ran = run("orpo", settings, tmp_path, base=tiny, data=pairs_data)
    assert ran.curve("nll_loss")[-1] < ran.curve("nll_loss")[0] - 1
    assert margin(ran.out / "model") > margin(tiny) + 1


def test_under_lora_a_reward_models_head_keeps_small_updates(tmp_path, tuned, pairs_data):
    settings, given = {"lora": LORA, "trainer": {"learning_rate": 1e-6}}, {"base": tuned, "data": pairs_data}
    head = load_file(run("reward", settings, tmp_path, **given).out / "model" / "model.safetensors")["score.weight"]
    assert (head != head.bfloat16().float()).float().mean() > 0.9


def test_a_model_that_bfloat16_puts_off_is_still_saved_after_lora(tmp_path, tiny, requests_data):
    """Its outputs are further from float32's than the limit for a saved model, as SmolLM2-360M's are."""
    model = variant(tiny, tmp_path / "base", num_hidden_layers=8, initializer_range=0.3)
    with torch.no_grad():
        exact, rounded = (model.to(dtype)(torch.arange(3, 40)[None]).logits for dtype in (torch.float, torch.bfloat16))
    assert distance(rounded, exact) > HALF_TOLERANCE
    ran = run("sft", {"lora": LORA, "trainer": {"max_steps": 2}}, tmp_path, base=tmp_path / "base", data=requests_data)
    assert ran.weights != (tmp_path / "base" / "model.safetensors").read_bytes()


@FULL_AND_LORA
def test_training_that_changes_nothing_is_still_noticed(tmp_path, tuned, pairs_data, lora):
    settings = {"lora": lora, "trainer": {"max_steps": 1, "warmup_steps": 1}}
    with pytest.raises(BurnishError, match="did not change the model"):
        run("reward", settings, tmp_path, base=tuned, data=pairs_data)


@FULL_AND_LORA
def test_dpos_reference_is_in_the_policys_precision(tmp_path, tuned, lora):
    """One pair makes the same tree in both passes, so any reward at the first step comes from their precisions."""
    data = store(tmp_path / "data", train=painting_pairs()[:1])
    settings = {"lora": lora, "batch_size": 1, "trainer": {"learning_rate": 1e-2}}
    assert run("dpo", settings, tmp_path, base=tuned, data=data).curve("rewards/rejected") == [
        pytest.approx(0, abs=1e-4)
    ]


def test_a_process_reward_model_finds_the_wrong_step(tmp_path, tuned):
    rows = []
    for index, row in enumerate(painting_rows()):
        labels = [step != index % 4 for step in range(3)]
        steps = [row["messages"][1]["content"] if is_right else "I want" for is_right in labels]
        rows.append({"prompt": row["messages"][:1], "completions": steps, "labels": labels})
    data = store(tmp_path / "data", train=rows[:96], validation=rows[96:120])
    settings = {"validation": True, "trainer": {"learning_rate": 3e-3, "num_train_epochs": 2}}
    assert run("prm", settings, tmp_path, base=tuned, data=data).metrics["validation/loss"] < 0.2


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("grpo", {"trainer": {"num_train_epochs": 2, "beta": 0.01}}),
        ("grpo", {"trainer": {"num_train_epochs": 2}, "lora": LORA}),
        ("rloo", {"trainer": {"num_generations": 4, "num_train_epochs": 3, "beta": 0.01}}),
        ("online_dpo", {"batch_size": 16, "trainer": STEADY_DPO, "validation": {"keep": "last"}}),
        ("ppo", {"batch_size": 32, "trainer": {"num_train_epochs": 6, "kl_coef": 0.01}}),
        ("ppo", {"batch_size": 32, "trainer": {"num_train_epochs": 6, "kl_coef": 0.01}, "lora": LORA}),
        ("ppo", {"batch_size": 32, "trainer": ONE_LAYER, "train_layers": 1}),
    ],
    ids=str,
)
def test_the_reward_rises(tmp_path, tuned, requests_data, kind, settings):
    reward_file(tmp_path, LIKES_RED)
    settings = settings | {"rewards": ["rewards.py:red"], "generation": SHORT}
    settings["trainer"] = {"learning_rate": 3e-3} | settings["trainer"]
    ran = run(kind, settings, tmp_path, base=tuned, data=requests_data)
    rewards = [point["reward"] for point in ran.reporter.points.values() if "reward" in point]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.15


def test_a_student_comes_to_write_like_its_teacher(tmp_path, tiny, tuned, requests_data):
    settings = {"teacher": "teacher", "generation": SHORT, "validation": {"every": 13}}
    settings["trainer"] = {"learning_rate": 1e-2, "num_train_epochs": 2, "beta": 0}
    ran = run("distill", settings, tmp_path, base=tiny, teacher=tuned, data=requests_data)
    assert ran.metrics["validation/loss"] < 0.7 * ran.curve("loss")[0]


def test_a_reward_model_scores_samples_as_plain_transformers_does(tmp_path, tuned, requests_data, pairs_data):
    judge = run("reward", {}, tmp_path / "judge", base=tuned, data=pairs_data).out / "model"
    generation = SHORT | {"top_k": 20, "top_p": 0.99, "min_p": 0.001, "repetition_penalty": 1.05}
    settings = {"rewards": ["json_fields", {"model": "judge"}], "generation": generation, "limit": 8}
    answers = run("sample", settings, tmp_path, base=tuned, data=requests_data, judge=judge).answers
    assert len({answer["answer"] for answer in answers}) > 8
    assert fmean(answer["scores"]["json_fields"] for answer in answers) > 0.05
    model, tokenizer = (one.from_pretrained(judge) for one in (AutoModelForSequenceClassification, AutoTokenizer))
    for answer in answers:
        messages = [*answer["prompt"], stage_runs.turn("assistant", answer["answer"])]
        expected = model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits.item()
        assert answer["scores"]["judge"] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("shared_prefix", [True, False])
def test_an_evaluation_agrees_with_one_in_float32_on_the_cpu(tmp_path, tiny, tuned, requests_data, shared_prefix):
    settings = {"generation": SHORT, "splits": ["test"], "metrics": ["loss", "length", "stops", "kl"]}
    given = {"resources": {"shared_prefix": shared_prefix}, "base": tuned, ORIGIN: tiny, "data": requests_data}
    found = [run("evaluate", settings, tmp_path / device, device=device, **given) for device in (DEVICE, "cpu")]
    ours, expected = ({name: x["mean"] for name, x in ran.metrics["test"]["base"].items()} for ran in found)
    assert ours == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("method", ["sft with lora", "reward", "dpo", "grpo with a reference", "ppo, reusing answers"])
def test_a_resumed_run_ends_with_the_unbroken_runs_weights(
    tmp_path, tuned, requests_data, pairs_data, deterministic, method
):
    kind, settings = METHODS[method]
    given = {"base": tuned, "data": pairs_data if kind in ("reward", "dpo") else requests_data}
    stopped_after(6, kind, settings, tmp_path, device=DEVICE, **given)
    resumed = run(kind, settings, tmp_path, **given)
    assert resumed.reporter.said("Resuming from step 6.")
    assert resumed.weights == run(kind, settings, tmp_path / "unbroken", **given).weights


def test_running_out_of_memory_halves_the_micro_batch_and_keeps_the_gradient(tmp_path, tiny, requests_data):
    variant(tiny, wide := tmp_path / "wide", intermediate_size=2**16)
    settings = {"batch_size": 104, "trainer": {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1}}

    def train(name):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_reserved(), run("sft", settings, tmp_path / name, base=wide, data=requests_data)

    held, roomy = train("roomy")
    # The allocator refuses what goes beyond this process's share, as it does on a full device.
    share = (held + torch.cuda.max_memory_allocated()) / 2 / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(share)
    try:
        _, cramped = train("cramped")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert cramped.reporter.said("Out of memory on 104 rows at once")
    for figure in ("loss", "grad_norm"):
        assert cramped.curve(figure) == pytest.approx(roomy.curve(figure), rel=0.01)


@FULL_AND_LORA
def test_ligers_kernels_keep_the_losses_and_gradients(tmp_path, tuned, requests_data, monkeypatch, lora):
    pytest.importorskip("liger_kernel", reason="needs the `liger` extra")
    # Liger replaces these for the whole process.
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))
    settings = {"lora": lora, "trainer": {"max_steps": 3, "learning_rate": 1e-3}}
    plain, fused = (
        run("sft", settings, tmp_path / str(liger), resources={"liger": liger}, base=tuned, data=requests_data)
        for liger in (False, True)
    )
    assert fused.reporter.notes == plain.reporter.notes
    for figure in ("loss", "grad_norm"):
        assert fused.curve(figure) == pytest.approx(plain.curve(figure), rel=0.05)
