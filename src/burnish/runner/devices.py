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

from burnish.errors import SettingError
from burnish.kinds.stage import Stage
from burnish.settings import Resources
from burnish.storage import try_lock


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


def devices_for(stage: Stage, resources: Resources) -> tuple[list[Device], int]:
    """The devices that a stage may use, and how many it holds besides its own. A server shares the one CPU."""
    found = find_devices(resources.device)
    extra = stage.extra_devices(resources, found[0].type)
    if extra >= len(found) and found[0].type != "cpu":
        raise SettingError(
            ("resources", "sampler_devices"),
            f"is {extra}, which with the stage's own makes {extra + 1} devices. This machine has {len(found)}.",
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


def select(device: Device, wanted: str, note: Callable[[str], None]) -> str:
    """Make `device` the only one that this process sees, and give torch's name for it."""
    os.environ["CUDA_VISIBLE_DEVICES"] = device.id
    if device.type == "cpu" or "torch" not in sys.modules:
        return device.type
    if getattr(sys.modules["torch"], device.type).is_available():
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
