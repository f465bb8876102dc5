"""Describe a stage as a `Workload`, from its settings, its rows and its models' configs. This imports torch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from burnish.core.settings import Resources
from burnish.data.tokenization.dataset import EncodedSplit
from burnish.engine.prefix_tree import shared_length
from burnish.kinds.context import Context
from burnish.kinds.stage import ORIGIN, Estimate, Product, Stage
from burnish.models.hardware import Hardware
from burnish.models.loading import is_reward_model, load_config
from burnish.models.source import ModelSource
from burnish.training.memory.estimate import disk_for, memory_for
from burnish.training.memory.model_dims import ModelDims
from burnish.training.memory.workload import AuxModel, RowLengths, Workload

# Shared prefixes are estimated from this many rows.
_SAMPLED_ROWS = 64


def row_lengths_of(encoded: EncodedSplit) -> RowLengths:
    """Measure how long the encoded rows are, and how many of their tokens are shared or supervised."""
    table = encoded.dataset().data.table
    # One column for each side of a row, once the prompt has been taken out.
    lengths = {name: pc.list_value_length(table[name]).to_numpy() for name in table.column_names if "_ids" in name}
    prompt_lengths = lengths.pop("prompt_ids", np.zeros(len(table), dtype=int))
    sides = len(lengths)
    tokens = sum(lengths.values(), sides * prompt_lengths)
    mean = float(tokens.mean())

    repeated = (sides - 1) * prompt_lengths.mean()
    if sides == 2 and not prompt_lengths.any():  # each side holds its own copy of the prompt
        pairs = zip(*(table[name][:_SAMPLED_ROWS].to_pylist() for name in lengths), strict=True)
        repeated = np.mean([shared_length(np.array(first), np.array(second)) for first, second in pairs])

    # The prefix that all rows share is the one that the first and the last in sorted order share.
    starts = table.column(0)[:_SAMPLED_ROWS].to_pylist()
    common = shared_length(np.array(min(starts)), np.array(max(starts))) if len(starts) > 1 else 0

    supervised_share = encoded.supervised_tokens / int(tokens.sum())
    return RowLengths(mean, int(tokens.max()), supervised_share, float(repeated) / mean, common)


def model_dims_of(source: ModelSource, is_scorer: bool = False) -> ModelDims:
    """Return a model's dimensions. With `is_scorer`, a language model stands in for a reward model made from it."""
    return ModelDims.of(source, "new_score" if is_scorer or is_reward_model(load_config(source)) else "language")


def aux_models_of(stage: Stage, context: Context) -> Sequence[AuxModel]:
    """Return the auxiliary models of a stage: all that it reads besides its `model`, if the context has them."""
    aux_models = []
    for stage_input in stage.inputs():
        if stage_input.key == ("model",) or stage_input.name not in context.inputs or stage_input.dataset_type:
            continue
        if {Product.model, Product.reward_model} & set(stage_input.accepts):
            dims = model_dims_of(context.model(stage_input.name), is_scorer=Product.model not in stage_input.accepts)
            aux_models.append(AuxModel(dims, stage.roles.get(str(stage_input.key[0]), "scorer")))
    if ORIGIN in context.inputs:
        aux_models.append(AuxModel(model_dims_of(context.model(ORIGIN)), "origin"))
    return aux_models


def with_memory_estimate(estimate: Estimate, work: Workload, hardware: Hardware, resources: Resources) -> Estimate:
    """Return the estimate with the workload, and the memory and disk that it needs."""
    return replace(estimate, memory=memory_for(work, hardware, resources).device, disk=disk_for(work), workload=work)


def with_aux_models(estimate: Estimate, stage: Stage, context: Context) -> Estimate:
    """Return the estimate with the stage's auxiliary models counted in its workload and its memory."""
    if estimate.workload is None:
        return estimate
    workload = replace(estimate.workload, aux_models=aux_models_of(stage, context))
    return with_memory_estimate(estimate, workload, context.hardware(), context.resources)
