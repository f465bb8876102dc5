"""The kept rows as the base model sees them, for the data card."""

from itertools import groupby

import numpy as np

from burnish.data.draws import ranking
from burnish.data.encoder import IGNORED, Encoder, Sequence
from burnish.data.ledger import TRAIN, Ledger, Mask
from burnish.data.lengths import length_of
from burnish.data.report import TokenCounts
from burnish.data.spool import Spool

SAMPLE_ROWS = 500
_EXAMPLES = 3
_RUN_CHARACTERS = 600


def count_tokens(ledger: Ledger, spool: Spool, encoder: Encoder, seed: int, *, is_measured: bool) -> TokenCounts:
    """`is_measured` says that the ledger has every row's length. Otherwise a sample is measured."""
    rows = ledger.kept if is_measured else _sample(ledger, ledger.kept, SAMPLE_ROWS, seed)
    if not is_measured:
        lengths = [length_of(record, encoder) for record in spool.records(rows)]
        ledger.facts[["longest", "tokens", "supervised"]][rows] = lengths
    rendered = rows & (ledger["tokens"] > 0)
    # Held-out rows stay out of sight.
    shown = _sample(ledger, rendered & (ledger["split"] == TRAIN), _EXAMPLES, seed)
    examples = [_runs(each, encoder) for record in spool.records(shown) for each in encoder.sequences(record)[-2:]]
    return TokenCounts(
        lengths=ledger["longest"][rendered],
        tokens=int(ledger["tokens"][rendered].sum()),
        supervised=int(ledger["supervised"][rendered].sum()),
        refused=int(rows.sum() - rendered.sum()),
        examples=examples,
    )


def _sample(ledger: Ledger, among: Mask, count: int, seed: int) -> Mask:
    rows = np.flatnonzero(among)
    sample = np.zeros_like(among)
    sample[rows[ranking(ledger["content_key"][rows], seed, "card")[:count]]] = True
    return sample


def _runs(sequence: Sequence, encoder: Encoder) -> list[tuple[bool, str]]:
    runs = groupby(zip(*sequence, strict=True), key=lambda token: token[1] != IGNORED)
    return [(is_learned, _shortened(encoder.decode(token for token, _ in run))) for is_learned, run in runs]


def _shortened(text: str) -> str:
    half = _RUN_CHARACTERS // 2
    return text if len(text) <= _RUN_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
