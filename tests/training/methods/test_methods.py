"""The kinds beyond SFT, reward, DPO and GRPO learn what they are for."""

import re
from math import log
from statistics import fmean

import pytest
import torch
from loopback import listening
from method_cases import LIKES_RED, LORA, ONE_LAYER, log_probs, margin
from stage_runs import SHORT, Recorder, context, painting_pairs, painting_rows, reward_file, run, stage, store, turn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from burnish.errors import BurnishError, SettingError
from burnish.scoring.functions import Rollout


@pytest.mark.parametrize(
    ("kind", "options", "lora"),
    [
        ("cpo", {}, None),
        ("cpo", {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2}, LORA),
        ("bco", {}, None),
        ("bco", {}, LORA),
    ],
    ids=str,
)
def test_the_margin_widens_on_unseen_pairs(tmp_path, tuned, pairs_data, kind, options, lora):
    settings = {"lora": lora, "trainer": {"learning_rate": 2e-3, "num_train_epochs": 2, **options}}
    assert margin(run(kind, settings, tmp_path, base=tuned, data=pairs_data).out / "model") > margin(tuned) + 1


def test_orpo_learns_the_chosen_answers_and_prefers_them(tmp_path, tiny, pairs_data):
    settings = {"trainer": {"learning_rate": 1e-2, "num_train_epochs": 3, "beta": 1}}
    ran = run("orpo", settings, tmp_path, base=tiny, data=pairs_data)
    assert ran.curve("nll_loss")[-1] < ran.curve("nll_loss")[0] - 1
    assert margin(ran.out / "model") > margin(tiny) + 1


def test_bcos_loss_is_cross_entropy_about_the_midpoint_of_earlier_rewards(tmp_path, tuned):
    pairs = painting_pairs()[:4]
    given = {"base": tuned, "data": store(tmp_path / "data", train=pairs), "resources": {"micro_batch": 3}}
    options = {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "beta": 0.5, "baseline_decay": 0.75}
    ran = [run("bco", {"trainer": options | {"max_steps": n}}, tmp_path / str(n), **given) for n in (1, 2, 3)]

    def rewards(folder):
        """Of the answers' tokens, up to the stop token."""
        tokenizer, sums = AutoTokenizer.from_pretrained(tuned), []
        for model in map(AutoModelForCausalLM.from_pretrained, (folder, tuned)):
            for pair, side in ((pair, side) for side in ("chosen", "rejected") for pair in pairs):
                prompt = tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True)["input_ids"]
                answer = tokenizer.encode(pair[side][0]["content"] + "<|end|>")
                loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
                sums.append(-loss.item() * len(answer))
        ours, theirs = torch.tensor(sums).view(2, 2, -1)
        return 0.5 * (ours - theirs)

    baseline, (good, bad) = 0.25 * rewards(ran[0].out / "model").mean(), rewards(ran[1].out / "model")
    expected = -torch.cat([good - baseline, baseline - bad]).sigmoid().log().mean().item()
    assert abs(baseline) > 0.01
    assert ran[2].curve("loss")[::2] == pytest.approx([0.6931, expected], abs=2e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("rloo", {"trainer": {"num_generations": 4, "num_train_epochs": 3, "beta": 0.01}}),
        ("online_dpo", {"batch_size": 16, "trainer": {"num_train_epochs": 5}, "validation": {"keep": "last"}}),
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


@pytest.fixture(scope="module")
def reward_model(tmp_path_factory, tuned, pairs_data):
    settings = {"trainer": {"learning_rate": 3e-3}}
    return run("reward", settings, tmp_path_factory.mktemp("reward"), base=tuned, data=pairs_data).out / "model"


def test_a_judge_chooses_online_dpos_pairs_as_it_would_as_a_reward(tmp_path, tuned, requests_data, reward_model):
    settings = {"limit": 16, "generation": SHORT, "trainer": {"learning_rate": 1e-3}}
    given = {"base": tuned, "data": requests_data, "rm": reward_model}
    judged = run("online_dpo", settings | {"judge": "rm"}, tmp_path / "judged", **given)
    assert judged.weights == run("online_dpo", settings | {"rewards": [{"model": "rm"}]}, tmp_path, **given).weights


@pytest.mark.slow
def test_online_dpo_learns_what_a_judge_behind_an_endpoint_likes(tmp_path, tuned, requests_data):
    def verdict(request):
        a, b = re.findall(r"<answer_.>(.*?)</answer_", request.json["messages"][0]["content"], re.DOTALL)
        letter = "C" if ("red" in a) == ("red" in b) else "A" if "red" in a else "B"
        return 200, {"choices": [{"message": {"content": f"[[{letter}]]"}}]}

    settings = {"batch_size": 16, "generation": SHORT, "trainer": {"learning_rate": 3e-3, "num_train_epochs": 2}}
    with listening(verdict) as server:
        settings["judge"] = {"endpoint": server.url, "name": "umpire"}
        folder = run("online_dpo", settings, tmp_path, base=tuned, data=requests_data).out / "model"
    answers = [
        [turn("user", "Paint the door blue."), turn("assistant", f'{{"thing": "door", "colour": "{x}"}}')]
        for x in ("red", "blue")
    ]
    before, after = (-log_probs(one, answers).diff() for one in (tuned, folder))
    assert after > before + 0.5


def test_a_local_judge_without_verdicts_teaches_nothing_and_says_so(tmp_path, tuned, requests_data):
    judge = {"model": "base", "retries": 1, "generation": {"max_new_tokens": 2}}
    settings, reporter = {"limit": 16, "generation": SHORT, "judge": judge}, Recorder()
    with pytest.raises(BurnishError, match="did not change the model"):
        run("online_dpo", settings, tmp_path, reporter=reporter, base=tuned, data=requests_data)
    assert reporter.said("16 verdicts were unreadable")


def test_ppos_value_model_starts_from_a_reward_model_and_learns(tmp_path, tuned, requests_data, reward_model):
    options = {"learning_rate": 1e-5, "value_learning_rate": 1e-4, "num_iterations": 6}
    settings = {"limit": 8, "generation": SHORT, "rewards": ["json_fields"], "trainer": options}
    given = {"base": tuned, "data": requests_data, "rm": reward_model}
    fresh = run("ppo", settings, tmp_path / "fresh", **given).curve("value_loss")
    started = run("ppo", settings | {"value_model": "rm"}, tmp_path, **given).curve("value_loss")
    assert started[0] != pytest.approx(fresh[0], rel=0.1)
    assert started[-1] < started[0] and fresh[-1] < fresh[0]


def test_a_student_comes_to_write_like_its_teacher(tmp_path, tiny, tuned, requests_data):
    settings = {"teacher": "teacher", "generation": SHORT, "validation": {"every": 13}}
    settings["trainer"] = {"learning_rate": 1e-2, "num_train_epochs": 2, "beta": 0}
    ran = run("distill", settings, tmp_path, base=tiny, teacher=tuned, data=requests_data)
    assert ran.metrics["validation/loss"] < 0.7 * ran.curve("loss")[0]


def test_a_teacher_with_other_tokens_is_refused(tmp_path, tiny, requests_data):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.add_tokens(["another"])
    tokenizer.save_pretrained(tmp_path / "teacher")
    given = context(tmp_path, base=tiny, teacher=tmp_path / "teacher", data=requests_data)
    with pytest.raises(SettingError, match="whose tokens are not those of base"):
        stage("distill", {"teacher": "teacher"}).estimate_on_data(given)


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_a_process_reward_model_finds_the_wrong_step(tmp_path, tuned, lora):
    rows = []
    for index, row in enumerate(painting_rows()):
        labels = [step != index % 4 for step in range(3)]
        steps = [row["messages"][1]["content"] if is_right else "I want" for is_right in labels]
        rows.append({"prompt": row["messages"][:1], "completions": steps, "labels": labels})
    data = store(tmp_path / "data", train=rows[:96], validation=rows[96:120])
    settings = {"lora": lora, "validation": True, "trainer": {"learning_rate": 3e-3, "num_train_epochs": 2}}
    ran = run("prm", settings, tmp_path, base=tuned, data=data)
    assert ran.metrics["validation/loss"] < 0.2

    given = context(tmp_path / "scoring", prm=ran.out / "model")
    scorer = stage("sample", {"rewards": [{"model": "prm"}]}).reward_model(given, "prm")
    scores = scorer([Rollout(row, "\n\n".join(row["completions"]), ()) for row in rows[120:]], {})
    assert [score > 0.5 for score in scores] == [all(row["labels"]) for row in rows[120:]]

    # Each step's figure is what plain Transformers gives for the text up to there.
    model, row = AutoModelForSequenceClassification.from_pretrained(ran.out / "model"), rows[120]
    ids, ends = scorer.encoder.steps(row, row["completions"])
    assert scores[0] == pytest.approx(
        min(model(torch.tensor([ids[: end + 1]])).logits.sigmoid().item() for end in ends), abs=1e-5
    )


def test_prms_loss_is_a_mean_over_steps(tmp_path, tuned):
    rows = [
        {
            "prompt": [turn("user", "Paint.")],
            "completions": ["red", "the door", "I want"],
            "labels": [True, True, False],
        },
        {"prompt": [turn("user", "Make it.")], "completions": ["blue"], "labels": [False]},
    ]
    given = {"base": tuned, "data": store(tmp_path / "data", train=rows), "resources": {"micro_batch": 1}}
    options = {"learning_rate": 1e-3, "lr_scheduler_type": "constant"}
    first, second = (run("prm", {"trainer": options | {"max_steps": n}}, tmp_path / str(n), **given) for n in (1, 2))
    model = AutoModelForSequenceClassification.from_pretrained(first.out / "model")
    tokenizer, losses = AutoTokenizer.from_pretrained(first.out / "model"), []
    for row in rows:
        ids = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        for step, is_right in zip(row["completions"], row["labels"], strict=True):
            ids += tokenizer.encode(f"{step}\n")
            right = model(torch.tensor([ids])).logits.sigmoid().item()
            losses.append(-log(right if is_right else 1 - right))
    assert second.curve("loss")[1] == pytest.approx(fmean(losses), rel=1e-4)


def test_raw_text_goes_on_pretraining(tmp_path, tiny):
    texts = [{"text": row["messages"][0]["content"]} for row in painting_rows()]
    settings = {"packing": "wrapped", "max_length": 32, "batch_size": 4, "trainer": {"learning_rate": 1e-2}}
    ran = run("sft", settings, tmp_path, base=tiny, data=store(tmp_path / "data", train=texts))
    assert ran.curve("loss")[-1] < ran.curve("loss")[0] - 1
