"""Recognise a classification task: demonstrations whose completions are a few short texts, each used many times."""

from collections import Counter
from collections.abc import Iterable

from burnish.data.records import Record, can_convert, convert_record, shape_of

_MOST_LABELS = 200
_LONGEST_LABEL = 100  # characters
_ROWS_PER_LABEL = 5  # on average, at least


def count_labels(records: Iterable[Record]) -> dict[str, int]:
    """Return how often each label is the last completion, commonest first. Return nothing if they are not labels."""
    counts: Counter[str] = Counter()
    for record in records:
        if not can_convert(shape_of(record), "prompts"):
            return {}
        completion = {name: value for name, value in record.items() if name != "solution"}  # not the user's column
        label = convert_record(completion, "prompts")[0]["solution"].strip()
        counts[label] += 1
        if len(counts) > _MOST_LABELS or len(label) > _LONGEST_LABEL:
            return {}
    return dict(counts.most_common()) if 1 < len(counts) <= counts.total() / _ROWS_PER_LABEL else {}
