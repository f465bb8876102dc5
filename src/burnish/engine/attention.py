"""Attention over a flat row of tokens, registered with Transformers as an attention implementation.

A model builds its masks with our mask function, and passes each to our attention function. What we return as the "mask"
is really an `Attend` function. It carries the layout of the tokens and the model's own rule for which positions see
which (causal, windowed or chunked). Being an argument, it is still there when activation checkpointing runs a layer
again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from burnish.engine.prefix_tree import PrefixTree
from burnish.engine.varlen import Branches, varlen_fault

IMPLEMENTATION = "burnish_prefix_tree"
POSITIONS = "burnish_positions"  # the keyword under which the tokens' positions reach attention
# Not cuDNN's, which builds a plan for each new shape. Nearly every block has a new one.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# (batch, head, query position, key position) -> whether the query sees the key
Rule = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Window:
    """A sliding-window or chunked rule, which equals the plain causal rule in a sequence of up to `size` tokens."""

    rule: Rule
    size: int

    def __call__(self, batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return self.rule(batch, head, query, key)


class Unsupported(Exception):
    """The model does something that the engine cannot reproduce."""


@dataclass(frozen=True)
class Kernel:
    """One layer's attention arithmetic."""

    scale: float | None
    dropout: float
    softcap: float | None
    sinks: torch.Tensor | None = None  # for each head, the score of a key that has no value

    @property
    def is_fused(self) -> bool:
        """Whether PyTorch's fused kernels can do this arithmetic."""
        return not self.softcap and self.sinks is None

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sees: torch.Tensor | None
    ) -> torch.Tensor:
        """Attend. Tensors are [batch, heads, tokens, width]. `sees` is the mask, or None for plain causal attention."""
        groups = query.shape[1] // key.shape[1]
        # Only the CPU's fused kernel takes grouped heads together with a mask.
        if groups > 1 and (not self.is_fused or (sees is not None and query.device.type != "cpu")):
            key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        if self.is_fused:
            grouped = query.shape[1] != key.shape[1]
            with sdpa_kernel(_BACKENDS):
                return scaled_dot_product_attention(
                    query, key, value, sees, self.dropout, sees is None, scale=self.scale, enable_gqa=grouped
                )
        if sees is None:
            sees = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()
        weights = self.weights(query @ key.mT, query.shape[-1], sees).to(value.dtype)
        return dropout(weights, self.dropout) @ value

    def weights(self, products: torch.Tensor, width: int, sees: torch.Tensor) -> torch.Tensor:
        """Return the attention weights, given the dot products of queries and keys and the mask `sees`."""
        scores = products * (self.scale or width**-0.5)
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        scores = scores.masked_fill(~sees, -torch.inf)
        if self.sinks is None:
            return scores.softmax(dim=-1, dtype=torch.float32)
        sinks = self.sinks.view(*scores.shape[1:-2], 1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores.float(), sinks.float()], dim=-1).softmax(dim=-1)[..., :-1]


# (kernel, query, key, value), each [1, heads, tokens, width] -> [1, tokens, heads, width]
Attend = Callable[[Kernel, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class AttentionLayout(Protocol):
    """How the flat tokens of one forward pass relate to each other, and so which may attend to which."""

    def under(self, rule: Rule) -> Attend:
        """Return the attention function for the layers whose mask follows `rule`."""


def to_device(array: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy an array to the device without making the host wait."""
    return torch.as_tensor(array).to(device, non_blocking=True)


class TreeLayout:
    """The layout in which the tokens are a prefix tree's nodes, and each attends to its ancestors and itself.

    `observe` is called with each layer's keys and values, in order.
    """

    def __init__(
        self,
        tree: PrefixTree,
        device: torch.device,
        observe: Callable[[torch.Tensor, torch.Tensor], None] | None = None,
    ) -> None:
        # Larger blocks waste arithmetic on masked pairs, and smaller ones waste kernel launches.
        self.blocks = tree.blocks(128 if device.type == "cpu" else 1024)
        keys = [block.keys for block in self.blocks]
        self.key_counts = [len(block_keys) for block_keys in keys]
        self.keys = to_device(np.concatenate(keys), device)
        # A chain is a block that is one sequence from its start, so plain causal attention serves it without a mask.
        self.chains = [
            not len(block.ancestors) and bool((tree.ends[block.start : block.stop] >= block.stop).all())
            for block in self.blocks
        ]
        self.positions = to_device(tree.positions, device)
        self.ends = to_device(tree.ends, device)
        self.branches = Branches(tree, device) if device.type == "cuda" else None
        self.longest = int(tree.positions.max()) + 1
        self.observe = observe
        self.remarks: set[str] = set()  # messages for the user on how attention ran

    def under(self, rule: Rule) -> Attend:
        """Return a function that attends in one call of the variable-length kernel, or else block by block."""
        if isinstance(rule, Window) and self.longest <= rule.size:
            rule = causal_mask_function
        masks = cache(lambda: list(self._masks(rule)))
        query_counts = [block.stop - block.start for block in self.blocks]

        def attend(kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            if self.observe:
                self.observe(key, value)
            # That kernel takes only half precision. The type is checked at each call, since a float32 model is probed
            # without autocast and trained with it.
            if self.branches and value.dtype.itemsize == 2:
                reason = _why_not_varlen(self.branches, rule, kernel, query, key, value)
                if reason is None:
                    return self.branches(query, key, value, kernel.scale)
                self.remarks.add(f"The variable-length attention kernel is not used, since {reason}.")
            if value.is_cpu and value.dtype == torch.bfloat16:
                # On short blocks, the CPU's backward kernel takes 2.5 times as long in bfloat16 as in float32.
                with torch.autocast("cpu", enabled=False):
                    return in_blocks(kernel, query.float(), key.float(), value.float()).to(value.dtype)
            return in_blocks(kernel, query, key, value)

        def in_blocks(kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            # One gather and a split, since each slice's backward would fill a tensor of the full size.
            keys, values = (x.index_select(2, self.keys).split(self.key_counts, dim=2) for x in (key, value))
            blocks = zip(query.split(query_counts, dim=2), keys, values, masks(), strict=True)
            return torch.cat([kernel(*block).transpose(1, 2) for block in blocks], dim=1)

        return attend

    def _masks(self, rule: Rule) -> Iterator[torch.Tensor | None]:
        for block, keys, is_chain in zip(self.blocks, self.keys.split(self.key_counts), self.chains, strict=True):
            if is_chain and rule is causal_mask_function:
                yield None
                continue
            queries = keys[len(block.ancestors) :, None]
            descends = (keys <= queries) & (queries < self.ends[keys])
            yield descends & allowed(rule, self.positions[queries], self.positions[keys])


def _why_not_varlen(
    branches: Branches, rule: Rule, kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> str | None:
    if branches.copies_too_much:
        return "it would copy a long prompt's keys for each of many completions"
    if isinstance(rule, Window):
        return f"a sequence is longer than a layer's window of {rule.size} tokens"
    if rule is not causal_mask_function:
        return "the model has its own rule for which tokens see which"
    if not kernel.is_fused or kernel.dropout:
        return "the model's attention has soft-capping, sinks or dropout"
    if key.shape != value.shape:
        return "the model's keys and values differ in width"
    return varlen_fault(value.device, value.dtype, query.shape[1], key.shape[1], key.shape[3])


def allowed(rule: Rule, query_positions: torch.Tensor, key_positions: torch.Tensor) -> torch.Tensor:
    """Return the mask that a model's `rule` gives for queries and keys at these positions."""
    zero = query_positions.new_zeros(1)
    return rule(zero, zero, query_positions, key_positions)


_layout: ContextVar[AttentionLayout | None] = ContextVar("layout", default=None)


@contextmanager
def laid_out(layout: AttentionLayout) -> Iterator[None]:
    """Make `layout` the layout of the forward passes within this context."""
    token = _layout.set(layout)
    try:
        yield
    finally:
        _layout.reset(token)


def _mask(
    *,
    mask_function: Rule,
    use_vmap: bool = False,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    **_: Any,
) -> Attend | None:
    """Stand in for Transformers' mask function, and return an `Attend` in place of a mask."""
    layout = _layout.get()
    if layout is None:
        return None  # a multimodal model builds masks for its text model, and the engine does not use them
    if use_vmap:
        raise Unsupported("its attention mask depends on more than positions")
    # Transformers' own attention reads the same two arguments to tell when a window has no effect.
    if local_size and allow_is_causal_skip:
        mask_function = Window(mask_function, local_size)
    return layout.under(mask_function)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Stand in for Transformers' attention function, and call the `Attend` that `_mask` made."""
    if not callable(attention_mask):
        raise Unsupported("it builds its own attention mask")
    if options.get("position_bias") is not None:
        raise Unsupported("its attention has a position bias")
    if scales_by_index(module):
        query = _scaled_by_position(module, query, options[POSITIONS])
    return attention_mask(Kernel(scaling, dropout, softcap, options.get("s_aux")), query, key, value), None


def scales_by_index(module: torch.nn.Module) -> bool:
    """Return whether an attention layer scales its queries by their index in the row, as Llama 4's do.

    That starts after thousands of tokens, so the probe cannot see it.
    """
    return bool(getattr(module, "attn_temperature_tuning", False)) and not getattr(module, "use_rope", True)


def _scaled_by_position(module: Any, query: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    def scale(places: torch.Tensor) -> torch.Tensor:
        return torch.log1p(torch.floor((places.float() + 1) / module.floor_scale)) * module.attn_scale + 1

    indices = torch.arange(query.shape[2], device=query.device)
    return query * (scale(positions[0]) / scale(indices))[:, None].to(query.dtype)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
