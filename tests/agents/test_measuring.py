"""Episodes in the kinds that train nothing."""

import json
from statistics import fmean

import pytest
from games import CHATML, GAME
from labelling import endpoint, reply
from loopback import listening
from stage_runs import context, reward_file, run, stage, store, turn

from burnish.data.store import read_split
from burnish.engine.shared_prefix import SharedPrefix
from burnish.kinds.registry import load_kind
from burnish.sampling.sampler import BuiltinSampler
from burnish.system.storage import read_lines, write_lines

JUDGED = {"environment": "game.py:Judged", "generation": {"max_new_tokens": 140, "temperature": 1}}


@pytest.fixture
def given(tmp_path, painter, asks):
    reward_file(tmp_path, GAME, "game.py")
    return {"chat": CHATML, "base": painter, "data": asks}


def test_an_evaluation_plays_episodes_and_counts_their_turns_and_errors(tmp_path, given):
    ran = run("evaluate", JUDGED | {"n": 16}, tmp_path, **given)
    (scores,) = ran.metrics["test"].values()
    results = [line["turns"][1]["content"] for line in ran.answers if len(line["turns"]) > 1]
    reds = fmean("{'colour': 'red'}" in str(line["episode"]["messages"][0]) for line in ran.answers)
    assert 0 < scores["success"]["mean"] == scores["environment"]["mean"] == reds < 1
    assert scores["tool_errors"]["mean"] == sum("Error" in text for text in results) / 16 > 0
    assert scores["turns"]["mean"] == fmean(line["episode"]["turns"] for line in ran.answers)


def test_success_needs_all_of_the_constraints(tmp_path, given):
    rewards = ["game.py:length", "environment", {"all_of": {"length": 1, "environment": 1}}]
    (scores,) = run("evaluate", JUDGED | {"n": 16, "rewards": rewards}, tmp_path, **given).metrics["test"].values()
    assert 0 < scores["success"]["mean"] == scores["environment"]["mean"] < 1


@pytest.mark.parametrize(("environment", "kept_turns"), [("Judged", 3), ("Talking", 1)])
def test_a_demonstrated_episode_is_played_from_its_start(tmp_path, given, environment, kept_turns):
    reward_file(tmp_path, GAME + "class Talking(Judged):\n    def user_reply(self, reply): ...\n", "game.py")
    call = {"type": "function", "function": {"name": "paint", "arguments": {"colour": "red"}}}
    chat = [turn("user", "Hello."), turn("assistant", "ok"), turn("user", "Paint.")]
    acting = [turn("assistant", "") | {"tool_calls": [call]}, turn("tool", "done"), turn("assistant", "ok")]
    data = store(tmp_path / "episodes", test=[{"messages": chat + acting}])
    settings = JUDGED | {"environment": f"game.py:{environment}", "splits": ["test"]}
    (line,) = run("evaluate", settings, tmp_path, **given | {"data": data}).answers
    assert [one["content"].removesuffix(" Go.") for one in line["prompt"]] == [
        one["content"] for one in chat[:kept_turns]
    ]


def test_a_turn_computes_no_earlier_turn_again_and_samples_the_same(tmp_path, given, monkeypatch):
    tokens, original = [], SharedPrefix.run
    monkeypatch.setattr(
        SharedPrefix, "run", lambda self, ids, *a, **k: tokens.append(len(ids)) or original(self, ids, *a, **k)
    )
    kept = run("evaluate", JUDGED | {"n": 6}, tmp_path, **given).answers
    with_memory = sum(tokens)

    tokens.clear()
    monkeypatch.setattr(BuiltinSampler, "_may_keep", lambda *_: False)
    reward_file(tmp_path / "again", GAME, "game.py")
    assert run("evaluate", JUDGED | {"n": 6}, tmp_path / "again", **given).answers == kept
    assert with_memory < sum(tokens) - 50


def test_sample_keeps_successful_episodes_that_sft_can_train_on(tmp_path, given):
    data = run("sample", JUDGED | {"n": 16, "keep": "best", "min_reward": 1}, tmp_path, **given).out / "data"
    row, _ = read_split(data, "train")
    assert [turn["role"] for turn in row["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert row["messages"][1]["tool_calls"][0]["function"] == {"name": "paint", "arguments": {"colour": "red"}}
    trained = run(
        "sft", {"trainer": {"max_steps": 1, "learning_rate": 1e-3}}, tmp_path / "sft", **given | {"data": data}
    )
    assert trained.curve("loss")[0] < 0.2


def test_a_pair_of_episodes_is_the_turn_at_which_they_part(tmp_path, given):
    data = run("sample", JUDGED | {"n": 16, "keep": "pairs"}, tmp_path, **given).out / "data"
    pair = next(read_split(data, "train"))
    assert len(pair["chosen"]) == 1 and "red" in str(pair["chosen"]) and "red" not in str(pair["rejected"])


def test_an_endpoint_plays_episodes(tmp_path, given):
    def agent(request):
        if request.json["messages"][-1]["role"] == "tool":
            return reply("It is " + request.json["messages"][-1]["content"])
        function = {"name": request.json["tools"][0]["function"]["name"], "arguments": json.dumps({"colour": "red"})}
        return reply(None, "tool_calls", tool_calls=[{"function": function}])

    with listening(agent) as server:
        ran = run("sample", JUDGED | {"model": endpoint(server), "n": 1, "keep": "best"}, tmp_path, **given)
    assert [(line["answer"], line["reward"]) for line in ran.answers] == [("It is done", 1)] * 2


def test_predict_gives_an_episodes_last_turn(tmp_path, given):
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "Paint."}])
    settings = {"model": "base", "source": "rows.jsonl", "format": "jsonl", "environment": "game.py:Door"}
    job = context(tmp_path, **given)
    load_kind("predict").model_validate(settings | {"generation": {"max_new_tokens": 140}}).run(job)
    assert [row["prediction"] for row in read_lines(job.out / "files" / "predictions.jsonl")] == ["ok"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_turns": 3, "rewards": ["exact_match"]}, "`max_turns` needs `tools`"),
        ({"environment": "openenw"}, "Did you mean openenv"),
        ({"environment": "a.py:B", "generation": {"choices": ["a", "b"]}}, "would rule out tool calls"),
        ({"rewards": ["exact_match"], "metrics": ["turns"]}, "turns needs tools"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        stage("evaluate", {"models": ["base"]} | settings)


@pytest.mark.parametrize("is_described", [False, True])
def test_sft_says_when_its_rows_call_tools_that_they_do_not_describe(tmp_path, painter, is_described):
    calling = turn("assistant", "") | {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}]} if is_described else {}
    data = store(tmp_path / "rows", train=[{"messages": [turn("user", "Go."), calling], **tools}])
    given = context(tmp_path, chat=CHATML, base=painter, data=data)
    stage("sft", {}).estimate_on_data(given)
    assert bool(given.reporter.said("no `tools` column")) != is_described
