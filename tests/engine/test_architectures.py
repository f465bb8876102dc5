"""On any architecture the engine is right or steps aside, and so are the samplers."""

import re
from contextlib import ExitStack

import pytest
import torch
from architectures import ARCHITECTURES, branching_sequences, gradient, padded, random_model
from peft import LoraConfig, get_peft_model
from stage_runs import ROOT, Recorder
from transformers import AutoModelForSequenceClassification
from transformers.modeling_layers import GradientCheckpointingLayer
from trl.trainer.utils import add_fused_lm_head

from burnish.engine import probe
from burnish.engine.head import HeadOutputs, serve_plain, serve_shared
from burnish.engine.probe import try_attach_engine
from burnish.sampling import decoder, packed_weights
from burnish.sampling.generation import Generation, SampleRequest
from burnish.sampling.sampler import BuiltinSampler, use_packed_weights

ROUTED = ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe")


def assert_close(ours, expected):
    assert expected.norm() > 0
    assert (ours - expected).norm() / expected.norm() <= 1e-5


@pytest.mark.parametrize("layout", ["left-padded", "packed", "checkpointed"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradients_equal_those_of_one_row_at_a_time(name, layout):
    model, sequences = random_model(name), branching_sequences()
    expected_loss = 0
    for ids in map(torch.tensor, sequences):
        expected_loss -= model(ids[None]).logits[0, 2:-1].log_softmax(-1).gather(1, ids[3:, None]).sum()
    expected = gradient(model, expected_loss)

    add_fused_lm_head(model)
    engine = try_attach_engine(model, reporter := Recorder())
    assert (engine is not None) == ARCHITECTURES[name][1]
    assert reporter.said("Using the plain forward pass") == (engine is None)
    serve_shared(engine, HeadOutputs()) if engine else serve_plain(model, ExitStack())
    if layout == "checkpointed":
        model.activation_checkpointing_enable()
        # Layers are recomputed only in training, and dropout would make the two passes differ.
        for layer in (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)):
            layer.training = True
        assert model.is_activation_checkpointing
    labels = [[-100] * 3 + ids[3:] for ids in sequences]
    if layout == "packed":
        rows = {
            "input_ids": sequences,
            "labels": labels,
            "position_ids": [range(len(ids)) for ids in sequences],
        }
        batch = {key: torch.tensor([[x for row in value for x in row]]) for key, value in rows.items()}
    else:
        rows = {
            "input_ids": (sequences, 0),
            "labels": (labels, -100),
            "attention_mask": ([[1] * len(s) for s in sequences], 0),
        }
        batch = {
            key: torch.tensor([[pad] * (40 - len(row)) + row for row in value]) for key, (value, pad) in rows.items()
        }
    loss = -model(**batch, fused_lm_head=True).log_probs.sum()

    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
    assert_close(gradient(model, loss), expected)
    if engine:
        assert engine.distinct_tokens == len({tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))})


@pytest.mark.parametrize("name", ROUTED)
def test_the_experts_balancing_loss_counts_a_shared_token_for_each_of_its_rows(name):
    model, batch = random_model(name), padded(branching_sequences())
    expected = gradient(model, model(**batch, output_router_logits=True).aux_loss)
    serve_shared(try_attach_engine(model, Recorder()), HeadOutputs())
    labels = batch["input_ids"].masked_fill(torch.arange(40) != 5, -100)
    ours = model(**batch, labels=labels, output_router_logits=True, fused_lm_head=True).aux_loss
    assert_close(gradient(model, ours), expected)


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_moe", "gpt2", "gpt_neox", "opt"])
def test_a_reward_models_gradients_equal_those_of_the_plain_pass(name):
    model, batch = random_model(name, AutoModelForSequenceClassification), padded(branching_sequences())
    expected = gradient(model, model(**batch).logits.square().sum())
    assert try_attach_engine(model, Recorder())
    assert_close(gradient(model, model(**batch, use_cache=False).logits.square().sum()), expected)


def test_past_the_last_attention_only_supervised_tokens_are_computed():
    model, batch, seen = random_model("llama"), padded(branching_sequences()[:1]), []
    serve_shared(try_attach_engine(model, Recorder()), HeadOutputs())
    for layer in model.model.layers:
        layer.mlp.up_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    model(**batch, labels=batch["input_ids"].masked_fill(torch.arange(40) < 35, -100), fused_lm_head=True)
    assert seen == [40, 5]


def test_the_docs_list_which_architectures_are_accelerated():
    rows = [line.split("|") for line in (ROOT / "docs/concepts/engine.md").read_text().splitlines()]
    listed = {row[1].strip(): set(re.findall(r"`(\w+)`", row[2])) for row in rows if len(row) == 4}
    assert listed["accelerated"] == {name for name, (_, is_run) in ARCHITECTURES.items() if is_run}
    assert listed["plain pass"] == set(ARCHITECTURES) - listed["accelerated"]


@pytest.mark.parametrize("has_trunk", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_greedy_answers_equal_those_of_generate(name, has_trunk):
    model, prompts, stops = random_model(name), branching_sequences(), [2, 7, 11, 30]
    prompts = [[9, 8, 7, 6, 5, 4, 3] * has_trunk + ids for ids in prompts]
    expected = [
        model.generate(torch.tensor([ids]), max_new_tokens=10, do_sample=False, eos_token_id=stops)[
            0, len(ids) :
        ].tolist()
        for ids in prompts
    ]
    # Room for three answers at a time, so that finished ones must make way.
    sampler = BuiltinSampler(model, try_attach_engine(model, Recorder()), stops, cached_tokens=150)
    assert (
        sampler([SampleRequest(ids, [0]) for ids in prompts], Generation(max_new_tokens=10, temperature=0)) == expected
    )


def test_sampled_tokens_follow_the_models_distribution_whatever_the_batch():
    model, prompt = random_model("llama"), branching_sequences()[3]
    expected = (model(torch.tensor([prompt])).logits[0, -1] / 0.5).softmax(-1)
    sampler = BuiltinSampler(model, try_attach_engine(model, Recorder()), [2], cached_tokens=10_000)
    requests, generation = (
        [SampleRequest(prompt, [seed]) for seed in range(4000)],
        Generation(max_new_tokens=1, temperature=0.5),
    )
    answers = sampler(requests, generation)
    assert (torch.tensor(answers).flatten().bincount(minlength=64) / 4000 - expected).abs().max() < 0.025
    assert sampler(requests[100:105], generation) == answers[100:105]


def test_answers_share_their_tokens_until_they_part_and_do_not_depend_on_it(monkeypatch):
    model, prompts = random_model("llama"), branching_sequences()[:4]
    sampler = BuiltinSampler(model, engine := try_attach_engine(model, Recorder()), [2, 7], cached_tokens=1000)
    requests = [SampleRequest(prompt, [row, i]) for row, prompt in enumerate(prompts) for i in range(8)]
    generation = Generation(max_new_tokens=12, temperature=0.1)
    answers = sampler(requests, generation)
    assert 8 < len(set(map(tuple, answers))) < 32
    assert answers == [sampler([request], generation)[0] for request in requests]

    monkeypatch.setattr(decoder, "_SPARE_TOKENS", 0)
    sampler.cached_tokens, engine.distinct_tokens = 10_000, 0
    assert sampler(requests, generation) == answers
    texts = [request.prompt + answer[:-1] for request, answer in zip(requests, answers, strict=True)]
    assert engine.distinct_tokens == len({tuple(ids[: n + 1]) for ids in texts for n in range(len(ids))})


@pytest.mark.parametrize("temperature", [0, 0.1])
def test_guessed_tokens_save_passes_and_change_no_answer(temperature, monkeypatch):
    model, passes = random_model("mistral"), []
    sampler = BuiltinSampler(model, try_attach_engine(model, Recorder()), [], cached_tokens=1000)
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: passes.append(None))
    requests = [SampleRequest(branching_sequences()[3], [seed]) for seed in range(2)]
    generation = Generation(max_new_tokens=60, temperature=temperature)
    answers, with_guesses = sampler(requests, generation), len(passes)
    monkeypatch.setattr(decoder, "_SPARE_TOKENS", 0)
    assert sampler(requests, generation) == answers
    assert with_guesses < len(passes) - with_guesses == 60


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
def test_passes_of_a_graphs_fixed_shape_give_the_same_answers(name, monkeypatch):
    model, recordings = random_model(name), []
    sampler = BuiltinSampler(model, try_attach_engine(model, Recorder()), [2, 7], cached_tokens=300)
    requests = [SampleRequest(ids, [seed]) for ids in branching_sequences() for seed in range(2)]
    expected = sampler(requests, generation := Generation(max_new_tokens=16, temperature=0.5))

    def record(function, *recorded):
        function(*recorded)
        cache = function.func.__self__.cache
        recordings.append(held := cache.own[0])

        def replay(*inputs):
            assert [x.shape for x in inputs] == [x.shape for x in recorded]
            assert cache.own[0] is held
            return function(*inputs)

        return replay

    for attribute, value in {"RecordedPass": record, "_can_replay": lambda _: True, "_GRAPH_COLUMNS": 2}.items():
        monkeypatch.setattr(decoder, attribute, value)
    assert sampler(requests, generation) == expected
    assert len(recordings) > 1


def test_a_model_that_the_lean_modules_would_change_keeps_its_own_and_says_so(monkeypatch):
    monkeypatch.setattr(probe, "fused_forward", lambda module, _: torch.tanh if hasattr(module, "up_proj") else None)
    model, batch, reporter = random_model("llama"), padded(branching_sequences()[:1]), Recorder()
    expected = model(**batch).logits
    assert try_attach_engine(model, reporter)
    assert reporter.said("keeps its own norms and MLPs")
    assert_close(model(**batch, use_cache=False).logits, expected)


@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2"])
def test_repacked_weights_give_the_same_answers_and_do_not_outlast_the_sampling(name, monkeypatch):
    monkeypatch.setattr(packed_weights, "LEAST_WEIGHTS", 1)
    model, requests = random_model(name), [SampleRequest(ids, [0]) for ids in branching_sequences()]
    sampler, generation = (
        BuiltinSampler(model, try_attach_engine(model, Recorder()), [2], 1000),
        Generation(temperature=0),
    )
    generation = generation.model_copy(update={"max_new_tokens": 8})
    with packed_weights.packed_weights(model):
        assert "forward" in vars(model.lm_head)
        answers = sampler(requests, generation)
    assert "forward" not in vars(model.lm_head)
    assert answers == sampler(requests, generation)


@pytest.mark.parametrize("name", ["llama", "gpt2", "deepseek_v3", "falcon_h1", "qwen3_5", "gemma4"])
@pytest.mark.parametrize("reads_weight", [False, True])
def test_a_sampler_packs_its_weights_for_good_unless_the_model_reads_them(name, reads_weight, monkeypatch):
    monkeypatch.setattr(packed_weights, "LEAST_WEIGHTS", 1)
    model, reporter = random_model(name), Recorder()
    sampler = BuiltinSampler(model, try_attach_engine(model, reporter), [2], 1000)
    arguments = [SampleRequest(ids, [0]) for ids in branching_sequences()], Generation(max_new_tokens=8, temperature=0)
    expected = sampler(*arguments)
    if reads_weight:
        model.lm_head.register_forward_hook(lambda layer, _, output: output + 0 * layer.weight[0, 0])
    use_packed_weights(sampler, reporter)
    assert sampler(*arguments) == expected
    assert bool(reporter.said("fails on packed weights")) == reads_weight
    assert any(weight.is_mkldnn for weight in model.parameters()) != reads_weight


def adapted(name, **options):
    return get_peft_model(
        random_model(name), LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    )


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
@pytest.mark.parametrize("bfloat16", [False, True])
@torch.no_grad()
def test_packed_weights_keep_what_an_adapter_adds(name, bfloat16, monkeypatch):
    monkeypatch.setattr(packed_weights, "LEAST_WEIGHTS", 1)
    model, batch, calls = adapted(name).eval(), padded(branching_sequences()[:1]), []
    down = next(one for label, one in model.named_modules() if label.endswith("lora_A.default"))
    with torch.autocast("cpu", enabled=bfloat16):
        expected = model(**batch).logits
        with packed_weights.packed_weights(model), down.register_forward_hook(lambda *_: calls.append(1)):
            assert (model(**batch).logits - expected).norm() <= (2e-2 if bfloat16 else 1e-5) * expected.norm()
    assert bool(calls) == bfloat16  # merged only in float32


@pytest.mark.parametrize("options", [{}, {"bias": "all"}, {"use_dora": True}, {"lora_bias": True}], ids=str)
def test_fused_lora_layers_give_pefts_gradients_and_can_be_turned_off(options):
    model, batch = adapted("qwen2", **options), padded(branching_sequences()[:1])

    def outcome():
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(model(**batch, use_cache=False).logits.square().sum(), trained)
        with model.disable_adapter():
            return torch.cat([one.flatten() for one in gradients]), model(**batch, use_cache=False).logits

    expected = outcome()
    assert try_attach_engine(model.get_base_model(), Recorder())
    is_fused = "forward" in vars(model.get_decoder().layers[0].self_attn.q_proj)
    assert is_fused == (options in ({}, {"bias": "all"}))
    for ours, plain in zip(outcome(), expected, strict=True):
        assert (ours - plain).norm() < 1e-5 * plain.norm()


def test_fused_layers_in_bfloat16_are_as_near_the_exact_gradient_as_the_models_own():
    model, batch = adapted("llama"), padded(branching_sequences()[:1])
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    trained = [weight for weight in model.parameters() if weight.requires_grad]

    def gradient_in(dtype):
        for weight in frozen:
            weight.data = weight.data.bfloat16().to(dtype)
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            loss = model(**batch, use_cache=False).logits.float().square().sum()
        return torch.cat([one.flatten() for one in torch.autograd.grad(loss, trained)])

    exact, plain = gradient_in(torch.float32), gradient_in(torch.bfloat16)
    assert try_attach_engine(model.get_base_model(), Recorder())
    layer = model.get_decoder().layers[0]
    assert all("forward" in vars(module) for module in (layer.input_layernorm, layer.mlp, layer.self_attn.q_proj))
    assert 0 < (gradient_in(torch.bfloat16) - exact).norm() < 1.5 * (plain - exact).norm()


def test_closing_the_engine_gives_the_model_back():
    model = random_model("llama")
    try_attach_engine(model, Recorder()).close()
    assert model.config._attn_implementation == "eager"
    assert model.generate(torch.tensor([[5, 6]]), max_new_tokens=2, min_new_tokens=2).shape == (1, 4)
