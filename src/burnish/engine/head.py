"""Serve TRL's `fused_lm_head=True` call, which returns per-token statistics instead of logits."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from trl.trainer.utils import FusedCausalLMOutput

from burnish.engine.attention import to_device
from burnish.engine.context_parallel import all_gather
from burnish.engine.log_probs import summarise
from burnish.engine.prefix_tree import sequence_cells
from burnish.engine.shared_prefix import SharedPrefix, on_host, wrap_forward
from burnish.models.placement import backbone_of

IGNORED = -100
LOGITS_AT_ONCE = 2**26


@dataclass(frozen=True)
class HeadOutputs:
    """What a trainer reads from the LM head, besides the labels' log-probabilities."""

    statistics: tuple[str, ...] = ()
    differentiable: tuple[str, ...] = ()  # the statistics that enter the loss
    temperature: float = 1.0


def serve_shared(engine: SharedPrefix, head: HeadOutputs) -> None:
    """Serve the fused call on the engine, which computes logits only for the distinct nodes that predict a label."""
    _serve(engine.model, partial(_shared_call, engine, head), engine.undo)


def serve_plain(model: PreTrainedModel, undo: ExitStack) -> None:
    """Serve the fused call with TRL's own code, giving each sequence a right-padded row.

    That is the one layout that every architecture gets right. Packed rows leak between examples in recurrent layers,
    and left padding shifts absolute positions.
    """
    if model.base_model is model:
        # TRL would call Llama 4 with its head in place of the backbone. These attributes make `base_model` find it.
        vars(model).update(base_model_prefix="backbone", backbone=backbone_of(model))
        undo.callback(vars(model).pop, "base_model_prefix")
        undo.callback(vars(model).pop, "backbone")
    _serve(model, partial(_plain_call, model.forward), undo)


def _serve(model: PreTrainedModel, fused: Callable[..., FusedCausalLMOutput], undo: ExitStack) -> None:
    unfused = model.forward

    def forward(*args: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
        if not fused_lm_head:
            return unfused(*args, **inputs)
        output_router_logits = inputs.get("output_router_logits", False)
        return fused(
            inputs["input_ids"],
            inputs["labels"],
            inputs.get("attention_mask"),
            inputs.get("position_ids"),
            output_router_logits,
        )

    # Trainers read the signature to learn what the model accepts.
    forward.__wrapped__ = unfused  # type: ignore[attr-defined]
    wrap_forward(model, forward, undo)


def _shared_call(
    engine: SharedPrefix,
    head: HeadOutputs,
    input_ids: torch.Tensor,
    labels: torch.Tensor,
    attention_mask: torch.Tensor | None,
    position_ids: torch.Tensor | None,
    output_router_logits: bool,
) -> FusedCausalLMOutput:
    """Run the batch on the engine, and return each target's statistics in the batch's layout."""
    # The indices are worked out on the host. On the device, each count would make the host wait for it.
    ids, targets, mask, positions = on_host(input_ids, labels, attention_mask, position_ids)
    is_target = targets.numpy()[:, 1:] != IGNORED
    tree = engine.run_batch(ids, mask, positions, output_router_logits, np.pad(is_target, ((0, 0), (0, 1))))
    target_count = int(is_target.sum())
    world = engine.cp_group
    if world:
        # Each rank projects some of the nodes, and their results are summed below.
        is_target &= tree.host_nodes[:, :-1] % world.size == world.rank

    # The distinct nodes are projected in chunks. Sorting the targets by node puts each chunk's together.
    nodes, node_of_target = np.unique(tree.host_nodes[:, :-1][is_target], return_inverse=True)
    order = node_of_target.argsort(kind="stable")
    config = engine.model.config.get_text_config()
    chunk_size = max(1, LOGITS_AT_ONCE // config.vocab_size)
    targets_per_chunk = np.bincount(node_of_target // chunk_size, minlength=1).tolist()
    read = to_device(nodes, labels.device)
    # For each target: its node's row in the chunk, its token, and its cell in the flattened batch.
    rows = to_device(node_of_target[order] % chunk_size, labels.device)
    tokens = to_device(targets.numpy()[:, 1:][is_target][order], labels.device)
    cells = to_device(np.flatnonzero(is_target)[order], labels.device)
    project: Any = partial(_project, engine, head)
    if engine.is_recomputing:
        project = partial(checkpoint, project, use_reentrant=False)

    # A batch without targets still needs one chunk, so that its loss has a gradient.
    hidden = tree.hidden.index_select(0, read) if len(nodes) else tree.hidden[:1]
    inputs = zip(hidden.split(chunk_size), rows.split(targets_per_chunk), tokens.split(targets_per_chunk), strict=True)
    chunks = [project(*chunk_inputs) for chunk_inputs in inputs]

    supervised = labels[:, 1:] != IGNORED
    values = {}
    for name in chunks[0]:
        flat = torch.cat([chunk[name] for chunk in chunks])
        values[name] = flat.new_zeros(supervised.numel()).index_copy(0, cells, flat).view(supervised.shape)
        if world:
            values[name] = all_gather(values[name], world).sum(dim=0)
    if "top1" in values:
        values["is_top1"] = (values.pop("top1") == labels[:, 1:]) & supervised
    loss = -values["log_probs"].sum() / max(1, target_count)
    if tree.router_logits is not None:
        values["aux_loss"] = loss.new_zeros(())
    if tree.router_logits:
        experts = tree.router_logits[0].shape[-1]
        values["aux_loss"] = load_balancing_loss_func(
            tree.router_logits, experts, config.num_experts_per_tok, attention_mask
        )
    return FusedCausalLMOutput(loss=loss, label_mask=supervised, **values)


def _project(
    engine: SharedPrefix, head: HeadOutputs, hidden: torch.Tensor, rows: torch.Tensor, targets: torch.Tensor
) -> dict[str, torch.Tensor]:
    logits = engine.logits(hidden).float()
    if head.temperature != 1:
        logits = logits / head.temperature
    return summarise(logits, rows, targets, head.statistics, head.differentiable)


def _plain_call(
    forward: Callable[..., FusedCausalLMOutput],
    input_ids: torch.Tensor,
    labels: torch.Tensor,
    attention_mask: torch.Tensor | None,
    position_ids: torch.Tensor | None,
    output_router_logits: bool,
) -> FusedCausalLMOutput:
    """Run TRL's call on one right-padded row for each sequence, and return its results in the batch's layout."""
    sequences = sequence_cells(input_ids, attention_mask, position_ids)
    indices = [torch.from_numpy(np.array(sequence)) for sequence in sequences]
    cells = pad_sequence(indices, batch_first=True, padding_value=-1).to(input_ids.device)
    used = cells >= 0
    output = forward(
        input_ids=input_ids.flatten()[cells],
        attention_mask=used.long(),
        labels=labels.flatten()[cells].masked_fill(~used, IGNORED),
        fused_lm_head=True,
        **({"output_router_logits": True} if output_router_logits else {}),
    )

    def in_batch_layout(values: torch.Tensor) -> torch.Tensor:
        predicted = used[:, 1:]
        flat = values.new_zeros(input_ids.numel()).index_put((cells[:, 1:][predicted],), values[predicted])
        return flat.view_as(input_ids)[:, 1:]

    return FusedCausalLMOutput(**{name: in_batch_layout(x) if x.dim() == 2 else x for name, x in output.items()})
