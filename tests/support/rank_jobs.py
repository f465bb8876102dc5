"""What tests run inside a rank, which cannot import a test's own module."""

import weakref

import torch
from stage_runs import stage
from transformers import TrainerCallback
from worlds import run_stage

from burnish.engine.context_parallel import all_gather
from burnish.models import saving, weight_files
from burnish.training import export
from burnish.training.distributed.fsdp import FsdpStrategy
from burnish.training.methods.sft import SftTrainer


def largest_while_saving(world, folder, given):
    """The bytes of the model, and the most that the first rank holds in whole tensors while it saves and checks it."""
    weight_files.SHARD_BYTES, alive, most = 20_000, weakref.WeakSet(), [0]

    def counted(function):
        def call(*arguments):
            alive.add((tensor := function(*arguments)).untyped_storage())
            most.append(sum(storage.nbytes() for storage in alive))
            return tensor

        return call

    export.whole = counted(export.whole)
    saving.round_stochastically = counted(saving.round_stochastically)
    ran = run_stage(world, "sft", {"trainer": {"max_steps": 1, "learning_rate": 1e-3}}, folder, given)
    return sum(file.stat().st_size for file in ran.out.glob("model/*.safetensors")), max(most)


def held_while_loading(world, folder, given):
    """How many numbers the rank keeps of each block as that arrives, and then of the whole model."""
    held, shard = [], FsdpStrategy._shard

    def counting(self, module, **options):
        sharded = shard(self, module, **options)
        held.append(sum(weight.to_local().numel() for weight in module.parameters()))
        return sharded

    FsdpStrategy._shard = counting
    run_stage(world, "sft", {"trainer": {"max_steps": 1}}, folder, given)
    return held


def collectives(world):
    own = torch.full((3,), world.rank + 1.0, device="cuda")
    gathered = all_gather(own, world).tolist()
    world.tensors.allreduce([own]).wait()
    return gathered, own.tolist()


def peak(world, *arguments):
    loss = run_stage(world, *arguments).curve("loss")[-1]
    return torch.cuda.max_memory_allocated(), loss


def with_a_plugin(world, kind, settings, folder, options):
    """Its trainer learns a weight outside the model, and its callback stops the first rank at step 3."""

    class Stopping(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.is_world_process_zero and state.global_step == 3

    class Scaled(SftTrainer):
        def __init__(self, **arguments):
            super().__init__(callbacks=[Stopping()], **arguments)
            self.scale = torch.nn.Parameter(torch.ones(()))

        def create_optimizer(self, model=None):
            (optimizer := super().create_optimizer(model)).add_param_group({"params": [self.scale]})
            return optimizer

        def compute_loss(self, model, inputs):
            return super().compute_loss(model, inputs) * self.scale

    type(stage(kind, settings)).method = lambda _: Scaled
    return run_stage(world, kind, settings, folder, options)
