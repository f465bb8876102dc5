"""Send the trainer's weights to vLLM, and check after each update that both give the same log-probabilities.

Weights are gathered, dequantised and merged with LoRA one tensor at a time. The trainer's own are never written to:
merging an adapter into bfloat16 or 4-bit weights and taking it out again would change them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from typing_extensions import override

from burnish.errors import BurnishError
from burnish.models.outputs import outputs_on
from burnish.models.rounding import round_stochastically
from burnish.sampling.vllm.base import LOOPBACK, VllmFailure, VllmSampler, on_all_ranks
from burnish.sampling.vllm.colocated import ColocatedVllm
from burnish.sampling.vllm.server import VllmServer
from burnish.system.environment import environment_defaults
from burnish.system.servers import free_port
from burnish.training.trainer import BaseTrainer

# Limits on the mean gap in a token's log-probability, which rounding alone stays under. Each pair is the limit before
# training, and the lowest limit during it.
_FLOAT32_GAPS = (1e-2, 1e-3)
_HALF_GAPS = (0.5, 0.15)


class VllmWeightSync:
    """Keep vLLM's weights equal to the trainer's.

    Create it while both hold the stage's input model, so that their first gap measures rounding alone. Every rank makes
    each call, and a failure on one rank is raised on all.
    """

    def __init__(self, trainer: BaseTrainer, sampler: VllmSampler, probe_ids: Sequence[int], scratch: Path) -> None:
        self.trainer = trainer
        self.sampler = sampler
        self.probe_ids = probe_ids
        self.scratch = scratch
        if any("token_adapter" in name for name, _ in trainer.model.named_parameters()):
            raise VllmFailure("vLLM cannot take the embeddings that LoRA trains for a template's new tokens.")
        with _as_vllm_failure():
            self._trl = self._link()
        world = trainer.job.world
        if trainer.job.quantize:
            # vLLM has loaded the model's files, and the trainer computes with their 4-bit version.
            on_all_ranks(world, self._send)
        on_all_ranks(world, self._measure_noise)
        self.update()
        self.rest()

    def update(self) -> float:
        """Send the weights, which wakes vLLM, and return the mean gap between the two sides' log-probabilities."""
        on_all_ranks(self.trainer.job.world, self._send)
        return on_all_ranks(self.trainer.job.world, self._checked_gap)

    def rest(self) -> None:
        """Give the device's memory back to the trainer until the next update."""
        if isinstance(self.sampler, ColocatedVllm):
            self.sampler.sleep()

    def _measure_noise(self) -> None:
        # Both sides' log-probabilities, as they were when vLLM's last changed.
        self._last_change = self._log_probs()
        self.noise = _gap(*self._last_change)
        at_start, least = _HALF_GAPS if self.trainer.args.bf16 else _FLOAT32_GAPS
        if not self.noise <= at_start:
            raise VllmFailure(
                f"vLLM's log-probabilities differ from the trainer's by {self.noise:.2g} before training."
            )
        self.limit = max(least, 5 * self.noise)

    def _checked_gap(self) -> float:
        of_trainer, of_vllm = self._log_probs()
        if not np.array_equal(of_vllm, self._last_change[1]):
            self._last_change = of_trainer, of_vllm
        # A small update hides in half precision's noise. But if the trainer's outputs have moved while vLLM's stay
        # the same to the last bit, the weights are not arriving.
        is_stuck = _gap(of_trainer, self._last_change[0]) > max(2 * self.noise, 1e-4)
        gap = _gap(of_trainer, of_vllm)
        if is_stuck or not gap <= self.limit:
            raise VllmFailure(
                f"vLLM's weights have stopped following the trainer's: at step {self.trainer.state.global_step} their "
                f"log-probabilities differ by {gap:.2g}, against {self.noise:.2g} at the start."
            )
        return gap

    def _log_probs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the trainer's and vLLM's log-probabilities of the probe's tokens."""
        with self.trainer.accelerator.autocast():
            log_probs = outputs_on(self.trainer.model, self.probe_ids)[0, :-1].log_softmax(dim=1)
        of_trainer = log_probs.gather(1, torch.tensor(self.probe_ids[1:])[:, None]).flatten().numpy()
        return of_trainer, np.array(self.sampler.log_probs(self.probe_ids))

    def _weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        # Between passes FSDP may hold gathered copies of the weights, which it has rounded to the nearest.
        self.trainer.strategy.reshard()
        return weights_for_vllm(self.trainer.model, self.sampler.launch.hardware.dtype)

    def _link(self) -> Any:
        """Return TRL's link to vLLM. It refuses the adapters that cannot be merged, and reaches a server by NCCL."""
        sampler, trainer = self.sampler, self.trainer
        link_class = _link_class(self._weights)
        arguments = trainer.model, trainer.accelerator, trainer.processing_class
        if not isinstance(sampler, VllmServer) or self._is_on_cpu:
            return link_class(*arguments, mode="colocate")
        links = []
        server = {"mode": "server", "server_base_url": sampler.url, "group_port": free_port()}
        with environment_defaults(LOOPBACK):
            sampler.watching(lambda: links.append(link_class(*arguments, **server)))
        return links[0]

    @property
    def _is_on_cpu(self) -> bool:
        return self.trainer.args.device.type == "cpu"

    def _send(self) -> None:
        sampler = self.sampler
        with _as_vllm_failure():
            if not isinstance(sampler, VllmServer):
                assert isinstance(sampler, ColocatedVllm)
                self._send_in_process(sampler)
            elif self._is_on_cpu:
                sampler.watching(lambda: self._send_by_file(sampler))
            else:
                sampler.watching(self._trl.sync_weights)

    def _send_in_process(self, sampler: ColocatedVllm) -> None:
        weights = self._weights()
        try:
            # Through a generator of its own, so that `weights` stays open if vLLM closes what it was given.
            sampler.load_weights(named_weight for named_weight in weights)
        finally:
            # Under FSDP the other ranks wait for this one's shard of every weight.
            for _ in weights:
                pass

    def _send_by_file(self, server: VllmServer) -> None:
        """Send the weights to a server on a CPU, which TRL cannot reach: it sends by NCCL alone."""
        folder = self.scratch / "weights"
        folder.mkdir(parents=True, exist_ok=True)
        save_file({name: weight.contiguous() for name, weight in self._weights()}, folder / "model.safetensors")
        server.post("/collective_rpc", {"method": "take_weights", "kwargs": {"weights_path": str(folder)}})
        server.post("/reset_prefix_cache", {})


def _link_class(weights: Callable[[], Iterator[tuple[str, torch.Tensor]]]) -> type:
    """Return a subclass of TRL's link to vLLM that sends `weights()`."""
    from trl.generation.vllm_generation import VLLMGeneration

    class WithOurWeights(VLLMGeneration):
        @override
        def _init_vllm(self) -> None:
            # In its colocated mode TRL would start a second vLLM.
            if self.mode == "server":
                super()._init_vllm()

        @override
        def _iter_named_params(self) -> Iterator[tuple[str, torch.Tensor]]:
            return weights()

    return WithOurWeights


@contextmanager
def _as_vllm_failure() -> Iterator[None]:
    try:
        yield
    except BurnishError:
        raise
    except Exception as error:
        raise VllmFailure(f"vLLM cannot take this model's weights ({type(error).__name__}: {error}).") from error


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.abs(a - b).mean())


def weights_for_vllm(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each weight under its name in the plain model, computed in float32 and rounded stochastically.

    Under FSDP the model must be sharded, and every rank must read all of the weights.
    """
    adapters: dict[torch.Tensor, LoraLayer] = {}
    quantised = {}
    for module in model.modules():
        if isinstance(module, LoraLayer):
            adapted = module.get_param() if isinstance(module, ParamWrapper) else module.get_base_layer().weight
            adapters[adapted] = module
        elif "quant_state" in vars(module):
            quantised[module.weight] = module.quant_state
    for wrapped_name, weight in model.named_parameters():
        if name := _plain_name(wrapped_name):
            exact = _exact(weight, quantised.get(weight), adapters.get(weight))
            yield name, round_stochastically(exact, dtype, seed=name)
    # vLLM holds some stored buffers as weights, such as a router's bias, and loses those too when it sleeps.
    stored = model.state_dict().keys()
    for wrapped_name, buffer in model.named_buffers():
        if wrapped_name in stored and (name := _plain_name(wrapped_name)):
            yield name, buffer


def _plain_name(name: str) -> str | None:
    """Return the name without PEFT's wrappers, or None for a tensor that the plain model does not have."""
    name = name.removeprefix("base_model.model.").replace(".base_layer", "").replace(".modules_to_save.default", "")
    if any(part in name for part in (".lora_", ".original_module.", ".modules_to_save.")):
        return None
    return name


@torch.no_grad()
def _exact(weight: torch.Tensor, quant_state: Any, layer: LoraLayer | None) -> torch.Tensor:
    """Return a weight gathered from its shards, dequantised, and merged with its adapter."""
    whole = weight.full_tensor() if isinstance(weight, DTensor) else weight.data
    if quant_state is not None:
        from bitsandbytes.functional import dequantize_4bit

        whole = dequantize_4bit(whole, quant_state)
    if layer is None:
        return whole
    with torch.autocast(whole.device.type, enabled=False):
        return _merged(layer, whole.float())


def _merged(layer: LoraLayer, weight: torch.Tensor) -> torch.Tensor:
    for adapter in layer.active_adapters:
        if adapter in layer.lora_variant:
            weight = _merged_variant(layer, adapter, weight)
        elif adapter in layer.lora_A or adapter in layer.lora_embedding_A:
            weight = weight + layer.get_delta_weight(adapter)
    return weight


def _merged_variant(layer: LoraLayer, adapter: str, weight: torch.Tensor) -> torch.Tensor:
    """Merge a variant such as DoRA. PEFT reads the layer's own weight for that, which may be a shard."""
    base = layer.get_base_layer()
    original = base.weight
    base.weight = torch.nn.Parameter(weight, requires_grad=False)
    try:
        return layer.lora_variant[adapter].merge_safe(layer, adapter, weight)
    finally:
        base.weight = original
