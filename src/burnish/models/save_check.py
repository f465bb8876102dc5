"""Check that a saved folder holds the model that was trained."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from burnish.errors import BurnishError
from burnish.models.lazy_loading import load_mapped
from burnish.models.loading import ModelHead
from burnish.models.outputs import distance, outputs_on
from burnish.models.placement import blocks_of
from burnish.models.precision import swapped
from burnish.models.saving import Weights, WeightSource, has_tied_embeddings
from burnish.models.source import ModelSource


@dataclass(frozen=True)
class Expected:
    """What a saved model must be like."""

    token_ids: Sequence[int]
    outputs: torch.Tensor  # of the trained model, on those tokens
    tolerance: float
    tied: bool
    weights: WeightSource | None = None  # the weights that gave `outputs`, if they were not the exact ones


def check_saved(source: ModelSource, head: ModelHead, expected: Expected, weights: Weights) -> float:
    """Load the folder and check it. Return how far rounding has moved its outputs, relative to their size.

    Rounding's noise could hide a real fault, so the check has two exact halves. Each saved weight must be a
    neighbour of the exact one, and with the exact ones in their place the loaded model must give the trained outputs.
    """
    try:
        model = load_mapped(source, head, torch.float32)
    except BurnishError as error:
        raise BurnishError(f"The saved model does not load whole. {error}") from error
    if has_tied_embeddings(model) != expected.tied:
        raise BurnishError(
            "The saved model's input and output embeddings are no longer tied as the input model's were."
        )
    saved = {name: weight.data for name, weight in model.named_parameters()}
    limits = torch.finfo(weights.dtype)

    def checked(name: str) -> torch.Tensor:
        exact = weights.exact(name)
        if not torch.allclose(saved[name].float(), exact, rtol=limits.eps, atol=limits.eps * limits.tiny):
            raise BurnishError(f"The saved model's weight {name} is not the trained one, so the model was not kept.")
        return exact

    as_saved = None if weights.dtype == torch.float32 else outputs_on(model, expected.token_ids)
    unrounded = _outputs_with(model, checked, expected.token_ids)
    as_trained = _outputs_with(model, expected.weights, expected.token_ids) if expected.weights else unrounded
    gap = distance(as_trained, expected.outputs)
    if not gap <= expected.tolerance:
        raise BurnishError(
            f"The saved model's outputs differ from the trained model's by {gap:.1e} of their size, so it was "
            "not kept. With LoRA, this happens when an adapter is merged into embeddings that the head shares."
        )
    return 0.0 if as_saved is None else distance(as_saved, unrounded)


def _outputs_with(model: PreTrainedModel, weights: WeightSource, token_ids: Sequence[int]) -> torch.Tensor:
    """Run the model on other weights. A block has them only while it runs."""
    names = {weight: name for name, weight in model.named_parameters()}
    in_blocks = {weight for block in blocks_of(model) or () for weight in block.parameters()}
    for weight, name in names.items():
        if weight not in in_blocks:
            weight.data = weights(name)
    with swapped(model, lambda weight: weights(names[weight]) if weight in in_blocks else None):
        return outputs_on(model, token_ids)
