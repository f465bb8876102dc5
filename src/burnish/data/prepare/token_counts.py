"""How long a record is for a model."""

from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from burnish.data.hashing import seeded_order
from burnish.data.prepare.card import TokenCounts
from burnish.data.prepare.row_index import TRAIN, Mask, RecordSpool, RowIndex
from burnish.data.records import Record
from burnish.data.tokenization.encoder import IGNORED, Encoder, TokenSequence

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder


class Length(NamedTuple):
    longest: int = 0
    tokens: int = 0
    supervised: int = 0


def length_of(record: Record, encoder: "Encoder") -> Length:
    """Zeros if the model's template refuses the record. Another model's may not, so the row stays."""
    # Here, so that preparing without a model does not import Transformers.
    from burnish.data.tokenization.encoder import IGNORED, Unencodable

    try:
        sequences = encoder.sequences(record)
    except Unencodable:
        return Length()
    sizes = [len(ids) for ids, _ in sequences]
    ignored = sum(labels.count(IGNORED) for _, labels in sequences)
    return Length(max(sizes), sum(sizes), sum(sizes) - ignored)


SAMPLE_ROWS = 500
_EXAMPLES = 3
_RUN_CHARACTERS = 600


def count_tokens(
    row_index: RowIndex, spool: RecordSpool, encoder: Encoder, seed: int, *, is_measured: bool
) -> TokenCounts:
    """`is_measured` says that the ledger has every row's length. Otherwise a sample is measured."""
    rows = row_index.kept if is_measured else _sample(row_index, row_index.kept, SAMPLE_ROWS, seed)
    if not is_measured:
        lengths = [length_of(record, encoder) for record in spool.records(rows)]
        row_index.facts[["longest", "tokens", "supervised"]][rows] = lengths
    rendered = rows & (row_index["tokens"] > 0)
    # Held-out rows stay out of sight.
    shown = _sample(row_index, rendered & (row_index["split"] == TRAIN), _EXAMPLES, seed)
    examples = [_runs(each, encoder) for record in spool.records(shown) for each in encoder.sequences(record)[-2:]]
    return TokenCounts(
        lengths=row_index["longest"][rendered],
        tokens=int(row_index["tokens"][rendered].sum()),
        supervised=int(row_index["supervised"][rendered].sum()),
        refused=int(rows.sum() - rendered.sum()),
        examples=examples,
    )


def _sample(row_index: RowIndex, among: Mask, count: int, seed: int) -> Mask:
    rows = np.flatnonzero(among)
    sample = np.zeros_like(among)
    sample[rows[seeded_order(row_index["content_key"][rows], seed, "card")[:count]]] = True
    return sample


def _runs(sequence: TokenSequence, encoder: Encoder) -> list[tuple[bool, str]]:
    runs = groupby(zip(*sequence, strict=True), key=lambda token: token[1] != IGNORED)
    return [(is_learned, _shortened(encoder.decode(token for token, _ in run))) for is_learned, run in runs]


def _shortened(text: str) -> str:
    half = _RUN_CHARACTERS // 2
    return text if len(text) <= _RUN_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
