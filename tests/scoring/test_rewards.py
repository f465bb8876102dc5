import numpy as np
import pytest
from scipy.stats import binomtest, ttest_1samp
from stage_runs import Recorder, reward_file, turn

from burnish.errors import UserError
from burnish.metrics.intervals import estimate
from burnish.scoring.builtin import BUILTINS
from burnish.scoring.functions import Rollout
from burnish.scoring.scorer import Scorer
from burnish.scoring.settings import Reward

ROWS = [
    {"prompt": [turn("user", f"What is {n} + {n}?")], "solution": f"Add them. #### {2 * n}", "topic": topic}
    for n, topic in enumerate(("sums", "sums", "other"))
]


def scorer(tmp_path, body, *rewards, timeout=30):
    reward_file(tmp_path, body)
    return Scorer(
        [Reward.model_validate(one) for one in rewards or ["rewards.py:score"]], ROWS, tmp_path, timeout, None
    )


def scored(scorer):
    return scorer([Rollout(row, f"#### {2 * n}", [n]) for n, row in enumerate(ROWS)])


@pytest.mark.parametrize(
    ("name", "answer", "solution", "expected"),
    [
        ("exact_match", " yes\n", "yes", 1),
        ("exact_match", "Yes", "yes", 0),
        ("json_match", '{"b": 2.0, "a": [1]}', '{"a":[1],"b":2}', 1),
        ("json_match", '{"a": 1}', {"a": 1}, 1),
        ("json_match", 'Sure! {"a": 1}', '{"a": 1}', 0),
        ("json_match", '{"a": true}', '{"a": 1}', 0),
        ("json_match", '{"a": 2, "a": 1}', '{"a": 1}', 0),
        ("json_match", "[" * 5000, "[]", 0),
        ("json_fields", '{"a": 1, "b": "x", "c": 3}', '{"a": 1, "b": "y"}', 0.4),
        ("json_fields", '{"a": {"b": [1, 2]}}', '{"a": {"b": [2, 3]}}', 0.5),
        ("json_fields", "{}", '{"a": 1}', 0),
        ("json_fields", "{", '{"a": 1}', 0),
    ],
)
def test_built_in_rewards(name, answer, solution, expected):
    assert BUILTINS[name]([[turn("assistant", answer)]], [solution]) == [pytest.approx(expected)]


def test_a_solution_that_is_not_json_is_an_error_and_no_zero(tmp_path):
    with pytest.raises(UserError, match=r"json_match raised .*solution is not JSON.*What is 0 \+ 0"):
        scored(scorer(tmp_path, "", "json_match"))


def test_a_reward_gets_trls_arguments_its_own_and_the_rows_columns(tmp_path):
    body = (
        "async def score(prompts, completions, completion_ids, topic, bonus, **rest):\n"
        "    assert prompts[1] == [{'role': 'user', 'content': 'What is 1 + 1?'}]\n"
        "    assert completions[1] == [{'role': 'assistant', 'content': '#### 2'}]\n"
        "    return [ids[0] + bonus * (one == 'sums') for ids, one in zip(completion_ids, topic)]\n"
    )
    scores = scored(scorer(tmp_path, body, {"name": "rewards.py:score", "args": {"bonus": 10}, "weight": 2}))
    assert [score.total for score in scores] == [20, 22, 4]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (
            "[1 / (2 - ids[0]) for ids in completion_ids]",
            r"raised ZeroDivisionError.*\(line 3\).*What is 2 \+ 2",
        ),
        ("[float('nan') if ids == [1] else 0 for ids in completion_ids]", r"returned nan.*What is 1 \+ 1"),
        ("['1' for ids in completion_ids]", "neither a finite number nor None"),
        ("[0]", r"returned 1 scores for 3 completions.*What is 0 \+ 0"),
        ("0", "instead of a list"),
        ("[time.sleep(60 * (ids == [1])) for ids in completion_ids]", r"no result within.*What is 1 \+ 1"),
    ],
)
def test_a_faulty_reward_is_named_with_its_row(tmp_path, expression, message):
    body = f"import time\ndef score(completion_ids):\n    return {expression}\n"
    with pytest.raises(UserError, match=rf"The reward rewards\.py:score .*{message}"):
        scored(scorer(tmp_path, body, timeout=1))


def test_a_missing_column_is_named(tmp_path):
    with pytest.raises(UserError, match=r"needs the column `answer`, which the data lacks.*solution, topic"):
        scored(scorer(tmp_path, "def score(completions, answer): ...\n"))


def test_none_unscores_an_answer_but_a_reward_that_does_not_apply_does_not(tmp_path):
    body = "def score(completion_ids):\n    return [None if ids == [0] else 1 for ids in completion_ids]\n"
    body += "def two(completions):\n    return [2] * len(completions)\n"
    mixed = scorer(tmp_path, body, {"name": "rewards.py:score", "when": {"topic": "sums"}}, "rewards.py:two")
    assert [score.total for score in scored(mixed)] == [None, 3, 2]
    assert mixed.report(Recorder())["unscored"] == 1


@pytest.mark.parametrize(
    ("when", "message"), [({"topik": "sums"}, "Did you mean topic"), ({"topic": "sum"}, "applies to no row")]
)
def test_a_condition_must_match_some_row(tmp_path, when, message):
    with pytest.raises(UserError, match=message):
        scorer(tmp_path, "", {"name": "exact_match", "when": when})


def test_a_verifiers_own_time_limit_scores_zero_and_is_counted(tmp_path):
    body = (
        "import signal, time\nfrom burnish.scoring.functions import AnswerTimeout\n"
        "def expire(*_):\n    raise AnswerTimeout\n"
        "def score(completion_ids):\n"
        "    signal.signal(signal.SIGALRM, expire)\n"  # only works in the main thread
        "    signal.setitimer(signal.ITIMER_REAL, 0.1 * ([1] in completion_ids))\n"
        "    time.sleep(5 * ([1] in completion_ids))\n"
        "    return [1] * len(completion_ids)\n"
    )
    slow = scorer(tmp_path, body)
    assert [score.total for score in scored(slow)] == [1, 0, 1]
    assert slow.report(reporter := Recorder())["verifier_timeouts"] == 1
    assert reporter.said("1 completions scored 0")


@pytest.mark.parametrize("signature", ["completions, solution", "completions, **columns"])
def test_a_reward_must_score_the_solution_above_junk(tmp_path, signature):
    """The solutions end in `#### n`, and the first reward expects a bare number."""
    body = "def score({}):\n    {}return "
    body += "[c[0]['content'].split('#### ')[-1] == {} for c, s in zip(completions, solution)]\n"
    unpack = "solution = columns['solution']; " * ("columns" in signature)
    with pytest.raises(UserError, match="does not score a row's own solution above junk"):
        scorer(tmp_path, body.format(signature, unpack, "s")).self_test(list)
    scorer(tmp_path, body.format(signature, unpack, "s"), {"name": "rewards.py:score", "self_test": False}).self_test(
        list
    )
    scorer(tmp_path, body.format(signature, unpack, "s.split('#### ')[-1]")).self_test(list)


@pytest.mark.parametrize("right", [0, 3, 20])
def test_the_interval_of_a_share_is_wilsons(right):
    figure, wilson = (
        estimate([1] * right + [0] * (20 - right), range(20)),
        binomtest(right, 20).proportion_ci(method="wilson"),
    )
    assert (figure["low"], figure["high"]) == pytest.approx(tuple(wilson))


def test_repeated_answers_to_a_prompt_do_not_narrow_the_interval():
    scores = np.random.default_rng(0).normal(size=15)
    figure = estimate(np.repeat(scores, 4), np.repeat(range(15), 4))
    assert (figure["low"], figure["high"]) == pytest.approx(tuple(ttest_1samp(scores, 0).confidence_interval()))
    assert figure["n"] == 60


def test_a_users_reward_keeps_the_whole_text_and_can_ask_for_its_parts(tmp_path):
    (tmp_path / "parts.py").write_text(
        "def score(completions, parsed_completions, **_):\n"
        "    [[message]], [parts] = completions, parsed_completions\n"
        "    return [100 * len(message['content']) + 10 * len(parts.reasoning) + len(parts.reply)]\n"
    )
    rewards = Scorer([Reward.model_validate("parts.py:score")], ROWS, tmp_path, 30, None)
    [score] = rewards([Rollout(ROWS[0], "<think>Hm.</think>no", [0])])
    assert score.total == 2032
