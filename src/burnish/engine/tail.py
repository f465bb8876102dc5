"""Skip unread tokens in a model's tail: the modules after its last attention.

No token reads another there, so only the tokens whose outputs are used need computing.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class Call(NamedTuple):
    """A module's call, as the probe saw it."""

    module: torch.nn.Module
    arguments: tuple[Any, ...]
    attentions_before: int
    is_token_wise: bool  # it took one [1, tokens, width] tensor and nothing else, and gave one


def tail_of(calls: Sequence[Call], attentions: int) -> list[torch.nn.Module]:
    """Return the outermost token-wise modules with a weight matrix that ran only after the last attention."""
    earlier = {call.module for call in calls if call.attentions_before < attentions or not call.is_token_wise}
    late = dict.fromkeys(call.module for call in calls if call.module not in earlier)
    heavy = [module for module in late if any(weight.dim() > 1 for weight in module.parameters())]
    inner = {child for module in heavy for child in module.modules() if child is not module}
    return [module for module in heavy if module not in inner]


def on_rows(forward: Callable[..., torch.Tensor], rows: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    """Apply `forward` to the tokens `rows` of `x`, or to all if that is None. The other tokens' outputs are zeros."""
    if rows is None:
        return forward(x)
    output = forward(x.index_select(1, rows))
    return output.new_zeros(1, x.shape[1], output.shape[2]).index_copy(1, rows, output)
