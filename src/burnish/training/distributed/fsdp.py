"""`strategy: fsdp`, which is PyTorch's `fully_shard` on each block. A LoRA adapter is small, and stays whole."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from burnish.errors import BurnishError
from burnish.models.placement import place
from burnish.training.distributed.strategy import CallWrapper, Strategy, open_default_group
from burnish.training.job import TrainingJob

T = TypeVar("T")


class FsdpStrategy(Strategy):
    """Shard the weights, their gradients and the optimiser's state over the ranks."""

    in_lockstep = True

    def __init__(self, job: TrainingJob, undo: ExitStack) -> None:
        super().__init__(job, undo)
        open_default_group(self.world, undo)
        self.mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, job.hardware.device.type)  # type: ignore[arg-type]

    def prepare_models(self, model: Any, aux_models: Sequence[Any]) -> None:
        job = self.job
        device = job.hardware.device
        self.adapter = {weight for weight in model.parameters() if weight.requires_grad and job.lora is not None}
        place(model, job.weights_dtype, device, self.compress_block, job.hardware.dtype)
        for aux_model in aux_models:
            place(aux_model.requires_grad_(False), job.frozen_dtype, device, self._shard, job.hardware.dtype)
        self.blocks = [module for module in model.modules() if isinstance(module, FSDPModule)]
        # The embeddings and heads stay gathered through a pass, in which ranks project different numbers of chunks.
        self.root: Any = self._shard(CallWrapper([model, *aux_models]), reshard_after_forward=False)
        self._check_sharded()
        # FSDP takes the first module that is called for its root, so call ours now.
        with torch.no_grad():
            self.root(lambda: None)
        for any_model in (model, *aux_models):
            any_model.get_input_embeddings().register_forward_pre_hook(lambda *_: self.root.unshard())

    def compress_block(self, block: torch.nn.Module) -> None:
        super().compress_block(block)
        self._shard(block)

    def _shard(self, module: torch.nn.Module, reshard_after_forward: bool = True) -> Any:
        hardware = self.job.hardware
        gathered_dtype = hardware.dtype if self.job.weights_dtype != hardware.dtype else None
        sharded: Any = fully_shard(
            module,
            mesh=self.mesh,
            reshard_after_forward=reshard_after_forward,
            mp_policy=MixedPrecisionPolicy(gathered_dtype, torch.float32, cast_forward_inputs=False),
            ignored_params=self.adapter,
        )
        sharded.set_gradient_divide_factor(1)
        sharded.set_force_sum_reduction_for_comms(True)
        return sharded

    def _check_sharded(self) -> None:
        held = total = 0
        for name, weight in self.root.models.named_parameters():
            if not (isinstance(weight, DTensor) or weight in self.adapter):
                raise BurnishError(f"`strategy: fsdp` cannot be honoured: PyTorch left the weight {name} whole.")
            held += weight.to_local().numel() if isinstance(weight, DTensor) else weight.numel()
            total += weight.numel()
        self.job.reporter.note(f"The first of {self.world.size} ranks holds {held / total:.0%} of the weights.")

    def run(self, compute: Callable[[], T]) -> T:
        return self.root(compute)

    def reshard(self) -> None:
        self.root.reshard()

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        self.root.unshard()
        for block in self.blocks:
            block.set_reshard_after_forward(False)
            block.unshard()
        yield
        for block in self.blocks:
            block.set_reshard_after_forward(True)
            block.reshard()
