"""Compute the targets' log-probabilities from logits, with statistics such as the entropy.

`log_softmax` is avoided. On a CPU its running sum drops a real vocabulary's many small terms beside one large one,
which puts the gradient off by 6e-5.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# Each takes [tokens, vocabulary] logits, their log-softmax and their softmax.
STATISTICS: dict[str, Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "entropy": lambda _, log_probs, probs: -torch.linalg.vecdot(probs, log_probs),
    "mean_logits": lambda logits, _, __: logits.mean(dim=1),
    "log_sum_sq_probs": lambda _, log_probs, __: (2 * log_probs).logsumexp(dim=1),
    "top1": lambda logits, _, __: logits.max(dim=1).indices,
}
# A block of this many logits stays in a CPU's cache through all of the passes over it.
_CPU_BLOCK = 2**19


def summarise(
    logits: torch.Tensor, rows: torch.Tensor, targets: torch.Tensor, names: Sequence[str], differentiable: Sequence[str]
) -> dict[str, torch.Tensor]:
    """Return each target's log-probability and the statistics `names`. The logits may be overwritten.

    Row `rows[i]` of `logits` predicts `targets[i]`. `differentiable` lists the statistics that need a gradient.
    """
    if differentiable and torch.is_grad_enabled():
        log_probs = logits - logits.logsumexp(dim=1, keepdim=True)
        picked = log_probs[rows, targets]
        probs = log_probs.exp()
        statistics = [STATISTICS[name](logits, log_probs, probs) for name in names]
    else:
        picked, *statistics = _InPlace.apply(logits, rows, targets, names)
    return {"log_probs": picked} | {
        name: values.gather(0, rows) for name, values in zip(names, statistics, strict=True)
    }


class _InPlace(torch.autograd.Function):
    """Compute log-probabilities in the logits' own buffer, which becomes the probabilities and then the gradient.

    Autograd would allocate four more buffers of that size.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, rows: torch.Tensor, targets: torch.Tensor, names: Sequence[str]
    ) -> tuple[torch.Tensor, ...]:
        buffer = logits.detach()
        picked = buffer[rows, targets]
        per_block = []
        size = max(1, _CPU_BLOCK // buffer.shape[1]) if buffer.is_cpu else len(buffer)
        with torch.autocast(buffer.device.type, enabled=False):
            for block in buffer.split(size):
                top = block.amax(dim=1, keepdim=True)
                log_probs = block - top
                probs = log_probs.exp()
                total = probs.sum(dim=1, keepdim=True)
                log_probs.sub_(total.log())
                probs.div_(total)
                block_statistics = [STATISTICS[name](block, log_probs, probs) for name in names]
                per_block.append([top[:, 0], total[:, 0], *block_statistics])
                block.copy_(probs)
        top, total, *statistics = (torch.cat(column) for column in zip(*per_block, strict=True))
        ctx.save_for_backward(buffer, rows, targets)
        ctx.mark_non_differentiable(*statistics)
        return picked - top[rows] - total.log()[rows], *statistics

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        probs, rows, targets = ctx.saved_tensors
        probs.mul_(-grad.new_zeros(len(probs)).index_add_(0, rows, grad)[:, None])
        return probs.index_put_((rows, targets), grad, accumulate=True), None, None, None
