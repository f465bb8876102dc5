"""Describe what a stage holds and computes, on any devices. `estimate.py` turns that into bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from burnish.core.settings import Resources, SaveDtype
from burnish.training.memory.model_dims import ModelDims

# How an auxiliary model is held.
#   scorer:     frozen, and whole on each rank
#   companion:  frozen, and sharded wherever the main model is
#   critic:     trained beside the main model
#   afterwards: loaded only once the main model has been freed
#   origin:     beside the main model to measure its KL, once the scorers have been freed
Role = Literal["scorer", "companion", "critic", "afterwards", "origin"]


class AuxModel(NamedTuple):
    """A model that a stage holds besides its main one, such as a teacher or a reward model."""

    model: ModelDims
    role: Role


class RowLengths(NamedTuple):
    """The lengths of a dataset's rows, where a row is one example: a sequence, or both sides of a pair."""

    mean: float  # tokens
    longest: int
    targets: float = 1.0  # the share of the tokens that the head predicts
    shared: float = 0.0  # the share that repeats a prompt, which the engine does not compute again
    common: int = 0  # the tokens with which every row starts, which a pass computes once


class RolloutSize(NamedTuple):
    """The size of one batch of rollouts."""

    total: int  # completions
    prompt: int  # tokens, of the longest
    new_tokens: int
    each: int = 1  # completions for each prompt


@dataclass(frozen=True)
class TrainingWorkload:
    """The batches and settings that decide how much memory training takes."""

    batch: int  # rows
    rows: RowLengths
    optimiser: str = "adamw_torch_fused"
    adapter: int | None = None  # LoRA's weights
    is_quantised: bool = False
    top_blocks: int | None = None  # if only these are trained
    has_reference: bool = False  # whether the trained weights are copied for a reference. Under LoRA they never are.
    logits: Literal["chunks", "whole", "tiles"] = "chunks"  # how the loss reads the head
    syncs_reference: bool = False
    save_dtype: SaveDtype = "auto"
    is_averaged: bool = False  # whether BEMA holds the trained weights' start and their average
    head_bytes: int = 0  # of heads that are trained beside the model


@dataclass(frozen=True)
class Workload:
    """The models that a stage holds, and whether it trains, generates or both."""

    model: ModelDims
    training: TrainingWorkload | None = None
    answers: RolloutSize | None = None
    aux_models: Sequence[AuxModel] = ()
    is_measured: bool = False  # whether it is an evaluation, which holds its model in the type of its files

    def trained_with(self, **changes: Any) -> "Workload":
        """Return a copy with these fields of `training` changed."""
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
        """Return whether the stage generates with vLLM."""
        can_sync_weights = self.training is None or (
            resources.strategy != "deepspeed" and resources.context_parallel == 1
        )
        return self.answers is not None and can_sync_weights and resources.samples_with_vllm(device_type)

    def held_as(self, *roles: Role) -> list[ModelDims]:
        """Return the auxiliary models that have any of these roles."""
        return [aux_model.model for aux_model in self.aux_models if aux_model.role in roles]
