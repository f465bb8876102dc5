"""FlashAttention for TRL's side on a GPU. It is PyTorch's own copy of the kernel, so nothing has to be compiled."""

import torch
from transformers import AttentionInterface, PreTrainedModel


def use_flash_attention(model: PreTrainedModel) -> None:
    """Attend within each sequence of a padded or padding-free batch. It takes no cache, so it cannot sample."""
    AttentionInterface.register("varlen", _attention)
    model.set_attn_implementation("varlen")
    model.base_model.register_forward_pre_hook(_add_bounds, with_kwargs=True)


def _add_bounds(_module, arguments: tuple, options: dict) -> tuple[tuple, dict]:
    mask = options.get("attention_mask")
    if mask is None:
        starts = options["position_ids"] == 0
    else:  # a row's padding counts as a sequence of its own
        starts = mask.long().diff(prepend=mask.new_full((len(mask), 1), -1, dtype=torch.long)) != 0
    bounds = torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).int()
    return arguments, options | {"bounds": bounds, "longest": int(bounds.diff().max())}


def _attention(_module, query, key, value, _mask, scaling: float, bounds: torch.Tensor, longest: int, **_):
    states = (x.transpose(1, 2).flatten(0, 1).to(value.dtype) for x in (query, key, value))
    is_causal, dropout = True, 0.0
    output, *_ = torch.ops.aten._flash_attention_forward(
        *states, bounds, bounds, longest, longest, dropout, is_causal, False, scale=scaling
    )
    return output.unflatten(0, (len(query), -1)), None
