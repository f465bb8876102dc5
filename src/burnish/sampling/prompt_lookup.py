"""Guess an answer's next tokens from text that is already there, so that one pass can check several at once."""

from collections import deque
from collections.abc import Sequence

_LONGEST_MATCH, _ANSWERS_REMEMBERED = 3, 32


class PromptLookup:
    """Tokens stand as characters, since searching text is fast."""

    def __init__(self) -> None:
        self._finished: deque[str] = deque(maxlen=_ANSWERS_REMEMBERED)

    def remember(self, answer: Sequence[int]) -> None:
        self._finished.append(_as_text(answer))

    def after(self, tokens: Sequence[int], count: int) -> list[int]:
        """What followed the last time that these tokens' end came up, in them or in a finished answer."""
        text = "".join(self._finished) + _as_text(tokens)
        for length in range(min(_LONGEST_MATCH, len(tokens)), 0, -1):
            if (start := text.rfind(text[-length:], 0, -1)) >= 0:
                return list(map(ord, text[start + length : start + length + count]))
        return []


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))
