"""Prompt-lookup decoding: draft a completion's next tokens from earlier text, so one pass can check several."""

from collections import deque
from collections.abc import Sequence

from burnish.data.images import without_images

_LONGEST_MATCH = 3
_COMPLETIONS_REMEMBERED = 32


class PromptLookup:
    """Draft tokens by searching earlier ones. Each token is stored as a character, since searching text is fast."""

    def __init__(self) -> None:
        self._finished: deque[str] = deque(maxlen=_COMPLETIONS_REMEMBERED)

    def remember(self, answer: Sequence[int]) -> None:
        """Add a finished completion to the text that is searched."""
        self._finished.append(_as_text(answer))

    def after(self, tokens: Sequence[int], count: int) -> list[int]:
        """Return up to `count` tokens that followed the latest earlier occurrence of the end of `tokens`.

        Both `tokens` and the remembered completions are searched, and a longer match wins.
        """
        text = "".join(self._finished) + _as_text(tokens)
        for length in range(min(_LONGEST_MATCH, len(tokens)), 0, -1):
            start = text.rfind(text[-length:], 0, -1)
            if start >= 0:
                return list(map(ord, text[start + length : start + length + count]))
        return []


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, without_images(tokens)))
