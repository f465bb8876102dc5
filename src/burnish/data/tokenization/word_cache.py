"""Tokenise each distinct word once, for tokenizers that treat a word alike wherever it stands.

Most of a fast tokenizer's time goes into splitting text, not into merging, and a lookup skips both.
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
    # Only the batch call has a form that skips computing offsets.
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


class Words(dict[str, tuple[int, ...]]):
    """The tokens of each word that has been seen after a space."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        # An added token can hold a space, or swallow the one after it.
        binding = {
            character
            for token in backend.get_added_tokens_decoder().values()
            for character in re.findall(r"(\S) ", token.content + " " * token.rstrip)
        }
        self._gap = re.compile(rf" (?<=[^\s{re.escape(''.join(sorted(binding)))}] )")

    def encode(self, text: str) -> list[int]:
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
    """Whether text is always split before the space that follows a word, whatever stands on either side."""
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
