"""The interface through which ranks share a model and its gradient. The base class is `strategy: ddp`.

Every rank has the whole batch and computes some of its micro-batches, each weighted by its share of the batch. The sum
of the ranks' gradients is therefore the batch's gradient. TRL's trainers see only one process, since their own
collectives would need ranks with equal batches.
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
    """Keep the whole model on every rank, and sum the gradients with DDP. A single process uses this too."""

    in_lockstep: ClassVar[bool] = False  # whether ranks communicate during a pass, and so must all make as many passes

    def __init__(self, job: TrainingJob, undo: ExitStack) -> None:
        self.job, self.world = job, job.world
        self._reducer: GradientReducer | None = None

    def prepare_models(self, model: torch.nn.Module, aux_models: Sequence[torch.nn.Module]) -> None:
        """Take over the trainer's model and the frozen models that its loss reads, placing them if that is left."""
        if self.job.is_placed_late:
            place(model, self.job.weights_dtype, self.job.hardware.device, self.compress_block)

    def compress_block(self, block: torch.nn.Module) -> None:
        """Make a block smaller as soon as it reaches the device, by quantising or sharding it."""
        if self.job.quantize:
            quantize_block(block, self.job.quantize)

    def run(self, compute: Callable[[], T]) -> T:
        """Run a forward pass that a backward pass will follow."""
        return compute()

    def start_step(self, weights: Iterable[torch.Tensor]) -> None:
        """Prepare to sum the gradients of `weights`, given in the order of the forward pass."""
        if self.world.size == 1:
            return
        # FSDP sums the gradients of its own shards.
        unsharded = [weight for weight in weights if weight.requires_grad and not isinstance(weight, DTensor)]
        # A callback may freeze or unfreeze weights between steps.
        if self._reducer and set(self._reducer.weights) != set(unsharded):
            self.release_buckets()
        if unsharded and not self._reducer:
            self._reducer = GradientReducer(unsharded, self.world)

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        """Add the loss's gradient. The step's last pass overlaps with the sum over the ranks."""
        # Under FSDP the sum waits, since NCCL can deadlock if ranks interleave two groups' collectives differently.
        if is_last and self._reducer and not self.in_lockstep:
            self._reducer.start()
        loss.backward()

    def sum_gradients(self, weights: Iterable[torch.Tensor]) -> None:
        """Complete the sum over the ranks. Every rank must call this, even if it made no pass or a pass failed."""
        self.start_step(weights)
        if self._reducer:
            self._reducer.finish()

    def release_buckets(self) -> None:
        """Free the memory in which the gradients are summed."""
        if self._reducer:
            self._reducer.close()
        self._reducer = None

    def clip(self, model: torch.nn.Module, most: float) -> torch.Tensor:
        """Clip the gradient to the norm `most`, and return its norm before clipping."""
        return state_dict.whole(torch.nn.utils.clip_grad_norm_(model.parameters(), most))

    def reshard(self) -> None:
        """Make the model's parameters those that the optimiser updates, and not FSDP's gathered copies."""

    def unsharded(self) -> AbstractContextManager[object]:
        """Return a context in which each rank can run the model any number of times, without the other ranks."""
        return nullcontext()

    def wrap_optimizer(self, optimizer: Any, max_grad_norm: float) -> Any:
        """Return the object that the trainer should step in place of `optimizer`."""
        return optimizer

    def save_optimizer(self, optimizer: Any, folder: Path) -> None:
        """Write the optimiser's state into a checkpoint. Every rank calls this."""
        state_dict.save_optimizer(optimizer, folder, self.world)

    def load_optimizer(self, optimizer: Any, folder: Path) -> None:
        """Load the optimiser's state from a checkpoint."""
        state_dict.load_optimizer(optimizer, folder)


class CallWrapper(torch.nn.Module):
    """One module around several models, whose `forward` runs any function.

    FSDP and DeepSpeed hook the calls of one module, and a loss may call several models and their submodules.
    """

    def __init__(self, models: Sequence[torch.nn.Module]) -> None:
        super().__init__()
        self.models = torch.nn.ModuleList(models)

    def forward(self, compute: Callable[[], T]) -> T:
        """Return the result of `compute`."""
        return compute()


def open_default_group(world: World, undo: ExitStack) -> None:
    """Open torch's default process group, for FSDP or DeepSpeed. `undo` closes it, unless there was an error."""
    store = world.store_for("default")
    dist.init_process_group(world.backend, store=store, rank=world.rank, world_size=world.size, timeout=LONGEST_WAIT)
    undo.push(lambda failure, *_: None if failure else dist.destroy_process_group())
