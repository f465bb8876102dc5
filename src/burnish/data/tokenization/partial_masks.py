"""Find the tokens of the parts of a turn that are not to be trained on."""

import re

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from burnish.data.tokenization.template import Unencodable

# Templates may trim a text and lay out its tags anew, so each tag and each stretch between them is found by itself.
_TAG = re.compile(r"(</?[\w:]+>)")


def masked(
    backend: Tokenizer,
    prompt_ids: list[int],
    completion_ids: list[int],
    content: str,
    spans: list[list[int]],
    start: int,
) -> list[bool]:
    """Return, for each token of a completion, whether it holds text from one of these spans of its `content`.

    The completion has at least `start` characters before the content. A token that reaches into a span with nothing
    but its leading space is still trained on.
    """
    stream = DecodeStream(skip_special_tokens=False)
    stream.step(backend, prompt_ids[-1])  # a first token may lose its space
    # A character's first bytes decode to nothing, and the whole of it comes with the last.
    pieces = [stream.step(backend, token) or "" for token in completion_ids]
    text = "".join(pieces)
    in_span = _marked_characters(text, content, spans, start)

    verdicts: list[bool] = []
    end = 0
    for index, piece in enumerate(pieces):
        first, end = end, end + len(piece)
        if piece:
            inside = [position for position in range(first, end) if in_span[position]]
            is_masked = len(inside) == len(piece) or any(not text[position].isspace() for position in inside)
            verdicts += [is_masked] * (index + 1 - len(verdicts))
    return verdicts + [False] * (len(pieces) - len(verdicts))


def _marked_characters(text: str, content: str, spans: list[list[int]], cursor: int) -> list[bool]:
    """Return, for each character of `text`, whether it is one of `content` that lies in a span."""
    is_marked = [False] * len(content)
    for start, end in spans:
        is_marked[start:end] = [True] * (end - start)
    in_span = [False] * len(text)
    was_marked = False
    offset = 0
    for stretch in _TAG.split(content):
        piece, first = stretch.strip(), offset + len(stretch) - len(stretch.lstrip())
        offset += len(stretch)
        found = text.find(piece, cursor)
        if not piece or (found < 0 and _TAG.fullmatch(piece)):
            continue  # the prompt may have written that tag
        if found < 0:
            raise Unencodable("the chat template rewrites its text, so the parts not to be trained on cannot be found")
        if was_marked and is_marked[first]:
            in_span[cursor:found] = [True] * (found - cursor)
        cursor = found + len(piece)
        in_span[found:cursor] = is_marked[first : first + len(piece)]
        was_marked = in_span[cursor - 1]
    return in_span
