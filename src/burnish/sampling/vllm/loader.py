"""Have vLLM round a model's files stochastically as it loads them.

vLLM imports this module in each of its workers, before it loads the model. Nothing else may: it imports vLLM.
"""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from burnish.sampling.vllm.worker import CpuWeights, rounded_for


# Registered under the name of vLLM's own loader, which decides by that name which files to read.
@register_model_loader("safetensors")
class RoundingLoader(DefaultModelLoader):
    """vLLM's default loader, with stochastic rounding to the type in which vLLM computes."""

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        weights = super().get_all_weights(model_config, model)
        # A quantised model's float32 tensors are scales, which must stay as they are.
        return weights if model_config.quantization else rounded_for(model, weights, model_config.dtype)


class WorkerExtension(CpuWeights):
    """The class that vLLM is told to add to its workers, which makes it import this module."""
