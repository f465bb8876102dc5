"""Constrain decoding to `generation.json_schema` or `generation.regex`, with llguidance."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from burnish.errors import BurnishError, SettingError
from burnish.sampling.choices import answer_ids
from burnish.sampling.generation import Generation

if TYPE_CHECKING:
    import torch

    from burnish.data.tokenization.encoder import Encoder

_PLACEHOLDER = "zqanswerqz"


def check_grammar(generation: Generation) -> None:
    """Raise a `SettingError` if llguidance cannot enforce the schema or the regular expression."""
    if problem := LLMatcher.validate_grammar(f"start: {_answer_rule(generation)}"):
        lines = problem.splitlines()
        cause = next((line for line in lines if line.startswith("error: ")), re.sub(r"^at \S+ ", "", lines[0]))
        key = "regex" if generation.regex else "json_schema"
        raise SettingError((key,), f"cannot be enforced: {cause.removeprefix('error: ')}.")


def matches(text: str, generation: Generation) -> bool:
    """Return whether a whole text meets the constraint. Python's regular expressions are of another dialect."""
    matcher = LLMatcher(LLTokenizer("byte"), f"start: {_answer_rule(generation)}", log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def lark_grammar(encoder: "Encoder", generation: Generation) -> str:
    """Return the grammar of a whole completion: the answer, what the chat template puts around it, and a stop token."""
    vocabulary = _vocabulary(encoder)
    added = set(encoder.tokenizer.get_added_vocab().values())
    # The bytes, and not the decoded text, which lacks the space that some tokenizers put before a first word.
    pieces = [b""]
    for token in answer_ids(encoder, _PLACEHOLDER)[:-1]:
        if token in added:
            pieces += [b"<[%d]>" % token, b""]
        else:
            pieces[-1] += vocabulary.decode_bytes([token])
    symbols = []
    for index, piece in enumerate(map(bytes.decode, pieces)):
        if index % 2:
            symbols.append(piece)
        else:
            texts = filter(None, piece.partition(_PLACEHOLDER))
            symbols += ["answer" if text == _PLACEHOLDER else json.dumps(text, ensure_ascii=False) for text in texts]
    stops = " | ".join(f"<[{token}]>" for token in encoder.stop_ids)
    return f"start: {' '.join(symbols)} ({stops})\nanswer: {_answer_rule(generation)}"


def new_matcher(encoder: "Encoder", generation: Generation) -> LLMatcher:
    """Return a matcher that stands at the start of a completion."""
    return LLMatcher(_vocabulary(encoder), lark_grammar(encoder, generation), log_level=0)


def mask_logits(logits: "torch.Tensor", matchers: Sequence[LLMatcher]) -> "torch.Tensor":
    """Return [rows, vocabulary] logits in which the tokens that a row's matcher forbids are impossible."""
    import torch

    # The model's vocabulary may be padded beyond the tokenizer's.
    is_forbidden = np.ones(logits.shape, dtype=bool)
    for row, matcher in zip(is_forbidden, matchers, strict=True):
        bias = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(row)]
        if matcher.is_error():
            raise BurnishError(f"The constraint in `generation` failed: {matcher.get_error().splitlines()[0]}")
        row[: len(bias)] = bias == 0
    return logits.masked_fill(torch.from_numpy(is_forbidden).to(logits.device), -torch.inf)


def _answer_rule(generation: Generation) -> str:
    if generation.regex:
        return f"/{regex_to_lark(generation.regex, use_ascii='')}/"
    assert isinstance(generation.json_schema, dict), "the schema's file has not been read"
    return f"%json {json.dumps(generation.json_schema)}"


@lru_cache(maxsize=2)
def _vocabulary(encoder: "Encoder") -> LLTokenizer:
    return LLTokenizer(encoder.tokenizer.backend_tokenizer.to_str(), eos_token=encoder.stop_ids)
