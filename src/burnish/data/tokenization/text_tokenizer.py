"""Tokenise rendered text, so that a control token which a user typed is never read as one that the template wrote."""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer

from burnish.data.tokenization.template import Unencodable
from burnish.data.tokenization.word_cache import WordCache, keeps_words_apart, token_ids

# `escape_control_tokens` puts this mark after the first character of a typed control token, and `encode` splits the
# text there. It is a lone surrogate, which no UTF-8 text holds.
_BREAK = "\udb7e"
# The mark as it comes out of a template that writes tool calls as ASCII JSON, or with Python's repr.
_ESCAPED_BREAK = ascii(_BREAK).strip("'")
_REMEMBERED_CHARACTERS = 1_000_000


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the tokens as a tokenizer finds its added ones: leftmost, then longest."""
    longest_first = sorted(set(tokens), key=lambda token: (-len(token), token))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class TextTokenizer:
    """The backend's `encode` without special tokens, with a cache of the turns that it has seen lately.

    A backend splits its input at added tokens before anything else, so text can be cut in front of one and tokenised
    in segments. A system prompt, and the history that each turn's prompt repeats, are then tokenised only once.
    """

    def __init__(self, backend: Tokenizer, separators: Iterable[str] = (), written: str = "") -> None:
        """Wrap `backend`. `separators` count as control tokens, and `written` is a sample of the template's output."""
        self._backend = backend
        added = list(backend.get_added_tokens_decoder().values())
        special = [token.content for token in added if token.special]
        self._control = any_of([*separators, *special, _ESCAPED_BREAK])
        self._control_starts = re.compile(f"(?=(?:{self._control.pattern})).", re.DOTALL)
        # Cut only at control tokens that the template writes, and that the backend finds whatever comes before them.
        cuts = [
            token.content
            for token in added
            if token.content in written
            and self._control.fullmatch(token.content)
            and not (token.lstrip or token.single_word or token.normalized)
            and not any(token.content in other.content[1:] for other in added)
        ]
        self._cut = re.compile(f"({any_of(cuts).pattern})")
        self._words = WordCache(backend) if keeps_words_apart(backend) else None
        self._cache: dict[str, list[int]] = {}
        self._cached_characters = 0

    def escape_control_tokens(self, value: Any) -> Any:
        """Return `value` with each control token in its strings marked, so that it is tokenised as plain text."""
        if isinstance(value, str):
            if not value.isascii():
                _require_unicode(value)
            return self._control_starts.sub(rf"\g<0>{_BREAK}", value) if self._control.search(value) else value
        if isinstance(value, dict):
            return {self.escape_control_tokens(key): self.escape_control_tokens(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape_control_tokens(item) for item in value]
        return value

    def encode(self, text: str) -> list[int]:
        """Return the token ids of rendered text."""
        first, *rest = self._cut.split(text)
        ids = list(self._segment(first))
        for token, following in zip(rest[::2], rest[1::2], strict=True):
            ids += self._segment(token + following)
        return ids

    def encode_after(self, prompt: str, prompt_ids: list[int], answer: str) -> list[int]:
        """Return the tokens that a model must produce to continue `prompt_ids` with the text `answer`."""
        joined = self.encode(prompt + answer)
        if joined[: len(prompt_ids)] == prompt_ids:
            return joined[len(prompt_ids) :]
        # A token spans the boundary, as two newlines often do. At inference the prompt's tokens cannot change, so
        # the completion is tokenised separately.
        return [token for piece in _pieces(answer) for token in self._continuation(piece)]

    def _segment(self, text: str) -> list[int]:
        """Tokenise the text between two cuts, or find it in the cache."""
        ids = self._cache.get(text)
        if ids is None:
            first, *rest = _pieces(text)
            ids = self._plain(first)
            for piece in rest:
                ids += self._continuation(piece)
            if self._cached_characters > _REMEMBERED_CHARACTERS:
                self._cache = {}
                self._cached_characters = 0
            self._cache[text] = ids
            self._cached_characters += len(text)
        return ids

    def _continuation(self, text: str) -> list[int]:
        """Tokenise text as the middle of a longer one. Alone, it might gain the space that some tokenizers prepend."""
        for lead in ("\n", "0", "."):
            before, joined = self._plain(lead), self._plain(lead + text)
            if joined[: len(before)] == before:
                return joined[len(before) :]
        raise Unencodable("the tokenizer cannot start a new token where the completion starts")

    def _plain(self, text: str) -> list[int]:
        return token_ids(self._backend, text) if self._words is None else self._words.encode(text)


def _pieces(text: str) -> list[str]:
    """Split text at the marks that `escape_control_tokens` put in, removing them."""
    return text.replace(_ESCAPED_BREAK, _BREAK).split(_BREAK)


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Unencodable("its text holds half of a surrogate pair, which is not valid Unicode") from error
