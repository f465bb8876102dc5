"""Read a model's outputs at chosen positions. This uses its own forward pass, so it works on any architecture."""

from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from burnish.engine.log_probs import summarise
from burnish.errors import UserError

__all__ = ["Predictions", "predictions"]


class Predictions(NamedTuple):
    """A model's outputs at the positions that predict a target, with one row for each."""

    log_probs: torch.Tensor  # of the next token
    entropy: torch.Tensor
    hidden: torch.Tensor


def completion_positions(
    input_ids: torch.Tensor, attention_mask: torch.Tensor, kept: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Move each row's left padding to its right, since left padding would shift absolute positions.

    Return the new ids, the new mask, and the positions that predict what were the rows' last `kept` columns.
    """
    width = input_ids.shape[1]
    padding = attention_mask.argmax(dim=1, keepdim=True)
    columns = torch.arange(width, device=input_ids.device)
    ids, mask = (x.gather(1, (columns + padding) % width) for x in (input_ids, attention_mask))
    return ids, mask, columns[-kept - 1 : -1] - padding


def predictions(
    model: torch.nn.Module, input_ids: torch.Tensor, mask: torch.Tensor, is_target: torch.Tensor, temperature: float = 1
) -> Predictions:
    """Return the model's predictions of the tokens that `is_target` marks, in rows padded on the right.

    Logits are computed for no other position.
    """
    hidden_states = []

    def keep_target_positions(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        hidden_states.append(inputs[0][:, :-1][is_target[:, 1:]])
        return hidden_states[0][None]

    with model.get_output_embeddings().register_forward_pre_hook(keep_target_positions):  # type: ignore[operator]
        logits = model(input_ids=input_ids, attention_mask=mask, use_cache=False).logits[0]
    if len(hidden_states) != 1:
        raise UserError("This method cannot train the model, which does not call its output embeddings once.")
    targets = input_ids[:, 1:][is_target[:, 1:]]
    rows = torch.arange(len(targets), device=targets.device)
    summary = summarise(logits.float() / temperature, rows, targets, ("entropy",), ())
    return Predictions(**summary, hidden=hidden_states[0])


def token_scores(model: PreTrainedModel, input_ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Return a reward model's score at every position, as [rows, columns]. The model itself returns only the last."""
    outputs: list[torch.Tensor] = []
    heads = [module for module in model.modules() if getattr(module, "out_features", None) == 1]
    # Several layers may have one output. Under LoRA the head has an original and a trained copy, of which one runs.
    # Experts' gates run before it. So the last output is the head's.
    hooks = [head.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)) for head in heads]
    try:
        model(input_ids=input_ids, attention_mask=mask, use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    if not outputs or outputs[-1].shape[:2] != input_ids.shape:
        raise UserError("This method needs a score for every token, and the model's head gives only one a row.")
    return outputs[-1][..., 0].float()
