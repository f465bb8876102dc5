"""Count the tokens of records, for `max_length` and for the data card.

The encoder's module is imported inside functions, so that preparing without a model does not import Transformers.
"""

from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from burnish.data.hashing import seeded_order
from burnish.data.prepare.card import TokenCounts
from burnish.data.prepare.row_index import TRAIN, Mask, RecordSpool, RowIndex
from burnish.data.records import Record

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder, TokenSequence

SAMPLE_ROWS = 500
_EXAMPLES = 3
_RUN_CHARACTERS = 600


class Length(NamedTuple):
    """The tokens in a record's longest sequence, in all its sequences, and in their supervised parts."""

    longest: int = 0
    tokens: int = 0
    supervised: int = 0


def length_of(record: Record, encoder: "Encoder") -> Length:
    """Return a record's length in tokens.

    It is zero if the model's template refuses the record. Another model's template may not, so the row stays.
    """
    from burnish.data.tokenization.encoder import IGNORED, Unencodable

    try:
        sequences = encoder.sequences(record)
    except Unencodable:
        return Length()
    sizes = [len(ids) for ids, _ in sequences]
    ignored = sum(labels.count(IGNORED) for _, labels in sequences)
    return Length(max(sizes), sum(sizes), sum(sizes) - ignored)


def count_tokens(
    row_index: RowIndex, spool: RecordSpool, encoder: "Encoder", seed: int, *, is_measured: bool
) -> TokenCounts:
    """Return the token statistics and the rendered examples for the data card.

    `is_measured` says that the row index already has every row's length. Otherwise a sample is measured.
    """
    rows = row_index.kept if is_measured else _sample(row_index, row_index.kept, SAMPLE_ROWS, seed)
    if not is_measured:
        lengths = [length_of(record, encoder) for record in spool.records(rows)]
        row_index.facts[["longest", "tokens", "supervised"]][rows] = lengths
    rendered = rows & (row_index["tokens"] > 0)
    # The card never shows held-out rows.
    shown = _sample(row_index, rendered & (row_index["split"] == TRAIN), _EXAMPLES, seed)
    examples = []
    for record in spool.records(shown):
        # Both sides of a pair, or the last two sequences of a conversation that needs several.
        examples += [_text_runs(sequence, encoder) for sequence in encoder.sequences(record)[-2:]]
    return TokenCounts(
        lengths=row_index["longest"][rendered],
        tokens=int(row_index["tokens"][rendered].sum()),
        supervised=int(row_index["supervised"][rendered].sum()),
        refused=int(rows.sum() - rendered.sum()),
        examples=examples,
    )


def _sample(row_index: RowIndex, among: Mask, count: int, seed: int) -> Mask:
    """Return the mask of a seeded sample of `count` rows from `among`."""
    rows = np.flatnonzero(among)
    sample = np.zeros_like(among)
    sample[rows[seeded_order(row_index["content_key"][rows], seed, "card")[:count]]] = True
    return sample


def _text_runs(sequence: "TokenSequence", encoder: "Encoder") -> list[tuple[bool, str]]:
    """Decode a sequence into (is it supervised, text) for each run of supervised or unsupervised tokens."""
    from burnish.data.tokenization.encoder import IGNORED

    runs = []
    tokens = zip(sequence.input_ids, sequence.labels, strict=True)
    for is_supervised, run in groupby(tokens, key=lambda token: token[1] != IGNORED):
        text = encoder.readable(token_id for token_id, _ in run)
        runs.append((is_supervised, _shortened(text)))
    return runs


def _shortened(text: str) -> str:
    half = _RUN_CHARACTERS // 2
    return text if len(text) <= _RUN_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
