"""Read the marks with which trainers say that a turn, or a part of one, is not to be trained on."""

from typing import Any

from burnish.data.readers.cells import BadRow, parse_bool, quote_value

Span = list[int]  # the start and the end of a slice of a turn's text

_TRAINED_KEYS = (
    "weight",
    "train",
    "training",
    "trainable",
    "loss",
    "loss_scale",
    "loss_weight",
    "loss_mask",
    "step_loss_mask",
)
_MASKED_KEY = "masked"
MARK_KEYS = (*_TRAINED_KEYS, _MASKED_KEY)
DETAIL_KEYS = ("train_detail", "training_detail")


def is_trained(item: dict[str, Any]) -> bool | None:
    """Return whether the marks on a turn or a part say to train on it, or None if it has none. Any "no" wins."""
    verdicts = []
    for key in MARK_KEYS:
        if item.get(key) is not None:
            is_set = parse_bool(item[key])
            if is_set is None:
                yes, no = (0, 1) if key == _MASKED_KEY else (1, 0)
                raise BadRow(f"a turn's {key} is {quote_value(item[key])}. Use {yes} to learn from it and {no} not to.")
            verdicts.append(is_set != (key == _MASKED_KEY))
    return all(verdicts) if verdicts else None


def untrained_spans(details: Any, text: str) -> list[Span]:
    """Return the spans of `text` that Axolotl's `train_detail` does not train on, which include those it leaves out."""
    trained = []
    for detail in details if isinstance(details, list) else [details]:
        first, last = (detail.get(key) if isinstance(detail, dict) else None for key in ("begin_offset", "end_offset"))
        if not (isinstance(first, int) and isinstance(last, int) and 0 <= first <= last and first < len(text)):
            raise BadRow(
                f"the `train_detail` {quote_value(detail)} names no part of a turn of {len(text)} characters. "
                "Give it `begin_offset` and `end_offset`."
            )
        if is_trained(detail) is not False:
            trained.append((first, last + 1))  # Axolotl's end is inclusive
    spans = []
    position = 0
    for start, end in [*sorted(trained), (len(text), len(text))]:
        if start > position:
            spans.append([position, start])
        position = max(position, end)
    return spans


def own_spans(spans: Any, text: str) -> list[Span]:
    """Check and return the value of a turn's `untrained`, which `burnish inspect --json` writes."""
    if spans is None:
        return []
    for span in spans if isinstance(spans, list) else [spans]:
        is_pair = isinstance(span, list) and [type(end) for end in span] == [int, int]
        if not (is_pair and 0 <= span[0] < span[1] <= len(text)):
            raise BadRow(f"a turn's `untrained` holds {quote_value(span)}, which is no [start, end] within its text.")
    return spans


def has_trained_text(text: str, untrained: list[Span]) -> bool:
    """Return whether anything but space lies outside the spans."""
    for start, end in untrained:
        text = text[:start] + " " * (end - start) + text[end:]
    return bool(text.strip())
