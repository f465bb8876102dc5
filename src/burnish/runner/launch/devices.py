"""Find the machine's devices, and lend each to one job at a time."""

import os
import platform
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from burnish.core.settings import Resources
from burnish.errors import BurnishError, SettingError
from burnish.kinds.resources import check_launch
from burnish.kinds.stage import Stage
from burnish.system.storage import try_lock

RAY_ADDRESS = "RAY_ADDRESS"


class Device(NamedTuple):
    """A GPU or the CPU. Its `type` is "cuda", "mps" or "cpu"."""

    type: str
    id: str = ""  # as CUDA_VISIBLE_DEVICES takes it
    extra_ids: tuple[str, ...] = ()  # the other GPUs that the same job holds


def find_devices(wanted: str) -> list[Device]:
    """Return the devices of the `wanted` type, or for "auto" those of the best type that the machine has.

    This does not import torch, which is slow.
    """
    cpu = [Device("cpu")]
    if wanted == "cpu":
        return cpu
    by_type = {"cuda": _cuda(), "mps": _mps()}
    if wanted == "auto":
        return by_type["cuda"] or by_type["mps"] or cpu
    if not by_type[wanted]:
        raise SettingError(("resources", "device"), f"is {wanted}, and this machine has no such device.")
    return by_type[wanted]


def resources_of(stage: Stage, resources: Resources) -> Resources:
    """Return the resources that `stage` really uses.

    A kind that cannot share its work among ranks runs in one process on this machine, whatever the recipe asks for.
    """
    ignored = () if stage.shares_work else ("devices", "nodes", "launcher", "storage")
    return resources.model_copy(update={name: getattr(Resources(), name) for name in ignored})


def checked(stage: Stage, resources: Resources, device_type: str) -> list[str]:
    """Raise if the stage cannot run with these resources. Otherwise return remarks for the user on how it will run."""
    used = resources_of(stage, resources)
    check_launch(used, device_type)
    remarks = stage.check_resources(used, device_type)
    stage.extra_devices(used, device_type)  # called for its checks
    if used.ranks != resources.ranks or used.launcher != resources.launcher:
        remarks.append("This kind runs in one process, on this machine.")
    return remarks


def is_on_cluster(resources: Resources) -> bool:
    """Return whether the job runs on an existing Ray cluster. Without RAY_ADDRESS, Ray is started on this machine."""
    return resources.launcher == "ray" and bool(os.environ.get(RAY_ADDRESS))


def devices_for(stage: Stage, resources: Resources) -> tuple[list[Device], int]:
    """Return the devices that a stage may choose from, and how many it must hold besides the first.

    On the CPU, all ranks and servers share the one device.
    """
    used = resources_of(stage, resources)
    if is_on_cluster(used):
        # Ray assigns the devices. Their type is known only after joining the cluster, and is checked again then.
        assumed = Device("cuda" if used.device == "auto" else used.device)
        checked(stage, resources, assumed.type)
        return [assumed], 0
    available = find_devices(used.device)
    device_type = available[0].type
    checked(stage, resources, device_type)
    extra = stage.extra_devices(used, device_type) + used.ranks - 1
    if extra >= len(available) and device_type != "cpu":
        if used.ranks == 1:
            setting = "sampler_devices" if used.sampler_devices else "tensor_parallel"
        else:
            setting = "devices" if used.nodes == 1 else "nodes"
        raise SettingError(
            ("resources", setting),
            f"is {getattr(used, setting)}, for which the stage needs {extra + 1} devices. "
            f"This machine has {len(available)}.",
        )
    return available, min(extra, len(available) - 1)


@contextmanager
def hold_device(devices: list[Device], stores: Path, note: Callable[[str], None], extra: int = 0) -> Iterator[Device]:
    """Wait until `1 + extra` of `devices` are free, lock them, and yield the first with the ids of the others.

    A GPU is locked for the whole machine. The CPU is safe to share, so it is locked only within the workspace.
    """
    folder = stores / "locks" if devices[0].type == "cpu" else Path(tempfile.gettempdir()) / f"burnish-{os.getuid()}"
    has_waited = False
    # A blocking lock cannot wait for any few of several files, so this polls.
    while True:
        # Take all or release all, so that two jobs never each hold a device that the other is waiting for.
        with ExitStack() as locks:
            held = []
            for device in devices:
                lock = folder / f"{device.type}{device.id}.lock".replace("/", "_")
                if locks.enter_context(try_lock(lock, patience=0)):
                    held.append(device)
                if len(held) > extra:
                    yield held[0]._replace(extra_ids=tuple(other.id for other in held[1:]))
                    return
        if not has_waited:
            has_waited = True
            note(f"Waiting for the {devices[0].type.upper()}, which another stage has.")
        time.sleep(random.uniform(0.1, 0.3))  # at random, so that two waiting jobs do not keep colliding


def make_visible(device: Device) -> None:
    """Hide every other GPU from this process. Call it before any import that may start CUDA, which reads this once."""
    os.environ["CUDA_VISIBLE_DEVICES"] = device.id


def visible_gpus() -> int:
    """Return the number of GPUs that CUDA shows this process. It needs torch to be imported, and it starts CUDA."""
    torch = sys.modules["torch"]
    # `device_count` may just parse CUDA_VISIBLE_DEVICES, which CUDA ignores once it has started. So ask CUDA itself,
    # except in a CPU build of torch, which has only `device_count`.
    return getattr(torch._C, "_cuda_getDeviceCount", torch.cuda.device_count)()


def has_started_cuda_early() -> bool:
    """Return whether CUDA was started before `make_visible`, and so shows several GPUs."""
    return "torch" in sys.modules and visible_gpus() > 1


def require_one_gpu() -> None:
    """Raise unless this process sees exactly one GPU. With more, Transformers would use `DataParallel` on them all."""
    if (count := visible_gpus()) != 1:
        raise BurnishError(
            f"This process must see one GPU and sees {count}, with CUDA_VISIBLE_DEVICES="
            f"{os.environ.get('CUDA_VISIBLE_DEVICES', '')}. An import has started CUDA before the stage's GPU was "
            "chosen, or has changed that variable. In a plugin, import torch, TRL and bitsandbytes inside functions."
        )


def select(device: Device, wanted: str, note: Callable[[str], None]) -> str:
    """Make `device` the only one that this process sees, and return torch's name for its type.

    If torch cannot use it, that is an error, unless `wanted` is "auto". The job then runs on the CPU and says so.
    """
    make_visible(device)
    if device.type == "cpu" or "torch" not in sys.modules:
        return device.type
    if getattr(sys.modules["torch"], device.type).is_available():
        if device.type == "cuda":
            require_one_gpu()
        return device.type
    problem = f"the installed torch cannot use this machine's {device.type.upper()} device"
    if wanted != "auto":
        raise SettingError(("resources", "device"), f"is {wanted}, and {problem}.")
    note(f"Running on the CPU, since {problem}.")
    return "cpu"


def memory_of(device: Device) -> int:
    """Return a device's total memory in bytes. For the CPU, a container's limit counts."""
    if device.type == "cuda":
        # nvidia-smi cannot be asked about a MIG slice, so a slice gets the size of the first whole GPU.
        sizes = _ask_nvidia("memory.total", f"--id={device.id}") or _ask_nvidia("memory.total")
        return int(sizes[0]) * 2**20
    limits = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]
    texts = [limit.read_text().strip() for limit in limits if limit.exists()]
    return min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())])


def _ask_nvidia(field: str, *options: str) -> list[str]:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", *options]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if done.returncode else done.stdout.split()


def _cuda() -> list[Device]:
    if not shutil.which("nvidia-smi"):
        return []
    uuids = _ask_nvidia("uuid")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = uuids if visible is None else [name.strip() for name in visible.split(",")]
    # Turn indexes into UUIDs, so that two names for the same GPU take the same lock.
    by_index = {str(index): uuid for index, uuid in enumerate(uuids)}
    return [
        Device("cuda", by_index.get(name, name)) for name in names if name in by_index or name[:3] in ("GPU", "MIG")
    ]


def _mps() -> list[Device]:
    return [Device("mps")] if (platform.system(), platform.machine()) == ("Darwin", "arm64") else []
