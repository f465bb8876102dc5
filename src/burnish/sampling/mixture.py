"""Decode from the geometric mixture of two models, with one decoder and one cache."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from burnish.engine.shared_prefix import SharedPrefix


@dataclass(frozen=True)
class MixedEngine:
    """Stands in for an engine, in a `Decoder`. To the cache, the second model's layers follow those of the first.

    Neither model may have recurrent layers. The second runs inside `as_second`, which may switch an adapter off.
    """

    first: SharedPrefix
    second: SharedPrefix
    as_second: Callable[[], AbstractContextManager[Any]]
    second_share: float
    recurrent_layers: tuple[()] = ()

    @property
    def model(self) -> Any:
        """The first model, which says where the cache lies."""
        return self.first.model

    def run(self, *arguments: Any, **options: Any) -> Any:
        """Run both backbones, and return their hidden states side by side."""
        output = self.first.run(*arguments, **options)
        with self.as_second():
            other = self.second.run(*arguments, **options).last_hidden_state
        output.last_hidden_state = torch.cat([output.last_hidden_state, other], dim=-1)
        return output

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return the weighted mean of both models' logits."""
        own, other = hidden.chunk(2, dim=-1)
        logits = self.first.logits(own).float()
        with self.as_second():
            return logits.lerp(self.second.logits(other).float(), self.second_share)
