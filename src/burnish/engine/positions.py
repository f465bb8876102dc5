"""Read a model at chosen positions, through its own forward pass and so on any architecture."""

from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from burnish.engine.log_probs import summarise
from burnish.errors import UserError


class Predictions(NamedTuple):
    """One row for each position read."""

    log_probs: torch.Tensor  # of the next token
    entropy: torch.Tensor
    hidden: torch.Tensor


def completion_positions(
    input_ids: torch.Tensor, attention_mask: torch.Tensor, kept: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The rows padded on the right alone, and where they predict what were their last `kept` columns.

    Padding on the left would shift absolute positions.
    """
    width, padding = input_ids.shape[1], attention_mask.argmax(dim=1, keepdim=True)
    columns = torch.arange(width, device=input_ids.device)
    ids, mask = (x.gather(1, (columns + padding) % width) for x in (input_ids, attention_mask))
    return ids, mask, columns[-kept - 1 : -1] - padding


def predictions(
    model: torch.nn.Module, input_ids: torch.Tensor, mask: torch.Tensor, is_target: torch.Tensor, temperature: float = 1
) -> Predictions:
    """For the tokens that `is_target` marks, in rows padded on the right. The head projects no other position."""
    found = []

    def narrow(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        found.append(inputs[0][:, :-1][is_target[:, 1:]])
        return found[0][None]

    with model.get_output_embeddings().register_forward_pre_hook(narrow):  # type: ignore[operator]
        logits = model(input_ids=input_ids, attention_mask=mask, use_cache=False).logits[0]
    if len(found) != 1:
        raise UserError("This method cannot train the model, which does not call its output embeddings once.")
    targets = input_ids[:, 1:][is_target[:, 1:]]
    rows = torch.arange(len(targets), device=targets.device)
    return Predictions(**summarise(logits.float() / temperature, rows, targets, ("entropy",), ()), hidden=found[0])


def token_scores(model: PreTrainedModel, input_ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """[rows, columns]: what a reward model's head gives at every position, before it picks the last."""
    found: list[torch.Tensor] = []
    heads = [module for module in model.modules() if getattr(module, "out_features", None) == 1]
    # Under LoRA there are the original and the trained copy, of which one runs. Experts' gates run before it.
    hooks = [head.register_forward_hook(lambda _module, _inputs, output: found.append(output)) for head in heads]
    try:
        model(input_ids=input_ids, attention_mask=mask, use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    if not found or found[-1].shape[:2] != input_ids.shape:
        raise UserError("This method needs a score for every token, and the model's head gives only one a row.")
    return found[-1][..., 0].float()
