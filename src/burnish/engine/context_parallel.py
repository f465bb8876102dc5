"""Context parallelism: divide the tokens of one forward pass among several ranks.

Each rank runs the layers on a slice of the tree's nodes. For attention the ranks exchange data, as in DeepSpeed-Ulysses
(Jacobs et al., 2023): each gets all of the nodes for some of the heads, and so attends as it would alone.
"""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from burnish.core.world import World
from burnish.engine.attention import Attend, AttentionLayout, Kernel, Rule, to_device


class _AllToAll(torch.autograd.Function):
    """Send rank i's j-th piece to rank j, as its i-th. The same exchange takes the gradients back."""

    @staticmethod
    def forward(ctx: Any, pieces: torch.Tensor, world: World) -> torch.Tensor:
        ctx.world = world
        pieces = pieces.contiguous()
        received = torch.empty_like(pieces)
        world.tensors.alltoall_base(received, pieces, [], []).wait()
        return received

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _AllToAll.apply(grad, ctx.world), None


def all_gather(own: torch.Tensor, world: World) -> torch.Tensor:
    """Stack every rank's tensor: [...] -> [ranks, ...]. Its gradient is summed over all the ranks' losses."""
    return _AllToAll.apply(own.expand(world.size, *own.shape), world)


class ContextParallelLayout:
    """A layout whose tokens are divided among the ranks. `own` lists the tokens that this rank computes."""

    def __init__(self, layout: AttentionLayout, positions: np.ndarray, world: World, device: torch.device) -> None:
        self.layout = layout
        self.world = world
        slices = np.array_split(np.arange(len(positions)), world.size)
        # The slices are padded to one width with the token at the largest position, since some rotary embeddings scale
        # by the largest position that they see.
        self.width = len(slices[0]) + 1
        self.own = np.full(self.width, positions.argmax())
        self.own[: len(slices[world.rank])] = slices[world.rank]
        slots = [rank * self.width + np.arange(len(nodes)) for rank, nodes in enumerate(slices)]
        # Where each token lies when all the ranks' padded slices are joined.
        self.slots = to_device(np.concatenate(slots), device)

    def whole(self, own: torch.Tensor) -> torch.Tensor:
        """Gather all the ranks' tokens: [own tokens, width] -> [tokens, width]."""
        return all_gather(own, self.world).flatten(0, 1).index_select(0, self.slots)

    def under(self, rule: Rule) -> Attend:
        """Return a function that exchanges tokens for heads, attends, and exchanges them back."""
        attend_locally = self.layout.under(rule)
        ranks = self.world.size

        def attend(kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            heads = query.shape[1]
            if key.shape[1] % ranks:
                key, value = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (key, value))
            output = attend_locally(kernel, self._by_heads(query), self._by_heads(key), self._by_heads(value))[0]
            filled = output.new_zeros(ranks * self.width, *output.shape[1:]).index_copy(0, self.slots, output)
            pieces = _AllToAll.apply(filled.unflatten(0, (ranks, -1)), self.world)  # [ranks, own tokens, heads, width]
            return pieces.transpose(0, 1).flatten(1, 2)[None, :, :heads]

        return attend

    def _by_heads(self, x: torch.Tensor) -> torch.Tensor:
        """Exchange [1, heads, own tokens, width] for [1, own heads, tokens, width].

        Heads of zeros are added until the ranks divide their number.
        """
        x = pad(x[0], (0, 0, 0, 0, 0, -x.shape[1] % self.world.size))
        pieces = _AllToAll.apply(x.unflatten(0, (self.world.size, -1)), self.world)
        return pieces.transpose(0, 1).flatten(1, 2).index_select(1, self.slots)[None]
