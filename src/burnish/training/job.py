"""What the training routine is asked to do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from burnish.core.reporter import Reporter
from burnish.core.settings import Resources, SaveDtype, Validation
from burnish.core.watch import Watch
from burnish.core.world import World
from burnish.data.tokenization.encoder import Encoder
from burnish.models.hardware import Hardware
from burnish.models.source import ModelSource


@dataclass(frozen=True)
class TrainingJob:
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
    must_learn: bool = True  # whether a model that training left unchanged is an error
    callbacks: Sequence[Callable[[], Any]] = ()  # each makes one of the user's
    quantize: str | None = None
    world: World = field(default_factory=World)
    save_dtype: SaveDtype = "auto"

    @property
    def weights_dtype(self) -> torch.dtype:
        """Small updates vanish in half precision, so weights that are trained stay in float32."""
        return torch.float32 if self.lora is None else self.hardware.dtype

    @property
    def frozen_dtype(self) -> torch.dtype:
        """Return the type of a reference or teacher. A reference that follows the policy takes small updates too."""
        return self.weights_dtype if self.trainer.get("sync_ref_model") else self.hardware.dtype

    @property
    def is_placed_late(self) -> bool:
        """Whether the model reaches its device only once the trainer is built, sharded or quantised on the way."""
        return self.resources.strategy == "fsdp" or self.quantize is not None


def keeps_freed_memory(resources: Resources, is_quantised: bool) -> bool:
    """That is faster on a CPU, but whoever shards or quantises is short of memory."""
    return resources.strategy == "ddp" and not is_quantised
