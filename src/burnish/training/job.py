"""What the training routine is asked to do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.data.encoder import Encoder
from burnish.models.hardware import Hardware
from burnish.models.source import ModelSource
from burnish.reporting import Reporter
from burnish.settings import Resources, Validation
from burnish.watch import Watch


@dataclass(frozen=True)
class Job:
    source: ModelSource
    encoder: Encoder
    batch_size: int
    trainer: dict[str, Any]
    lora: dict[str, Any] | None
    seed: int
    resources: Resources
    hardware: Hardware
    out: Path
    checkpoints: Path  # only ever holds checkpoints of this very job
    cache: Path
    reporter: Reporter
    watch: Watch
    validation: Validation | None = None
    held_out: Any = None  # the rows for that, as the trainer takes them
    keep_checkpoints: int = 0
    saves_adapter_alone: bool = False
    base: tuple[str, str] = ("", "")  # the input model's name and content, for adapters that others merge
    is_smoke: bool = False
    callbacks: Sequence[Callable[[], Any]] = ()  # each makes one of the user's
