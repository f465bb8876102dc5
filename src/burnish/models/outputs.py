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
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or name in ("layerdrop", "jitter_noise")):
                setattr(module, name, 0.0)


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
