"""Give a job its hardware, and decide where it runs: in this process, as ranks on this machine, or on Ray."""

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
from burnish.runner.launch.supervisor import local_ranks, supervise, worker_args_for
from burnish.system.cores import usable_cores


class LaunchedStage(NamedTuple):
    """A stage that has its hardware and is ready to run."""

    context: Context  # with the device filled in
    run: Callable[[], Result]
    waited: float  # seconds spent waiting for the device


@contextmanager
def launch(stage: Stage, spec: Spec, context: Context, stores: Path) -> Iterator[LaunchedStage]:
    """Hold the stage's devices for the block, and yield what runs the stage on them."""
    asked = context.resources
    note = context.reporter.note
    resources = devices.resources_of(stage, asked)
    context = replace(context, resources=resources)
    if not stage.uses_device:
        yield LaunchedStage(context, partial(stage.run, context), 0.0)
        return

    candidates, extra = devices.devices_for(stage, asked)
    if devices.is_on_cluster(resources):
        with _on_cluster(stage, spec, context) as launched:
            yield launched
        return

    is_one_process = resources.ranks == 1 and resources.launcher == "local"
    # An import can start CUDA, so the stage's imports must follow the choice of a device. With only one candidate
    # there is no choice, and they can run while another job still holds the device.
    warms_up_early = is_one_process and len(candidates) == 1
    if warms_up_early:
        devices.make_visible(candidates[0])
        stage.warm_up()
    waiting_since = time.monotonic()
    with devices.hold_device(candidates, stores, note, extra) as device:
        waited = round(time.monotonic() - waiting_since, 1)
        if not is_one_process:
            ids = [""] * resources.ranks if device.type == "cpu" else [device.id, *device.extra_ids]
            context = _with_device(stage, context, device.type)
            yield LaunchedStage(context, partial(_on_this_machine, spec, context, ids), waited)
            return
        devices.make_visible(device)
        context = replace(context, extra_devices=device.extra_ids)
        # Plugins are imported before a device is chosen, since they may define the stage. One may have started CUDA.
        if device.type == "cuda" and stage.shares_work and devices.has_started_cuda_early():
            note("Running in a new process, since an import has started CUDA on every GPU in this one.")
            context = _with_device(stage, context, device.type)
            yield LaunchedStage(context, partial(_on_this_machine, spec, context, [device.id]), waited)
            return
        if not warms_up_early:
            stage.warm_up()
        context = _with_device(stage, context, devices.select(device, resources.device, note))
        yield LaunchedStage(context, partial(stage.run, context), waited)


@contextmanager
def _on_cluster(stage: Stage, spec: Spec, context: Context) -> Iterator[LaunchedStage]:
    """Join the Ray cluster at RAY_ADDRESS for the block, and yield what runs the stage there."""
    with ray_cluster.joined(os.environ[devices.RAY_ADDRESS], context.resources.devices) as cluster:
        device_type = context.resources.device
        if device_type == "auto":
            device_type = "cuda" if cluster.has_gpus else "cpu"
            if not cluster.has_gpus:
                context.reporter.note(
                    "The cluster has no GPU now, so the stage takes CPUs. `resources.device: cuda` waits for one."
                )
        context = _with_device(stage, context, device_type)
        yield LaunchedStage(context, partial(ray_cluster.run, cluster, worker_args_for(spec, context), context), 0.0)


def _with_device(stage: Stage, context: Context, device_type: str) -> Context:
    """Check the resources against the chosen device, tell the user how the stage will run, and return its context."""
    resources = context.resources
    if resources.ranks > 1:
        context.reporter.note(f"Running as {resources.ranks} ranks on the {device_type.upper()}.")
    for remark in devices.checked(stage, resources, device_type):
        context.reporter.note(remark)
    return replace(context, device=device_type)


def _on_this_machine(spec: Spec, context: Context, device_ids: list[str]) -> Result:
    """Run the stage as one rank for each of `device_ids`, through a local Ray if the launcher is `ray`."""
    args = worker_args_for(spec, context)
    if context.resources.launcher == "ray":
        context.reporter.note(f"Starting Ray on this machine, since {devices.RAY_ADDRESS} names no cluster.")
        ranks = len(device_ids)
        with local_ray(device_ids, max(ranks, usable_cores())) as address, ray_cluster.joined(address, ranks) as ray:
            # The local Ray has a temporary HOME, and the ranks need the user's.
            return ray_cluster.run(replace(ray, environment={"HOME": str(Path.home())}), args, context)
    with local_ranks(args, device_ids) as exchange:
        return supervise(exchange, context)
