"""Compare a stage's memory with what its devices have, and say what to change if it is more. This imports torch."""

from functools import partial

from burnish.kinds.context import Context
from burnish.kinds.stage import Estimate, Stage
from burnish.models.hardware import Hardware
from burnish.runner.commands.memory_advice import Change, MemoryAdviser
from burnish.runner.display import size
from burnish.runner.launch import devices
from burnish.training.memory.estimate import Memory, memory_for

_NOTHING_FITS = "No change of settings or resources would make it fit. Use a smaller model, or larger devices."
_VLLM_SPLITS = "With the `vllm` extra and `sampler: vllm`, `tensor_parallel` can split the model over several GPUs."


class MemoryFit:
    """The memory that a stage needs, against what its devices have.

    `planned` is the size of each GPU in bytes when `check --gpu-memory` plans for other devices than this machine's.
    """

    def __init__(self, stage: Stage, context: Context, estimate: Estimate, planned: int | None) -> None:
        self.stage = stage
        self.context = context
        self.work = estimate.workload
        self.planned = planned
        resources = context.resources
        runs_here = not planned and not devices.is_on_cluster(resources)
        self.here = devices.find_devices(resources.device) if runs_here else []
        # The smallest device's memory. It is None on a cluster, whose devices cannot be seen.
        self.capacity = min(map(devices.memory_of, self.here), default=planned)
        self.ram = devices.memory_of(devices.Device("cpu")) if runs_here else None
        if context.device == "cuda" and not runs_here:
            self.hardware = Hardware.planned(bfloat16=resources.precision != "float32")
        else:
            self.hardware = context.hardware()
        if self.work:
            if runs_here:  # a Ray cluster that is started here has all of its nodes on this machine
                resources = resources.model_copy(update={"devices": resources.ranks, "nodes": 1})
            self.memory = memory_for(self.work, self.hardware, resources, self.capacity or 0)
        else:  # a plugin's kind may give only a number of bytes
            self.memory = Memory(estimate.memory or 0, estimate.memory or 0)

    def notes(self) -> list[str]:
        """Return what helps the user to read the estimate."""
        notes = []
        if self.memory.needed != self.memory.device:
            notes.append(f"Its ranks share the machine's memory. The largest takes about {size(self.memory.device)}.")
        if self.capacity is None:
            notes.append("The cluster's devices cannot be seen from here. Give their size with --gpu-memory.")
        if self.ram is None and not self._is_too_much():
            ram_note = self._ram_note(self.memory)
            if ram_note:
                notes.append(ram_note)
        return notes

    def warnings(self, name: str) -> list[str]:
        """Return a warning, with advice, if the job `name` may run out of device memory or of RAM."""
        if self._is_too_much():
            device = f"a GPU of {size(self.planned)}" if self.planned else f"the {self.context.device.upper()}"
            return ["\n  ".join([f"{name} may need more memory than {device} has.", *self._advice()])]
        ram_note = self._ram_note(self.memory)
        return [f"{name} may run out of RAM. {ram_note}"] if ram_note and self.ram else []

    def _is_too_much(self) -> bool:
        return self.capacity is not None and self.memory.needed > self.capacity

    def _advice(self) -> list[str]:
        if self.work is None or self.capacity is None:
            return []
        check = partial(devices.checked, device_type=self.context.device)
        changes = MemoryAdviser(self.stage, self.context, self.work, self.hardware, self.capacity, check).advice()
        if changes:
            return [self._describe(change) for change in changes]
        could_be_split = self.context.device == "cuda" and self.work.training is None
        if could_be_split and not self.context.resources.samples_with_vllm("cuda"):
            return [_VLLM_SPLITS]
        return [_NOTHING_FITS]

    def _describe(self, change: Change) -> str:
        """Say what a change saves, whether it alters results, and what else it needs."""
        effect = "This alters its results" if change.settings else "Its results stay the same"
        text = f"With {change} it needs about {size(change.memory.needed)}. {effect}."
        resources = self.context.resources.model_copy(update=change.resources)
        gpus = max(resources.ranks, change.resources.get("tensor_parallel", 1))
        if self.context.device == "cuda" and 0 < len(self.here) < gpus:
            return f"{text} That takes {gpus} GPUs, and this machine has {len(self.here)}."
        return f"{text} {self._ram_note(change.memory)}".rstrip()

    def _ram_note(self, memory: Memory) -> str:
        """Say how much RAM the stage needs, or return "" if there is enough.

        Another machine's RAM is unknown, and is taken to be at least what one of its GPUs has.
        """
        if memory.host <= (self.ram or self.capacity or memory.device):
            return ""
        if self.ram:
            return f"This machine needs about {size(memory.host)} of RAM, and has {size(self.ram)}."
        return f"The machine of its main process needs about {size(memory.host)} of RAM."
