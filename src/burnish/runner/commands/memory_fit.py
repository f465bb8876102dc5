"""Set what a stage needs against what its devices have, and say what to change if it is more. This imports torch."""

from functools import partial

from burnish.kinds.context import Context
from burnish.kinds.stage import Estimate, Stage
from burnish.models.hardware import Hardware
from burnish.runner.commands.memory_advice import Change, MemoryAdviser
from burnish.runner.display import size
from burnish.runner.launch import devices
from burnish.training.memory.estimate import Memory, memory_for

_NOTHING_FITS = "No change of those that can run would make it fit. It takes a smaller model, or larger devices."
_VLLM_SPLITS = "With the `vllm` extra and `sampler: vllm`, `tensor_parallel` can split the model over several GPUs."


class MemoryFit:
    """`planned` is the memory of the GPUs that stand in for the real devices."""

    def __init__(self, stage: Stage, context: Context, estimate: Estimate, planned: int | None) -> None:
        self.stage, self.context, self.work, self.planned = stage, context, estimate.workload, planned
        resources = context.resources
        is_here = not planned and not devices.is_on_cluster(resources)
        self.here = devices.find_devices(resources.device) if is_here else []
        # A cluster's is not known.
        self.capacity = min(map(devices.memory_of, self.here), default=planned)
        self.ram = devices.memory_of(devices.Device("cpu")) if is_here else None
        is_described = context.device == "cuda" and not is_here
        described = Hardware.planned(bfloat16=resources.precision != "float32")
        self.hardware = described if is_described else context.hardware()
        # A plugin's kind may give only a figure.
        self.memory = Memory(estimate.memory or 0, estimate.memory or 0)
        if self.work:
            # A Ray that is started here has all of its nodes on this machine.
            local = resources.model_copy(update={"devices": resources.ranks, "nodes": 1}) if is_here else resources
            self.memory = memory_for(self.work, self.hardware, local, self.capacity or 0)

    def notes(self) -> list[str]:
        notes = []
        if self.memory.needed != self.memory.device:
            notes.append(f"Its ranks share the machine's memory. The largest takes about {size(self.memory.device)}.")
        if self.capacity is None:
            notes.append("The cluster's devices cannot be seen from here. `--gpu-memory` tells `check` their size.")
        if self.ram is None and not self._is_too_much() and (ram := self._of_ram(self.memory)):
            notes.append(ram)
        return notes

    def warnings(self, name: str) -> list[str]:
        if self._is_too_much():
            whose = f"a GPU of {size(self.planned)}" if self.planned else f"the {self.context.device.upper()}"
            return ["\n  ".join([f"{name} may need more memory than {whose} has.", *self._advice()])]
        ram = self._of_ram(self.memory)
        return [f"{name} may run out of RAM. {ram}"] if ram and self.ram else []

    def _is_too_much(self) -> bool:
        return self.capacity is not None and self.memory.needed > self.capacity

    def _advice(self) -> list[str]:
        if self.work is None or self.capacity is None:
            return []
        check = partial(devices.checked, device_type=self.context.device)
        changes = MemoryAdviser(self.stage, self.context, self.work, self.hardware, self.capacity, check).advice()
        if changes:
            return [self._offer(change) for change in changes]
        could_be_split = self.context.device == "cuda" and self.work.training is None
        if could_be_split and not self.context.resources.samples_with_vllm("cuda"):
            return [_VLLM_SPLITS]
        return [_NOTHING_FITS]

    def _offer(self, change: Change) -> str:
        effect = "This alters its results" if change.settings else "Its results stay the same"
        said = f"With {change} it needs about {size(change.memory.needed)}. {effect}."
        resources = self.context.resources.model_copy(update=change.resources)
        gpus = max(resources.ranks, change.resources.get("tensor_parallel", 1))
        if self.context.device == "cuda" and 0 < len(self.here) < gpus:
            return f"{said} That takes {gpus} GPUs, and this machine has {len(self.here)}."
        return f"{said} {self._of_ram(change.memory)}".rstrip()

    def _of_ram(self, memory: Memory) -> str:
        """Nothing if this machine has enough. Of another, nothing if it is less than one of its GPUs has."""
        if memory.host <= (self.ram or self.capacity or memory.device):
            return ""
        has = f", and has {size(self.ram)}" if self.ram else ""
        return f"{'This' if self.ram else 'Its first'} machine needs about {size(memory.host)} of RAM{has}."
