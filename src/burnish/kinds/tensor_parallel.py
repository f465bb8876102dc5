"""Give each copy of a model the devices of several ranks, over which vLLM splits it. Nothing here imports torch."""

import os
import socket
from collections import defaultdict
from dataclasses import replace

from burnish.errors import SettingError
from burnish.kinds.context import Context
from burnish.settings import Resources

_KEY = ("resources", "tensor_parallel")


def check_tensor_parallel(resources: Resources, device_type: str) -> int:
    """Refuse a split that cannot be made, and return how many devices it needs besides those of the ranks."""
    if (size := resources.tensor_parallel) == 1:
        return 0
    if not resources.samples_with_vllm(device_type):
        raise SettingError(_KEY, f"is {size}, which needs vLLM. Install the `vllm` extra and set `sampler: vllm`.")
    if resources.sampler_devices:
        raise SettingError(_KEY, "does not go with `sampler_devices`, which also splits the model. Remove one.")
    if resources.ranks == 1 and resources.launcher == "local":
        return size - 1
    if resources.devices % size:
        raise SettingError(_KEY, f"is {size}, and `devices` is {resources.devices}. Make that a multiple of {size}.")
    return 0


def replica_context(context: Context) -> Context | None:
    """Return the context in which this rank runs the stage, or None if it only lends its device to another.

    The first of every `tensor_parallel` ranks on a node gets the others' devices. These ranks form the new team.
    """
    size, team = context.resources.tensor_parallel, context.team
    if size == 1 or team.size == 1:
        return context
    hosts, devices = zip(*team.gather((socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES", ""))), strict=True)
    ranks_on = defaultdict(list)
    for rank, host in enumerate(hosts):
        ranks_on[host].append(rank)
    lenders: dict[int, list[int]] = {}
    for host, ranks in ranks_on.items():
        if len(ranks) % size:
            raise SettingError(
                _KEY, f"is {size}, and {host} has {len(ranks)} of the ranks. Give each node a multiple of {size} GPUs."
            )
        lenders |= {ranks[start]: ranks[start + 1 : start + size] for start in range(0, len(ranks), size)}
    if team.rank not in lenders:
        return None
    replicas = replace(team, rank=sorted(lenders).index(team.rank), size=len(lenders), store=team.store_for("replicas"))
    return replace(context, team=replicas, extra_devices=[devices[rank] for rank in lenders[team.rank]])
