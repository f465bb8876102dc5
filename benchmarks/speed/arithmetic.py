"""The arithmetic that a workload needs when nothing is computed twice."""

import numpy as np
from meter import Task

from burnish.data.tokenization.encoder import IGNORED
from burnish.engine.prefix_tree import PrefixTree
from burnish.models.loading import empty_model
from burnish.models.source import ModelSource


def sequences(rows: list[dict]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each sequence's tokens, and the positions from which the language head predicts."""
    found = []
    for row in rows:
        if "labels" in row:
            found.append((np.array(row["input_ids"]), np.flatnonzero(np.array(row["labels"][1:]) != IGNORED)))
            continue
        for side in ("chosen_ids", "rejected_ids"):
            tokens = np.array(row.get("prompt_ids", []) + row[side])
            found.append((tokens, np.arange(len(row.get("prompt_ids", tokens)) - 1, len(tokens) - 1)))
    return found


def step_arithmetic(task: Task) -> list[dict[str, int]]:
    """For each step of SFT, DPO or a reward model: its tokens, and the FLOPs of one forward and backward pass.

    Only matrix products count, at two operations to a multiply-add. The backward pass costs two forward ones.
    """
    model = empty_model(ModelSource(task.model), "language")
    table = model.get_input_embeddings().weight
    body = sum(weight.numel() for weight in model.get_decoder().parameters() if weight.dim() == 2) - table.numel()
    attention = 2 * model.config.num_hidden_layers * table.shape[1]
    steps = []
    for start in range(0, len(task.rows), task.batch_size):
        tokens, supervised = zip(*sequences(task.rows[start : start + task.batch_size]), strict=True)
        tree = PrefixTree.of(tokens)
        projected = {int(node) for path, at in zip(tree.paths, supervised, strict=True) for node in path[at]}
        products = body * len(tree.tokens) + table.numel() * len(projected) + attention * int(sum(tree.positions + 1))
        steps.append({"tokens": sum(map(len, tokens)), "distinct_tokens": len(tree.tokens), "flops": 6 * products})
    return steps
