"""Compute a whole prefix tree's causal attention in one call of PyTorch's variable-length kernel, which needs CUDA."""

from collections.abc import Callable
from functools import cache
from inspect import signature
from itertools import accumulate

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from burnish.engine.prefix_tree import PrefixTree

# Each branch gets its own copy of its ancestors' keys and values. Past both limits, the copies would take more
# memory than the rest of a layer.
_MOST_COPIES_OF_A_KEY = 8
_MOST_KEYS = 2**16


class Branches:
    """A prefix tree's branches, as the sequences that the variable-length kernel takes.

    A branch's queries are its own nodes, and its keys are its ancestors and then its own nodes. The kernel aligns the
    last query with the last key.
    """

    def __init__(self, tree: PrefixTree, device: torch.device, kernel: Callable[..., object] = varlen_attn) -> None:
        keys = [branch.keys for branch in tree.branches]
        query_counts = [branch.stop - branch.start for branch in tree.branches]
        key_counts = [len(branch_keys) for branch_keys in keys]
        self.keys = torch.from_numpy(np.concatenate(keys)).to(device, non_blocking=True)
        self.bounds = [
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32).to(device, non_blocking=True)
            for counts in (query_counts, key_counts)
        ]
        self.longest = [max(query_counts), max(key_counts)]
        self.kernel = kernel
        self.copies_too_much = len(self.keys) > max(_MOST_COPIES_OF_A_KEY * len(tree.tokens), _MOST_KEYS)

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        """Attend. Each input is [1, heads, tokens, width], and the output is [1, tokens, heads, width]."""
        query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
        dtype = value.dtype  # under autocast, queries and keys may come in float32
        groups = query.shape[1] // key.shape[1]
        # Gathered in float32, so that a shared node's gradients are summed in float32.
        key, value = (x.float().index_select(0, self.keys) for x in (key, value))
        options: dict[str, object] = {"scale": scale, "window_size": (-1, 0)}
        if _takes_grouped_heads(self.kernel):
            options["enable_gqa"] = groups > 1
        elif groups > 1:
            key, value = (x.repeat_interleave(groups, dim=1) for x in (key, value))
        states = (x.to(dtype).contiguous() for x in (query, key, value))
        output = self.kernel(*states, *self.bounds, *self.longest, **options)
        return torch.as_tensor(output)[None]


@cache
def _takes_grouped_heads(kernel: Callable[..., object]) -> bool:
    """Return whether several query heads can share a key head. In PyTorch 2.11 they cannot."""
    return "enable_gqa" in signature(kernel).parameters


@cache
def varlen_fault(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int) -> str | None:
    """Try the kernel on these shapes, and return why it cannot be used, or None if it can.

    Its backends differ in which shapes they take, and in how they align queries with keys.
    """
    tree = PrefixTree.of([np.array([1, 2, 3, 4, 5, 6]), np.array([1, 2, 3, 4, 7, 8, 9])])
    random = torch.Generator().manual_seed(0)
    # The first call may come from inside a checkpointed layer, whose recomputation would skip this cached trial. So the
    # trial's saved tensors are kept out of the checkpoint.
    outside_checkpoint = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with torch.enable_grad(), torch.autocast(device.type, enabled=False), outside_checkpoint:
        states = [
            torch.randn(1, count, len(tree.tokens), width, generator=random).to(device, dtype).requires_grad_()
            for count in (heads, key_heads, key_heads)
        ]
        nodes = np.arange(len(tree.tokens))
        sees = torch.from_numpy((nodes <= nodes[:, None]) & (nodes[:, None] < tree.ends)).to(device)
        expected = scaled_dot_product_attention(states[0], states[1], states[2], sees, enable_gqa=True).transpose(1, 2)
        try:
            output = Branches(tree, device)(states[0], states[1], states[2], None)
            from_kernel, plain = ([x, *torch.autograd.grad(x.square().sum(), states)] for x in (output, expected))
        except torch.OutOfMemoryError:
            raise  # it says nothing about the kernel, and a returned reason would be cached
        except (RuntimeError, TypeError, ValueError) as error:
            return f"it fails here ({str(error).splitlines()[0][:120]})"
    if all((a - b).float().norm() <= 0.03 * b.float().norm() for a, b in zip(from_kernel, plain, strict=True)):
        return None
    return "it gives other results here"
