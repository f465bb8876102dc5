"""Sum the ranks' gradients with `DistributedDataParallel`: in buckets, while a step's last backward pass runs.

DDP expects one forward pass of one module on every rank, and a backward pass that completes. Here a loss may call
several models, a rank may have no rows, and a pass may run out of memory halfway. So DDP wraps only the trained
weights, and `finish` hands it the weights that the last backward pass did not reach.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from burnish.core.world import World


class GradientReducer:
    """Sum the gradients of `weights`, given in the order of the forward pass. Every rank must create one."""

    def __init__(self, weights: Sequence[torch.Tensor], world: World) -> None:
        self.weights = list(weights)
        # DDP ends a reduction in the backward pass that reaches its last weight. Only `finish` reaches the sentinel, so
        # a pass that fails leaves the reduction open, however far it had got.
        sentinel = weights[0].new_zeros(1, requires_grad=True)
        self._all = [sentinel, *weights]
        self._pending: set[torch.Tensor] = set()
        self._ddp = DistributedDataParallel(
            _Weights(self._all),
            process_group=world.tensors,
            init_sync=False,  # the ranks load the same files, with the same seed
            find_unused_parameters=True,  # a weight that no rank used keeps no gradient, and the optimiser skips it
            gradient_as_bucket_view=True,
        )
        self._ddp.register_comm_hook(world.tensors, _sum_bucket)
        self._hooks = [
            get_gradient_edge(weight).node.register_hook(partial(self._after_accumulating, weight, view))
            for weight, view in zip(self._all, self._find_bucket_views(), strict=True)
        ]

    def start(self) -> None:
        """Make the next backward pass send each bucket as soon as its gradients are complete."""
        self._ddp()
        self._pending = set(self._all)

    def finish(self) -> None:
        """Send the remaining buckets, and wait until every gradient is the sum of all the ranks'."""
        if not self._pending:
            self.start()
        _Reach.apply(*self._pending).backward()

    def close(self) -> None:
        """Remove the hooks, which would keep the buckets in memory for as long as the weights."""
        for hook in self._hooks:
            hook.remove()

    def _find_bucket_views(self) -> list[Any]:
        """Return each weight's place in the buckets, which DDP shows only as its gradient after a reduction."""
        gradients = [weight.grad for weight in self._all]
        for weight in self._all:
            weight.grad = None
        self._ddp()
        torch.autograd.backward([weight.sum() * 0 for weight in self._all])
        views = [weight.grad for weight in self._all]
        for weight, gradient in zip(self._all, gradients, strict=True):
            weight.grad = gradient
        return views

    def _after_accumulating(self, weight: torch.Tensor, view: torch.Tensor, *_: Any) -> None:
        self._pending.discard(weight)
        # DDP moves a gradient into its bucket only in the last pass. Until then the rank would hold both.
        if weight.grad is not None and weight.grad.data_ptr() != view.data_ptr():
            weight.grad = view.copy_(weight.grad)


class _Weights(torch.nn.Module):
    """The module that DDP wraps. Its output depends on every weight, so DDP waits for each."""

    def __init__(self, weights: Sequence[Any]) -> None:
        super().__init__()
        self.weights = weights
        # Without a parameter that the output leaves out, DDP would advise against `find_unused_parameters`.
        self.unused = torch.nn.Parameter(weights[0].new_zeros(1))
        # A `ParameterList` would replace a plain tensor, which an optimiser may step too.
        self._parameters.update({str(index): weight for index, weight in enumerate(weights)})

    def forward(self) -> torch.Tensor:
        return _Reach.apply(*self.weights)


class _Reach(torch.autograd.Function):
    """A scalar whose backward pass reaches the weights, and so DDP's hooks, without giving them a gradient."""

    @staticmethod
    def forward(ctx: Any, *weights: torch.Tensor) -> torch.Tensor:
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _sum_bucket(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Sum where DDP would average, since each loss is already weighted by its share of the batch."""
    return group.allreduce([bucket.buffer()]).get_future().then(lambda summed: summed.value()[0])
