"""`strategy: deepspeed`, which is ZeRO stage 2.

Each rank has all of the weights, and a shard of the gradient and of the optimiser's state.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch

from burnish.errors import BurnishError
from burnish.training.distributed import state_dict
from burnish.training.distributed.strategy import CallWrapper, Strategy, open_default_group
from burnish.training.job import TrainingJob

T = TypeVar("T")


class DeepSpeedStrategy(Strategy):
    """Train with DeepSpeed's engine, which sums the gradients, clips them and steps the optimiser."""

    in_lockstep = True

    def __init__(self, job: TrainingJob, undo: ExitStack) -> None:
        super().__init__(job, undo)
        open_default_group(self.world, undo)
        self.undo = undo

    def prepare_models(self, model: torch.nn.Module, aux_models: Sequence[torch.nn.Module]) -> None:
        super().prepare_models(model, aux_models)
        self.model = model

    def wrap_optimizer(self, optimizer: Any, max_grad_norm: float) -> "_Stepping":
        # Each rank sees one device. Accelerate must not find this variable, or it would distribute the trainer too.
        os.environ |= {"LOCAL_RANK": "0", "DS_ACCELERATOR": self.job.hardware.device.type}
        try:
            self.engine = self._start(optimizer.optimizer, max_grad_norm)
        finally:
            del os.environ["LOCAL_RANK"]
        self.undo.callback(self.engine.destroy)
        if self.engine.zero_optimization_stage() != 2 or self.engine.dp_world_size != self.world.size:
            raise BurnishError("`strategy: deepspeed` cannot be honoured: DeepSpeed did not shard over the ranks.")
        return _Stepping(self.engine, optimizer.optimizer)

    def _start(self, optimizer: torch.optim.Optimizer, max_grad_norm: float) -> Any:
        import deepspeed

        optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
        trained = sum(weight.numel() for group in optimizer.param_groups for weight in group["params"])
        bucket = min(trained, 2**26)  # its own default takes 4 GB
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": max_grad_norm,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": 2, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket},
        }
        return deepspeed.initialize(model=CallWrapper([self.model]), optimizer=optimizer, config=config)[0]

    def run(self, compute: Callable[[], T]) -> T:
        return self.engine(compute)

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(is_last)
        self.engine.backward(loss * self.world.size)  # DeepSpeed averages over the ranks, and we want the sum

    def start_step(self, weights: Iterable[torch.Tensor]) -> None:
        """Do nothing: DeepSpeed sums the gradients itself, in the backward pass."""

    def clip(self, model: torch.nn.Module, most: float) -> torch.Tensor:
        """Return the gradient's norm. DeepSpeed clips it later, in its own step."""
        norm = self.engine.optimizer.scaled_global_norm()
        # It gives -1 for a norm that is not finite.
        return norm.where(norm >= 0, torch.nan)

    def save_optimizer(self, optimizer: Any, folder: Path) -> None:
        torch.save(self.engine.optimizer.state_dict(), folder / state_dict.zero_file(self.world.rank, self.world.size))

    def load_optimizer(self, optimizer: Any, folder: Path) -> None:
        file = folder / state_dict.zero_file(self.world.rank, self.world.size)
        if not file.exists():
            raise state_dict.other_layout(folder)
        # DeepSpeed's state holds objects of its own classes.
        shard = torch.load(file, map_location="cpu", weights_only=False)
        self.engine.optimizer.load_state_dict([shard] * self.world.size, load_from_fp32_weights=True)


class _Stepping:
    """What the trainer takes for its optimiser. Its `step` is that of DeepSpeed's engine."""

    def __init__(self, engine: Any, optimizer: torch.optim.Optimizer) -> None:
        self.step = engine.step
        self._optimizer = optimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups
