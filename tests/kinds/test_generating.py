import pytest
from stage_runs import SHORT, painting_rows, reward_file, run, store, turn

from burnish.data.store import count_rows, read_split
from burnish.errors import UserError
from burnish.scoring.builtin import json_fields

SAMPLE = {"rewards": ["json_fields"], "generation": SHORT, "limit": 30}


def score(turns, solution):
    return json_fields([turns[-1:]], [solution])[0]


def test_pairs_set_the_best_answer_against_the_worst(tmp_path, tuned, requests_data):
    ran = run("sample", SAMPLE, tmp_path, base=tuned, data=requests_data)
    pairs = list(read_split(ran.out / "data", "train"))
    assert len(ran.answers) == 120
    assert 0 < len(pairs) == 30 - ran.metrics["prompts_dropped"] < 30
    for pair in pairs:
        rewards = [answer["reward"] for answer in ran.answers if answer["prompt"] == pair["prompt"]]
        assert score(pair["chosen"], pair["solution"]) == max(rewards)
        assert score(pair["rejected"], pair["solution"]) == min(rewards) < max(rewards)
    assert count_rows(ran.out / "data", "test") == 0


def test_best_of_n_gives_demonstrations(tmp_path, tuned, requests_data):
    ran = run("sample", SAMPLE | {"keep": "best", "n": 8}, tmp_path, base=tuned, data=requests_data)
    rows = list(read_split(ran.out / "data", "train"))
    assert sum(score(row["messages"], row["solution"]) for row in rows) / len(rows) > ran.metrics["reward"] + 0.1


def test_no_pairs_at_all_is_an_error(tmp_path, tuned, requests_data):
    reward_file(tmp_path, "def flat(completions):\n    return [1] * len(completions)\n")
    with pytest.raises(UserError, match=r"None of the 30 prompts gave pairs: .*the completions tied"):
        run("sample", SAMPLE | {"rewards": ["rewards.py:flat"]}, tmp_path, base=tuned, data=requests_data)


def test_a_cut_off_answer_is_never_taught(tmp_path, tuned, requests_data):
    with pytest.raises(UserError, match="no completion was both finished and scored"):
        run(
            "sample",
            SAMPLE | {"keep": "best", "generation": {"max_new_tokens": 2, "top_k": 2}},
            tmp_path,
            base=tuned,
            data=requests_data,
        )


def test_a_reward_model_reads_answers_in_its_own_template(tmp_path, tuned, requests_data, pairs_data):
    from stage_runs import CHAT
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    chatml = CHAT.model_copy(update={"chat_template": "chatml"})
    judge = run("reward", {}, tmp_path / "judge", chat=chatml, base=tuned, data=pairs_data).out / "model"
    settings = SAMPLE | {"limit": 4, "rewards": ["json_fields", {"model": "judge", "weight": 0.5}]}
    ran = run("sample", settings, tmp_path, base=tuned, data=requests_data, judge=judge)
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(judge),
        AutoTokenizer.from_pretrained(judge),
    )
    for answer in ran.answers:
        tokens = tokenizer.apply_chat_template(
            [*answer["prompt"], turn("assistant", answer["answer"])], return_tensors="pt"
        )
        assert answer["scores"]["judge"] == pytest.approx(model(**tokens).logits.item(), abs=1e-4)
        assert answer["reward"] == pytest.approx(answer["scores"]["json_fields"] + 0.5 * answer["scores"]["judge"])


def test_a_language_model_is_no_reward_model(tmp_path, tuned, requests_data):
    with pytest.raises(UserError, match="is not a reward model"):
        run("sample", SAMPLE | {"rewards": [{"model": "base"}]}, tmp_path, base=tuned, data=requests_data)


def test_an_evaluation_keeps_every_answer_and_its_figures_follow_from_them(tmp_path, tuned, requests_data):
    ran = run(
        "evaluate",
        {"rewards": ["json_match", "json_fields"], "generation": SHORT},
        tmp_path,
        base=tuned,
        data=requests_data,
    )
    for split in ("validation", "test"):
        scores = [answer["scores"]["json_fields"] for answer in ran.answers if answer["split"] == split]
        figure = ran.metrics[split]["base"]["json_fields"]
        assert (figure["n"], figure["mean"]) == (20, pytest.approx(sum(scores) / 20))
        assert figure["low"] < figure["mean"] < figure["high"]


def test_an_evaluation_fails_on_prompts_that_the_model_was_trained_on(tmp_path, tuned, requests_data):
    question, answer = painting_rows()[-1]["messages"]
    shouted = turn("user", f"  {question['content'].upper()}")
    other = store(
        tmp_path / "other",
        train=[{"messages": [turn("system", "Hi."), shouted, answer, turn("user", "And?"), answer]}],
    )
    with pytest.raises(UserError, match="1 of the test prompts of data are in the train split of other"):
        run(
            "evaluate",
            {"rewards": ["json_match"]},
            tmp_path,
            base=tuned,
            data=requests_data,
            training_data={"other": other},
        )
