"""Estimate the bytes that one pass holds on one device, besides weights and their gradients."""

from math import ceil
from typing import NamedTuple

from burnish.core.settings import Resources
from burnish.engine.head import LOGITS_AT_ONCE
from burnish.models.hardware import Hardware
from burnish.sampling.sampler import MAX_ROWS
from burnish.training.memory.model_dims import ModelDims
from burnish.training.memory.workload import RolloutSize, TrainingWorkload

# The size of the tiles in which TRL computes logits.
_TILE_TOKENS = 2**12
_TILE_WIDTH = 2**15


class MicroBatchSize(NamedTuple):
    """The largest micro-batch of a step."""

    rows: int
    tokens: float  # that this rank computes
    targets: float  # those of the tokens that the head predicts


def largest_pass(training: TrainingWorkload, hardware: Hardware, resources: Resources) -> MicroBatchSize:
    """Return the size of the largest micro-batch that `MicroBatchScheduler` would give a rank."""
    rows = training.rows
    cp_size = resources.context_parallel
    rows_per_rank = ceil(training.batch / (resources.ranks // cp_size))
    count = min(rows_per_rank, resources.micro_batch or rows_per_rank)
    # The longest row comes first. The others add only their distinct tokens, unless the plain pass pads them.
    first_row: float = rows.longest
    further_row: float = rows.longest
    if resources.shared_prefix:
        first_row = rows.longest * (1 - rows.shared)
        further_row = max(1, rows.mean * (1 - rows.shared) - rows.common)
    uncut = first_row + (count - 1) * further_row
    tokens = uncut
    if resources.micro_batch is None:
        tokens = min(uncut, max(cp_size * hardware.batch_tokens, rows.longest))
    targets = min(tokens, rows.targets * (rows.longest + (count - 1) * rows.mean) * tokens / uncut)
    return MicroBatchSize(max(1, int(count * tokens / uncut)), tokens / cp_size, targets / cp_size)


def of_block(model: ModelDims, hardware: Hardware, resources: Resources) -> int:
    """Return the bytes that one block keeps for the backward pass, for each token."""
    size = hardware.dtype.itemsize
    # Two projections add into the residual stream, and nothing keeps their outputs.
    block = size * (model.projected - 2 * model.width + model.steps * model.widest)
    is_plain_cpu = hardware.device.type == "cpu" and not hardware.bfloat16
    has_fused_modules = is_plain_cpu and resources.shared_prefix and resources.strategy != "fsdp"
    if not (has_fused_modules and model.has_silu):
        # The activation function's output, and two norms' inputs and outputs in float32.
        block += size * model.widest + 16 * model.width
    if resources.context_parallel > 1:
        # Attention keeps what the ranks have exchanged: at worst a key and a value for each query head.
        block += size * 2 * model.width
    return block


def is_checkpointed(hardware: Hardware, resources: Resources) -> bool:
    """Return whether the stage uses activation checkpointing."""
    return hardware.checkpointing if resources.gradient_checkpointing is None else resources.gradient_checkpointing


def logits(
    model: ModelDims, training: TrainingWorkload, largest: MicroBatchSize, hardware: Hardware, resources: Resources
) -> float:
    """Return the bytes that the logits of the largest micro-batch take, with the arrays that work on them."""
    targets = largest.targets
    all_logits = targets * model.vocabulary
    if training.logits == "tiles":
        # The student's and the teacher's tile, and as much again to work on them.
        return 4 * 4 * min(targets, _TILE_TOKENS) * min(model.vocabulary, _TILE_WIDTH)
    if training.logits == "chunks" and not resources.shared_prefix:
        # TRL's own head. Without its kernel it computes every position, with eight arrays to work on.
        is_cpu = hardware.device.type == "cpu"
        tile = min(largest.tokens if is_cpu else targets, _TILE_TOKENS) * min(model.vocabulary, _TILE_WIDTH)
        return tile * (4 * 8 if is_cpu else hardware.dtype.itemsize)
    at_once = min(all_logits, LOGITS_AT_ONCE) if training.logits == "chunks" else all_logits
    kept = at_once if is_checkpointed(hardware, resources) else all_logits
    # A CPU takes the softmax a few rows at a time. Elsewhere it makes three more arrays, besides the head's output.
    working = 0 if hardware.device.type == "cpu" else 3 * 4 + hardware.dtype.itemsize
    return 4 * kept + working * at_once


def reading(model: ModelDims, tokens: float, hardware: Hardware) -> float:
    """Return the bytes of a pass without gradients, which holds one block's tensors at a time."""
    # The gate, the other projection and their product, and the residual stream around them.
    return tokens * (hardware.dtype.itemsize * 3 * model.widest + 4 * 4 * model.width)


def cached_tokens(hardware: Hardware) -> int:
    """Return the tokens to count in the sampler's cache. On a GPU it shrinks to fit, so a small one is counted."""
    return hardware.cached_tokens or hardware.batch_tokens


def sampling(model: ModelDims, answers: RolloutSize, ranks: int, hardware: Hardware) -> float:
    """Return the bytes of the built-in sampler: its cache, the prefill of the prompts, and the logits."""
    length = answers.prompt + answers.new_tokens
    rows = min(ceil(answers.total / ranks), MAX_ROWS, max(1, cached_tokens(hardware) // length))
    # Half of the numbers are keys, which are held in float32.
    cache = rows * length * model.blocks * model.cached * (4 + hardware.dtype.itemsize) / 2
    return cache + reading(model, ceil(rows / answers.each) * answers.prompt, hardware) + 16 * rows * model.vocabulary


def scoring(model: ModelDims, answers: RolloutSize, hardware: Hardware) -> float:
    """Return the bytes that a reward model or a judge needs to score the rollouts, besides its weights."""
    if model.vocabulary:  # a judge, which is shown two completions at a time
        asked = RolloutSize(answers.total, answers.prompt + 2 * answers.new_tokens, answers.new_tokens)
        return sampling(model, asked, 1, hardware)
    tokens = answers.total * (answers.prompt + answers.new_tokens)
    return reading(model, min(tokens, 2 * hardware.batch_tokens), hardware)
