"""Report what preparing did to the rows, as metrics and as a data card."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from burnish.data.prepare.row_index import DropReason
from burnish.data.store import SPLITS
from burnish.system.markdown import escape, table

# What the card and the summary call each drop reason.
DROPS = {
    DropReason.rejected: "bad rows",
    DropReason.filtered: "left out by where",
    DropReason.too_long: "longer than max_length",
    DropReason.duplicate: "exact duplicates",
    DropReason.near_duplicate: "near duplicates",
    DropReason.contaminated: "overlapping held-out prompts",
    DropReason.limit: "beyond a source's limit",
    DropReason.weight: "beyond a source's weight",
}
_BAR_WIDTH = 30
_COLUMNS_SHOWN = 20


@dataclass(frozen=True)
class SourceCounts:
    """What one source held, how many of its rows were dropped, and how many went to each split."""

    name: str
    commit: str | None
    shapes: list[str]
    other_columns: list[str]
    drop_reasons: Counter[DropReason]
    splits: dict[str, int]


@dataclass(frozen=True)
class TokenCounts:
    """Token statistics of the kept rows, or of a sample of them."""

    # The length of each row's longest sequence.
    lengths: NDArray[np.int32]
    tokens: int
    supervised: int
    # Rows that the model's template refuses.
    refused: int
    # Each example as a list of (is it trained on, text).
    examples: list[list[tuple[bool, str]]]


@dataclass(frozen=True)
class PrepareReport:
    """The counts and warnings of one run of `prepare`."""

    sources: list[SourceCounts]
    # For each of the commonest faults, how many rows have it and the first of them.
    rejections: list[tuple[int, str]]
    # How many rows each protected set of prompts has removed.
    contaminated: dict[str, int]
    # Among pairs whose completions differ in length, the share in which the chosen one is longer.
    chosen_longer_share: float | None
    tokens: TokenCounts | None
    warnings: list[str]
    label_section: Sequence[str] = ()  # blocks of Markdown
    # The rows whose completion a model wrote, by that model's name and the split.
    model_labelled: Mapping[tuple[str, str], int] = field(default_factory=dict)
    images: int = 0  # distinct ones

    @property
    def drop_reasons(self) -> Counter[DropReason]:
        """The number of rows for each drop reason, over all sources. Kept rows count too."""
        return sum((source.drop_reasons for source in self.sources), Counter())

    @property
    def splits(self) -> dict[str, int]:
        """The number of rows in each split."""
        return {split: sum(source.splits[split] for source in self.sources) for split in SPLITS}

    def metrics(self) -> dict[str, float]:
        """Return the counts as the stage's metrics."""
        values: dict[str, float] = {
            "rows_in": self.drop_reasons.total(),
            "rows_kept": self.drop_reasons[DropReason.kept],
        }
        values |= {f"rows_{split}": count for split, count in self.splits.items()}
        values |= {f"dropped_{drop_reason.name}": self.drop_reasons[drop_reason] for drop_reason in DROPS}
        if self.images:
            values["images"] = self.images
        if self.chosen_longer_share is not None:
            values["chosen_longer_share"] = self.chosen_longer_share
        if self.tokens is not None and self.tokens.tokens:
            values["length_median"] = float(np.median(self.tokens.lengths))
            values["length_max"] = int(self.tokens.lengths.max())
            values["supervised_share"] = self.tokens.supervised / self.tokens.tokens
        return values

    def summary(self) -> str:
        """Return one sentence that says how many rows were kept, and why the others were dropped."""
        counts = self.drop_reasons
        kept = ", ".join(f"{count:,} {split}" for split, count in self.splits.items())
        dropped = ", ".join(f"{counts[reason]:,} {label}" for reason, label in DROPS.items() if counts[reason])
        sentence = f"Of {counts.total():,} rows, kept {kept}"
        if self.images:
            sentence += f", with {self.images:,} distinct images"
        return f"{sentence}; dropped {dropped}." if dropped else f"{sentence}."

    def card(self) -> str:
        """Return the data card, as Markdown."""
        blocks = [*map(escape, self.warnings), "## Sources", self._source_table(), "## Steps", self._drop_table()]
        blocks += self.label_section
        if self.model_labelled:
            rows = [(*key, count) for key, count in self.model_labelled.items()]
            blocks += ["## Model-labelled rows", _table(("labelled by", "split", "rows"), rows)]
        if self.rejections:
            blocks += ["## Bad rows", "`rejected.jsonl` lists them all."]
            blocks.append(_table(("rows", "first of them"), self.rejections))
        if self.drop_reasons[DropReason.contaminated]:
            blocks += ["## Overlap", _table(("prompts of", "rows dropped"), self.contaminated.items())]
        if self.chosen_longer_share is not None:
            blocks.append("## Pairs")
            blocks.append(
                f"The longer completion is the chosen one in {self.chosen_longer_share:.1%} of the pairs whose "
                "completions differ in length. Far from 50%, a model can learn length in place of quality."
            )
        if self.tokens is not None:
            blocks += _token_blocks(self.tokens, self.drop_reasons[DropReason.kept])
        return "\n\n".join(blocks) + "\n"

    def _source_table(self) -> str:
        rows: list[Sequence[int | str]] = [
            (
                source.name + (f" at {source.commit}" if source.commit else ""),
                ", ".join(source.shapes),
                ", ".join(source.other_columns[:_COLUMNS_SHOWN]),
                source.drop_reasons.total(),
                source.drop_reasons.total() - source.drop_reasons[DropReason.kept],
                *source.splits.values(),
            )
            for source in self.sources
        ]
        return _table(("source", "holds", "other columns", "rows", "dropped", *SPLITS), rows)

    def _drop_table(self) -> str:
        left = self.drop_reasons.total()
        rows: list[tuple[str, int | str, int]] = [("read", "", left)]
        for drop_reason, label in DROPS.items():
            left -= self.drop_reasons[drop_reason]
            rows.append((label, self.drop_reasons[drop_reason], left))
        return _table(("step", "dropped", "left"), rows)


def _token_blocks(counts: TokenCounts, kept: int) -> list[str]:
    measured = len(counts.lengths) + counts.refused
    scope = f"all {kept:,} rows" if measured == kept else f"a sample of {measured:,} rows"
    blocks = ["## Tokens", f"Counted with the base model's tokenizer, on {scope}."]
    if counts.refused:
        blocks.append(f"Its template refuses {counts.refused:,} of them; `burnish inspect` shows why.")
    if counts.tokens:
        blocks.append(f"Of {counts.tokens:,} tokens, {counts.supervised / counts.tokens:.1%} are supervised.")
        blocks.append(_histogram(counts.lengths))
    if counts.examples:
        blocks += ["## Examples", "As the base model sees them. Supervised text stands between ⟦ and ⟧."]
    for runs in counts.examples:
        blocks.append(_fenced("".join(f"⟦{text}⟧" if is_supervised else text for is_supervised, text in runs)))
    return blocks


def _histogram(lengths: NDArray[np.int32]) -> str:
    """Return a table of lengths in buckets that double in size, with a bar for each."""
    powers = np.ceil(np.log2(lengths)).astype(int)
    counts = np.bincount(powers)
    rows = []
    for power in range(powers.min(), len(counts)):
        count = int(counts[power])
        bar = "█" * math.ceil(_BAR_WIDTH * count / counts.max())
        rows.append((f"{2**power // 2 + 1:,} to {2**power:,}", count, bar))
    return _table(("tokens", "rows", ""), rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[int | str]]) -> str:
    return table(header, ([f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows))


def _fenced(text: str) -> str:
    """Return `text` as a code block, with a fence longer than any run of backticks in it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
