import gc
import json
import re
import shutil
import weakref
from statistics import fmean

import pytest
import torch
from loopback import listening
from pretend_gpu import pretend_gpu
from stage_runs import CHAT, SHORT, painting_pairs, painting_rows, reward_file, run, store, turn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from burnish.data.tokenization.encoder import Encoder
from burnish.errors import BurnishError, SettingError
from burnish.kinds.stage import ORIGIN
from burnish.models import loading
from burnish.sampling import sampler
from burnish.scoring.judges import read_verdict
from burnish.system import retries
from burnish.system.memo import Memo
from burnish.system.storage import read_json, write_lines

ON_TEST = {"generation": SHORT, "splits": ["test"]}


def means(ran, split="test"):
    return {name: figure["mean"] for name, figure in next(iter(ran.metrics[split].values())).items()}


@pytest.fixture(scope="module")
def held_out_pairs(tmp_path_factory):
    return store(tmp_path_factory.mktemp("held-out"), test=painting_pairs()[100:130])


@pytest.fixture(scope="module")
def judge(tmp_path_factory, tuned, pairs_data):
    settings = {"trainer": {"learning_rate": 3e-3, "num_train_epochs": 4}}
    return run("reward", settings, tmp_path_factory.mktemp("judge"), base=tuned, data=pairs_data).out / "model"


def judged(judge, prompt, answer):
    tokens = AutoTokenizer.from_pretrained(judge).apply_chat_template(
        [*prompt, turn("assistant", answer)], return_tensors="pt"
    )
    return AutoModelForSequenceClassification.from_pretrained(judge)(**tokens).logits.item()


@pytest.mark.parametrize("shared_prefix", [True, False])
def test_loss_length_stops_and_kl_equal_figures_worked_out_plainly(tmp_path, tiny, tuned, requests_data, shared_prefix):
    settings = ON_TEST | {"metrics": ["loss", "length", "stops", "kl"]}
    inputs = {"base": tuned, ORIGIN: tiny, "data": requests_data}
    ran = run("evaluate", settings, tmp_path, resources={"shared_prefix": shared_prefix}, **inputs)
    encoder, (model, origin) = Encoder.load(tuned, CHAT), map(AutoModelForCausalLM.from_pretrained, (tuned, tiny))
    losses = [
        model(
            **{name: torch.tensor([ids]) for name, ids in encoder.demonstration(row)[0]._asdict().items()}
        ).loss.item()
        for row in painting_rows()[124:]
    ]
    divergences = []
    for answer in ran.answers:
        ids = torch.tensor([encoder.prompt(answer) + answer["token_ids"]])
        ours, theirs = (
            torch.distributions.Categorical(logits=one(ids).logits[0, -answer["tokens"] - 1 : -1])
            for one in (model, origin)
        )
        divergences.append(torch.distributions.kl_divergence(ours, theirs).mean().item())
    assert means(ran) == pytest.approx(
        {
            "loss": fmean(losses),
            "length": fmean(answer["tokens"] for answer in ran.answers),
            "stops": fmean(answer["token_ids"][-1] in encoder.stop_ids for answer in ran.answers),
            "kl": fmean(divergences),
        },
        rel=1e-4,
    )


def test_pass_at_k_and_a_breakdown(tmp_path, tuned):
    rows = [row | {"door": "door" in row["messages"][0]["content"]} for row in painting_rows()[:60]]
    reward_file(tmp_path, "def even(completions):\n    return [len(one[0]['content']) % 2 for one in completions]\n")
    settings = {"rewards": ["rewards.py:even"], "metrics": ["pass@1", "pass@4"], "n": 4, "by": "door"}
    settings |= {"generation": SHORT | {"temperature": 1}}
    ran = run("evaluate", settings, tmp_path, base=tuned, data=store(tmp_path / "data", test=rows))
    groups = [[answer["reward"] for answer in ran.answers[start : start + 4]] for start in range(0, 240, 4)]
    found = means(ran)
    assert found["pass@1"] == pytest.approx(found["even"])
    assert found["pass@4"] == pytest.approx(fmean(map(max, groups))) != found["even"]
    doors = [answer["reward"] for answer in ran.answers if answer["columns"]["door"]]
    figure = read_json(ran.out / "breakdown.json")["test"]["door"]["base"]["True"]["even"]
    assert (figure["mean"], figure["n"]) == (pytest.approx(fmean(doors)), len(doors))
    with pytest.raises(SettingError, match="by.0 is dor, which the data lacks. Did you mean door"):  # noqa: RUF043
        run("evaluate", settings | {"by": "dor"}, tmp_path, base=tuned, data=tmp_path / "data")


def test_a_new_scorer_or_more_rows_generate_nothing_again(tmp_path, tuned, requests_data, monkeypatch):
    first = run("evaluate", ON_TEST | {"rewards": ["json_match"]}, tmp_path, base=tuned, data=requests_data).answers
    both = run("evaluate", {"generation": SHORT, "rewards": ["json_match"]}, tmp_path, base=tuned, data=requests_data)
    assert both.reporter.said("Reusing 20 completions")
    monkeypatch.delattr(sampler, "load_model")
    again = run("evaluate", ON_TEST | {"rewards": ["json_fields"]}, tmp_path, base=tuned, data=requests_data)
    assert [one["answer"] for one in again.answers] == [one["answer"] for one in first]
    with pytest.raises(NameError, match="load_model"):
        run(
            "evaluate",
            {"rewards": ["json_fields"], "generation": {"max_new_tokens": 5}},
            tmp_path,
            base=tuned,
            data=requests_data,
        )


def test_a_reward_models_accuracy_stands_beside_that_of_length(tmp_path, judge, held_out_pairs, requests_data):
    found = means(run("evaluate", {}, tmp_path, base=judge, data=held_out_pairs))
    pairs = painting_pairs()[100:130]
    wins = [
        judged(judge, one["prompt"], one["chosen"][0]["content"])
        > judged(judge, one["prompt"], one["rejected"][0]["content"])
        for one in pairs
    ]
    assert found == pytest.approx({"pair_accuracy": fmean(wins), "longer_wins": 1 / 3})
    assert found["pair_accuracy"] > 0.8
    with pytest.raises(SettingError, match="must hold preference pairs"):
        run("evaluate", {}, tmp_path, base=judge, data=requests_data)


def test_a_reward_model_judges_against_the_solution(tmp_path, tiny, judge, requests_data):
    settings = ON_TEST | {"judge": {"model": "judge", "against": "solution"}, "limit": 6}
    ran = run("evaluate", settings, tmp_path, base=tiny, judge=judge, data=requests_data)
    wins = [
        judged(judge, one["prompt"], one["answer"]) > judged(judge, one["prompt"], one["columns"]["solution"])
        for one in ran.answers
    ]
    assert means(ran) == {"win_rate": fmean(wins), "unreadable": 0}


def completion(text):
    return 200, {"choices": [{"message": {"content": text}}]}


def sides(request):
    return re.findall(r"<answer_[ab]>\n(.*?)\n</answer_", request.json["messages"][0]["content"], re.DOTALL)


def duel(folder, server, tiny, tuned, data, **judge):
    settings = ON_TEST | {"models": ["tuned"], "judge": {"endpoint": f"{server.url}/v1", "name": "umpire", **judge}}
    return run("evaluate", settings, folder, base=tiny, tuned=tuned, data=data)


def test_an_endpoint_is_asked_both_ways_again_after_a_fault_and_never_twice(
    tmp_path, tiny, tuned, requests_data, monkeypatch
):
    monkeypatch.setattr(retries, "PAUSES", (0, 0))
    monkeypatch.setenv("UMPIRE", "open sesame")
    asked = {}

    def respond(request):
        question = request.json["messages"][0]["content"]
        asked[question] = asked.get(question, 0) + 1
        if asked[question] == 1:
            return 503, {}
        if asked[question] == 2 or (
            "door" in question.partition("</conversation>")[0] and sides(request)[0].startswith("{")
        ):
            return completion("Hard to say.")
        return completion("It is JSON. [[A]]" if sides(request)[0].startswith('{"') else "[[B]]")

    with listening(respond) as server:
        ran = duel(tmp_path, server, tiny, tuned, requests_data, key_variable="UMPIRE", args={"temperature": 0})
        doors = sum("door" in answer["prompt"][0]["content"] for answer in ran.answers)
        assert doors
        assert means(ran) == {"win_rate": 1, "unreadable": doors / 20}
        assert ran.reporter.said(f"{doors} of 20 verdicts were unreadable")
        first = server.requests[0]
        assert (first.path, first.headers["Authorization"]) == ("/v1/chat/completions", "Bearer open sesame")
        assert (first.json["model"], first.json["temperature"], len(asked)) == ("umpire", 0, 40)
        server.requests.clear()
        duel(tmp_path, server, tiny, tuned, requests_data, args={"temperature": 0}, retries=0)
        assert server.requests == []


def test_a_judge_that_always_takes_the_first_answer_gives_a_tie(tmp_path, tiny, tuned, requests_data):
    with listening(lambda _: completion("[[A]]")) as server:
        assert means(duel(tmp_path, server, tiny, tuned, requests_data))["win_rate"] == 0.5


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, "no key"), "answered 401"),
        ((200, {}), "not a chat completion"),
        (completion("Hm."), "no verdict that could be read"),
        ((500, {}), "in 2 tries"),
    ],
)
def test_a_judge_that_fails_gives_no_score(tmp_path, tiny, tuned, requests_data, reply, message, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0,))
    with listening(lambda _: reply) as server, pytest.raises(BurnishError, match=message):
        duel(tmp_path, server, tiny, tuned, requests_data)


@pytest.mark.parametrize(
    ("reply", "share"), [("B", 0), ("**A**.", 1), ("Tie: [[C]]", 0.5), ("[[A]] or [[B]]", None), ("A fine pair.", None)]
)
def test_reading_a_verdict(reply, share):
    assert read_verdict(reply) == share


def test_a_local_model_judges(tmp_path, tiny, tuned, requests_data):
    rows = [
        {"messages": [turn("user", f"{'x' * n} for a tie."), turn("assistant", "[[C]]")]} for n in range(0, 640, 40)
    ]
    settings = {"trainer": {"learning_rate": 1e-2, "num_train_epochs": 25, "warmup_steps": 0}}
    umpire = (
        run("sft", settings, tmp_path / "umpire", base=tiny, data=store(tmp_path / "rows", train=rows)).out / "model"
    )
    settings = ON_TEST | {
        "models": ["tuned"],
        "limit": 4,
        "judge": {"model": "umpire", "generation": {"max_new_tokens": 8}},
    }
    ran = run("evaluate", settings, tmp_path, base=tiny, tuned=tuned, umpire=umpire, data=requests_data)
    assert means(ran) == {"win_rate": 0.5, "unreadable": 0}
    (folder,) = tmp_path.glob("cache/verdicts/*")
    verdicts = Memo(folder.with_suffix(".jsonl")).known
    assert [verdicts[key] for key in verdicts] == [0.5] * 8


def test_a_model_is_freed_before_the_next_is_loaded(tmp_path, tiny, tuned, requests_data, monkeypatch, request):
    load, models, alive = loading._load, weakref.WeakSet(), []

    def counting(*arguments):
        model, fresh = load(*arguments)
        models.add(model)
        alive.append(len(models))
        return model, fresh

    monkeypatch.setattr(loading, "_load", counting)
    # Python's own collections come at any time, and would hide a leak now and then.
    gc.disable()
    request.addfinalizer(gc.enable)
    settings = ON_TEST | {"metrics": ["loss", "kl"], "limit": 2}
    run("evaluate", settings, tmp_path, base=tuned, data=requests_data, **{ORIGIN: tiny})
    # For the answers, for the loss, and the two that the KL compares.
    assert alive == [1, 1, 1, 2]


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_gpu_measures_a_model_in_the_type_of_its_files(tmp_path, tuned, requests_data, monkeypatch, stored):
    folder = shutil.copytree(tuned, tmp_path / "model")
    AutoModelForCausalLM.from_pretrained(tuned, dtype=stored).save_pretrained(folder)
    load, dtypes = loading._load, []
    monkeypatch.setattr(loading, "_load", lambda *given: dtypes.append(given[2]) or load(*given))
    settings, given = ON_TEST | {"metrics": ["loss", "stops"], "limit": 2}, {"base": folder, "data": requests_data}
    with pretend_gpu():
        ran = run("evaluate", settings, tmp_path, **given)
        assert dtypes == [stored, stored]
        dtypes.clear()
        run("evaluate", settings, tmp_path, resources={"precision": "bfloat16"}, **given)
        assert dtypes[0] == torch.bfloat16
    assert not ran.reporter.said("plain forward pass")
    assert means(ran) == pytest.approx(means(run("evaluate", settings, tmp_path / "cpu", **given)), abs=0.02)


def test_a_benchmark_from_a_local_file_needs_no_data(tmp_path, tuned, monkeypatch):
    monkeypatch.chdir(tmp_path)
    questions = [
        {"text": row["messages"][0]["content"], "choices": [" red.", " the", " I want"], "label": index % 3}
        for index, row in enumerate(painting_rows()[:12])
    ]
    write_lines(tmp_path / "tasks" / "rows.jsonl", questions)
    task = {
        "task": "painting",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "tasks/rows.jsonl"}, "cache_dir": "datasets"},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "tasks" / "painting.yaml").write_text(json.dumps(task))
    listed = [
        "tasks/painting.yaml",
        {"task": "tasks/painting.yaml", "shots": 2, "metric": "acc_norm", "label": "two", "limit": 6},
    ]
    ran = run("evaluate", {"data": "", "benchmarks": listed}, tmp_path, base=tuned)

    encoder, model = Encoder.load(tuned, CHAT), AutoModelForCausalLM.from_pretrained(tuned)

    def likelihood(text):
        ids = torch.tensor([encoder.tokenizer.encode(text)])
        return -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)

    right = [
        max(range(3), key=lambda i: likelihood(one["text"] + one["choices"][i])) == one["label"] for one in questions
    ]
    figures = ran.metrics["benchmarks"]["base"]
    assert list(ran.metrics) == ["benchmarks"]
    assert read_json(ran.out / "scores.json")["models"]["base"]["scores"]["benchmarks"]["painting"]["values"] == right
    assert figures["painting"]["low"] < fmean(right) == figures["painting"]["mean"] < figures["painting"]["high"]
    assert figures["two"]["n"] == 6

    write_lines(tmp_path / "tasks" / "rows.jsonl", questions[:9])
    assert (
        run("evaluate", {"data": "", "benchmarks": listed[:1]}, tmp_path, base=tuned).metrics["benchmarks"]["base"][
            "painting"
        ]["n"]
        == 9
    )
    with pytest.raises(SettingError, match=r"benchmarks\.0\.metric is f1, which the task lacks"):
        run("evaluate", {"data": "", "benchmarks": [{"task": listed[0], "metric": "f1"}]}, tmp_path, base=tuned)
