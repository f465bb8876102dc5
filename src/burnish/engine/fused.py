"""Fused RMS norms, gated MLPs and LoRA layers, which make fewer passes over the activations.

A module is replaced only if a trial shows that it computes the same thing, whatever its class is called.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch.nn.functional import linear, rms_norm, silu

from burnish.models.precision import upcast

Forward = Callable[[torch.Tensor], torch.Tensor]


class _RmsNorm(torch.autograd.Function):
    """RMS norm for float32 on a CPU, where PyTorch has no fused kernel of its own."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        # LayerNorm's fused backward kernel, given a mean of 0, computes RMS norm's gradient except that it subtracts a
        # term for the mean. The last line adds that term back.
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


class Adapter(NamedTuple):
    """A LoRA adapter, which adds `scale * up(down(x))` to its layer's output."""

    down: torch.nn.Linear
    up: torch.nn.Linear
    scale: float


def plain_adapter(module: Any) -> Adapter | None:
    """Return the module's adapter, if it is a LoRA layer that has just one in use, without a variant or a bias."""
    if type(module) is not lora.Linear or module.disable_adapters or module.merged or module.lora_variant:
        return None
    name, *others = module.active_adapters
    if others or name not in module.lora_A or module.lora_bias[name]:
        return None
    return Adapter(module.lora_A[name], module.lora_B[name], module.scaling[name])


class _Lora(torch.autograd.Function):
    """A frozen linear layer with its adapter, whose products are added in place in both directions."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, base: torch.nn.Linear, down: torch.Tensor, up: torch.Tensor, scale: float
    ) -> torch.Tensor:
        down, up = down.to(x.dtype), up.to(x.dtype)
        narrow = (x @ down.T).mul_(scale)
        ctx.save_for_backward(x, base.weight, down, up, narrow)
        ctx.scale = scale
        return linear(x, base.weight, base.bias).addmm_(narrow, up.T)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, down, up, narrow = ctx.saved_tensors
        grad_narrow = (grad @ up).mul_(ctx.scale)
        grad_x = (grad @ weight).addmm_(grad_narrow, down) if ctx.needs_input_grad[0] else None
        return grad_x, None, grad_narrow.T @ x, (narrow.T @ grad).T, None


def _lora(module: Any, x: torch.Tensor) -> torch.Tensor:
    adapter, base = plain_adapter(module), module.base_layer
    # The reference's pass turns the adapter off, and `lora.bias` trains the layer's own bias.
    if adapter is None or any(weight.requires_grad for weight in base.parameters()):
        return lora.Linear.forward(module, x)
    # Without autocast, PEFT computes a float32 adapter in float32, whatever its layer's type.
    device = x.device.type
    computed_in = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else adapter.down.weight.dtype
    if not x.dtype == base.weight.dtype == computed_in:
        return lora.Linear.forward(module, x)
    output = _Lora.apply(x.flatten(0, -2), base, adapter.down.weight, adapter.up.weight, adapter.scale)
    return output.unflatten(0, x.shape[:-1])


def _rms_norm(module: Any, eps: float, is_on_cpu: bool, x: torch.Tensor) -> torch.Tensor:
    weight = module.weight
    if x.dtype != weight.dtype:  # the models differ in which of the two types they return
        return type(module).forward(module, x)
    if is_on_cpu and x.dtype == torch.float32:
        return _RmsNorm.apply(x, weight, eps)
    with torch.autocast(x.device.type, enabled=False):
        return rms_norm(x, weight.shape, weight, eps)


def _gated_mlp(module: Any, x: torch.Tensor) -> torch.Tensor:
    return module.down_proj(_Gate.apply(module.gate_proj(x), module.up_proj(x)))


def fused_forward(module: torch.nn.Module, arguments: tuple[Any, ...]) -> Forward | None:
    """Return a fused `forward` for a module that the model called with `arguments`, or None if none matches it."""
    # A module with a `forward` of its own has been fused already, as by Liger.
    if len(arguments) != 1 or not torch.is_tensor(arguments[0]) or "forward" in vars(module):
        return None
    # A quantised weight holds packed bits, and a sharded one is whole only during its block's call.
    if any(type(weight) is not torch.nn.Parameter for weight in module.parameters()):
        return None
    x = arguments[0]
    # The trial has tiny and huge inputs too, which show where an epsilon is added and whether anything is clamped.
    row = torch.randn(x.shape[-1], generator=torch.Generator().manual_seed(0)).view(*[1] * (x.dim() - 1), -1)
    trial = torch.cat([row * size for size in (1e-3, 1, 1e3)], dim=x.dim() - 2).to(x.device)
    for candidate in _candidates(module, x.shape[-1]):
        with torch.autocast(x.device.type, enabled=False), upcast(module):
            fused, plain = candidate(trial), module.forward(trial)
        if torch.is_tensor(plain) and ((fused - plain).norm(dim=-1) <= 1e-6 * plain.norm(dim=-1)).all():
            return candidate
    return None


def _candidates(module: Any, width: int) -> Iterator[Forward]:
    """Yield the fused functions that the module's structure allows. Any float attribute may be a norm's epsilon."""
    children = dict(module.named_children())
    numbers = [value for value in vars(module).values() if isinstance(value, float)]
    if not children and [(name, weight.shape) for name, weight in module.named_parameters()] == [("weight", (width,))]:
        yield from (partial(_rms_norm, module, eps, module.weight.is_cpu) for eps in numbers)
    # Any other child or number may be a dropout, which a trial outside training would not show.
    if children.keys() == {"gate_proj", "up_proj", "down_proj", "act_fn"} and not numbers:
        yield partial(_gated_mlp, module)
    has_dropout = any(isinstance(inner, torch.nn.Dropout) for inner in module.modules())
    if plain_adapter(module) and type(module.base_layer) is torch.nn.Linear and not has_dropout:
        yield partial(_lora, module)
