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

_ROWS_READ = 64


def row_lengths_of(encoded: EncodedSplit) -> RowLengths:
    table = encoded.dataset().data.table
    lengths = {name: pc.list_value_length(table[name]).to_numpy() for name in table.column_names if "_ids" in name}
    prompts = lengths.pop("prompt_ids", np.zeros(len(table), dtype=int))
    tokens = sum(lengths.values(), len(lengths) * prompts)
    repeated = (len(lengths) - 1) * prompts.mean()
    if len(lengths) == 2 and not prompts.any():
        pairs = zip(*(table[name][:_ROWS_READ].to_pylist() for name in lengths), strict=True)
        repeated = np.mean([shared_length(*map(np.array, pair)) for pair in pairs])
    mean = float(tokens.mean())
    targets, starts = encoded.supervised_tokens / int(tokens.sum()), table.column(0)[:_ROWS_READ].to_pylist()
    common = shared_length(np.array(min(starts)), np.array(max(starts))) if len(starts) > 1 else 0
    return RowLengths(mean, int(tokens.max()), targets, float(repeated) / mean, common)


def model_dims_of(source: ModelSource, is_scorer: bool = False) -> ModelDims:
    """A language model stands in for a reward model that is yet to be trained from it."""
    return ModelDims.of(source, "new_score" if is_scorer or is_reward_model(load_config(source)) else "language")


def aux_models_of(stage: Stage, context: Context) -> Sequence[AuxModel]:
    """Every model that the stage reads besides its own, as far as it is known."""
    found = [
        AuxModel(
            model_dims_of(context.model(wanted.name), Product.model not in wanted.accepts),
            stage.roles.get(str(wanted.key[0]), "scorer"),
        )
        for wanted in stage.inputs()
        if wanted.key != ("model",) and wanted.name in context.inputs
        if not wanted.dataset_type and {Product.model, Product.reward_model} & set(wanted.accepts)
    ]
    return found + ([AuxModel(model_dims_of(context.model(ORIGIN)), "origin")] if ORIGIN in context.inputs else [])


def with_memory_estimate(estimate: Estimate, work: Workload, hardware: Hardware, resources: Resources) -> Estimate:
    return replace(estimate, memory=memory_for(work, hardware, resources).device, disk=disk_for(work), workload=work)


def with_aux_models(estimate: Estimate, stage: Stage, context: Context) -> Estimate:
    if estimate.workload is None:
        return estimate
    work = replace(estimate.workload, aux_models=aux_models_of(stage, context))
    return with_memory_estimate(estimate, work, context.hardware(), context.resources)
