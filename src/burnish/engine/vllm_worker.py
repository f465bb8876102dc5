"""What burnish adds to vLLM's worker on a CPU. vLLM imports it by name."""

from typing import Any


class CpuWeights:
    def take_weights(self: Any, **source: Any) -> None:
        """On a CPU vLLM computes with repacked copies of its weights, which writing in place would leave stale."""
        self.reload_weights(**source)
        # A reload passes over a head that is tied to the embeddings, and its copy with it.
        head = self.model_runner.get_model().lm_head
        head.quant_method.process_weights_after_loading(head)
