"""Context parallelism: the tokens of one pass, spread over several ranks.

Each rank runs the layers on a stretch of the tree's nodes. For attention they trade places, as in DeepSpeed-Ulysses
(Jacobs et al., 2023): each gets all of the nodes for some of the heads, and so attends as it would alone.
"""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from burnish.core.world import World
from burnish.engine.attention import Attend, AttentionLayout, Kernel, Rule, to_device


class _AllToAll(torch.autograd.Function):
    """Rank i's j-th piece becomes rank j's i-th. The same trade takes the gradients back."""

    @staticmethod
    def forward(ctx: Any, pieces: torch.Tensor, world: World) -> torch.Tensor:
        ctx.world, pieces = world, pieces.contiguous()
        world.tensors.alltoall_base(received := torch.empty_like(pieces), pieces, [], []).wait()
        return received

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _AllToAll.apply(grad, ctx.world), None


def all_gather(own: torch.Tensor, world: World) -> torch.Tensor:
    """[...] -> [ranks, ...]. A rank's gradient is the sum of what all the ranks' losses give it."""
    return _AllToAll.apply(own.expand(world.size, *own.shape), world)


class ContextParallelLayout:
    """A layout of which this rank holds the tokens `own`."""

    def __init__(self, layout: AttentionLayout, positions: np.ndarray, world: World, device: torch.device) -> None:
        self.layout, self.world = layout, world
        stretches = np.array_split(np.arange(len(positions)), world.size)
        # Some rotary embeddings scale by the largest position, so the token that fills a stretch up is that one.
        self.width = len(stretches[0]) + 1
        self.own = np.full(self.width, positions.argmax())
        self.own[: len(stretches[world.rank])] = stretches[world.rank]
        slots = [rank * self.width + np.arange(len(stretch)) for rank, stretch in enumerate(stretches)]
        self.slots = to_device(np.concatenate(slots), device)  # of each token, in all the ranks' stretches

    def whole(self, own: torch.Tensor) -> torch.Tensor:
        """[own tokens, width] -> [tokens, width]"""
        return all_gather(own, self.world).flatten(0, 1).index_select(0, self.slots)

    def under(self, rule: Rule) -> Attend:
        alone, ranks = self.layout.under(rule), self.world.size

        def attend(kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            heads = query.shape[1]
            if key.shape[1] % ranks:
                key, value = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (key, value))
            output = alone(kernel, self._by_heads(query), self._by_heads(key), self._by_heads(value))[0]
            filled = output.new_zeros(ranks * self.width, *output.shape[1:]).index_copy(0, self.slots, output)
            pieces = _AllToAll.apply(filled.unflatten(0, (ranks, -1)), self.world)  # [ranks, own tokens, heads, width]
            return pieces.transpose(0, 1).flatten(1, 2)[None, :, :heads]

        return attend

    def _by_heads(self, x: torch.Tensor) -> torch.Tensor:
        """[1, heads, own tokens, width] -> [1, own heads, tokens, width]. Heads of zeros make the count divide."""
        x = pad(x[0], (0, 0, 0, 0, 0, -x.shape[1] % self.world.size))
        pieces = _AllToAll.apply(x.unflatten(0, (self.world.size, -1)), self.world)
        return pieces.transpose(0, 1).flatten(1, 2).index_select(1, self.slots)[None]
