"""Find the machine's devices, and lend each to one stage at a time."""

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
    type: str
    id: str = ""  # as CUDA_VISIBLE_DEVICES takes it
    extra_ids: tuple[str, ...] = ()  # of those held with it


def find_devices(wanted: str) -> list[Device]:
    """The devices of the wanted type; for `auto`, of the best type. It does without torch, to be quick."""
    found = {"cuda": _cuda(), "mps": _mps(), "cpu": [Device("cpu")]} if wanted != "cpu" else {"cpu": [Device("cpu")]}
    if wanted == "auto":
        return next(filter(None, found.values()))
    if not found[wanted]:
        raise SettingError(("resources", "device"), f"is {wanted}, and this machine has no such device.")
    return found[wanted]


def resources_of(stage: Stage, resources: Resources) -> Resources:
    """A recipe's ranks are for the kinds that can share their work. The others run here, in one process."""
    alone = ("devices", "nodes", "launcher", "storage") if not stage.shares_work else ()
    return resources.model_copy(update={name: getattr(Resources(), name) for name in alone})


def checked(stage: Stage, resources: Resources, device_type: str) -> list[str]:
    """What the user should know of how the stage will run. Resources that it cannot honour are an error."""
    check_launch(own := resources_of(stage, resources), device_type)
    remarks = stage.check_resources(own, device_type)
    stage.extra_devices(own, device_type)
    if own.ranks != resources.ranks or own.launcher != resources.launcher:
        remarks.append("This kind runs in one process, on this machine.")
    return remarks


def is_on_cluster(resources: Resources) -> bool:
    """Without an address, Ray is started here, and its nodes' devices are all this machine's."""
    return resources.launcher == "ray" and bool(os.environ.get(RAY_ADDRESS))


def devices_for(stage: Stage, resources: Resources) -> tuple[list[Device], int]:
    """The devices that a stage may use, and how many it holds besides its own. Ranks and servers share the one CPU."""
    if is_on_cluster(own := resources_of(stage, resources)):
        # Ray lends them. Of what type they are is known once the stage has joined, which checks again.
        found = [Device("cuda" if own.device == "auto" else own.device)]
        checked(stage, resources, found[0].type)
        return found, 0
    found = find_devices(own.device)
    checked(stage, resources, found[0].type)
    extra = stage.extra_devices(own, found[0].type) + own.ranks - 1
    if extra >= len(found) and found[0].type != "cpu":
        if own.ranks == 1:
            name = "sampler_devices" if own.sampler_devices else "tensor_parallel"
        else:
            name = "devices" if own.nodes == 1 else "nodes"
        raise SettingError(
            ("resources", name),
            f"is {getattr(own, name)}, for which the stage needs {extra + 1} devices. This machine has {len(found)}.",
        )
    return found, min(extra, len(found) - 1)


@contextmanager
def hold_device(devices: list[Device], stores: Path, note: Callable[[str], None], extra: int = 0) -> Iterator[Device]:
    """GPUs are locked for the whole machine. The CPU can be shared safely, so only for the workspace."""
    folder = stores / "locks" if devices[0].type == "cpu" else Path(tempfile.gettempdir()) / f"burnish-{os.getuid()}"
    has_waited = False
    while True:
        # All or none, so that two stages never each hold what the other waits for.
        with ExitStack() as locks:
            held = []
            for device in devices:
                lock = folder / f"{device.type}{device.id}.lock".replace("/", "_")
                held += [device] if locks.enter_context(try_lock(lock, patience=0)) else []
                if len(held) > extra:
                    yield held[0]._replace(extra_ids=tuple(other.id for other in held[1:]))
                    return
        if not has_waited:
            has_waited = True
            note(f"Waiting for the {devices[0].type.upper()}, which another stage has.")
        time.sleep(random.uniform(0.1, 0.3))


def make_visible(device: Device) -> None:
    """Hide every other GPU from this process. CUDA reads this once, when it starts, and an import can start it."""
    os.environ["CUDA_VISIBLE_DEVICES"] = device.id


def visible_gpus() -> int:
    """Count the GPUs that CUDA shows to this process, which has imported torch. This starts CUDA."""
    torch = sys.modules["torch"]
    # `device_count` may only read the variable, which CUDA ignores once it has started. CPU builds have nothing else.
    return getattr(torch._C, "_cuda_getDeviceCount", torch.cuda.device_count)()


def has_started_cuda_early() -> bool:
    """Return whether CUDA was started before `make_visible`, and so shows several GPUs."""
    return "torch" in sys.modules and visible_gpus() > 1


def require_one_gpu() -> None:
    """Refuse to run on several GPUs in one process, where Transformers would use the first and `DataParallel`."""
    if (count := visible_gpus()) != 1:
        raise BurnishError(
            f"This process must see one GPU and sees {count}, with CUDA_VISIBLE_DEVICES="
            f"{os.environ.get('CUDA_VISIBLE_DEVICES', '')}. An import has started CUDA before the stage's GPU was "
            "chosen, or has changed that variable. In a plugin, import torch, TRL and bitsandbytes inside functions."
        )


def select(device: Device, wanted: str, note: Callable[[str], None]) -> str:
    """Make `device` the only one that this process sees, and give torch's name for it."""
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
    if device.type == "cuda":
        # A MIG slice has no answer of its own, so it gets its card's.
        sizes = _ask_nvidia("memory.total", f"--id={device.id}") or _ask_nvidia("memory.total")
        return int(sizes[0]) * 2**20
    limits = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]
    texts = [limit.read_text().strip() for limit in limits if limit.exists()]
    return min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())])


def _ask_nvidia(field: str, *options: str) -> list[str]:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", *options]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if answer.returncode else answer.stdout.split()


def _cuda() -> list[Device]:
    if not shutil.which("nvidia-smi"):
        return []
    uuids = _ask_nvidia("uuid")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = uuids if visible is None else [name.strip() for name in visible.split(",")]
    # By UUID, so that two names for one GPU take one lock.
    by_index = {str(index): uuid for index, uuid in enumerate(uuids)}
    return [
        Device("cuda", by_index.get(name, name)) for name in names if name in by_index or name[:3] in ("GPU", "MIG")
    ]


def _mps() -> list[Device]:
    return [Device("mps")] if (platform.system(), platform.machine()) == ("Darwin", "arm64") else []
