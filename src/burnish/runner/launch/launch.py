"""Give a stage its hardware: this process, ranks on this machine, or ranks on a Ray cluster."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from burnish.kinds.context import Context
from burnish.kinds.stage import Result, Stage
from burnish.recipe.spec import Spec
from burnish.runner.launch import devices, ray_cluster
from burnish.runner.launch.ray_local import local_ray
from burnish.runner.launch.supervisor import local_ranks, supervise, usable_cores, worker_args_for


class LaunchedStage(NamedTuple):
    context: Context  # with the device
    run: Callable[[], Result]
    waited: float  # seconds, for the device


@contextmanager
def launch(stage: Stage, spec: Spec, context: Context, stores: Path) -> Iterator[LaunchedStage]:
    asked, note = context.resources, context.reporter.note
    context = replace(context, resources=(own := devices.resources_of(stage, asked)))
    if not stage.uses_device:
        yield LaunchedStage(context, partial(stage.run, context), 0.0)
        return
    candidates, extra = devices.devices_for(stage, asked)
    if devices.is_on_cluster(own):
        with ray_cluster.joined(os.environ[devices.RAY_ADDRESS], own.devices) as cluster:
            if own.device == "auto" and not cluster.has_gpus:
                note("The cluster has no GPU now, so the stage takes CPUs. `resources.device: cuda` waits for one.")
            found = "cuda" if cluster.has_gpus else "cpu"
            context = _announced(stage, replace(context, device=found if own.device == "auto" else own.device))
            yield LaunchedStage(
                context, partial(ray_cluster.run, cluster, worker_args_for(spec, context), context), 0.0
            )
        return
    is_alone = own.ranks == 1 and own.launcher == "local"
    # An import can start CUDA, so imports wait for the choice of a device. With one candidate, that is already made.
    if is_warm := is_alone and len(candidates) == 1:
        devices.make_visible(candidates[0])
        stage.warm_up()
    since = time.monotonic()
    with devices.hold_device(candidates, stores, note, extra) as device:
        waited = round(time.monotonic() - since, 1)
        if not is_alone:
            ids = [""] * own.ranks if device.type == "cpu" else [device.id, *device.extra_ids]
            context = _announced(stage, replace(context, device=device.type))
            yield LaunchedStage(context, partial(_on_this_machine, spec, context, ids), waited)
            return
        devices.make_visible(device)
        context = replace(context, extra_devices=device.extra_ids)
        # Plugins load before a device can be chosen, since they may define the stage.
        if device.type == "cuda" and stage.shares_work and devices.has_started_cuda_early():
            note("Running in a new process, since an import has started CUDA on every GPU in this one.")
            context = _announced(stage, replace(context, device=device.type))
            yield LaunchedStage(context, partial(_on_this_machine, spec, context, [device.id]), waited)
            return
        if not is_warm:
            stage.warm_up()
        context = _announced(stage, replace(context, device=devices.select(device, own.device, note)))
        yield LaunchedStage(context, partial(stage.run, context), waited)


def _announced(stage: Stage, context: Context) -> Context:
    resources = context.resources
    if resources.ranks > 1:
        context.reporter.note(f"Running as {resources.ranks} ranks on the {context.device.upper()}.")
    for remark in devices.checked(stage, resources, context.device):
        context.reporter.note(remark)
    return context


def _on_this_machine(spec: Spec, context: Context, device_ids: list[str]) -> Result:
    order = worker_args_for(spec, context)
    if context.resources.launcher == "ray":
        context.reporter.note(f"Starting Ray on this machine, since {devices.RAY_ADDRESS} names no cluster.")
        ranks = len(device_ids)
        with local_ray(device_ids, max(ranks, usable_cores())) as address, ray_cluster.joined(address, ranks) as ray:
            return ray_cluster.run(replace(ray, environment={"HOME": str(Path.home())}), order, context)
    with local_ranks(order, device_ids) as exchange:
        return supervise(exchange, context)
