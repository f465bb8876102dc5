"""On any architecture the engine is right or steps aside, and so are the samplers."""

from contextlib import ExitStack

import pytest
import torch
from stage_runs import Recorder
from transformers import AutoConfig, AutoModelForCausalLM
from trl.trainer.utils import add_fused_lm_head

from burnish.engine.generation import Generation, Request
from burnish.engine.head import Head, serve_plain, serve_shared
from burnish.engine.probe import accelerate
from burnish.engine.sampler import BuiltinSampler

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
WINDOW = {"sliding_window": 5, "head_dim": 8}
# Each with its options, and whether the engine runs it.
ARCHITECTURES = {
    "llama": (GROUPED, True),
    "mistral": (GROUPED | WINDOW, True),
    "gemma2": (GROUPED | WINDOW | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}, True),
    "gemma3_text": (GROUPED | WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}, True),
    "qwen3": (GROUPED | {"head_dim": 8}, True),
    "qwen3_moe": (GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, True),
    "phi3": (GROUPED, True),
    "gpt2": ({}, True),
    "gpt_neox": ({"intermediate_size": 48}, True),
    "bloom": ({}, False),
    "lfm2": (GROUPED | {"layer_types": ["conv", "full_attention"]}, False),
}


def random_model(name):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **SIZES | ARCHITECTURES[name][0])
    # Transformers' fused attention leaves soft-capping out.
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def branching_sequences():
    tokens = torch.randint(3, 64, (5, 40), generator=torch.Generator().manual_seed(1)).tolist()
    trunk = tokens[0][:12]
    return [
        tokens[0],
        trunk + tokens[1][:9],
        trunk + tokens[1][:4] + tokens[2][:20],
        trunk[:7],
        tokens[3][:15],
        tokens[0],
    ]


def gradient(model, loss):
    return torch.cat(
        [part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]
    )


@pytest.mark.parametrize("layout", ["left-padded", "packed"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradients_equal_those_of_one_row_at_a_time(name, layout):
    model, sequences = random_model(name), branching_sequences()
    expected_loss = 0
    for ids in map(torch.tensor, sequences):
        expected_loss -= model(ids[None]).logits[0, 2:-1].log_softmax(-1).gather(1, ids[3:, None]).sum()
    expected = gradient(model, expected_loss)

    add_fused_lm_head(model)
    engine = accelerate(model, reporter := Recorder())
    assert (engine is not None) == ARCHITECTURES[name][1]
    assert reporter.said("Using the plain forward pass") == (engine is None)
    serve_shared(engine, Head()) if engine else serve_plain(model, ExitStack())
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
    assert (gradient(model, loss) - expected).norm() / expected.norm() <= 1e-5
    if engine:
        assert engine.distinct_tokens == len({tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))})


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_greedy_answers_equal_those_of_generate(name):
    model, prompts, stops = random_model(name), branching_sequences(), [2, 7, 11, 30]
    expected = [
        model.generate(torch.tensor([ids]), max_new_tokens=10, do_sample=False, eos_token_id=stops)[
            0, len(ids) :
        ].tolist()
        for ids in prompts
    ]
    # Room for three answers at a time, so that finished ones must make way.
    sampler = BuiltinSampler(model, accelerate(model, Recorder()), stops, cached_tokens=150)
    assert sampler([Request(ids, [0]) for ids in prompts], Generation(max_new_tokens=10, temperature=0)) == expected


def test_sampled_tokens_follow_the_models_distribution_whatever_the_batch():
    model, prompt = random_model("llama"), branching_sequences()[3]
    expected = (model(torch.tensor([prompt])).logits[0, -1] / 0.5).softmax(-1)
    sampler = BuiltinSampler(model, accelerate(model, Recorder()), [2], cached_tokens=10_000)
    requests, generation = (
        [Request(prompt, [seed]) for seed in range(4000)],
        Generation(max_new_tokens=1, temperature=0.5),
    )
    answers = sampler(requests, generation)
    assert (torch.tensor(answers).flatten().bincount(minlength=64) / 4000 - expected).abs().max() < 0.025
    assert sampler(requests[100:105], generation) == answers[100:105]


def test_closing_the_engine_gives_the_model_back():
    model = random_model("llama")
    accelerate(model, Recorder()).close()
    assert model.config._attn_implementation == "eager"
    assert model.generate(torch.tensor([[5, 6]]), max_new_tokens=2, min_new_tokens=2).shape == (1, 4)
