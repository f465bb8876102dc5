"""Seeded properties of tokens and masks, over awkward text."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_tokenizers import (
    MARKERS,
    REWRITING,
    STYLES,
    TURNS,
    assistant,
    plain_ids,
    spans,
    tiny_encoder,
    tiny_tokenizer,
    user,
)
from tokenizers import AddedToken

from burnish.data.tokenization.text_tokenizer import TextTokenizer

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
cached_encoder = cache(tiny_encoder)

PLAIN = ["the", " the", "answer", " ", "  ", "\n", "\n\n", "\t", "'s", "2024", ".", "é", "assistant\n", "{{"]
TYPED = [*MARKERS, "<s>", "</s>", "<|", "close|>"]


def texts(pieces):
    return st.lists(st.sampled_from(pieces), max_size=8).map("".join)


@st.composite
def conversations(draw, pieces):
    messages = []
    for weight in [*draw(st.lists(st.sampled_from([0, 1]), max_size=3)), 1]:
        messages += [user(draw(texts(pieces))), assistant(draw(texts(pieces)), weight=weight)]
    return messages


def learned_turns(messages):
    return [index for index, message in enumerate(messages) if message.get("weight")]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("template", "opening"), [(TURNS, ""), (REWRITING, "<think></think>")], ids=["a", "r"])
@seeded
@given(messages=conversations(PLAIN + TYPED), supervise=st.sampled_from(["assistant", "last"]))
def test_exactly_the_answers_are_learned_each_after_its_prompt(template, opening, style, messages, supervise):
    encoder = cached_encoder(template, style=style)
    opener, closer = encoder.tokenizer.convert_tokens_to_ids(list(MARKERS))
    runs = [(one, *span) for one in encoder.demonstration({"messages": messages}, supervise) for span in spans(one)]
    turns = learned_turns(messages)[-1 if supervise == "last" else 0 :]

    for index, (sequence, start, end) in zip(turns, runs, strict=True):
        prompt, answer = sequence.input_ids[:start], sequence.labels[start:end]
        assert len(sequence.input_ids) == len(sequence.labels)
        assert prompt == encoder.prompt({"prompt": messages[:index]})
        assert answer == sequence.input_ids[start:end]
        expected = encoder.decode(prompt) + opening + messages[index]["content"] + "<|close|>"
        assert encoder.decode(prompt + answer) == expected
        controls = [token for token in prompt + answer if token in encoder.tokenizer.added_tokens_decoder]
        assert controls == [opener, closer] * (index + 1)


@pytest.mark.parametrize("style", STYLES)
@seeded
@given(messages=conversations(PLAIN))
def test_without_typed_markers_the_tokens_are_those_of_transformers(style, messages):
    encoder = cached_encoder(TURNS, style=style)
    assert encoder.conversation(messages) == plain_ids(encoder.tokenizer, messages)
    assert encoder.prompt({"prompt": messages[:-1]}) == plain_ids(
        encoder.tokenizer, messages[:-1], add_generation_prompt=True
    )


ADDED = [
    AddedToken("<|left|>", lstrip=True, special=True, normalized=False),
    AddedToken("<|right|}", rstrip=True, special=True, normalized=False),
    *MARKERS,
]


@cache
def awkward_tokeniser(style):
    backend = tiny_tokenizer(style=style, special=ADDED, ordinary=["the answer", "   "]).backend_tokenizer
    return backend, TextTokenizer(backend, written="".join(map(str, ADDED)))


@pytest.mark.parametrize("style", STYLES)
@settings(seeded, max_examples=200)
@given(text=texts([*PLAIN, *TYPED, *map(str, ADDED), " answer", "\xa0", "\x1c", "語", "\r\n"]))
def test_remembering_turns_and_words_changes_no_token(style, text):
    backend, tokeniser = awkward_tokeniser(style)
    assert tokeniser.encode(text) == backend.encode(text, add_special_tokens=False).ids
