"""What burnish adds to vLLM's worker. Importing this does not import vLLM."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from burnish.models.rounding import round_on_load


def rounded_for(
    model: torch.nn.Module, weights: Iterable[tuple[str, torch.Tensor]], dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    """Round stored weights to `dtype` as `load_model` does, except those that `model` keeps in float32."""
    exact = {name for name, weight in model.named_parameters() if weight.dtype == torch.float32}
    for name, weight in weights:
        yield name, weight if name in exact else round_on_load(weight, dtype)


class CpuWeights:
    """A mixin for vLLM's worker that takes new weights on a CPU."""

    def take_weights(self: Any, **source: Any) -> None:
        """Reload the weights. On a CPU vLLM computes with repacked copies, which writing in place would leave stale."""
        self.reload_weights(**source)
        # A reload skips a head that is tied to the embeddings, so its repacked copy is made again here.
        head = self.model_runner.get_model().lm_head
        head.quant_method.process_weights_after_loading(head)
