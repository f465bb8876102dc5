"""Keep vLLM's weights those of the trainer, and prove after each update that they are."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from burnish.engine.vllm_base import VllmFailure, VllmSampler
from burnish.engine.vllm_server import VllmServer
from burnish.errors import BurnishError
from burnish.models.outputs import outputs_on
from burnish.servers import free_port
from burnish.training.adapter import Adapter

# Mean gaps in a token's log-probability that rounding does not reach: at the start, and the least limit after it.
_FLOAT32_GAPS, _HALF_GAPS = (1e-2, 1e-3), (0.5, 0.15)


class Following:
    """Made while both hold the stage's input model, so that their first gap is rounding alone."""

    def __init__(self, trainer: Adapter, sampler: VllmSampler, witness: Sequence[int], scratch: Path) -> None:
        self.trainer, self.sampler, self.witness, self.scratch = trainer, sampler, witness, scratch
        if any("token_adapter" in name for name, _ in trainer.model.named_parameters()):
            raise VllmFailure("vLLM cannot take the embeddings that LoRA trains for a template's new tokens.")
        self._last_change = self._log_probs()
        self.noise = _gap(*self._last_change)
        at_start, least = _HALF_GAPS if trainer.args.bf16 else _FLOAT32_GAPS
        if not self.noise <= at_start:
            raise VllmFailure(
                f"vLLM's log-probabilities differ from the trainer's by {self.noise:.2g} before training."
            )
        self.limit = max(least, 5 * self.noise)
        try:
            self._trl = self._link()
            self.update()
        except BurnishError:
            raise
        except Exception as error:
            raise VllmFailure(f"vLLM cannot take this model's weights ({type(error).__name__}: {error}).") from error

    def update(self) -> float:
        """Send the weights, and give the gap that is left."""
        self._send()
        ours, theirs = self._log_probs()
        if not np.array_equal(theirs, self._last_change[1]):
            self._last_change = ours, theirs
        # A small step hides in half precision's noise, but outputs that stay the same to the last bit do not.
        is_stuck = _gap(ours, self._last_change[0]) > max(2 * self.noise, 1e-4)
        if is_stuck or not _gap(ours, theirs) <= self.limit:
            raise VllmFailure(
                f"vLLM's weights have stopped following the trainer's: at step {self.trainer.state.global_step} their "
                f"log-probabilities differ by {_gap(ours, theirs):.2g}, against {self.noise:.2g} at the start."
            )
        return _gap(ours, theirs)

    def _log_probs(self) -> tuple[np.ndarray, np.ndarray]:
        with self.trainer.accelerator.autocast():
            log_probs = outputs_on(self.trainer.model, self.witness)[0, :-1].log_softmax(dim=1)
        ours = log_probs.gather(1, torch.tensor(self.witness[1:])[:, None]).flatten().numpy()
        return ours, np.array(self.sampler.log_probs(self.witness))

    def _link(self) -> Any:
        """TRL's colocated or server mode. It would start vLLM by the model's name, without its commit or type."""
        from trl.generation.vllm_generation import VLLMGeneration

        sampler, trainer = self.sampler, self.trainer
        given = trainer.model, trainer.accelerator, trainer.processing_class

        class OnOurEngine(VLLMGeneration):
            def _init_vllm(self) -> None:
                self.llm = getattr(sampler, "llm", None)

        if not isinstance(sampler, VllmServer) or self._is_on_cpu:
            return OnOurEngine(*given, mode="colocate")
        links = []
        server = {"mode": "server", "server_base_url": sampler.url, "group_port": free_port()}
        sampler.watching(lambda: links.append(VLLMGeneration(*given, **server)))
        return links[0]

    @property
    def _is_on_cpu(self) -> bool:
        return self.trainer.args.device.type == "cpu"

    def _send(self) -> None:
        sampler = self.sampler
        if isinstance(sampler, VllmServer):
            sampler.watching((lambda: self._send_by_file(sampler)) if self._is_on_cpu else self._trl.sync_weights)
        elif self._is_on_cpu:
            self._trl.llm.collective_rpc("take_weights", kwargs={"weights_iterator": self._trl._iter_named_params()})
            self._trl.llm.reset_prefix_cache()
        else:
            self._trl.sync_weights()

    def _send_by_file(self, server: VllmServer) -> None:
        """TRL sends weights to a server by NCCL alone."""
        (folder := self.scratch / "weights").mkdir(parents=True, exist_ok=True)
        save_file({name: x.contiguous() for name, x in self._trl._iter_named_params()}, folder / "model.safetensors")
        server.post("/collective_rpc", {"method": "take_weights", "kwargs": {"weights_path": str(folder)}})
        server.post("/reset_prefix_cache", {})


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.abs(a - b).mean())
