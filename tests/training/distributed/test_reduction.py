"""The sum of the ranks' gradients, and the collectives beneath it."""

import numpy as np
import pytest
from reduction_jobs import (
    gradients,
    lose_a_peer,
    loss_through,
    make_weights,
    short_of_memory,
    summed_gradients,
    watch_two_passes,
)
from stage_runs import run
from worlds import SGD, gap, on_ranks


def test_ranks_with_unequal_work_get_the_gradients_of_one_process():
    steps = [
        # The frozen layers, and the passes of each of three ranks.
        ([], [[[0, 1, 2, 3]], [[0, 1], [2, 3], [1]], []]),
        ([], [[[0], [1]], [], [[1]]]),
        ([0], [[[0, 3]], [[2]], [[2, 2]]]),
        ([], [[], [], [[0]]]),
    ]
    for found in on_ranks(3, summed_gradients, steps):
        for (frozen, passes), summed in zip(steps, found, strict=True):
            weights = [weight.requires_grad_(layer not in frozen) for layer, weight in enumerate(make_weights())]
            sum(loss_through(weights, layers) for own in passes for layers in own).backward()
            for ours, expected in zip(summed, gradients(weights), strict=True):
                assert ours is None if expected is None else np.allclose(ours, expected, atol=1e-6)


def test_buckets_hold_the_gradients_and_are_sent_during_the_last_backward_pass():
    for events, are_in_buckets in on_ranks(2, watch_two_passes):
        assert events == ["first layer reached", "bucket sent", "first layer reached", "bucket sent"]
        assert are_in_buckets


# With LoRA and checkpointing, the backward pass reaches the embeddings after the last trained weight.
@pytest.mark.parametrize(("module_name", "lora"), [("LlamaMLP", None), ("Embedding", True)])
def test_a_rank_that_runs_out_of_memory_in_the_midst_of_the_sum_tries_again(tmp_path, inputs, module_name, lora):
    settings = {"batch_size": 7, "lora": lora, "trainer": SGD}
    alone = run("sft", settings, tmp_path / "alone", **inputs("sft"))
    given = inputs("sft") | {"resources": {"devices": 2, "gradient_checkpointing": True}}
    (first, _), (second, calls) = on_ranks(2, short_of_memory, module_name, "sft", settings, tmp_path, given)
    assert calls > 2 and second.reporter.said("Out of memory") and not first.reporter.said("Out of memory")
    assert gap(first.out / "model", alone.out / "model") < 1e-5
    for figure in ("loss", "grad_norm", "mean_token_accuracy"):
        assert first.curve(figure) == pytest.approx(alone.curve(figure), rel=1e-3)


def test_a_lost_peer_is_reported_as_such_while_fsdp_has_the_default_group():
    assert "by peer" in on_ranks(2, lose_a_peer)[0]
