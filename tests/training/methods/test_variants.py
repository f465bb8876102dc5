"""XPO, Nash-MD, ILQL and the variants of GRPO and distillation, against values that are computed here."""

from contextlib import nullcontext
from math import exp, log
from statistics import fmean
from types import SimpleNamespace

import fake_vllm
import pytest
import torch
from method_cases import LIKES_RED, LORA, stopped_after
from peft import PeftModel
from safetensors.torch import load_file
from stage_runs import SHORT, Recorder, painting_rows, reward_file, run, stage, store, turn
from transformers import AutoModelForCausalLM, AutoTokenizer

from burnish.engine.probe import try_attach_engine
from burnish.sampling.generation import Generation, SampleRequest
from burnish.sampling.mixture import MixedEngine
from burnish.sampling.sampler import BuiltinSampler
from burnish.scoring.functions import Rollout
from burnish.scoring.scorer import Scorer
from burnish.training.methods.ilql import ilql_losses

REWARDS = (
    LIKES_RED
    + """
def total(completion_ids):
    return [sum(ids) / 1000 for ids in completion_ids]

def only_doors(prompts, completion_ids):
    return [sum(ids) / 1000 * ("door" in prompt[-1]["content"]) for prompt, ids in zip(prompts, completion_ids)]
"""
)
ONLINE = {"rewards": ["rewards.py:total"], "generation": SHORT, "batch_size": 4}
SGD = {"optim": "sgd", "learning_rate": 0.02, "lr_scheduler_type": "constant", "max_grad_norm": 0, "warmup_steps": 0}


@pytest.fixture
def train(tmp_path, tuned, requests_data, monkeypatch):
    """Run a stage, and give it the `batches` that it trained on."""

    def call(kind, settings, name="run", **options):
        trainer, batches = stage(kind, settings).method(), []
        prepare = trainer.prepare_full_batch
        reward_file(tmp_path / name, REWARDS)
        with monkeypatch.context() as patch:
            patch.setattr(trainer, "prepare_full_batch", lambda self, x: batches.append(x) or prepare(self, x))
            ran = run(kind, settings, tmp_path / name, **{"base": tuned, "data": requests_data} | options)
        ran.batches = batches
        return ran

    return call


def token_log_probs(model, ids, is_target):
    return model(ids).logits[:, :-1].log_softmax(dim=2).gather(2, ids[:, 1:, None])[..., 0] * is_target[:, 1:]


def gradient_norm(loss, model):
    loss.backward()
    return float(torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]).norm())


def second_step(train, tuned, kind, lora, options):
    """Return a run of two steps, the model after its first, and that model's and the reference's log-probabilities."""
    settings = ONLINE | {"lora": lora}
    first, ran = (train(kind, settings | {"trainer": SGD | options | {"max_steps": n}}, str(n)) for n in (1, 2))
    model, reference = map(AutoModelForCausalLM.from_pretrained, (tuned if lora else first.out / "model", tuned))
    if lora:
        model = PeftModel.from_pretrained(model, first.out / "adapter", is_trainable=True)
    rows = ran.batches[1]["input_ids"], ran.batches[1]["is_target"]
    return ran, model, token_log_probs(model, *rows), token_log_probs(reference, *rows).detach()


@pytest.mark.parametrize("lora", [None, LORA], ids=str)
def test_xpos_loss_is_dpos_with_a_term_that_explores(train, tuned, lora):
    ran, model, own, reference = second_step(train, tuned, "xpo", lora, {"beta": 0.5, "alpha": 0.02})
    batch, losses = ran.batches[1], []
    rewards = (batch["input_ids"] * batch["is_target"]).sum(dim=1)
    ratios = (own - reference).sum(dim=1)
    for ours in range(4):
        winner, loser = (ours, ours + 4) if rewards[ours] > rewards[ours + 4] else (ours + 4, ours)
        margin = (ratios[winner] - ratios[loser]) * (rewards[winner] != rewards[loser])
        losses.append(-torch.log(torch.sigmoid(0.5 * margin)) + 0.02 * own[ours + 4].sum())
    loss = sum(losses) / 4
    assert ran.curve("loss")[1] == pytest.approx(loss.item(), abs=2e-4)
    assert ran.curve("grad_norm")[1] == pytest.approx(gradient_norm(loss, model), rel=1e-3)


@pytest.mark.parametrize("lora", [None, LORA], ids=str)
def test_nash_mds_gradient_follows_the_preference_less_the_kl(train, tuned, lora):
    ran, model, own, reference = second_step(train, tuned, "nash_md", lora, {"beta": 0.3})
    preference = ran.batches[1]["preference"]
    assert (preference != 0.5).any()
    loss = (0.3 * ((own - reference).detach() * own).sum(dim=1) - (preference - 0.5) * own.sum(dim=1)).mean()
    assert ran.curve("grad_norm")[1] == pytest.approx(gradient_norm(loss, model), rel=1e-3)


def test_the_mixture_decodes_from_the_weighted_mean_of_two_models_logits(tuned, labeller):
    models, plain = ([AutoModelForCausalLM.from_pretrained(one) for one in (tuned, labeller)] for _ in range(2))
    engine = MixedEngine(*(try_attach_engine(model, Recorder()) for model in models), nullcontext, 0.3)
    prompts = [[5, 6, 7, 8], [5, 6, 9]]
    sampler = BuiltinSampler(models[0], engine, [], 1000)
    completions = sampler([SampleRequest(ids, (0,)) for ids in prompts], Generation(max_new_tokens=8, temperature=0))
    for prompt, completion in zip(prompts, completions, strict=True):
        first, second = (model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1] for model in plain)
        assert (0.7 * first + 0.3 * second).argmax(dim=1).tolist() == completion


def test_under_lora_the_rivals_reference_is_the_model_without_its_adapter(train):
    def second_batch(kind, lora, **options):
        settings = {"lora": lora, "trainer": SGD | {"learning_rate": 1, "max_steps": 2} | options}
        batch = train(kind, ONLINE | settings, f"{kind}-{bool(lora)}-{options}").batches[1]
        return batch, ((batch["input_ids"] * batch["is_target"]).sum(dim=1) / 1000).tolist()

    def rivals_rewards(mixture_coef):
        batch, own = second_batch("nash_md", LORA, mixture_coef=mixture_coef)
        return (torch.tensor(own) - batch["preference"].logit()).tolist()

    of_reference = pytest.approx(second_batch("xpo", None)[1][4:], abs=1e-4)
    assert second_batch("xpo", LORA)[1][4:] == of_reference
    assert rivals_rewards(mixture_coef=1) == of_reference
    assert rivals_rewards(mixture_coef=0) != of_reference


@pytest.mark.parametrize("kind", ["xpo", "nash_md"])
def test_the_reward_rises(train, kind):
    options = {"learning_rate": 3e-3, "max_steps": 18, **({"beta": 0} if kind == "nash_md" else {})}
    settings = ONLINE | {"rewards": ["rewards.py:red"], "batch_size": 24, "trainer": options}
    rewards = train(kind, settings).curve("reward")
    assert fmean(rewards[-4:]) > fmean(rewards[:4]) + 0.15


@pytest.mark.parametrize(("lam", "first_target"), [(0, 0.5 * 1), (0.25, 0.5 * (0.75 * 1 + 0.25 * 3))])
def test_ilqls_losses(lam, first_target):
    """Two sequences, of two tokens and of one, with a vocabulary of two."""
    config, tensor = SimpleNamespace(gamma=0.5, lam=lam, beta=2, tau=0.75), torch.tensor
    q = tensor([[1.0, 0.0], [0.0, 2.0], [-1.0, 0.0]])
    target_q, values, log_probs = tensor([1.0, 0.0, 0.5]), tensor([0.5, 1.0, 0.5]), tensor([-1.0, -2.0, -3.0])
    actions, rewards, is_last = tensor([0, 1, 0]), tensor([3.0, 3.0, -2.0]), tensor([False, True, True])
    losses = ilql_losses(config, log_probs, [q, q], target_q, values, actions, rewards, is_last)
    assert {name: float(loss) for name, loss in losses.items()} == pytest.approx(
        {
            "q_loss": 2 * fmean([(1 - first_target) ** 2, (2 - 3) ** 2, (-1 + 2) ** 2]),
            "value_loss": fmean([0.75 * 0.5**2, 0.25 * 1**2, 0]),
            "cql_loss": 2 * fmean([log(1 + exp(-1)), log(1 + exp(-2)), log(1 + exp(1))]),
            "lm_loss": fmean([exp(1) * 1, exp(-2) * 2, 3]),
        }
    )


def test_ilql_prefers_the_rewarded_completion_where_sft_does_not(tmp_path, train):
    rows = [
        {"messages": [row["messages"][0], turn("assistant", f"the {colour} one")], "reward": reward}
        for row in painting_rows()[:32]
        for colour, reward in (("red", 5), ("blue", 3))
    ]
    data, odds = store(tmp_path / "data", train=rows), {}
    for beta in (0, 3):
        options = {"learning_rate": 3e-3, "max_steps": 80, "beta": beta, "head_learning_rate": 0.03}
        folder = train("ilql", {"batch_size": 16, "trainer": options}, str(beta), data=data).out / "model"
        model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        red, blue = (
            tokenizer.apply_chat_template(row["messages"], return_tensors="pt")["input_ids"] for row in rows[:2]
        )
        red, blue = (token_log_probs(model, ids, torch.ones_like(ids)).sum().item() for ids in (red, blue))
        odds[beta] = red - blue
    assert odds[3] > abs(odds[0]) + 1


def test_dynamic_sampling_fills_a_batch_with_groups_that_teach(train):
    settings = ONLINE | {
        "rewards": ["rewards.py:only_doors"],
        "trainer": {"max_steps": 3, "num_generations": 4, "learning_rate": 1e-3},
    }
    plain, refilled = (
        train("grpo", settings),
        train("grpo", settings | {"dynamic_sampling": {"refills": 20}}, "refilled"),
    )
    assert fmean(plain.curve("frac_reward_zero_std")) > 0.5 and fmean(refilled.curve("frac_reward_zero_std")) < 0.2
    assert min(refilled.curve("sampled/completions")) > 16
    assert refilled.curve("reward")[0] == pytest.approx(plain.curve("reward")[0])


def test_a_prompt_whose_groups_tie_is_skipped(train):
    options = {"num_train_epochs": 3, "num_generations": 6, "learning_rate": 1e-4}
    settings = ONLINE | {"rewards": ["rewards.py:only_doors"], "limit": 24, "batch_size": 1, "trainer": options}
    tied = train("grpo", settings | {"dynamic_sampling": {"refills": 0, "skip_after": 1}}).curve("sampled/tied")
    assert fmean(tied[:24]) > 0.5 > fmean(tied[24:])


def test_the_replay_buffer_stands_in_for_tied_groups(train):
    options = {"max_steps": 8, "num_generations": 4, "learning_rate": 1e-3}
    ran = train("grpo", ONLINE | {"rewards": ["rewards.py:only_doors"], "replay_buffer": 8, "trainer": options})
    replayed, tied = ran.curve("sampled/replayed"), ran.curve("sampled/tied")
    assert replayed[0] == 0 < sum(replayed)
    assert ran.curve("frac_reward_zero_std") == pytest.approx([a - b / 4 for a, b in zip(tied, replayed, strict=True)])


def test_gfpo_trains_on_the_shortest_of_a_larger_group(train):
    settings = ONLINE | {"batch_size": 1, "generation": SHORT | {"temperature": 2}}
    (whole,) = train("grpo", settings | {"trainer": SGD | {"max_steps": 1, "num_generations": 12}}).batches
    options = {"filter": {"sample": 12}, "trainer": SGD | {"max_steps": 1, "num_generations": 3}}
    (kept,) = train("grpo", settings | options, "gfpo").batches
    lengths = [sorted(batch["completion_mask"].sum(dim=1).tolist()) for batch in (whole, kept)]
    assert lengths[1] == lengths[0][:3] != lengths[0][-3:]


def test_gspo_token_has_each_sequences_ratio_and_so_gspos_gradient(train):
    options = SGD | {"max_steps": 2, "num_iterations": 2, "loss_type": "grpo", "num_generations": 4, "epsilon": 0.5}
    norms = {
        level: train("grpo", ONLINE | {"trainer": options | {"importance_sampling_level": level}}, level).curve(
            "grad_norm"
        )[1]
        for level in ("token", "sequence", "sequence_token")
    }
    assert (
        norms["sequence_token"] == pytest.approx(norms["sequence"], rel=1e-4) != pytest.approx(norms["token"], rel=1e-3)
    )


def test_bema_saves_the_corrected_average(train, tuned):
    def weights(folder):
        return load_file(folder / "model.safetensors")["model.norm.weight"]

    settings = {"limit": 8, "batch_size": 8}
    steps = [
        weights(train("sft", settings | {"trainer": SGD | {"max_steps": n}}, str(n)).out / "model") for n in (1, 2)
    ]
    average = start_weights = weights(tuned)
    for step, weight in enumerate(steps, 1):
        average = (1 - (10 + step) ** -0.5) * average + (10 + step) ** -0.5 * weight
    saved = weights(train("sft", settings | {"bema": True, "trainer": SGD | {"max_steps": 2}}).out / "model")
    torch.testing.assert_close(
        saved - start_weights, average - start_weights + 12**-0.2 * (steps[1] - start_weights), atol=1e-6, rtol=1e-2
    )


def test_bemas_validation_score_is_that_of_the_saved_average(train):
    settings = {"limit": 8, "validation": {"keep": "last"}, "trainer": SGD | {"max_steps": 2}}
    averaged = train("sft", settings | {"bema": True})
    following = train("sft", settings, "following", base=averaged.out / "model")
    assert averaged.metrics["validation/loss"] == pytest.approx(following.metrics["validation/initial_loss"], rel=1e-5)


def test_ilql_keeps_no_step_by_its_loss():
    with pytest.raises(ValueError, match="keep: last"):
        stage("ilql", {"validation": True})


def test_bema_can_be_the_reference(train, pairs_data):
    """With both powers at their extremes, the average is the model itself, whose DPO loss is log 2."""
    options = SGD | {"max_steps": 3, "sync_ref_model": True, "ref_model_sync_steps": 1}
    bema = {"target": "reference", "ema_power": 0, "bias_power": 50}
    assert train("dpo", {"bema": bema, "trainer": options}, data=pairs_data).curve("loss") == pytest.approx(
        [log(2)] * 3, abs=1e-4
    )
    lagging = train("dpo", {"bema": bema | {"ema_power": 2}, "trainer": options}, "lagging", data=pairs_data)
    assert abs(lagging.curve("loss")[2] - log(2)) > 1e-3


def test_distill_can_take_the_datasets_completions(tmp_path, train, tiny, tuned):
    data = store(tmp_path / "solved", train=[row | {"solution": "42"} for row in painting_rows()])
    settings = {
        "teacher": "teacher",
        "generation": {"max_new_tokens": 30},
        "batch_size": 8,
        "trainer": SGD | {"max_steps": 1},
    }
    ran = train("distill", settings | {"dataset_share": 0.5}, base=tiny, teacher=tuned, data=data)
    texts = AutoTokenizer.from_pretrained(tiny).batch_decode(ran.batches[0]["completion_ids"], skip_special_tokens=True)
    stored = {row["messages"][1]["content"] for row in painting_rows()}
    assert 0 < fmean(text in stored for text in texts) == ran.curve("dataset_share")[0] < 1


def test_all_of_needs_every_constraint(tmp_path):
    rewards = stage(
        "grpo", {"rewards": ["json_valid", "json_fields", {"all_of": {"json_valid": 1, "json_fields": 0.5}}]}
    ).rewards
    row = {"prompt": [turn("user", "?")], "solution": '{"a": 1, "b": 2}'}
    rollouts = [Rollout(row, text, [0]) for text in ('{"a": 1, "b": 3}', '{"a": 2}', "no")]
    assert [score.parts["all_of"] for score in Scorer(rewards, [row], tmp_path, 5, None)(rollouts)] == [1, 0, 0]
    with pytest.raises(ValueError, match="`all_of` names json_fields, which is not an earlier reward"):
        stage("grpo", {"rewards": ["json_valid", {"all_of": ["json_fields"]}]})


def test_rollouts_made_ahead_are_one_step_old_and_resume(train, tmp_path, tuned, requests_data, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    fake_vllm.install(monkeypatch.setitem)
    resources = {"resources": {"sampler": "vllm"}}
    settings = ONLINE | {
        "batch_size": 2,
        "generation": {"max_new_tokens": 14},
        "trainer": SGD | {"max_steps": 4, "num_generations": 2},
    }
    in_step, ahead = (train("grpo", settings | {"max_staleness": n}, str(n), **resources) for n in (0, 1))
    assert ahead.curve("sampled/staleness") == [0, 1, 1, 1]
    gaps = [ran.curve("sampling/sampling_logp_difference/mean") for ran in (in_step, ahead)]
    assert max(gaps[0]) < 1e-5 < min(gaps[1][1:])
    prompts = [[sorted(batch["prompt_ids"].tolist()) for batch in ran.batches] for ran in (in_step, ahead)]
    assert prompts[0] == prompts[1]

    reward_file(tmp_path / "broken", REWARDS)
    stopped_after(
        2, "grpo", settings | {"max_staleness": 1}, tmp_path / "broken", base=tuned, data=requests_data, **resources
    )
    assert train("grpo", settings | {"max_staleness": 1}, "broken", **resources).weights == ahead.weights
