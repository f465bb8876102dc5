"""Every chat template that the installed TRL ships is right or refused, judged by Transformers alone."""

import re
from collections import Counter
from pathlib import Path

import jinja2
import pytest
from tiny_tokenizers import (
    assistant,
    plain_ids,
    spans,
    supervised,
    system,
    tokenizer_for,
    tool_call,
    tool_result,
    user,
    weather_tools,
)

from burnish.data.tokenization.chat import ChatFormat, named_templates
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import UserError

TEMPLATES = {name: path for name, path in named_templates().items() if name not in ("chatml", "plain")}
DOCS = Path(__file__).parents[3] / "docs" / "concepts" / "tokens.md"

# Each part says one word of this form, so that it can be found wherever a template puts it.
WORD = re.compile(r"Said[A-Z]\b")
RECORDS = {
    "single-turn": {"messages": [user("SaidA"), assistant("SaidB")]},
    "multi-turn": {"messages": [user("SaidA"), assistant("SaidB"), user("SaidC"), assistant("SaidD")]},
    "with tools": {
        "messages": [user("SaidA"), tool_call(city="SaidB"), tool_result("SaidC"), assistant("SaidD")],
        "tools": weather_tools("SaidE"),
    },
    "with reasoning": {"messages": [user("SaidA"), assistant("SaidC", reasoning_content="SaidB")]},
}


def words(value):
    return set(WORD.findall(str(value)))


def turns_of(record):
    """Each answer, with the messages before it."""
    messages = record["messages"]
    return [(messages[:index], turn) for index, turn in enumerate(messages) if turn["role"] == "assistant"]


def can_be_trained(tokenizer, record):
    """Whether the template writes every part, and each prompt the same with and without its answer."""
    options = {"tools": record.get("tools"), "tokenize": False}
    for before, answer in turns_of(record):
        try:
            prompt = tokenizer.apply_chat_template(before, add_generation_prompt=True, **options)
            answered = tokenizer.apply_chat_template([*before, answer], **options)
        except (jinja2.TemplateError, TypeError):
            return False
        if not answered.startswith(prompt) or words(answered) != words([before, answer, record.get("tools")]):
            return False
    return True


def assert_right(encoder, record, sequences):
    tokenizer, tools = encoder.tokenizer, record.get("tools")
    runs = [(one, start, end) for one in sequences for start, end in spans(one)]
    for (before, answer), (sequence, start, end) in zip(turns_of(record), runs, strict=True):
        prompt, (*body, stop) = sequence.input_ids[:start], sequence.labels[start:end]
        assert prompt == plain_ids(tokenizer, before, tools=tools, add_generation_prompt=True)
        assert prompt == encoder.prompt({"prompt": before, "tools": tools})
        assert sequence.input_ids[start:end] == [*body, stop]
        assert words(tokenizer.decode(body)) == words(answer)
        assert stop in encoder.stop_ids
        assert not set(body) & set(encoder.stop_ids)

        # The stop is what the template writes next: at the end of this turn, or to open the following one.
        following = tool_result("more") if "tool_calls" in answer else user("more")
        answered = tokenizer.apply_chat_template([*before, answer], tools, tokenize=False)
        if answered == tokenizer.decode(prompt + body):
            continued = tokenizer.apply_chat_template([*before, answer, following], tools, tokenize=False)
            assert continued.rpartition(max(words(answer)))[2].count(tokenizer.decode(stop)) == 1
        else:
            assert answered.startswith(tokenizer.decode([*prompt, *body, stop]))


def outcome(name, record, encoder, tokenizer):
    try:
        sequences = encoder.demonstration(record)
    except UserError as reason:
        assert "chat template" in str(reason)
        assert not can_be_trained(tokenizer, record), f"{name} was refused, though it can be trained"
        return "refused"
    assert can_be_trained(tokenizer, record)
    assert_right(encoder, record, sequences)
    return "right"


def outcomes(name):
    tokenizer = tokenizer_for(TEMPLATES[name].read_text(encoding="utf-8"))
    try:
        encoder = Encoder(tokenizer, ChatFormat())
    except UserError:
        assert not can_be_trained(tokenizer, RECORDS["single-turn"])
        return dict.fromkeys(RECORDS, "refused")
    return {kind: outcome(name, record, encoder, tokenizer) for kind, record in RECORDS.items()}


@pytest.mark.slow
def test_every_template_is_right_or_refused_and_the_docs_give_the_counts():
    counts = Counter(result for name in TEMPLATES for result in outcomes(name).items())

    docs = DOCS.read_text(encoding="utf-8")
    rows = [f"| {kind} | {counts[kind, 'right']} | {counts[kind, 'refused']} |" for kind in RECORDS]
    assert "\n".join(rows) in docs, rows
    assert f"ships {len(TEMPLATES)} chat templates" in docs


def encoder_for(name, **settings):
    return Encoder(tokenizer_for(TEMPLATES[name].read_text(encoding="utf-8")), ChatFormat(**settings))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3_2", [["SaidB<|eot_id|>", "SaidD<|eot_id|>"]]),
        ("gemma3", [["SaidB<end_of_turn>", "SaidD<end_of_turn>"]]),
        ("mistral", [[" SaidB</s>", " SaidD</s>"]]),
        ("phi3", [["SaidB<|end|>", "SaidD<|end|>"]]),
        ("glm4moe", [[f"\n<think></think>\nSaid{letter}<|user|>" for letter in "BD"]]),
        ("qwen3", [[f"<think>\n\n</think>\n\nSaid{letter}<|im_end|>"] for letter in "BD"]),
        ("gptoss", [[f"<|channel|>final<|message|>Said{letter}<|return|>"] for letter in "BD"]),
        ("cohere2", [[f"Said{letter}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>" for letter in "BD"]]),
    ],
)
def test_well_known_formats_end_their_turns_as_expected(name, expected):
    encoder = encoder_for(name)
    sequences = encoder.demonstration(RECORDS["multi-turn"])

    assert supervised(encoder, sequences) == expected
    assert encoder.answer(sequences[0].labels[slice(*spans(sequences[0])[0])]) == "SaidB"


@pytest.mark.parametrize("name", ["glm4_7", "nemotron_3_nano"])
def test_turning_thinking_off_mends_a_refusal(name):
    record = RECORDS["multi-turn"]
    with pytest.raises(UserError, match="turn thinking off"):
        encoder_for(name).demonstration(record)

    encoder = encoder_for(name, template_args={"enable_thinking": False})
    assert_right(encoder, record, encoder.demonstration(record))


@pytest.mark.wide
@pytest.mark.parametrize("name", TEMPLATES)
def test_saved_defaults_equal_explicit_ones(name):
    plain, chat = tokenizer_for(TEMPLATES[name].read_text(encoding="utf-8")), [user("SaidA")]
    try:
        expected = plain_ids(plain, [system("SaidB"), *chat], add_generation_prompt=True, enable_thinking=False)
    except jinja2.TemplateError:
        pytest.skip("the template takes no system prompt of plain text")

    encoder = encoder_for(name, system="SaidB", template_args={"enable_thinking": False})
    assert plain_ids(encoder.tokenizer, chat, add_generation_prompt=True) == expected
