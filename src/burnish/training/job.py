"""The inputs of `train`: one training job's model, settings, folders and reporter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from burnish.core.reporter import Reporter
from burnish.core.settings import Resources, SaveDtype, Validation
from burnish.core.variant_settings import Bema
from burnish.core.watch import Watch
from burnish.core.world import World
from burnish.data.tokenization.encoder import Encoder
from burnish.models.hardware import Hardware
from burnish.models.source import ModelSource

__all__ = ["TrainingJob"]


@dataclass(frozen=True)
class TrainingJob:
    """Everything that `train` needs besides the trainer's class and the dataset."""

    source: ModelSource
    encoder: Encoder
    batch_size: int
    trainer: dict[str, Any]  # the stage's `trainer:` settings
    lora: dict[str, Any] | None  # its `lora:` settings. None trains the whole model.
    seed: int
    resources: Resources
    hardware: Hardware
    out: Path
    checkpoints: Path  # only ever holds checkpoints of this same job
    cache: Path
    reporter: Reporter
    watch: Watch
    validation: Validation | None = None
    held_out: Any = None  # the validation rows, in the form that the trainer's `prepare_validation` takes
    keep_checkpoints: int = 0  # how many evenly spaced steps to keep as models
    saves_adapter_alone: bool = False
    base: tuple[str, str] = ("", "")  # the input model's name and content digest, for adapters that are merged later
    must_learn: bool = True  # whether a model that training left unchanged is an error
    callbacks: Sequence[Callable[[], Any]] = ()  # each builds one of the user's trainer callbacks
    quantize: str | None = None
    world: World = field(default_factory=World)
    save_dtype: SaveDtype = "auto"
    trains_vision: bool = False
    bema: Bema | None = None

    @property
    def weights_dtype(self) -> torch.dtype:
        """The type of the weights: float32 if they are trained, since small updates vanish in half precision."""
        return torch.float32 if self.lora is None else self.hardware.dtype

    @property
    def frozen_dtype(self) -> torch.dtype:
        """The type of a reference or teacher. A reference that is synced with the policy takes small updates too."""
        return self.weights_dtype if self.trainer.get("sync_ref_model") else self.hardware.dtype

    @property
    def is_placed_late(self) -> bool:
        """Whether the model reaches its device only once the trainer is built, sharded or quantised on the way."""
        return self.resources.strategy == "fsdp" or self.quantize is not None


def keeps_freed_memory(resources: Resources, is_quantised: bool) -> bool:
    """Return whether glibc should keep freed memory.

    That is faster on a CPU, but a stage that shards or quantises its model is short of memory.
    """
    return resources.strategy == "ddp" and not is_quantised
