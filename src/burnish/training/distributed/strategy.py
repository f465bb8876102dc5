"""How the ranks share a model and its gradient. The plain way, `ddp`, is also that of one process.

Every rank has the whole batch and computes some of its parts, each weighted by its share. So the sum of the ranks'
gradients is the batch's, and TRL's trainers, whose own collectives need ranks with equal batches, see one process.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from burnish.core.world import LONGEST_WAIT, World
from burnish.models.placement import place
from burnish.models.quantization import quantize_block
from burnish.training.distributed import state_dict
from burnish.training.distributed.ddp import GradientReducer
from burnish.training.job import TrainingJob

T = TypeVar("T")


class Strategy:
    in_lockstep: ClassVar[bool] = False  # the ranks talk during a pass, so all must make as many

    def __init__(self, job: TrainingJob, undo: ExitStack) -> None:
        self.job, self.world = job, job.world
        self._reducer: GradientReducer | None = None

    def take(self, model: torch.nn.Module, aux_models: Sequence[torch.nn.Module]) -> None:
        """The trainer's model, with the frozen ones that its loss reads."""
        if self.job.is_placed_late:
            place(model, self.job.weights_dtype, self.job.hardware.device, self.shrink)

    def shrink(self, block: torch.nn.Module) -> None:
        if self.job.quantize:
            quantize_block(block, self.job.quantize)

    def run(self, compute: Callable[[], T]) -> T:
        """A forward pass that a backward one will follow."""
        return compute()

    def start_step(self, weights: Iterable[torch.Tensor]) -> None:
        """Prepare to sum the gradients of `weights`, given in the order of the forward pass."""
        if self.world.size == 1:
            return
        # FSDP sums the gradients of its own shards.
        whole = [weight for weight in weights if weight.requires_grad and not isinstance(weight, DTensor)]
        # A callback may freeze or unfreeze weights between steps.
        if self._reducer and set(self._reducer.weights) != set(whole):
            self.release_buckets()
        if whole and not self._reducer:
            self._reducer = GradientReducer(whole, self.world)

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        """Add the loss's gradient. The step's last pass overlaps with the sum over the ranks."""
        # Under FSDP the sum waits, since NCCL can deadlock if ranks interleave two groups' collectives differently.
        if is_last and self._reducer and not self.in_lockstep:
            self._reducer.start()
        loss.backward()

    def sum_gradients(self, weights: Iterable[torch.Tensor]) -> None:
        """Complete the sum over the ranks. Every rank must call this, also one whose passes were none or failed."""
        self.start_step(weights)
        if self._reducer:
            self._reducer.finish()

    def release_buckets(self) -> None:
        """Free the memory in which the gradients are summed."""
        if self._reducer:
            self._reducer.close()
        self._reducer = None

    def clip(self, model: torch.nn.Module, most: float) -> torch.Tensor:
        """The gradient's norm before."""
        return state_dict.whole(torch.nn.utils.clip_grad_norm_(model.parameters(), most))

    def settle(self) -> None:
        """Have the model's parameters be those that the optimiser changes."""

    def alone(self) -> AbstractContextManager[object]:
        """Within this, each rank can run the model as often as it likes."""
        return nullcontext()

    def stepping(self, optimizer: Any, max_grad_norm: float) -> Any:
        """What the trainer steps."""
        return optimizer

    def save_optimizer(self, optimizer: Any, folder: Path) -> None:
        state_dict.save_optimizer(optimizer, folder, self.world)

    def load_optimizer(self, optimizer: Any, folder: Path) -> None:
        state_dict.load_optimizer(optimizer, folder)


class CallWrapper(torch.nn.Module):
    """FSDP and DeepSpeed act on calls of one module, and a loss calls several models and their parts."""

    def __init__(self, models: Sequence[torch.nn.Module]) -> None:
        super().__init__()
        self.models = torch.nn.ModuleList(models)

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


def open_default_group(world: World, undo: ExitStack) -> None:
    store = world.store_for("default")
    dist.init_process_group(world.backend, store=store, rank=world.rank, world_size=world.size, timeout=LONGEST_WAIT)
    undo.push(lambda failure, *_: None if failure else dist.destroy_process_group())
