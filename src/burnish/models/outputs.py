"""Tell whether two models compute the same thing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from burnish.models.precision import in_float32

# Relative to the largest output. Rounding stays well below these; see docs/engine.md.
FLOAT32_TOLERANCE = 5e-5
HALF_TOLERANCE = 5e-2
PROBE_TOKENS = 128  # of a real row, on which two models are compared


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Switch dropout off for a while."""
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


def remove_dropout(model: torch.nn.Module) -> None:
    """For good, also where a layer keeps only the rate and calls the function."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or name in ("layerdrop", "jitter_noise")):
                setattr(module, name, 0.0)


@torch.no_grad()
def outputs_on(model: torch.nn.Module, token_ids: Sequence[int]) -> torch.Tensor:
    """A language model's logits, or a reward model's score."""
    input_ids = torch.tensor([list(token_ids)], device=next(model.parameters()).device)
    with evaluating(model), in_float32(model):
        output = model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False)
    return output.logits.float().cpu()


def distance(ours: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference, relative to the largest output. A lone score may be near 0, hence the floor."""
    return float((ours - expected).abs().max() / expected.abs().max().clamp(min=1))


def tolerance(exact: bool) -> float:
    return FLOAT32_TOLERANCE if exact else HALF_TOLERANCE
