"""Compare two models by their outputs on a few tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from burnish.models.precision import in_float32

# Relative to the largest output. Rounding stays well below these; see docs/concepts/engine.md.
FLOAT32_TOLERANCE = 5e-5
HALF_TOLERANCE = 5e-2
PROBE_TOKENS = 128  # of a real row, on which two models are compared


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Put the model in evaluation mode, which switches dropout off, and restore its mode afterwards."""
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


def remove_dropout(model: torch.nn.Module) -> None:
    """Set every dropout rate to 0 permanently, also in layers that hold a rate instead of a `Dropout` module."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name in _dropout_rates(module):
            setattr(module, name, 0.0)


@contextmanager
def without_dropout(model: torch.nn.Module) -> Iterator[None]:
    """Call `remove_dropout`, and during the block also zero the config's rates, which some layers read at each pass."""
    remove_dropout(model)
    configs = {id(module.config): module.config for module in model.modules() if hasattr(module, "config")}
    rates = [(config, name, rate) for config in configs.values() for name, rate in _dropout_rates(config).items()]
    for config, name, _ in rates:
        setattr(config, name, 0.0)
    try:
        yield
    finally:  # the config is saved with the model
        for config, name, rate in rates:
            setattr(config, name, rate)


def _dropout_rates(owner: object) -> dict[str, float]:
    return {
        name: value
        for name, value in getattr(owner, "__dict__", {}).items()
        if isinstance(value, float) and ("dropout" in name or name in ("layerdrop", "jitter_noise"))
    }


@torch.no_grad()
def outputs_on(model: torch.nn.Module, token_ids: Sequence[int]) -> torch.Tensor:
    """Return a language model's logits, or a reward model's score, for one sequence. Both are on the CPU."""
    input_ids = torch.tensor([list(token_ids)], device=next(model.parameters()).device)
    with evaluating(model), in_float32(model):
        output = model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False)
    return output.logits.float().cpu()


def distance(ours: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest difference, relative to the largest expected output.

    The divisor is at least 1, since a reward model's single score may be near 0.
    """
    return float((ours - expected).abs().max() / expected.abs().max().clamp(min=1))


def tolerance(exact: bool) -> float:
    """Return the `distance` that rounding can explain, in float32 (`exact`) or in half precision."""
    return FLOAT32_TOLERANCE if exact else HALF_TOLERANCE
