"""How long a record is for a model."""

from typing import TYPE_CHECKING, NamedTuple

from burnish.data.records import Record

if TYPE_CHECKING:
    from burnish.data.encoder import Encoder


class Length(NamedTuple):
    longest: int = 0
    tokens: int = 0
    supervised: int = 0


def length_of(record: Record, encoder: "Encoder") -> Length:
    """Zeros if the model's template refuses the record. Another model's may not, so the row stays."""
    # Here, so that preparing without a model does not import Transformers.
    from burnish.data.encoder import IGNORED, Unencodable

    try:
        sequences = encoder.sequences(record)
    except Unencodable:
        return Length()
    sizes = [len(ids) for ids, _ in sequences]
    ignored = sum(labels.count(IGNORED) for _, labels in sequences)
    return Length(max(sizes), sum(sizes), sum(sizes) - ignored)
