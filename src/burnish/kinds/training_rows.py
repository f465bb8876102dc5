"""An offline stage's rows as tokens, fitted to its model's length."""

from typing import TYPE_CHECKING

from burnish.data.encoder import Encoder
from burnish.data.encoding import Encoded, encode_split
from burnish.data.store import count_rows
from burnish.errors import SettingError
from burnish.kinds.context import Context
from burnish.models.loading import context_length, load_config

if TYPE_CHECKING:
    from burnish.kinds.training import OfflineStage

MOST_REFUSED = 0.05


def encode_rows(stage: "OfflineStage", context: Context, encoder: Encoder, split: str = "train") -> tuple[Encoded, int]:
    supervise, packing = stage.layout()
    most = context_length(load_config(context.model(stage.model)))
    if most and stage.max_length and stage.max_length > most:
        raise SettingError(("max_length",), f"is {stage.max_length}, and the model takes at most {most} tokens.")
    max_length = stage.length_limit(most)
    encoded = encode_split(
        context.path(stage.data),
        split,
        encoder,
        form=stage.form,
        cache=context.cache / "tokens",
        max_length=max_length,
        overlong=stage.overlong,
        supervise=supervise,
        packing=packing,
        limit=stage.limit,
        skip=stage.skip,
        seed=context.seed,
        keyed=stage.keeps_prompts_together(),
    )
    _check_refusals(stage, context, encoded.dropped, split)
    rows = "rows" if split == "train" else f"{split} rows"
    for reason, count in encoded.dropped.items():
        context.reporter.note(f"Dropped {count} {rows}, each because {reason}.")
    if encoded.truncated:
        context.reporter.note(f"Cut {encoded.truncated} {rows} to {max_length} tokens.")
    return encoded, max_length


def _check_refusals(stage: "OfflineStage", context: Context, dropped: dict[str, int], split: str) -> None:
    """Dropping long rows is a choice. Many rows that cannot be encoded at all are a fault."""
    rows = count_rows(context.path(stage.data), split) - stage.skip
    rows = min(rows, stage.limit or rows)
    refused = {reason: count for reason, count in dropped.items() if "max_length" not in reason}
    if (count := sum(refused.values())) > max(1, MOST_REFUSED * rows):
        raise SettingError(
            ("data",),
            f"is {stage.data}, and {count} of its {rows} rows cannot be encoded for {stage.model}, most because "
            f"{next(iter(refused))}. `burnish inspect FILE --model MODEL` shows which.",
        )
