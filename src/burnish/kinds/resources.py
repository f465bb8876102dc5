"""Refuse the `resources` that a stage cannot honour, before anything runs. Nothing here imports torch."""

import os
import socket
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec

from burnish.core.settings import Resources
from burnish.errors import Key, SettingError
from burnish.kinds.context import Context
from burnish.tracking.mirrors import MODULES

# These update each element of a weight independently, so sharding the weight does not change the update.
_SHARDABLE_OPTIMISERS = ("adamw_torch", "adamw_torch_fused", "sgd", "rmsprop")
_TENSOR_PARALLEL = ("resources", "tensor_parallel")


def require_extra(key: Key, module: str, extra: str) -> None:
    """Raise a `SettingError` for `key` if `module` is not installed, naming the extra that brings it."""
    if not find_spec(module):
        raise SettingError(key, f"needs {module}, which is not installed. Install the `{extra}` extra.")


def check_launch(resources: Resources, device_type: str) -> None:
    """Refuse a launcher, a number of processes or a mirror of the metrics that cannot work here."""
    for index, mirror in enumerate(resources.report_to):
        require_extra(("resources", "report_to", index), MODULES[mirror], mirror)
    if resources.launcher == "ray":
        require_extra(("resources", "launcher"), "ray", "ray")
    else:
        for name in ("nodes", "storage"):
            if getattr(resources, name) != getattr(Resources(), name):
                raise SettingError(("resources", name), "needs `launcher: ray`.")
    if resources.ranks > 1 and device_type == "mps":
        raise SettingError(("resources", "devices"), "must be 1 on an Apple GPU. `device: cpu` takes more.")
    if resources.sampler_devices and (resources.ranks > 1 or resources.launcher == "ray"):
        raise SettingError(
            ("resources", "sampler_devices"), "is for a stage in one process. Ranks each sample on their own device."
        )


def check_training(resources: Resources, device_type: str, optimiser: object, has_lora: bool) -> None:
    """Refuse training resources that do not suit the device, the optimiser or each other."""
    if resources.liger and not (device_type == "cuda" and find_spec("liger_kernel")):
        raise SettingError(("resources", "liger"), "needs a CUDA device and the `liger` extra.")
    if resources.strategy != "ddp" and device_type == "mps":
        raise SettingError(("resources", "strategy"), "must be ddp on an Apple GPU.")
    if resources.strategy == "deepspeed":
        require_extra(("resources", "strategy"), "deepspeed", "deepspeed")
    _check_optimiser(str(optimiser or _SHARDABLE_OPTIMISERS[0]), resources, has_lora)
    if resources.activation_offloading and device_type != "cuda":
        raise SettingError(("resources", "activation_offloading"), "needs a CUDA device to move activations from.")
    if resources.activation_offloading and resources.gradient_checkpointing is False:
        raise SettingError(
            ("resources", "activation_offloading"),
            "moves the activations that `gradient_checkpointing` keeps, so that must be on.",
        )
    size = resources.context_parallel
    if resources.ranks % size:
        raise SettingError(
            ("resources", "context_parallel"), f"is {size}, which does not divide the stage's {resources.ranks} ranks."
        )
    if size > 1 and not resources.shared_prefix:
        raise SettingError(("resources", "context_parallel"), "runs inside the engine, so it needs `shared_prefix`.")


def check_quantising(lora: Mapping[str, object]) -> None:
    """Refuse `quantize` without bitsandbytes, or with LoRA settings that need the full weights."""
    require_extra(("quantize",), "bitsandbytes", "bitsandbytes")
    if lora.get("use_dora"):
        raise SettingError(
            ("quantize",), "does not go with `lora.use_dora`, which starts from the full weights' norms."
        )


def _check_optimiser(name: str, resources: Resources, has_lora: bool) -> None:
    is_sharded = resources.strategy == "deepspeed" or (resources.strategy == "fsdp" and not has_lora)
    if is_sharded and name not in _SHARDABLE_OPTIMISERS:
        raise SettingError(
            ("trainer", "optim"),
            f"is {name}, whose state `strategy: {resources.strategy}` cannot shard. Use `strategy: ddp`, `fsdp` with "
            f"`lora`, or one of: {', '.join(_SHARDABLE_OPTIMISERS)}.",
        )
    needs_bitsandbytes = ("8bit" in name and "torch" not in name) or name.startswith("paged_") or "_bnb" in name
    if needs_bitsandbytes:
        require_extra(("trainer", "optim"), "bitsandbytes", "bitsandbytes")


def check_tensor_parallel(resources: Resources, device_type: str) -> int:
    """Refuse a `tensor_parallel` that cannot work, and return how many devices it needs besides the ranks' own."""
    size = resources.tensor_parallel
    if size == 1:
        return 0
    if not resources.samples_with_vllm(device_type):
        raise SettingError(
            _TENSOR_PARALLEL, f"is {size}, which needs vLLM. Install the `vllm` extra and set `sampler: vllm`."
        )
    if resources.sampler_devices:
        raise SettingError(
            _TENSOR_PARALLEL, "does not go with `sampler_devices`, which also splits the model. Remove one."
        )
    if resources.ranks == 1 and resources.launcher == "local":
        return size - 1
    if resources.devices % size:
        raise SettingError(
            _TENSOR_PARALLEL, f"is {size}, and `devices` is {resources.devices}. Make that a multiple of {size}."
        )
    return 0


def replica_context(context: Context) -> Context | None:
    """Return the context in which this rank runs the stage, or None if it only lends its device to another.

    The first of every `tensor_parallel` ranks on a node gets the others' devices. These ranks form the new world.
    """
    size, world = context.resources.tensor_parallel, context.world
    if size == 1 or world.size == 1:
        return context
    places = world.gather((socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES", "")))
    hosts, devices = zip(*places, strict=True)
    ranks_on = defaultdict(list)
    for rank, host in enumerate(hosts):
        ranks_on[host].append(rank)
    lenders: dict[int, list[int]] = {}  # for each rank that runs the stage, those that lend it their devices
    for host, ranks in ranks_on.items():
        if len(ranks) % size:
            raise SettingError(
                _TENSOR_PARALLEL,
                f"is {size}, and {host} has {len(ranks)} of the ranks. Give each node a multiple of {size} GPUs.",
            )
        for start in range(0, len(ranks), size):
            lenders[ranks[start]] = ranks[start + 1 : start + size]
    if world.rank not in lenders:
        return None
    replicas = replace(
        world, rank=sorted(lenders).index(world.rank), size=len(lenders), store=world.store_for("replicas")
    )
    return replace(context, world=replicas, extra_devices=[devices[rank] for rank in lenders[world.rank]])
