"""Check that the trainer's batches carry the labels that `burnish inspect` shows."""

from collections.abc import Iterable

from burnish.data.records import Record
from burnish.data.tokenization.chat import Supervise
from burnish.data.tokenization.encoder import IGNORED, Encoder, TokenSequence, Unencodable
from burnish.errors import BurnishError
from burnish.training.trainer import BaseTrainer


def first_kept(
    records: Iterable[Record], encoder: Encoder, supervise: Supervise, max_length: int, cuts: bool
) -> TokenSequence | None:
    """Return the first sequence that reaches training, encoded afresh as `inspect` would.

    `cuts` says that overlong rows are cut and not dropped. Return None if there is no sequence to compare with.
    """
    for record in records:
        try:
            sequences = encoder.sequences(record, supervise)
        except Unencodable:
            continue
        if all(len(sequence.input_ids) <= max_length for sequence in sequences):
            return sequences[0]
        if cuts:
            cut = [sequence.cut(max_length) for sequence in sequences]
            return cut[0] if cut[0].has_targets() and cut.count(cut[0]) == 1 else None
    return None


def check_labels(trainer: BaseTrainer, expected: TokenSequence) -> None:
    """Raise unless some row of the trainer's dataset collates to the `expected` tokens and labels."""
    for row in trainer.train_dataset:
        batch = trainer.data_collator([row])
        labels = batch.get("labels")
        if labels is None:
            labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, IGNORED)
        for ids, targets, mask in zip(batch["input_ids"], labels, batch["attention_mask"].bool(), strict=True):
            if ids[mask].tolist() == expected.input_ids and targets[mask].tolist()[1:] == expected.labels[1:]:
                return
    raise BurnishError(
        "No batch holds the first row with the labels that `burnish inspect` shows for it, so training did not "
        "start. The cache of encoded rows may be damaged: `burnish clean --yes` empties it."
    )
