"""Work out how much of a GPU vLLM needs for a model."""

from dataclasses import dataclass

import torch

from burnish.models.loading import empty_model
from burnish.models.source import ModelSource
from burnish.sampling.vllm.base import VllmFailure

_GB = 2**30
# What vLLM holds besides weights and cache: one pass's activations and logits, and its CUDA graphs.
OVERHEAD = 3 * _GB
# What stays on the device while it sleeps: the graphs, and its kernels' workspaces.
ASLEEP = _GB
# The share of a device that vLLM's cache leaves free, for reward models' passes and for weights in transit.
_HEADROOM = 0.1
# vLLM refuses to start unless its share is free after it has opened its CUDA context and its collectives.
_AT_START = _GB


def can_split(heads: int, key_heads: int, devices: int) -> bool:
    """Return whether vLLM can split attention evenly. Key heads are divided, or else each goes to several devices."""
    return heads % devices == 0 and max(key_heads, devices) % min(key_heads, devices) == 0


@dataclass(frozen=True)
class ModelSize:
    """The sizes of a model that decide how much memory vLLM needs."""

    weights: int  # bytes
    cache_per_token: int  # bytes
    key_heads: int

    @classmethod
    def of(cls, source: ModelSource, dtype: torch.dtype) -> "ModelSize":
        """Read the sizes from the model's config, without loading its weights."""
        model = empty_model(source, "language")
        config = model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        head_width = getattr(config, "head_dim", None) or model.get_input_embeddings().weight.shape[1] // heads
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        cached = 2 * head_width * key_heads * getattr(config, "num_hidden_layers", 1)
        return cls(model.num_parameters() * dtype.itemsize, cached * dtype.itemsize, key_heads)

    def on_each_device(self, cached_tokens: int, tensor_parallel: int = 1) -> float:
        """Return the bytes that vLLM needs on each device, with a cache of that many tokens."""
        cache = cached_tokens * self.cache_per_token / min(tensor_parallel, self.key_heads)
        return self.weights / tensor_parallel + cache + OVERHEAD

    def memory_share(
        self, longest: int, answers: int, tensor_parallel: int, free: int, total: int, reserved: int = 0
    ) -> float:
        """Return vLLM's share of a device: enough for all of the completions at once, if the free memory allows.

        `reserved` bytes are free now and will be needed later, such as an optimiser's state.
        """
        weights = self.on_each_device(0, tensor_parallel)
        if weights > free:
            raise VllmFailure(
                f"vLLM needs {weights / _GB:.1f} GB of the device for this model, and {free / _GB:.1f} GB are free. "
                "`burnish check` says which `resources` would fit."
            )
        least = self.on_each_device(longest, tensor_parallel)
        wanted = self.on_each_device(longest * answers, tensor_parallel)
        spare = free - reserved - _HEADROOM * total
        return min(max(least, min(wanted, spare)), free - _AT_START) / total
