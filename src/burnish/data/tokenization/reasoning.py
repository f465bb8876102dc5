"""The markers around a model's reasoning, and how to take that reasoning out of a text."""

import re
from functools import cache
from typing import NamedTuple


class ThoughtMarkers(NamedTuple):
    """The text that a chat template writes before and after a model's reasoning, such as `<think>` and `</think>`.

    Each marker includes the whitespace around it.
    """

    opening: str
    closing: str
    # What the template writes after `closing` to start the reply proper, such as gpt-oss's "<|start|>assistant".
    header: str = ""

    def is_open_in(self, prompt: str) -> bool:
        """Return whether a prompt ends inside a reasoning block."""
        return prompt.rstrip().endswith(self.opening.strip())

    def without_last_block(self, prompt: str) -> str:
        """Return a prompt without the open or empty reasoning block that it may end in."""
        opening, closing = (re.escape(marker.strip()) for marker in (self.opening, self.closing))
        return re.sub(rf"(?:{opening}\s*(?:{closing}\s*)?|{closing}\s*)\Z", "", prompt, count=1)

    def without_first_block(self, text: str) -> str:
        """Return a text without the empty reasoning block, or the end of one, that it may start with."""
        opening, closing = (re.escape(marker.strip()) for marker in (self.opening, self.closing))
        return re.sub(rf"\A\s*(?:{opening}\s*(?:{closing}\s*)?|{closing}\s*)", "", text, count=1)


# Templates that only strip reasoning show nothing when they are probed, and a model may reason without any template.
KNOWN_MARKERS = (
    ThoughtMarkers("<think>\n", "\n</think>\n\n"),
    ThoughtMarkers("<seed:think>", "</seed:think>"),
    ThoughtMarkers("[THINK]", "[/THINK]"),
    ThoughtMarkers("<|channel>thought\n", "\n<channel|>"),
    ThoughtMarkers("<|START_THINKING|>", "<|END_THINKING|>"),
    ThoughtMarkers("<|inner_prefix|>", "<|inner_suffix|>"),
)
_STRUCTURED = re.compile(r'\s*(?:\{\s*"|\[\s*[{"]|<tool_call>)')


class Split(NamedTuple):
    """A text, divided into its reasoning and the rest."""

    reasoning: str | None  # None if it has no reasoning block
    rest: str
    is_finished: bool = True  # False if it ends inside a block
    has_one_first_block: bool = False


def split_reasoning(text: str, own: ThoughtMarkers | None = None, *, is_open: bool | None = None) -> Split:
    """Take every reasoning block out of a text.

    `own` are the model's markers. `is_open` says whether its prompt opened a block, or is None if that is unknown.
    """
    for markers in (own, *KNOWN_MARKERS) if own else KNOWN_MARKERS:
        opening, closing = markers.opening.strip(), markers.closing.strip()
        starts_open = text.lstrip().startswith(opening)
        if not starts_open and ((is_open and markers is own) or _only_closes(text, opening, closing, is_open)):
            text, starts_open = opening + text, True
        blocks = list(_block(opening, closing).finditer(text))
        # Within a reply, tags that do not make a whole block, or that stand in JSON, are the reply's own text.
        if starts_open or (blocks and blocks[0][2] and not _STRUCTURED.match(text)):
            return Split(
                reasoning="\n".join(block[1].strip() for block in blocks),
                rest=_block(opening, closing).sub("", text).lstrip().removeprefix(markers.header.strip()),
                is_finished=bool(blocks[-1][2]),
                has_one_first_block=starts_open and text.count(opening) == 1 and bool(blocks[0][2]),
            )
    return Split(None, text)


def _only_closes(text: str, opening: str, closing: str, is_open: bool | None) -> bool:
    """Return whether a text closes a block that it has not opened."""
    before, found, after = text.partition(closing)
    means_nothing_else = any(closing in known.closing for known in KNOWN_MARKERS)
    if not (found and means_nothing_else) or opening in before or _STRUCTURED.match(text):
        return False
    # If the prompt opened none, a model that leaves the opening out still ends a line with the closing.
    return is_open is None or before.endswith("\n") or after.startswith("\n")


@cache
def _block(opening: str, closing: str) -> re.Pattern[str]:
    return re.compile(rf"{re.escape(opening)}(.*?)({re.escape(closing)}|\Z)", re.DOTALL)
