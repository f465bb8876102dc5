"""Teachers, evaluated models and rubric judges behind an endpoint, on a real server on loopback."""

import threading
import time
from collections import Counter

import pytest
import torch
from labelling import COLOURS, asked, colour_in, colour_rows, endpoint, reply, teacher, unlabelled
from loopback import listening
from stage_runs import SHORT, context, painting_pairs, run, stage, store, turn
from transformers import AutoModelForCausalLM

from burnish.core.settings import Resources
from burnish.data.store import read_split
from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import BurnishError, UserError
from burnish.kinds.constraints import notes_on_choices, violation
from burnish.kinds.registry import load_kind
from burnish.kinds.rubrics import load_rubric
from burnish.metrics.measurement import read_measurements
from burnish.sampling.endpoint import Endpoint
from burnish.sampling.endpoint_client import ChatRequest, EndpointClient, Usage
from burnish.sampling.generation import Generation
from burnish.scoring.functions import Rollout
from burnish.scoring.rubric import RubricReward, read_yes
from burnish.scoring.settings import Reward
from burnish.views.teachers import compared_with_endpoints, provenance

ROWS = unlabelled(colour_rows())


def label(folder, server, tiny, rows=ROWS[:20], model=None, resources=None, **settings):
    data = store(folder / "rows", **(rows if isinstance(rows, dict) else {"train": rows}))
    settings = {"model": endpoint(server, **(model or {})), "keep": "all", **settings}
    return run("sample", settings, folder, base=tiny, data=data, resources=resources)


def labels(ran, split="train"):
    return [row["messages"][-1]["content"] for row in read_split(ran.out / "data", split)]


def test_a_teacher_labels_each_split_once_with_its_own_instructions(tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-server")
    monkeypatch.setenv("OPENAI_ORG_ID", "also-private")
    splits = {"train": ROWS[:12], "test": ROWS[12:16]}
    with listening(teacher) as server:
        ran = label(tmp_path, server, tiny, splits, {"system": "Name the colour."}, splits=["train", "test"])
        assert labels(ran, "test") == [colour_in(row["prompt"][0]["content"]) for row in splits["test"]]
        assert {row["labelled_by"] for row in read_split(ran.out / "data", "train")} == {"big-1"}
        first = server.requests[0]
        assert (first.json["messages"][0], first.json["temperature"]) == (turn("system", "Name the colour."), 0)
        assert not {"authorization", "openai-organization"} & {name.lower() for name in first.headers}
        assert Usage.of_job(tmp_path / "scratch") == {"requests": 16, "prompt_tokens": 160, "completion_tokens": 32}

        # Appended rows, one of them a repeat, pay only for what is new.
        label(tmp_path, server, tiny, [*ROWS[:19], ROWS[18]], {"system": "Name the colour."})
        assert len(server.requests) == 19


def test_several_samples_of_a_prompt_are_separate_requests_that_survive_the_spec(tmp_path, tiny):
    made = stage("sample", {"keep": "all", "n": 4})
    assert type(made).model_validate(made.model_dump(mode="json", exclude_defaults=True)).n == 4
    with listening(lambda _: reply(f"reply {time.monotonic_ns()}")) as server:
        assert len(set(labels(label(tmp_path, server, tiny, ROWS[:3], n=4)))) == 12
        label(tmp_path, server, tiny, ROWS[:3], n=4)
        assert len(server.requests) == 12


def test_no_more_requests_are_under_way_than_the_resources_allow(tmp_path, tiny):
    together, open_requests, most = threading.Barrier(3, timeout=30), set(), []

    def respond(request):
        open_requests.add(asked(request))
        together.wait()
        most.append(len(open_requests))
        open_requests.discard(asked(request))
        return teacher(request)

    with listening(respond) as server:
        label(tmp_path, server, tiny, ROWS[:12], resources={"concurrent_requests": 3})
    assert max(most) == 3


def test_the_budget_stops_the_stage_until_it_is_raised_and_nothing_is_paid_twice(tmp_path, tiny):
    with listening(teacher) as server:
        for _ in range(2):
            with pytest.raises(UserError, match=r"used 60 tokens.*token_budget` is 60"):
                label(tmp_path, server, tiny, resources={"token_budget": 60, "concurrent_requests": 1})
            assert len(server.requests) == 5
        assert len(labels(label(tmp_path, server, tiny, resources={"token_budget": 1000}))) == 20
        assert len(server.requests) == 20


def test_rate_limits_filters_parts_and_stray_replies(tmp_path, tiny):
    tries = Counter()
    odd = {
        0: (400, {"error": {"code": "content_filter"}}),
        1: reply(None, "content_filter"),
        2: reply(None, refusal="I cannot."),
        3: reply("re", "length"),
        4: reply("It is hard to say."),
    }

    def respond(request):
        index = ROWS.index({"prompt": request.json["messages"][1:]})
        tries[index] += 1
        if index == 5 and tries[index] <= 8:  # more often than other faults are retried
            return 429, {}, {"Retry-After": "0.01"}
        parts = [
            {"type": "thinking", "thinking": "Hm."},
            {"type": "text", "text": f"**{colour_in(asked(request)).title()}**."},
        ]
        return odd.get(index) or reply(parts)

    with pytest.MonkeyPatch.context() as patch, listening(respond) as server:
        patch.setattr("burnish.system.retries.PAUSES", (0,))
        ran = label(tmp_path, server, tiny, generation={"choices": COLOURS})
    assert labels(ran) == [colour_in(row["prompt"][0]["content"]) for row in ROWS[5:20]]
    assert ran.metrics["prompts_dropped"] == 5
    assert ran.reporter.said("refused 3 of 20 requests. The first time, it answered 400")
    assert ran.reporter.said("the server answered 429")


def test_a_field_that_the_server_rejects_fails_early_and_can_be_removed(tmp_path, tiny):
    def respond(request):
        return (400, {"error": "temperature is unsupported"}) if "temperature" in request.json else teacher(request)

    with listening(respond) as server:
        with pytest.raises(UserError, match=r"refused 10 of 10 .*temperature is unsupported"):
            label(tmp_path, server, tiny, ROWS)
        assert len(labels(label(tmp_path, server, tiny, model={"args": {"temperature": None}}))) == 20


def test_a_schema_is_sent_and_checked_and_tool_calls_are_kept(tmp_path, tiny):
    schema = {"type": "object", "required": ["colour"]}
    with listening(lambda request: reply('{"colour": 1}' if "door" in asked(request) else "{}")) as server:
        ran = label(tmp_path, server, tiny, generation={"json_schema": schema})
        assert server.requests[0].json["response_format"]["json_schema"]["schema"] == schema
    assert len(labels(ran)) == sum("door" in row["prompt"][0]["content"] for row in ROWS[:20]) > 0

    tools = [{"type": "function", "function": {"name": "paint", "parameters": {}}}]
    call = {"id": "1", "function": {"name": "paint", "arguments": '{"coats": 2}'}}
    with listening(lambda _: reply(None, "tool_calls", tool_calls=[call])) as server:
        ran = label(tmp_path, server, tiny, [ROWS[0] | {"tools": tools}])
        assert server.requests[0].json["tools"] == tools
    (row,) = read_split(ran.out / "data", "train")
    assert row["messages"][-1]["tool_calls"][0]["function"] == {"name": "paint", "arguments": {"coats": 2}}


def test_check_estimates_only_what_is_not_cached_and_sends_nothing(tmp_path, tiny, monkeypatch):
    with listening(teacher) as server:
        label(tmp_path, server, tiny, ROWS[:5])
        given = context(
            tmp_path, base=tiny, data=store(tmp_path / "more", train=ROWS[:20]), resources={"token_budget": 9}
        )
        rubric = {"rubric": ["Brief.", "Right."], "judge": endpoint(server)}
        made = stage("sample", {"model": endpoint(server), "keep": "all", "rewards": [rubric]})
        answering, judging = made.estimate_on_data(given).notes
        assert "send 15 requests" in answering and "more than its `token_budget`" in answering
        assert "up to 40 requests to the judge" in judging
        assert len(server.requests) == 5
        monkeypatch.delenv("NO_SUCH_KEY", raising=False)
        with pytest.raises(UserError, match="NO_SUCH_KEY, which is not set"):
            stage("sample", {"model": endpoint(server, key_variable="NO_SUCH_KEY"), "keep": "all"}).estimate_on_data(
                given
            )


def test_an_evaluation_says_how_near_a_student_comes_to_its_teacher(tmp_path, tiny, labeller, colours_data):
    def respond(request):
        return (400, {}) if "door" in asked(request) else reply("red") if "wall" in asked(request) else teacher(request)

    models = {}
    with listening(respond) as server:
        for model in ("student", endpoint(server, label="teacher")):
            settings = {"models": [model], "rewards": ["exact_match"], "metrics": ["loss"], "splits": ["test"]}
            ran = run("evaluate", settings, tmp_path, base=tiny, student=labeller, data=colours_data)
            models |= read_measurements(ran.out / "scores.json", ran.out / "answers.jsonl")
    assert ran.reporter.said("teacher can only answer prompts, so it has no loss")
    pairs = [
        pair for pair in zip(*(model.answers for model in models.values()), strict=True) if "refusal" not in pair[1]
    ]
    assert 0 < len(pairs) == len(models["teacher"].scores["test"]["exact_match"].values) < 20
    ((header, [row]),) = compared_with_endpoints(models, "test")
    same = sum(ours["answer"] == theirs["answer"] for ours, theirs in pairs) / len(pairs)
    assert (header[:2], row[0], row[1][:5]) == (["compared with teacher", "same reply"], "student", f"{same:.3f}")


def grader(request):
    """Short answers are brief, and every answer is polite."""
    answer = asked(request).partition("<answer>\n")[2].partition("\n</answer>")[0]
    is_met = "Criterion: Polite" in asked(request) or "I want" not in answer
    return reply("Yes." if is_met else "It rambles. No")


def test_a_rubric_weighs_its_criteria_and_reports_its_agreement_with_pairs(tmp_path, tuned):
    pairs = painting_pairs()[:18]
    with listening(grader) as server:
        criteria = [{"criterion": "Brief", "weight": 3}, "Polite"]
        rubric = {"rubric": criteria, "judge": endpoint(server), "reference": "solution"}
        settings = {"rewards": [rubric], "generation": SHORT, "splits": ["test"]}
        ran = run("evaluate", settings, tmp_path, base=tuned, data=store(tmp_path / "pairs", test=pairs))
        assert f"<reference_answer>\n{pairs[0]['chosen'][0]['content']}" in "".join(map(asked, server.requests))
        reward = load_rubric(context(tmp_path), Reward(**rubric))
        assert reward([Rollout(pairs[0], text, ()) for text in ("Red.", "I want more")], {}) == [1, 0.25]
    models = read_measurements(ran.out / "scores.json", ran.out / "answers.jsonl")
    # Two thirds of the rejected sides ramble, and the rest tie.
    assert "agrees with 0.833 (" in provenance(models)[0]


def test_a_local_judges_verdict_is_its_probability_of_yes(tmp_path, tuned):
    reward = Reward(rubric=["Brief"], judge="judge")
    rollout = Rollout(ROWS[0], "red", ())
    (question,) = RubricReward(reward, None)._questions(rollout)
    encoder, model = Encoder.load(tuned, ChatFormat()), AutoModelForCausalLM.from_pretrained(tuned)
    totals = []
    for word in ("Yes", "No"):
        prompt, answer = encoder.completion({"prompt": [turn("user", question)]}, [turn("assistant", word)])
        labels = torch.tensor([[-100] * len(prompt) + answer])
        totals.append(-model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer))
    expected = torch.tensor(totals).softmax(0)[0].item()
    assert load_rubric(context(tmp_path, judge=tuned), reward)([rollout], {}) == [pytest.approx(expected, rel=1e-3)]


def test_grpo_learns_from_a_rubric(tmp_path, tuned, requests_data):
    def likes_red(request):
        return reply("Yes" if '"red"' in asked(request).partition("<answer>")[2] else "No")

    with listening(likes_red) as server:
        settings = {
            "rewards": [{"rubric": ["It is red."], "judge": endpoint(server)}],
            "generation": SHORT,
            "batch_size": 4,
            "trainer": {"max_steps": 12, "learning_rate": 5e-3, "num_generations": 8},
        }
        rewards = run("grpo", settings, tmp_path, base=tuned, data=requests_data).curve("reward")
    assert sum(rewards[-3:]) > sum(rewards[:3]) + 0.5


def test_a_judge_without_verdicts_gives_no_score(tmp_path, tuned, requests_data):
    with listening(lambda _: reply("Perhaps.")) as server, pytest.raises(BurnishError, match="scored none of the 2"):
        settings = {"rewards": [{"rubric": ["Brief"], "judge": endpoint(server)}], "generation": SHORT, "limit": 1}
        run("evaluate", settings, tmp_path, base=tuned, data=requests_data)


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("Yes", 1),
        ("**No.** It rambles.", 0),
        ("<think>No.</think>yes", 1),
        ("The answer is no.", 0),
        ("No errors, so it is met.", None),
        ("Yes or No", None),
        ("Yes/No", None),
        ("No-one could fault it; it is met.", None),
        ("No it does not.", 0),
        ("Yes the answer meets it", 1),
        ("Yes. On second thoughts: no", None),
    ],
)
def test_reading_a_rubrics_verdict(text, verdict):
    assert read_yes(text) == verdict


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("sample", {}, "`keep: pairs` needs `rewards`"),
        ("sample", {"keep": "all", "model": {"endpoint": "http://127.0.0.1"}}, r"model.name\s+Field required"),
        ("evaluate", {"rewards": [{"rubric": ["Brief"]}]}, "needs a `judge`"),
        ("evaluate", {"metrics": ["calibration_error"]}, "set `generation.choices`"),
        ("grpo", {"rewards": ["json_valid"], "generation": {"regex": "a"}}, "is not for training"),
    ],
)
def test_mistakes_in_the_settings(kind, settings, message):
    with pytest.raises(ValueError, match=message):
        load_kind(kind).model_validate({"data": "data", **settings})


def ask(server, folder, count):
    client = EndpointClient(Endpoint(**endpoint(server)), folder, folder, Resources(), print)
    return client.ask([ChatRequest({"messages": [turn("user", str(number))]}) for number in range(count)])


def test_a_reply_that_was_broken_off_is_asked_for_again(tmp_path):
    replies = [reply("The answer"), reply("The ans", "abort")]
    with listening(lambda _: replies.pop()) as server:
        assert ask(server, tmp_path, 1)[0].refusal == "it broke the reply off"
        assert ask(server, tmp_path, 1)[0].text == "The answer"


def test_cached_refusals_count_too(tmp_path):
    with listening(lambda _: reply("", "content_filter")) as server:
        for _ in range(2):
            with pytest.raises(UserError, match=r"refused 10 of 10 requests.*stopped the reply\.$"):
                ask(server, tmp_path, 30)


def test_json_in_a_code_fence_meets_the_schema(tmp_path, tuned, requests_data):
    with listening(lambda _: reply('```json\n{"a": 1}\n```')) as server:
        settings = {
            "model": endpoint(server),
            "keep": "all",
            "limit": 2,
            "generation": {"json_schema": {"type": "object"}},
        }
        ran = run("sample", settings, tmp_path, base=tuned, data=requests_data)
    assert [row["messages"][-1]["content"] for row in read_split(ran.out / "data", "train")] == ['{"a": 1}'] * 2


@pytest.mark.parametrize("regex", [r"\p{L}+", "(?<c>red)", "[[:alpha:]]+"])
def test_a_reply_is_checked_in_the_dialect_that_constrains_decoding(regex):
    assert violation("red", Generation(regex=regex)) is None
    assert all(violation(text, Generation(regex=regex)) for text in ("red!", ""))


def test_check_says_when_the_choices_leave_solutions_out():
    rows = [{"solution": "yes"}, {"solution": "No"}, {}]
    assert notes_on_choices(Generation(choices=["yes", "No"]), rows) == []
    assert (
        "1 of 3 rows are none of the choices, such as 'yes'"
        in notes_on_choices(Generation(choices=["Yes", "No"]), rows)[0]
    )


def test_a_reward_with_a_negative_weight_is_a_cost(tmp_path, tuned, requests_data):
    settings = {"rewards": [{"name": "exact_match", "weight": -1}, "json_match"], "generation": SHORT, "limit": 2}
    ran = run("evaluate", settings, tmp_path, base=tuned, data=requests_data)
    (measured,) = read_measurements(ran.out / "scores.json", ran.out / "answers.jsonl").values()
    assert [measured.scores["test"][name].is_cost for name in ("exact_match", "json_match")] == [True, False]
