"""Continuing plain text to a fixed length, with a classifier as the reward."""

import pytest
import torch
from stage_runs import context, painting_rows, run, stage, store, turn
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification, pipeline

from burnish.data.store import read_split
from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import IGNORED, Encoder
from burnish.errors import BurnishError, SettingError
from burnish.training.rl import rollouts

PLAIN = ChatFormat(chat_template="plain")
FIXED = {"max_new_tokens": 3, "fixed_length": True}
HAPPY = {"model": "mood", "probability_of": "HAPPY"}


def make_classifier(folder, tiny, **config):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    labels = dict(enumerate(("SAD", "CALM", "HAPPY")))
    torch.manual_seed(0)
    config = BertConfig(vocab_size=len(tokenizer), id2label=labels, initializer_range=0.5, **sizes, **config)
    BertForSequenceClassification(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def given(tmp_path_factory, tiny):
    rows = [{"prompt": row["messages"][:1]} for row in painting_rows()]
    data = store(tmp_path_factory.mktemp("openings"), train=rows[:16], validation=rows[16:24])
    return {"base": tiny, "data": data, "mood": make_classifier(tmp_path_factory.mktemp("mood"), tiny), "chat": PLAIN}


def test_plain_text_has_no_markers_and_an_unfinished_completion_no_stop_token(tiny):
    encoder = Encoder.load(tiny, PLAIN)
    prompt, completion = turn("user", "Paint the"), turn("assistant", " door red.")
    assert encoder.decode(encoder.prompt({"prompt": [prompt]})) == "Paint the"
    for last, trained in ((completion, " door red.<|end|>"), (completion | {"unfinished": True}, " door red.")):
        (sequence,) = encoder.demonstration({"messages": [prompt, last]})
        assert encoder.decode(sequence.input_ids) == f"Paint the{trained}"
        assert encoder.decode(label for label in sequence.labels if label != IGNORED) == trained


@pytest.mark.parametrize("config", [{}, {"problem_type": "multi_label_classification"}], ids=["one label", "several"])
def test_the_scores_are_those_of_transformers_pipeline(tmp_path, tiny, given, config):
    mood = make_classifier(tmp_path / "mood", tiny, **config)
    rewards = [HAPPY, {"model": "mood", "probability_of": "SAD", "with_prompt": True}]
    ran = run(
        "evaluate", {"rewards": rewards, "generation": FIXED | {"temperature": 1}}, tmp_path, **given | {"mood": mood}
    )
    classify = pipeline("text-classification", str(mood), top_k=None, device="cpu")

    def probability(text, label):
        return next(one["score"] for one in classify([text])[0] if one["label"] == label)

    assert len(ran.answers) == 8
    for line in ran.answers:
        whole = line["prompt"][-1]["content"] + line["answer"]
        expected = {"HAPPY": probability(line["answer"], "HAPPY"), "SAD": probability(whole, "SAD")}
        assert line["scores"] == pytest.approx(expected, abs=1e-5)


def test_a_text_that_the_classifier_cannot_read_whole_is_unscored(tmp_path, tiny, given):
    short = make_classifier(tmp_path / "short", tiny, max_position_embeddings=4)
    with pytest.raises(BurnishError, match="scored none"):
        settings = {"rewards": [HAPPY | {"with_prompt": True}], "generation": FIXED}
        run("evaluate", settings, tmp_path, **given | {"mood": short})


@pytest.mark.parametrize(
    ("reward", "says"),
    [
        ({"model": "mood"}, "rewards.0 is a classifier. Set `probability_of` to one of its labels: SAD, CALM, HAPPY"),
        (HAPPY | {"probability_of": "HAPY"}, "rewards.0.probability_of is HAPY, which mood lacks. Did you mean HAPPY"),
        (HAPPY | {"model": "base"}, "rewards.0.model is base, which is not a text classifier"),
    ],
)
def test_check_finds_a_wrong_label(tmp_path, given, reward, says):
    with pytest.raises(SettingError, match=says):
        stage("grpo", {"rewards": [reward]}).estimate_on_data(context(tmp_path, **given))


def test_a_fixed_length_does_not_trip_the_guard_against_cut_off_completions(tmp_path, given, monkeypatch):
    monkeypatch.setattr(rollouts, "PATIENCE", 1)
    settings = {"rewards": [HAPPY], "batch_size": 4, "validation": True, "trainer": {"num_generations": 2}}
    with pytest.raises(BurnishError, match=r"cut off .* `generation.fixed_length: true`"):
        run("grpo", settings | {"generation": {"max_new_tokens": 3}}, tmp_path / "cut", **given)
    assert run("grpo", settings | {"generation": FIXED}, tmp_path / "fixed", **given).metrics["steps"] == 4


def test_sampled_continuations_are_kept_and_marked_as_unfinished(tmp_path, given):
    ran = run("sample", {"rewards": [HAPPY], "generation": FIXED}, tmp_path, **given)
    pairs = list(read_split(ran.out / "data", "train"))
    assert len(pairs) == 16
    stop = Encoder.load(given["base"], PLAIN).stop_ids[0]
    goes_on = {line["answer"]: line["token_ids"][-1] != stop for line in ran.answers}
    for pair in pairs:
        for (side,) in (pair["chosen"], pair["rejected"]):
            assert side.get("unfinished", False) == goes_on[side["content"]]
