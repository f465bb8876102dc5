"""Every chat template that the installed TRL ships is right or refused, and its completions are read back."""

import re
from collections import Counter
from contextlib import suppress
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
from burnish.recipe.document import parse_yaml
from burnish.scoring.responses import parse_response, require_readable_calls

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


def shows_every_part(tokenizer, record):
    """Whether Transformers writes every part of each prompt and answer with this template."""
    options = {"tools": record.get("tools"), "tokenize": False}
    for before, answer in turns_of(record):
        try:
            prompt = tokenizer.apply_chat_template(before, add_generation_prompt=True, **options)
            answered = tokenizer.apply_chat_template([*before, answer], **options)
        except (jinja2.TemplateError, TypeError):
            return False
        if words(prompt) != words([before, record.get("tools")]) or not words(answer) <= words(answered):
            return False
    return True


def in_its_form(tokenizer, messages):
    """The messages as this template reads them. Some vision models' lose text that is not in a list of parts."""
    with suppress(jinja2.TemplateError, TypeError):
        if words(tokenizer.apply_chat_template([user("SaidA")], [], tokenize=False)):
            return messages
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]


def assert_right(encoder, record, sequences):
    tokenizer, tools, arguments = encoder.tokenizer, record.get("tools"), record.get("chat_template_kwargs", {})
    runs = [(one, start, end) for one in sequences for start, end in spans(one)]
    for (before, answer), (sequence, start, end) in zip(turns_of(record), runs, strict=True):
        prompt, (*body, stop) = sequence.input_ids[:start], sequence.labels[start:end]
        with suppress(TypeError):  # a few templates want a call's arguments as JSON text
            shown = in_its_form(tokenizer, before)
            assert prompt == plain_ids(tokenizer, shown, tools=tools, add_generation_prompt=True, **arguments)
        assert prompt == encoder.prompt(record | {"prompt": before})
        assert sequence.input_ids[start:end] == [*body, stop]
        assert stop in encoder.stop_ids
        assert not set(body) & set(encoder.stop_ids)

        parsed = parse_response(encoder, record, prompt, [*body, stop])
        assert (parsed.reasoning or None, parsed.content) == (answer.get("reasoning_content"), answer["content"])
        assert [call["function"] for call in parsed.tool_calls] == [
            call["function"] for call in answer.get("tool_calls", ())
        ]

        # The stop is what the template writes next: at the end of this turn, or to open the following one.
        following = tool_result("more") if "tool_calls" in answer else user("more")
        with suppress(TypeError):
            shown = in_its_form(tokenizer, [*before, answer, following])
            continued = tokenizer.apply_chat_template(shown, tools, tokenize=False, **arguments)
            answered = tokenizer.apply_chat_template(shown[:-1], tools, tokenize=False, **arguments)
            last_word = max(words(answer))
            assert tokenizer.decode(stop) in answered.rpartition(last_word)[2] + continued.rpartition(last_word)[2]


def outcome(name, record, encoder, tokenizer):
    try:
        sequences = encoder.demonstration(record)
    except UserError as reason:
        assert "chat template" in str(reason)
        if advice := re.search(r"`template_args: (.*?)`", str(reason)):
            advised = record | {"chat_template_kwargs": parse_yaml(advice[1])}
            assert_right(encoder, advised, encoder.demonstration(advised))
            return "right"
        assert not shows_every_part(tokenizer, record), f"{name} was refused, though it can be trained"
        return "refused"
    assert_right(encoder, record, sequences)
    return "right"


def outcomes(name):
    tokenizer = tokenizer_for(TEMPLATES[name].read_text(encoding="utf-8"))
    try:
        encoder = Encoder(tokenizer, ChatFormat())
    except UserError:
        assert not shows_every_part(tokenizer, RECORDS["single-turn"])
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


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("deepseek_r1_distill", assistant("B", reasoning_content="A"), "A\n</think>\n\nB"),
        ("deepseek_r1_distill", assistant("<think>\nA</think>B"), "A</think>B"),
        ("deepseek_r1_distill", assistant("B"), "</think>\n\nB"),
        ("glm4_7", assistant("B"), "</think>B"),
        ("gemma4_v10", assistant("B"), "B"),
        (
            "gptoss",
            assistant("B", reasoning_content="A"),
            "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>final<|message|>B",
        ),
        ("template_opens_and_strips_thought", assistant("<think>\nHm.\n</think>red"), "Hm.\n</think>red"),
        ("template_empty_thought", assistant("red"), "red"),
    ],
)
def test_a_completion_continues_the_true_prompt_of_a_reasoning_model(name, answer, expected):
    file = TEMPLATES.get(name, Path(__file__).with_name("templates") / f"{name}.jinja")
    encoder = Encoder(tokenizer_for(file.read_text(encoding="utf-8")), ChatFormat())
    prompt, completion = encoder.completion({"prompt": [user("Q")]}, [answer])
    assert prompt == plain_ids(encoder.tokenizer, [user("Q")], add_generation_prompt=True)
    assert encoder.decode(completion[:-1]) == expected


def test_the_advice_for_reasoning_under_a_prompt_that_turns_it_off_works():
    record = RECORDS["with reasoning"]
    with pytest.raises(UserError, match="enable_thinking: true"):
        encoder_for("gemma4_v10").demonstration(record)
    encoder = encoder_for("gemma4_v10", template_args={"enable_thinking": True})
    assert_right(encoder, record, encoder.demonstration(record))


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "qwen3_coder_v2",
        "llama3_2",
        "gptoss",
        "glm4_7",
        "mistral_large_4",
        "gemma4",
        "deepseekv3_v5",
        "deepseekv4_1_flash",
        "lfm2_v2",
    ],
)
def test_a_call_with_arguments_of_every_type_is_read_back(name):
    arguments = {"city": "Mill, Quay: {x}", "zip": "75001", "days": 7, "hot": True, "at": ["a", "b"], "box": {"x": 1.5}}
    tools = weather_tools()
    tools[0]["function"]["parameters"]["properties"]["zip"] = {"type": "string", "description": "Code"}
    encoder, row = encoder_for(name), {"prompt": [user("Q")], "tools": tools}
    if name == "deepseekv3_v5":  # it leaves the list of tools to the system prompt
        del row["tools"]
    parsed = parse_response(encoder, row, *encoder.completion(row, [tool_call(**arguments)]))
    assert parsed.calls == [("weather", arguments)]


def test_reasoning_that_the_prompt_opened_has_no_answer_until_it_closes():
    encoder, row = encoder_for("qwen3_5_think"), {"prompt": [user("Q")]}

    def parsed(text, row=row):
        response = parse_response(
            encoder, row, encoder.prompt(row), encoder.tokenizer.encode(text, add_special_tokens=False)
        )
        return response.reasoning, response.reply, response.is_finished

    assert parsed("Is it 8?") == ("Is it 8?", "", False)
    assert parsed("Is it 8?\n</think>\n\n9") == ("Is it 8?", "9", True)
    assert parsed("9", row | {"chat_template_kwargs": {"enable_thinking": False}}) == (None, "9", True)


def test_a_tokenizers_own_response_template_reads_a_form_that_burnish_does_not_know():
    template = TEMPLATES["qwen2_5"].read_text().replace('{"name": "', '{"do": "')
    encoder = Encoder(tokenizer_for(template), ChatFormat())
    with pytest.raises(UserError, match="cannot read back"):
        require_readable_calls(encoder)
    call = {"function": {"name": "{content.do}", "arguments": "{content.arguments}"}}
    calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json", "transform": call}
    encoder.tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls}}
    require_readable_calls(encoder)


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
