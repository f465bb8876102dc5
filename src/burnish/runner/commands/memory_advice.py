"""Find the cheapest change with which a stage would fit in its devices' memory. This imports torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from math import ceil
from typing import Any, NamedTuple

from burnish.core.settings import Resources
from burnish.errors import UserError
from burnish.kinds.context import Context
from burnish.kinds.stage import Stage
from burnish.kinds.training import TrainingStage
from burnish.models.hardware import Hardware
from burnish.sampling.vllm.memory import can_split
from burnish.training.memory.activations import is_checkpointed, largest_pass
from burnish.training.memory.estimate import Memory, memory_for
from burnish.training.memory.model_dims import adapter_weights
from burnish.training.memory.workload import Workload

MOST_RANKS = 64
_GPUS_IN_A_NODE = 8
_CONTEXT_PARALLEL_SIZES = (1, 2, 4, 8)

Values = dict[str, Any]  # settings by name, as a recipe would give them


class Change(NamedTuple):
    """A change to a stage, and the memory that the stage would then need. It prints as the YAML to write."""

    settings: Values  # the stage's own, which alter its results
    resources: Values  # these do not
    memory: Memory

    def __str__(self) -> str:
        snippets = _as_yaml(self.settings)
        if self.resources:
            snippets.append("resources: {" + ", ".join(_as_yaml(self.resources)) + "}")
        return " and ".join(f"`{snippet}`" for snippet in snippets)


def _as_yaml(values: Values) -> list[str]:
    return [f"{name}: {str(value).lower()}" for name, value in values.items()]


class _Variant(NamedTuple):
    """The stage with some of its settings changed."""

    settings: Values
    stage: Stage
    work: Workload


@dataclass
class MemoryAdviser:
    """A search for settings and resources with which a stage fits in `capacity` bytes on each device.

    From the cheapest to the dearest, the remedies are: smaller micro-batches, gradient checkpointing and offloading;
    another use of the stage's devices; LoRA and quantisation; and more devices.
    """

    stage: Stage
    context: Context
    work: Workload
    hardware: Hardware
    capacity: int
    check: Callable[[Stage, Resources], object]  # raises a `UserError` for what cannot run

    def advice(self) -> list[Change]:
        """Return the cheapest change that fits. If that alters results, add the cheapest that does not."""
        cheapest = self._cheapest(list(self._variants()))
        if cheapest is None:
            return []
        if not cheapest.settings:
            return [cheapest]
        with_same_results = self._cheapest([_Variant({}, self.stage, self.work)])
        return [cheapest, with_same_results] if with_same_results else [cheapest]

    def _cheapest(self, variants: list[_Variant]) -> Change | None:
        """Return the first change that fits. A remedy is tried alone, then with cheaper ones, before a dearer one."""
        current = self.context.resources
        for more_devices, variant, device_use in product(self._more_devices(), variants, self._device_uses()):
            placed = current.model_copy(update=device_use | more_devices)
            for savings in self._activation_savings(placed):
                resources = placed.model_copy(update=savings)
                memory = memory_for(variant.work, self.hardware, resources, self.capacity)
                if memory.needed <= self.capacity and self._is_allowed(variant.stage, resources):
                    changed = {name: value for name, value in resources if value != getattr(current, name)}
                    return Change(variant.settings, changed, memory)
        return None

    def _is_allowed(self, stage: Stage, resources: Resources) -> bool:
        try:
            self.check(stage, resources)
        except UserError:
            return False
        return True

    def _activation_savings(self, resources: Resources) -> Iterator[Values]:
        """Yield the resources that cost only time: smaller micro-batches, then checkpointing, then offloading."""
        if self.work.training is None:
            yield {}
            return
        rows = largest_pass(self.work.training, self.hardware, resources).rows
        # The powers of two below the present size, largest first.
        micro_batches = [{"micro_batch": 2**power} for power in reversed(range((rows - 1).bit_length()))]
        checkpointing = {} if is_checkpointed(self.hardware, resources) else {"gradient_checkpointing": True}
        offloading = checkpointing | {"activation_offloading": True}
        for activations, micro_batch in product([{}, checkpointing, offloading], [{}, *micro_batches]):
            yield activations | micro_batch

    def _device_uses(self) -> list[Values]:
        """Return the ways to use the devices that the stage already has, starting with the present one."""
        uses: list[Values] = [{}]
        if self.context.resources.ranks == 1:
            return uses
        if self.work.training:
            uses.append({"strategy": "fsdp"})
        if self.hardware.device.type == "cpu":  # where every rank takes from the same memory
            uses.append({"devices": 1, "context_parallel": 1})
        return uses

    def _variants(self) -> Iterator[_Variant]:
        """Yield the stage as it is, then with LoRA, then with LoRA on quantised weights."""
        stage, training = self.stage, self.work.training
        yield _Variant({}, stage, self.work)
        if not isinstance(stage, TrainingStage) or training is None:
            return
        lora: Values = {"lora": True} if stage.lora is None else {}
        options = [lora] if lora else []
        if not stage.quantize:
            options.append(lora | {"quantize": "nf4"})
        for settings in options:
            try:
                changed = stage.model_validate(stage.model_dump(exclude_unset=True) | settings)
                head = changed.trainer_class().model_head
                adapter = training.adapter or adapter_weights(self.context.model(stage.model), head, {})
            except (ValueError, UserError):
                return  # this stage or model cannot take the settings
            # The trainer refuses an adapter together with a reference model that is updated.
            if not stage.trainer.get("sync_ref_model"):
                work = self.work.trained_with(adapter=adapter, is_quantised=bool(changed.quantize))
                yield _Variant(settings, changed, work)

    def _more_devices(self) -> Iterator[Values]:
        """Yield no change, and then ways to split the stage over ever more GPUs."""
        yield {}
        if self.hardware.device.type != "cuda":
            return
        if self.work.training is None:
            yield from self._tensor_parallel_splits()
        else:
            yield from self._training_splits()

    def _tensor_parallel_splits(self) -> Iterator[Values]:
        for size in range(2, _GPUS_IN_A_NODE + 1):
            if can_split(self.work.model.heads, self.work.model.key_heads, size):
                yield {"tensor_parallel": size}
                yield {"devices": size, "tensor_parallel": size}

    def _training_splits(self) -> Iterator[Values]:
        current = self.context.resources
        per_node = current.devices if current.nodes > 1 else max(current.devices, _GPUS_IN_A_NODE)
        larger_worlds = [2**power for power in range(current.ranks.bit_length(), MOST_RANKS.bit_length())]
        for ranks in (current.ranks, *larger_worlds):
            world: Values = {"devices": ranks}
            if ranks > per_node:
                world = {"devices": per_node, "nodes": ceil(ranks / per_node), "launcher": "ray"}
            for size in _CONTEXT_PARALLEL_SIZES:
                if size <= ranks:
                    context_parallel = {"context_parallel": max(size, current.context_parallel)}
                    yield world | {"strategy": "fsdp"} | context_parallel
                    yield world | context_parallel
