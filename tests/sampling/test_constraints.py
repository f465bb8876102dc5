"""Decoding under `choices`, `json_schema` and `regex`."""

import json
import re

import pytest
import torch
from labelling import COLOURS, colour_rows, unlabelled
from stage_runs import CHAT, Recorder, run, turn
from transformers import AutoModelForCausalLM

from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import SettingError
from burnish.kinds import constraints
from burnish.models.hardware import Hardware
from burnish.models.source import ModelSource
from burnish.sampling.generation import Generation, SampleRequest
from burnish.sampling.sampler import load_sampler
from burnish.tracking.flavours import save_for_mlflow

ROWS = unlabelled(colour_rows())[:12]
# Some start alike, and one is the start of another.
CHOICES = ["red", "red door", "green", "a colour of many tokens"]
SCHEMA = {
    "type": "object",
    "properties": {"wet": {"type": "boolean"}, "colour": {"enum": COLOURS}},
    "required": ["wet", "colour"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


def sampled(model, generation, chat=CHAT, shared_prefix=True, rows=ROWS):
    encoder = Encoder.load(model, chat)
    sampler = load_sampler(ModelSource(str(model)), encoder, Hardware.named("cpu"), shared_prefix, Recorder())
    requests = [SampleRequest(encoder.prompt(row), (0, index)) for index, row in enumerate(rows)]
    return encoder, sampler, sampler(requests, Generation(**generation))


def log_prob(model, prompt, answer):
    labels = torch.tensor([[-100] * len(prompt) + answer])
    return -model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)


@pytest.mark.parametrize("shared_prefix", [True, False])
def test_each_choice_gets_the_probability_that_a_plain_pass_gives_it(labeller, shared_prefix):
    encoder, _, completions = sampled(labeller, {"choices": CHOICES}, shared_prefix=shared_prefix)
    model = AutoModelForCausalLM.from_pretrained(labeller)
    for row, completion in zip(ROWS, completions, strict=True):
        totals = [log_prob(model, *encoder.completion(row, [turn("assistant", choice)])) for choice in CHOICES]
        expected = torch.tensor(totals).softmax(0)
        assert list(completion.probabilities.values()) == pytest.approx(expected.tolist(), rel=1e-3)
        assert encoder.answer(completion) == CHOICES[expected.argmax()]


def test_the_engine_computes_a_prompt_once_for_all_choices(labeller):
    encoder, sampler, _ = sampled(labeller, {"choices": COLOURS}, rows=ROWS[:1])
    before, prompt = sampler.engine.distinct_tokens, encoder.prompt(ROWS[0])
    sampler([SampleRequest(prompt, (0,))], Generation(choices=COLOURS))
    choices = sum(len(encoder.tokenizer.encode(colour)) for colour in COLOURS)
    assert len(prompt) < sampler.engine.distinct_tokens - before <= len(prompt) + choices


def test_choices_are_sampled_by_their_probabilities(tiny):
    encoder, _, completions = sampled(tiny, {"choices": ["red", "blue"], "temperature": 1}, rows=ROWS[:1] * 400)
    share = [encoder.answer(one) for one in completions].count("red") / 400
    assert 0.1 < share == pytest.approx(completions[0].probabilities["red"], abs=0.08)


def test_an_unconstrained_completions_confidence_is_its_probability(tuned):
    encoder, _, completions = sampled(tuned, {"max_new_tokens": 20})
    model = AutoModelForCausalLM.from_pretrained(tuned)
    expected = [log_prob(model, encoder.prompt(row), list(one)) for row, one in zip(ROWS, completions, strict=True)]
    assert [one.confidence for one in completions] == pytest.approx(torch.tensor(expected).exp().tolist(), rel=1e-3)


@pytest.mark.parametrize("shared_prefix", [True, False])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_random_model_meets_a_schema_and_a_regex(tiny, shared_prefix, temperature):
    encoder, _, completions = sampled(tiny, {"json_schema": SCHEMA, "temperature": temperature}, CHAT, shared_prefix)
    assert {tuple(json.loads(encoder.answer(one))) for one in completions} == {("wet", "colour")}
    pattern = r"[A-C]/[0-9]{2,4}é"
    encoder, _, completions = sampled(tiny, {"regex": pattern, "temperature": temperature}, CHAT, shared_prefix)
    assert all(re.fullmatch(pattern, encoder.answer(one)) and one[-1] in encoder.stop_ids for one in completions)


def test_what_the_template_puts_around_an_answer_is_generated_too(tiny, tmp_path):
    (tmp_path / "template.jinja").write_text(
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}<|pad|> {{ m.content }} "
        "{% else %}{{ m.content }}{% endif %}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    chat = ChatFormat(chat_template=str(tmp_path / "template.jinja"))
    encoder, _, completions = sampled(tiny, {"regex": "7"}, chat)
    assert {encoder.decode(one) for one in completions} == {"<|pad|> 7 <|end|>"}


def test_a_constraint_that_cannot_be_enforced_is_refused_by_name(tmp_path):
    with pytest.raises(SettingError, match=r"generation.regex cannot be enforced: look-around"):
        constraints.verify(Generation(regex="(?=a)b"), tmp_path)
    (tmp_path / "schema.json").write_text('{"type": "text"}')
    with pytest.raises(SettingError, match=r"generation.json_schema cannot be enforced"):
        constraints.verify(Generation(json_schema="schema.json"), tmp_path)


def test_labels_come_from_the_training_rows_and_cached_probabilities_come_back(tmp_path, tiny, colours_data):
    settings = {"rewards": ["exact_match"], "generation": {"choices": "labels"}}
    first = run("evaluate", settings, tmp_path, base=tiny, data=colours_data).answers
    assert {tuple(line["probabilities"]) for line in first} == {tuple(COLOURS)}
    again = run("evaluate", settings, tmp_path, base=tiny, data=colours_data)
    assert again.reporter.said("Reusing 40 completions") and again.answers == first


@pytest.mark.parametrize("constraint", [{"choices": CHOICES}, {"json_schema": SCHEMA}], ids=["choices", "schema"])
def test_a_released_model_keeps_its_constraint_in_mlflow(tmp_path, labeller, constraint):
    import mlflow.pyfunc

    save_for_mlflow(labeller, tmp_path / "released", "", json.dumps(constraint))
    encoder, _, completions = sampled(labeller, constraint)
    texts = [row["prompt"][0]["content"] for row in ROWS]
    assert mlflow.pyfunc.load_model(str(tmp_path / "released")).predict(texts) == list(map(encoder.answer, completions))
