"""What a stage holds and computes, whatever the devices. `footprint` turns it into bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from burnish.core.settings import Resources, SaveDtype
from burnish.training.memory.model_dims import ModelDims

# How a second model is held: frozen and whole on each rank; frozen, and sharded where the first is; trained beside
# the first; loaded only once the first has gone; or beside the first for its KL, once the scorers have gone.
Role = Literal["scorer", "companion", "critic", "afterwards", "origin"]


class AuxModel(NamedTuple):
    model: ModelDims
    role: Role


class RowLengths(NamedTuple):
    """A row is what a micro-batch cannot split: a sequence, or both sides of a pair."""

    mean: float  # tokens
    longest: int
    targets: float = 1.0  # the share of the tokens that the head predicts
    shared: float = 0.0  # the share that repeats a prompt, and so the engine does not compute
    common: int = 0  # the tokens with which every row starts, which a pass computes once


class RolloutSize(NamedTuple):
    """What the sampler is asked for at once."""

    total: int
    prompt: int  # tokens, of the longest
    new_tokens: int
    each: int = 1  # how many have one prompt


@dataclass(frozen=True)
class TrainingWorkload:
    batch: int  # rows
    rows: RowLengths
    optimiser: str = "adamw_torch_fused"
    adapter: int | None = None  # LoRA's weights
    is_quantised: bool = False
    top_blocks: int | None = None  # if only these are trained
    has_reference: bool = False  # a copy of the weights that are trained, unless those are an adapter's
    logits: Literal["chunks", "whole", "tiles"] = "chunks"  # how the loss reads the head
    syncs_reference: bool = False
    save_dtype: SaveDtype = "auto"


@dataclass(frozen=True)
class Workload:
    model: ModelDims
    training: TrainingWorkload | None = None
    answers: RolloutSize | None = None
    aux_models: Sequence[AuxModel] = ()
    is_measured: bool = False  # an evaluation holds its model in the type of its files

    def trained_with(self, **changes: Any) -> "Workload":
        assert self.training is not None
        return replace(self, training=replace(self.training, **changes))

    def saved_dtype(self) -> torch.dtype:
        """Return the type in which training saves the model."""
        assert self.training is not None
        return self.model.stored if self.training.save_dtype == "auto" else getattr(torch, self.training.save_dtype)

    def saved_bytes(self) -> int:
        """Return the size of the model that training saves."""
        return self.saved_dtype().itemsize * self.model.weights

    def uses_vllm(self, resources: Resources, device_type: str) -> bool:
        can_follow = self.training is None or (resources.strategy != "deepspeed" and resources.context_parallel == 1)
        return self.answers is not None and can_follow and resources.samples_with_vllm(device_type)

    def held_as(self, *roles: Role) -> list[ModelDims]:
        return [one.model for one in self.aux_models if one.role in roles]
