"""PPO's arithmetic against values worked out by hand, and its shared trunk against a whole copy."""

import copy
import shutil
from math import log

import pytest
import torch
import transformers
from own_model import MeanConfig
from stage_runs import SHORT, edit_json, reward_file, run
from torch.nn.functional import log_softmax

from burnish.engine.positions import completion_positions, predictions
from burnish.system.storage import read_json
from burnish.training.methods import ppo
from burnish.training.methods.ppo_reference import SharedTrunkReference, find_blocks

IS_ANSWER = torch.tensor([[False, True, True, True], [False, False, True, False]])


def test_rewards_and_advantages():
    kl = torch.tensor([[9.0, 1, 2, 3], [9, 9, 4, 9]])
    rewards = ppo.token_rewards(torch.tensor([1.0, 2]), kl, IS_ANSWER, kl_coef=0.1)
    assert rewards.flatten().tolist() == pytest.approx([0, -0.1, -0.2, 0.7, 0, 0, 1.6, 0])
    values = torch.tensor([[9.0, 0.5, 0.4, 0.2], [9, 9, 1, 9]])
    # The surprises are -0.1 + 0.36 - 0.5, -0.2 + 0.18 - 0.4 and 0.7 - 0.2. Each later one counts 0.45 times.
    advantages = ppo.advantages_of(rewards, values, IS_ANSWER, gamma=0.9, lam=0.5)
    assert advantages.flatten().tolist() == pytest.approx([0, -0.32775, -0.195, 0.5, 0, 0, 0.6, 0])


def test_whitening_reads_only_the_answers():
    values = torch.tensor([[9.0, 1, 1, 5], [9, 9, 5, 9]])
    assert ppo.whitened(values, IS_ANSWER).flatten().tolist() == pytest.approx([0, -1, -1, 1, 0, 0, 1, 0])
    assert ppo.whitened(values, IS_ANSWER, keep_mean=True)[IS_ANSWER].tolist() == pytest.approx([2, 2, 4, 4])


def test_clipping_only_ever_makes_a_loss_worse():
    ratios, advantages = torch.tensor([log(2), log(2), log(0.5), log(0.5)]), torch.tensor([1.0, -1, 1, -1])
    assert ppo.policy_losses(ratios, torch.zeros(4), advantages, 0.2).tolist() == pytest.approx([-1.2, 2, -0.5, 0.8])
    values = ppo.value_losses(torch.tensor([1.0, -1, 0.1]), torch.zeros(3), torch.ones(3), 0.2)
    assert values.tolist() == pytest.approx([0.32, 2, 0.405])


def test_adding_a_constant_to_the_reward_changes_nothing(tmp_path, tuned, requests_data):
    def trained(shift):
        folder = tmp_path / str(shift)
        reward_file(folder, f"def constant(completions):\n    return [{shift}] * len(completions)\n")
        settings = {"rewards": ["json_fields", "rewards.py:constant"], "generation": SHORT, "limit": 32}
        return run("ppo", settings | {"trainer": {"learning_rate": 1e-3}}, folder, base=tuned, data=requests_data)

    plain, shifted = trained(0), trained(-1)
    for name in ("grad_norm", "value_loss"):
        assert shifted.curve(name) == pytest.approx(plain.curve(name), rel=1e-2)
    assert [line["answer"] for line in shifted.answers] == [line["answer"] for line in plain.answers]


def test_the_first_loss_is_that_of_the_scores_alone(tmp_path, tuned, requests_data):
    """With no KL yet and `lam: 1`, each token's advantage is its completion's score less the batch's mean."""
    options = {"max_steps": 1, "learning_rate": 1e-3, "lam": 1, "whiten_advantages": False, "missing_eos_penalty": 2}
    settings = {"generation": {"max_new_tokens": 15}, "batch_size": 16, "trainer": options}
    (tmp_path / "seen.py").write_text(
        "import json\ndef ids(completion_ids):\n    open(__file__ + '.json', 'w').write(json.dumps(completion_ids))\n"
        "    return [len(one) / 10 for one in completion_ids]\n"
    )
    settings["rewards"] = [{"name": "seen.py:ids", "self_test": False}]
    ran = run("ppo", settings, tmp_path, base=tuned, data=requests_data, resources={"micro_batch": 3})
    stop = transformers.AutoTokenizer.from_pretrained(tuned).convert_tokens_to_ids("<|end|>")
    answers = read_json(tmp_path / "seen.py.json")
    scores = torch.tensor([len(ids) / 10 - 2 * (ids[-1] != stop) for ids in answers])
    scores = (scores - scores.mean()).repeat_interleave(torch.tensor([len(ids) for ids in answers]))
    assert len({ids[-1] == stop for ids in answers}) == 2
    assert ran.curve("loss") == pytest.approx([float(-scores.mean() + 0.1 * scores.square().mean() / 2)], rel=1e-5)


SIZES = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "pad_token_id": 0}
WIDE = {"intermediate_size": 32, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
ARCHITECTURES = {
    "llama": WIDE,
    "mistral": WIDE,
    "qwen3": WIDE,
    "qwen3_moe": WIDE | EXPERTS,
    "gemma3_text": WIDE | {"head_dim": 8},
    "phi3": WIDE,
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 32},
    "gptj": {"rotary_dim": 4},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "bloom": {},
    MeanConfig.model_type: {},
    "qwen3_next": WIDE | EXPERTS | LINEAR | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
}


def random_model(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **ARCHITECTURES[name])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_the_branch_is_the_reference_and_runs_the_trunk_once(name):
    policy, ids = random_model(name), torch.randint(1, 512, (2, 9))
    reference, branch, blocks, calls = copy.deepcopy(policy), SharedTrunkReference(policy, 1), find_blocks(policy), []
    assert len(blocks) == 3
    assert branch.why_wrong(lambda model: model(ids, use_cache=False).logits, 1e-6) is None
    for weight in blocks[-1].parameters():
        weight.add_(torch.randn_like(weight) / 10)
    next(blocks[0].children()).register_forward_hook(lambda *_: calls.append(1))
    found = branch.both(lambda model: predictions(model, ids, torch.ones_like(ids), (torch.arange(9) > 4).expand(2, 9)))
    assert len(calls) == 1
    for ours, model in zip(found, (policy, reference), strict=True):
        expected = log_softmax(model(ids, use_cache=False).logits[:, 4:-1], dim=2).gather(2, ids[:, 5:, None])
        assert torch.allclose(ours.log_probs, expected.flatten(), atol=1e-5)
    assert not torch.allclose(found[0].log_probs, found[1].log_probs, atol=1e-4)


def test_a_trunk_that_shares_the_top_blocks_weights_is_found_out():
    policy, ids = random_model("llama"), torch.randint(1, 512, (2, 9))
    policy.model.layers[0].mlp = policy.model.layers[-1].mlp
    assert "off by" in SharedTrunkReference(policy, 1).why_wrong(lambda model: model(ids).logits, 5e-5)


def test_only_the_top_blocks_train_and_a_copy_would_give_the_same(tmp_path, tuned, requests_data, monkeypatch):
    settings = {"rewards": ["json_fields"], "generation": SHORT, "limit": 16, "train_layers": 1}
    settings["trainer"] = {"learning_rate": 1e-3, "kl_coef": 0.5}
    shared = run("ppo", settings, tmp_path / "shared", base=tuned, data=requests_data)
    monkeypatch.setattr(SharedTrunkReference, "why_wrong", lambda *_: "the test says so")
    copied = run("ppo", settings, tmp_path / "copied", base=tuned, data=requests_data)
    assert copied.reporter.said("whole copy") and not shared.reporter.said("whole copy")
    assert shared.reporter.points[3]["kl"] == pytest.approx(copied.reporter.points[3]["kl"], abs=1e-5)
    assert abs(shared.reporter.points[3]["kl"]) > 1e-3
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(x).state_dict() for x in (tuned, shared.out / "model")
    )
    assert {name.split(".")[2] for name in before if not before[name].equal(after[name])} == {"1"}


def test_dropout_and_checkpointing_change_nothing(tmp_path, tuned, requests_data, pairs_data):
    value = run("reward", {"limit": 8}, tmp_path / "value", base=tuned, data=pairs_data).out / "model"
    dropping = shutil.copytree(tuned, tmp_path / "dropping")
    edit_json(dropping / "config.json", attention_dropout=0.3)
    settings = {"rewards": ["json_fields"], "generation": SHORT, "limit": 8, "train_layers": 1, "value_model": "value"}
    given = {"data": requests_data, "value": value}
    plain = run("ppo", settings, tmp_path / "a", base=tuned, **given)
    other = run("ppo", settings, tmp_path / "b", base=dropping, resources={"gradient_checkpointing": True}, **given)
    for name in ("grad_norm", "value_loss"):
        assert other.curve(name) == pytest.approx(plain.curve(name), rel=1e-4)


def test_a_batch_without_a_score_teaches_nothing_and_stops_nothing(tmp_path, tuned, requests_data):
    body = "def late(completion_ids, trainer_state):\n"
    reward_file(
        tmp_path, body + "    return [sum(ids) % 7 if trainer_state.global_step else None for ids in completion_ids]\n"
    )
    settings = {"rewards": ["rewards.py:late"], "generation": SHORT, "limit": 16, "trainer": {"learning_rate": 1e-3}}
    ran = run("ppo", settings, tmp_path, base=tuned, data=requests_data)
    assert [norm > 0 for norm in ran.curve("grad_norm")] == [False, False, True, True]
    assert ran.metrics["unscored"] == 8


def test_rows_padded_on_the_left_are_moved_to_the_start():
    ids = torch.tensor([[0, 0, 5, 6, 7, 0], [1, 2, 3, 4, 8, 9]])
    moved, mask, cells = completion_positions(ids, (ids > 0).long(), 2)
    assert moved.tolist() == [[5, 6, 7, 0, 0, 0], [1, 2, 3, 4, 8, 9]]
    assert mask.equal((moved > 0).long())
    assert cells.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("gpt2", "running_mean") else pytest.param(name, marks=pytest.mark.wide)
        for name in ARCHITECTURES
    ],
)
def test_five_methods_train_it_whatever_its_config_calls_it(tmp_path, tiny, pairs_data, name):
    base = shutil.copytree(tiny, tmp_path / "base")
    random_model(name).save_pretrained(base)
    edit_json(base / "config.json", architectures=None if len(name) % 2 else ["LLaMAForCausalLM"])
    for kind in ("sft", "reward", "dpo", "grpo", "ppo"):
        settings = {"limit": 8, "batch_size": 4, "trainer": {"learning_rate": 1e-3}}
        if kind in ("grpo", "ppo"):
            reward_file(
                tmp_path / kind, "def first(completion_ids):\n    return [ids[0] % 7 for ids in completion_ids]\n"
            )
            settings |= {
                "rewards": [{"name": "rewards.py:first", "self_test": False}],
                "generation": {"max_new_tokens": 4},
            }
        settings |= {"train_layers": 1} if kind == "ppo" else {}
        ran = run(kind, settings, tmp_path / kind, base=base, data=pairs_data)
        assert ran.metrics["final/grad_norm"] > 0
        assert not ran.reporter.said("whole copy")
