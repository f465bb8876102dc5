"""RMS norms and gated MLPs that keep less for the backward pass and read it fewer times, for float32 on a CPU.

A module is taken over only if it has been seen to compute the same thing, whatever its class is called.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.functional import silu

Forward = Callable[[torch.Tensor], torch.Tensor]


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        # LayerNorm's fused kernel at a mean of 0 gives all of it, less a term for the mean, which is put back.
        wanted = [True, ctx.needs_input_grad[1], False]
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return grad_x.add_((grad @ weight)[..., None] * scale / len(weight)), grad_weight, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = grad * up
        torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, silu(gate).mul_(grad)


def _rms_norm(module: Any, eps: float, x: torch.Tensor) -> torch.Tensor:
    return _RmsNorm.apply(x, module.weight, eps)


def _gated_mlp(module: Any, x: torch.Tensor) -> torch.Tensor:
    return module.down_proj(_Gate.apply(module.gate_proj(x), module.up_proj(x)))


def fused_forward(module: torch.nn.Module, arguments: tuple[Any, ...]) -> Forward | None:
    """A leaner `forward` for a module that the model has called with `arguments`, if one gives the same."""
    if len(arguments) != 1 or not torch.is_tensor(x := arguments[0]):
        return None
    if not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return None
    # A sharded module has its weights only during its block's call.
    if any(isinstance(weight, DTensor) or weight.dtype != x.dtype for weight in module.parameters()):
        return None
    # Tiny and huge inputs too, which tell where an epsilon stands and whether anything is clamped.
    row = torch.randn(x.shape[-1], generator=torch.Generator().manual_seed(0)).view(*[1] * (x.dim() - 1), -1)
    trial = torch.cat([row * size for size in (1e-3, 1, 1e3)], dim=x.dim() - 2)
    for candidate in _candidates(module, x.shape[-1]):
        ours, theirs = candidate(trial), module.forward(trial)
        if torch.is_tensor(theirs) and ((ours - theirs).norm(dim=-1) <= 1e-6 * theirs.norm(dim=-1)).all():
            return partial(_unless_autocast, candidate, module.forward)
    return None


def _unless_autocast(lean: Forward, plain: Forward, x: torch.Tensor) -> torch.Tensor:
    """Leave bfloat16 to the module's own code, whose rounding is the one that a GPU has."""
    return plain(x) if torch.is_autocast_enabled("cpu") else lean(x)


def _candidates(module: torch.nn.Module, width: int) -> Iterator[Forward]:
    children = dict(module.named_children())
    numbers = [value for value in vars(module).values() if isinstance(value, float)]
    if not children and [(name, weight.shape) for name, weight in module.named_parameters()] == [("weight", (width,))]:
        yield from (partial(_rms_norm, module, eps) for eps in numbers)
    # Any other child or number may be a dropout, which a trial outside training would not show.
    if children.keys() == {"gate_proj", "up_proj", "down_proj", "act_fn"} and not numbers:
        yield partial(_gated_mlp, module)
