"""What the tests of collectives and of DDP run inside a rank, which cannot import a test's own module."""

from contextlib import ExitStack
from types import SimpleNamespace

import torch
from torch.nn.modules.module import register_module_forward_hook
from worlds import run_stage

from burnish.training.distributed import ddp
from burnish.training.distributed.strategy import Strategy, open_default_group

# Each weight is larger than DDP's first bucket, which holds 1 MB.
WIDTH = 600


def make_weights():
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5) for _ in range(4)]


def loss_through(weights, layers):
    hidden = torch.ones(WIDTH)
    for layer in layers:
        hidden = weights[layer] @ hidden
    return hidden.square().mean()


def gradients(weights):
    """As arrays, since a tensor would be sent as shared memory, which ends with the rank."""
    return [None if weight.grad is None else weight.grad.numpy().copy() for weight in weights]


def summed_gradients(world, steps):
    """Each step has the frozen layers, and each rank's passes. A pass is the list of the layers that it uses."""
    weights, strategy, found = make_weights(), Strategy(SimpleNamespace(world=world), ExitStack()), []
    for frozen, passes in steps:
        for layer, weight in enumerate(weights):
            weight.requires_grad_(layer not in frozen).grad = None
        strategy.start_step(weights)
        for count, layers in enumerate(passes[world.rank], 1):
            strategy.backward(loss_through(weights, layers), is_last=count == len(passes[world.rank]))
        strategy.sum_gradients(weights)
        found.append(gradients(weights))
    return found


def watch_two_passes(world):
    """Return the order of events in a step, and whether the first pass's gradients lay in the buckets."""
    events, buckets, sum_bucket = [], set(), ddp._sum_bucket

    def watched(group, bucket):
        events.append("bucket sent")
        buckets.add(bucket.buffer().untyped_storage().data_ptr())
        return sum_bucket(group, bucket)

    ddp._sum_bucket = watched
    weights, strategy = make_weights(), Strategy(SimpleNamespace(world=world), ExitStack())
    strategy.start_step(weights)
    events.clear()
    weights[0].register_hook(lambda _: events.append("first layer reached"))
    strategy.backward(loss_through(weights, range(4)), is_last=False)
    are_in_buckets = all(weight.grad.untyped_storage().data_ptr() in buckets for weight in weights)
    strategy.backward(loss_through(weights, range(4)), is_last=True)
    strategy.sum_gradients(weights)
    return events, are_in_buckets


def short_of_memory(world, module_name, *arguments):
    """Run a stage whose last rank runs out of memory once, in its second backward pass through such a module."""
    calls = []

    def allocate(_):
        calls.append(None)
        if len(calls) == 2:
            torch.empty(2**60 // 8)

    def watch(module, _, output):
        if type(module).__name__ == module_name and module.training and torch.is_grad_enabled():
            output.requires_grad_().register_hook(allocate)

    if world.rank == world.size - 1:
        register_module_forward_hook(watch)
    return run_stage(world, *arguments), len(calls)


def lose_a_peer(world):
    """Return the first rank's error once the second has closed its connections, beside torch's default group."""
    open_default_group(world, ExitStack())
    world.wait()
    if not world.is_main_process:
        del vars(world)["_host"]
        return None
    try:
        world.wait()
    except RuntimeError as error:
        return str(error)
    return "no error"
