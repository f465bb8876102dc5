"""Which tokens of a record are trained on."""

import pytest
from tiny_tokenizers import (
    REWRITING,
    STYLES,
    TURNS,
    assistant,
    plain_ids,
    spans,
    supervised,
    system,
    tiny_encoder,
    tool_call,
    tool_result,
    user,
    weather_tools,
)

from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import IGNORED, Unencodable
from burnish.errors import UserError

CHAT = [system("be brief"), user("one?"), assistant("first"), user("two?"), assistant("second")]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("template", [TURNS, REWRITING], ids=["appending", "rewriting"])
def test_each_answer_follows_the_tokens_of_its_prompt_at_inference(template, style):
    encoder = tiny_encoder(template, style=style)
    sequences = encoder.demonstration({"messages": CHAT})

    trained_prompts = [one.input_ids[:start] for one in sequences for start, _ in spans(one)]

    assert trained_prompts == [encoder.prompt({"prompt": CHAT[:end]}) for end in (2, 4)]
    assert trained_prompts == [plain_ids(encoder.tokenizer, CHAT[:end], add_generation_prompt=True) for end in (2, 4)]


@pytest.mark.parametrize("style", STYLES)
def test_a_token_never_spans_the_end_of_the_prompt(style):
    encoder = tiny_encoder(style=style)
    messages = [user("one?"), assistant("\n\nthe answer")]
    prompt = encoder.prompt({"prompt": messages[:1]})
    assert plain_ids(encoder.tokenizer, messages)[: len(prompt)] != prompt

    (sequence,) = encoder.demonstration({"messages": messages})

    assert sequence.input_ids[: len(prompt)] == prompt
    assert supervised(encoder, [sequence]) == [["\n\nthe answer<|close|>"]]


@pytest.mark.parametrize(
    ("supervise", "expected"),
    [
        ("assistant", ["first<|close|>", "second<|close|>"]),
        ("last", ["second<|close|>"]),
        (
            "all",
            [
                "<|open|>system\nbe brief<|close|>\n<|open|>user\none?<|close|>\n<|open|>assistant\n"
                "first<|close|>\n<|open|>user\ntwo?<|close|>\n<|open|>assistant\nsecond<|close|>"
            ],
        ),
    ],
)
def test_supervise_chooses_the_turns_without_generation_markers(supervise, expected):
    encoder = tiny_encoder()
    assert supervised(encoder, encoder.demonstration({"messages": CHAT}, supervise)) == [expected]


def test_the_stop_token_is_supervised_when_it_is_also_the_pad_token():
    encoder = tiny_encoder(eos_token="<|close|>", pad_token="<|close|>")
    (sequence,) = encoder.demonstration({"messages": CHAT})

    assert encoder.stop_ids == [encoder.pad_id]
    assert [sequence.labels[end - 1] for _, end in spans(sequence)] == [encoder.pad_id] * 2
    assert sequence.labels.count(encoder.pad_id) == 2


def test_a_template_that_writes_no_stop_token_is_given_the_eos():
    template = (
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    encoder = tiny_encoder(template)
    assert supervised(encoder, encoder.demonstration({"messages": CHAT})) == [
        ["first\n</s>"],
        ["second\n</s>"],
    ]


def test_a_template_that_rewrites_earlier_turns_gives_one_sequence_a_turn():
    encoder = tiny_encoder(REWRITING)
    messages = [
        user("one?"),
        assistant("first", reasoning_content="hm"),
        user("two?"),
        assistant("second", reasoning_content="ah"),
    ]
    sequences = encoder.demonstration({"messages": messages})

    assert supervised(encoder, sequences) == [
        ["<think>hm</think>first<|close|>"],
        ["<think>ah</think>second<|close|>"],
    ]
    assert "hm" not in encoder.decode(sequences[1].input_ids)


@pytest.mark.parametrize("supervise", ["assistant", "last", "all"])
def test_a_turn_of_weight_zero_is_context_only(supervise):
    encoder = tiny_encoder()
    messages = [user("one?"), assistant("wrong", weight=0), user("two?"), assistant("right")]
    (sequence,) = encoder.demonstration({"messages": messages}, supervise)

    (runs,) = supervised(encoder, [sequence])
    assert "wrong" in encoder.decode(sequence.input_ids)
    assert "wrong" not in "".join(runs)
    assert runs[-1].endswith("right<|close|>")


@pytest.mark.parametrize(("template", "opening"), [(REWRITING, [user("one?")]), (TURNS, [])])
def test_supervising_all_refuses_a_turn_of_weight_zero_that_it_cannot_leave_out(template, opening):
    messages = [*opening, assistant("wrong", weight=0), user("two?"), assistant("right")]
    with pytest.raises(Unencodable, match="weight: 0"):
        tiny_encoder(template).demonstration({"messages": messages}, "all")


@pytest.mark.parametrize(
    "messages",
    [[user("one?")], [user("one?"), assistant("first", weight=0)], [assistant("hello"), user("one?")]],
)
def test_an_empty_mask_is_an_error(messages):
    with pytest.raises(Unencodable, match="no assistant turn to learn from"):
        tiny_encoder().demonstration({"messages": messages})


@pytest.mark.parametrize(
    ("template", "record", "lost"),
    [
        (
            TURNS.replace("in messages", "in messages if m.role != 'system'"),
            {"messages": CHAT},
            r"the text of message 1 \(system\)",
        ),
        (TURNS, {"messages": [user("sky?"), tool_call(city="Oslo")]}, "a tool call of message 2"),
        (TURNS, {"messages": CHAT, "tools": weather_tools()}, "the list of tools"),
        (TURNS, {"messages": [user("a"), assistant("b", reasoning_content="c")]}, "the reasoning of"),
    ],
)
def test_a_template_that_drops_part_of_a_conversation_is_an_error(template, record, lost):
    with pytest.raises(UserError, match=f"drops {lost}") as raised:
        tiny_encoder(template).demonstration(record)
    # An Unencodable row would only be counted, and the run would go on.
    assert not isinstance(raised.value, Unencodable)


def test_a_dropped_message_is_an_error_at_inference_and_in_scoring_too():
    encoder = tiny_encoder(TURNS.replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(UserError, match="drops the text of message 1"):
        encoder.prompt({"prompt": CHAT[:2]})
    with pytest.raises(UserError, match="drops the text of message 1"):
        encoder.conversation(CHAT)


def test_a_template_that_cuts_an_answer_is_refused():
    encoder = tiny_encoder(TURNS.replace("m.content", "m.content.split('###')[-1]"))
    with pytest.raises(Unencodable, match="leaves out part of a completion"):
        encoder.demonstration({"messages": [user("one?"), assistant("pondering###first")]})


def test_a_generation_prompt_that_training_would_not_see_is_refused():
    encoder = tiny_encoder(TURNS.replace("assistant\n{% endif", "assistant\nSure: {% endif"))
    with pytest.raises(Unencodable, match="would not match inference"):
        encoder.demonstration({"messages": CHAT})


def test_tool_calls_are_supervised_and_their_results_are_not():
    encoder = tiny_encoder(None, ChatFormat(chat_template="chatml"))
    messages = [user("sky?"), tool_call(city="Oslo"), tool_result("rain"), assistant("wet")]
    sequences = encoder.demonstration({"messages": messages, "tools": weather_tools()})

    call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call><|im_end|>'
    assert supervised(encoder, sequences) == [[call, "wet<|im_end|>"]]


def test_a_pair_shares_the_prompt_of_inference():
    encoder = tiny_encoder()
    record = {"prompt": CHAT[:4], "chosen": [assistant("good")], "rejected": [assistant("bad")]}
    prompt, *sides = encoder.pair(record)

    assert prompt == encoder.prompt(record)
    assert [encoder.decode(side) for side in sides] == ["good<|close|>", "bad<|close|>"]


def test_a_pair_whose_sides_become_equal_is_refused():
    encoder = tiny_encoder(TURNS.replace("m.content", "m.content | trim"))
    with pytest.raises(Unencodable, match="same tokens"):
        encoder.pair({"prompt": CHAT[:2], "chosen": [assistant("same")], "rejected": [assistant("same ")]})


def test_a_side_that_holds_others_turns_is_refused():
    with pytest.raises(Unencodable, match="not one assistant turn"):
        tiny_encoder().pair({"prompt": CHAT[:2], "chosen": CHAT[2:], "rejected": [assistant("bad")]})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"chosen": [assistant("a")], "rejected": [assistant("b")]}, [["a<|close|>"], ["b<|close|>"]]),
        ({"completion": [assistant("a")], "label": False}, [["a<|close|>"]]),
        ({"completions": ["a", "b"], "labels": [True, False]}, [["a\nb<|close|>"]]),
        ({}, [[]]),
    ],
)
def test_every_shape_of_record_has_sequences(fields, expected):
    encoder = tiny_encoder()
    assert supervised(encoder, encoder.sequences({"prompt": CHAT[:2], **fields})) == expected


@pytest.mark.parametrize(("adds_bos", "expected"), [(True, "<s>plain</s>"), (False, "plain</s>")])
def test_raw_text_is_all_supervised_and_needs_no_template(adds_bos, expected):
    encoder = tiny_encoder(None, adds_bos=adds_bos)
    (sequence,) = encoder.demonstration({"text": "plain"})

    assert encoder.decode(sequence.input_ids) == expected
    assert IGNORED not in sequence.labels


def test_a_sampled_answer_loses_what_the_template_puts_around_it():
    wrapped = "{{ '<reply>' ~ m.content ~ '<|done|>' if m.role == 'assistant' else m.content }}"
    encoder = tiny_encoder(TURNS.replace("{{ m.content }}", wrapped))
    (sequence,) = encoder.demonstration({"messages": CHAT[:3]})
    sampled = [label for label in sequence.labels if label != IGNORED]

    assert encoder.decode(sampled) == "<reply>first<|done|><|close|>"
    assert encoder.answer([*sampled, *sampled]) == "first"
