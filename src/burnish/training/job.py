"""What the training routine is asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.data.encoder import Encoder
from burnish.models.hardware import Hardware
from burnish.models.source import ModelSource
from burnish.reporting import Reporter
from burnish.settings import Resources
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
