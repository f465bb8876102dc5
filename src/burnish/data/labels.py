"""Recognise a classification task: demonstrations whose completions are a few short texts, each used many times."""

from collections import Counter
from collections.abc import Callable, Iterable

from burnish.data.records import Record, Shape, convert_record, shape_of
from burnish.system import markdown

_MOST_LABELS = 200
_LONGEST_LABEL = 100  # characters
_ROWS_PER_LABEL = 5  # on average, at least


def count_labels(records: Iterable[Record]) -> dict[str, int]:
    """Return how often each label is the last completion, commonest first. Return nothing if they are not labels."""
    counts: Counter[str] = Counter()
    for record in records:
        label = _label_of(record)
        if label is None:
            return {}
        counts[label] += 1
        if len(counts) > _MOST_LABELS or len(label) > _LONGEST_LABEL:
            return {}
    return dict(counts.most_common()) if 1 < len(counts) <= counts.total() / _ROWS_PER_LABEL else {}


def label_blocks(records_of: Callable[[str], Iterable[Record]]) -> list[str]:
    """Return a card's section with each label's rows in each split, or nothing unless the training rows are labels."""
    counts = {"train": count_labels(records_of("train"))}
    if not counts["train"]:
        return []
    for split in ("validation", "test"):
        counts[split] = Counter(filter(None, map(_label_of, records_of(split))))
    labels = list(dict.fromkeys(label for by_label in counts.values() for label in by_label))[:_MOST_LABELS]
    rows = [(label, *(f"{by_label.get(label, 0):,}" for by_label in counts.values())) for label in labels]
    return ["## Labels", markdown.table(("label", *counts), rows)]


def _label_of(record: Record) -> str | None:
    """Return the text of a record's last completion, and not its `solution` column, or None if it has none."""
    if shape_of(record) not in (Shape.demonstration, Shape.pair):
        return None
    completion = {name: value for name, value in record.items() if name != "solution"}
    return convert_record(completion, "prompts")[0]["solution"].strip()
