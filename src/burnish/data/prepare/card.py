"""What preparing did to the rows, as metrics and as a data card."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from burnish.data.prepare.row_index import DropReason
from burnish.data.store import SPLITS
from burnish.system.markdown import escape, table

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
    name: str
    commit: str | None
    shapes: list[str]
    other_columns: list[str]
    drop_reasons: Counter[DropReason]
    splits: dict[str, int]


@dataclass(frozen=True)
class TokenCounts:
    """Of the kept rows, or of a sample of them."""

    # Each row's longest sequence.
    lengths: NDArray[np.int32]
    tokens: int
    supervised: int
    # Rows that the model's template refuses.
    refused: int
    # Each example's text, in runs that are or are not trained on.
    examples: list[list[tuple[bool, str]]]


@dataclass(frozen=True)
class PrepareReport:
    sources: list[SourceCounts]
    rejections: list[tuple[int, str]]
    contaminated: dict[str, int]
    # Of the pairs whose answers differ in length.
    chosen_longer_share: float | None
    tokens: TokenCounts | None
    warnings: list[str]

    @property
    def drop_reasons(self) -> Counter[DropReason]:
        return sum((source.drop_reasons for source in self.sources), Counter())

    @property
    def splits(self) -> dict[str, int]:
        return {split: sum(source.splits[split] for source in self.sources) for split in SPLITS}

    def metrics(self) -> dict[str, float]:
        values: dict[str, float] = {
            "rows_in": self.drop_reasons.total(),
            "rows_kept": self.drop_reasons[DropReason.kept],
        }
        values |= {f"rows_{split}": count for split, count in self.splits.items()}
        values |= {f"dropped_{drop_reason.name}": self.drop_reasons[drop_reason] for drop_reason in DROPS}
        if self.chosen_longer_share is not None:
            values["chosen_longer_share"] = self.chosen_longer_share
        if self.tokens is not None and self.tokens.tokens:
            values["length_median"] = float(np.median(self.tokens.lengths))
            values["length_max"] = int(self.tokens.lengths.max())
            values["supervised_share"] = self.tokens.supervised / self.tokens.tokens
        return values

    def summary(self) -> str:
        kept = ", ".join(f"{count:,} {split}" for split, count in self.splits.items())
        dropped = ", ".join(
            f"{self.drop_reasons[drop_reason]:,} {why}"
            for drop_reason, why in DROPS.items()
            if self.drop_reasons[drop_reason]
        )
        return f"Of {self.drop_reasons.total():,} rows, kept {kept}" + (f"; dropped {dropped}." if dropped else ".")

    def card(self) -> str:
        blocks = [*map(escape, self.warnings), "## Sources", self._sources(), "## Steps", self._steps()]
        if self.rejections:
            blocks += ["## Bad rows", "`rejected.jsonl` lists them all."]
            blocks.append(_table(("rows", "first of them"), self.rejections))
        if self.drop_reasons[DropReason.contaminated]:
            blocks += ["## Overlap", _table(("prompts of", "rows dropped"), self.contaminated.items())]
        if self.chosen_longer_share is not None:
            blocks.append("## Pairs")
            blocks.append(
                f"The longer answer is the chosen one in {self.chosen_longer_share:.1%} of the pairs whose "
                "answers differ in length. Far from 50%, a model can learn length in place of quality."
            )
        if self.tokens is not None:
            blocks += _token_blocks(self.tokens, self.drop_reasons[DropReason.kept])
        return "\n\n".join(blocks) + "\n"

    def _sources(self) -> str:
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

    def _steps(self) -> str:
        left = self.drop_reasons.total()
        rows: list[tuple[str, int | str, int]] = [("read", "", left)]
        for drop_reason, why in DROPS.items():
            left -= self.drop_reasons[drop_reason]
            rows.append((why, self.drop_reasons[drop_reason], left))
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
        blocks.append(_fenced("".join(f"⟦{text}⟧" if is_learned else text for is_learned, text in runs)))
    return blocks


def _histogram(lengths: NDArray[np.int32]) -> str:
    powers = np.ceil(np.log2(lengths)).astype(int)
    counts = np.bincount(powers)
    rows = [
        (f"{2**power // 2 + 1:,} to {2**power:,}", count, "█" * -(-_BAR_WIDTH * count // counts.max()))
        for power, count in enumerate(counts.tolist())
        if power >= powers.min()
    ]
    return _table(("tokens", "rows", ""), rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[int | str]]) -> str:
    return table(header, ([f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows))


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
