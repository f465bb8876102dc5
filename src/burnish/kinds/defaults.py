"""The rules that choose a learning rate, warm-up, epochs and LoRA alpha where a recipe sets none.

The rate starts from tinker-cookbook's rule for Llama models, and from "LoRA Without Regret": it falls with the model's
width, and under LoRA with an alpha of 32 it is ten times as high. Each kind in tasks/ has the rate to start from.
docs/concepts/defaults.md has the reasons.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import ceil, sqrt
from typing import Any, NamedTuple

__all__ = ["Defaults"]

# Raise a setting's number when its rule changes. The stages that leave that setting out then become stale.
REVISIONS = {
    "trainer.learning_rate": 1,
    "trainer.warmup_steps": 1,
    "trainer.num_train_epochs": 1,
    "trainer.lam": 1,
    "trainer.value_learning_rate": 1,
    "trainer.baseline_decay": 1,
    "lora.lora_alpha": 1,
}

LORA_ALPHA = 32
_LORA_FACTOR = 10
_PEFT_RANK = 8  # PEFT's default, which is not imported because that is slow
_USUAL_WIDTH = 2000
_WIDTH_EXPONENT = 0.781
# A run of fewer steps than the first gets a higher rate, and one of fewer than the second no higher still.
_LONG_RUN, _SHORT_RUN = 1000, 50
_STEPS_EXPONENT = 0.3
_LONGEST_WARMUP = 100
# Small datasets are repeated until there are this many steps.
_ENOUGH_STEPS = 150
# Free text is learnt by heart sooner than labels are, so completions of more tokens than this are repeated less.
_SHORT_COMPLETION = 64
_MOST_EPOCHS, _MOST_EPOCHS_ON_LONG = 4, 2


@dataclass(frozen=True)
class Defaults:
    """Which of a kind's settings are chosen, and the rate from which its choice starts."""

    rate: float  # for full weights, a width of 2,000 and a run of 1,000 steps or more
    warms_up: bool = False
    repeats: bool = False  # whether a small dataset gets several epochs
    also: tuple[str, ...] = ()  # fields in `REVISIONS` whose defaults are constants of the kind's config

    def left_out(self, trainer: Mapping[str, Any], lora: Mapping[str, Any] | None) -> list[str]:
        """Return the dotted names of the settings that a stage leaves to these rules."""
        fields = ["learning_rate", *self.also]
        if self.warms_up and trainer.get("lr_scheduler_type") != "constant":  # that schedule has no warm-up
            fields.append("warmup_steps")
        if self.repeats and "max_steps" not in trainer:
            fields.append("num_train_epochs")
        names = [f"trainer.{field}" for field in fields if field not in trainer]
        if lora is not None and "lora_alpha" not in lora:
            names.append("lora.lora_alpha")
        return names


class Choice(NamedTuple):
    """A value that a rule chose, and why. The value is None while it depends on data that does not exist yet."""

    value: float | None
    reason: str


class DataSize(NamedTuple):
    """What the rules need to know of a stage's data."""

    batches: int  # optimiser steps in one epoch
    completion_tokens: float = 0  # the mean for a row


def choose(
    defaults: Defaults,
    trainer: Mapping[str, Any],
    lora: Mapping[str, Any] | None,
    width: Callable[[], int],
    size: DataSize | None,
) -> dict[str, Choice]:
    """Return a choice for each setting that the stage leaves out, by dotted name. `width` gives the model's."""
    left_out = defaults.left_out(trainer, lora)
    unknown = Choice(None, "once the rows exist")
    choices = {}
    if "lora.lora_alpha" in left_out:
        choices["lora.lora_alpha"] = Choice(LORA_ALPHA, "for any rank")
    if "trainer.num_train_epochs" in left_out:
        choices["trainer.num_train_epochs"] = _epochs(size) if size else unknown
        trainer = {**trainer, "num_train_epochs": choices["trainer.num_train_epochs"].value}
    steps = count_steps(trainer, size)
    if "trainer.warmup_steps" in left_out:
        choices["trainer.warmup_steps"] = _warmup(steps) if steps else unknown
    if "trainer.learning_rate" in left_out:
        rate = _rate(defaults.rate, lora, width(), steps) if steps else unknown
        if "adam" not in str(trainer.get("optim", "adamw")).lower():
            rate = rate._replace(reason=f"{rate.reason}, by a rule for AdamW that may not suit this `optim`")
        choices["trainer.learning_rate"] = rate
    return choices


def count_steps(trainer: Mapping[str, Any], size: DataSize | None) -> int | None:
    """Return how many optimiser steps a stage takes, or None if that depends on data that does not exist yet."""
    if trainer.get("max_steps", -1) > 0:
        return trainer["max_steps"]
    return max(1, ceil(size.batches * trainer.get("num_train_epochs", 1))) if size else None


def _epochs(size: DataSize) -> Choice:
    most = _MOST_EPOCHS if size.completion_tokens <= _SHORT_COMPLETION else _MOST_EPOCHS_ON_LONG
    reason = f"for {size.batches} steps an epoch and {size.completion_tokens:.0f} supervised tokens a row"
    return Choice(min(most, ceil(_ENOUGH_STEPS / size.batches)), reason)


def _warmup(steps: int) -> Choice:
    return Choice(min(steps // 10, _LONGEST_WARMUP), f"as a tenth of the steps, and at most {_LONGEST_WARMUP}")


def _rate(usual_rate: float, lora: Mapping[str, Any] | None, width: int, steps: int) -> Choice:
    rate = usual_rate * (_USUAL_WIDTH / width) ** _WIDTH_EXPONENT
    rate *= (_LONG_RUN / min(max(steps, _SHORT_RUN), _LONG_RUN)) ** _STEPS_EXPONENT
    if lora is not None:
        # PEFT divides alpha by the rank, and under rsLoRA by its root. A larger alpha is like a higher rate for one of
        # the adapter's two matrices.
        alpha = lora.get("lora_alpha", LORA_ALPHA) * (sqrt(lora.get("r", _PEFT_RANK)) if lora.get("use_rslora") else 1)
        rate *= _LORA_FACTOR * sqrt(LORA_ALPHA / alpha)
    weights = "full weights" if lora is None else "LoRA"
    return Choice(float(f"{rate:.2g}"), f"for {weights}, a width of {width} and {steps} steps")
