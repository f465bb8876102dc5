"""Tokenise each distinct word once, for tokenizers that treat a word alike wherever it stands.

Most of a fast tokenizer's time goes into splitting text, not into merging, and a lookup skips both. With SmolLM2's
tokenizer this saves about a fifth of the CPU time of encoding a split of a few thousand rows.
"""

import json
import re
from itertools import chain, product

from tokenizers import Tokenizer, models

_REMEMBERED_WORDS = 200_000
_LONGEST_REMEMBERED = 40
# One of each sort of text that pre-tokenizers tell apart.
_SAMPLES = (
    "the",
    "of",
    "A",
    "7",
    "2024",
    ".",
    "?!",
    "'",
    "'s",
    "/",
    "_",
    "-",
    "é",
    "e\u0301",
    "語",
    "\U0001f642",
)


def token_ids(backend: Tokenizer, text: str) -> list[int]:
    """Return the token ids of `text`, without special tokens."""
    # Only the batch call has a form that skips computing offsets.
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


class WordCache(dict[str, tuple[int, ...]]):
    """A cache from each word to the tokens that it has after a space. Use it only if `keeps_words_apart`."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        # An added token can hold a space, or swallow the one after it. Never split after the character before that.
        binding: set[str] = set()
        for token in backend.get_added_tokens_decoder().values():
            matched_text = token.content + " " if token.rstrip else token.content
            binding.update(re.findall(r"(\S) ", matched_text))
        # A space that follows neither another space nor a binding character.
        self._gap = re.compile(rf" (?<=[^\s{re.escape(''.join(sorted(binding)))}] )")

    def encode(self, text: str) -> list[int]:
        """Return the same ids as `token_ids`, looking up each word but the first."""
        first, *words = self._gap.split(text)
        return [*token_ids(self._backend, first), *chain.from_iterable(map(self.__getitem__, words))]

    def __missing__(self, word: str) -> tuple[int, ...]:
        ids = tuple(token_ids(self._backend, " " + word))
        if len(word) <= _LONGEST_REMEMBERED:
            if len(self) >= _REMEMBERED_WORDS:
                self.clear()
            self[word] = ids
        return ids


def keeps_words_apart(backend: Tokenizer) -> bool:
    """Return whether the tokenizer always splits text before the space that follows a word.

    Only then are a text's tokens the tokens of its words, joined.
    """
    splitter = backend.pre_tokenizer
    if splitter is None or not isinstance(backend.model, models.BPE) or backend.model.dropout:
        return False
    if backend.normalizer is not None:
        normalizer = json.loads(backend.normalizer.__getstate__())
        # Composing accents cannot reach across a space. Most other steps can.
        if any(step["type"] != "NFC" for step in normalizer.get("normalizers", [normalizer])):
            return False

    def pieces(text: str) -> list[str]:
        return [piece for piece, _ in splitter.pre_tokenize_str(text)]

    return all(
        pieces(f"{left} {right}") == pieces(left) + pieces(f" {right}")
        for left, right in product(_SAMPLES, (*_SAMPLES, "", " ", "\n", " the", "\n\nthe"))
    )
