"""The cheapest change with which a stage would fit on its devices. This imports torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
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

MOST_RANKS, _IN_A_NODE = 64, 8
Values = dict[str, Any]


class Change(NamedTuple):
    settings: Values  # of the stage, which alter its results
    resources: Values
    memory: Memory

    def __str__(self) -> str:
        def spelt(values: Values) -> list[str]:
            return [f"{name}: {str(value).lower()}" for name, value in values.items()]

        resources = [f"resources: {{{', '.join(spelt(self.resources))}}}"] if self.resources else []
        return " and ".join(f"`{one}`" for one in (*spelt(self.settings), *resources))


@dataclass
class MemoryAdviser:
    stage: Stage
    context: Context
    work: Workload
    hardware: Hardware
    capacity: int
    check: Callable[[Stage, Resources], object]  # raises a `UserError` for what cannot run

    def advice(self) -> list[Change]:
        """The cheapest change that fits. If that alters results, also the cheapest that does not."""
        if (first := self._cheapest(list(self._variants()))) is None:
            return []
        same = self._cheapest([({}, self.stage, self.work)]) if first.settings else None
        return [first, same] if same else [first]

    def _cheapest(self, variants: list[tuple[Values, Stage, Workload]]) -> Change | None:
        """Each means is tried alone and then with the cheaper ones, before a dearer one is."""
        own = self.context.resources
        for more, (settings, stage, work), sharing in product(self._more_shards(), variants, self._sharings()):
            spread = own.model_copy(update=sharing | more)
            for savings in self._savings(spread):
                resources = spread.model_copy(update=savings)
                memory = memory_for(work, self.hardware, resources, self.capacity)
                if memory.needed <= self.capacity and self._is_allowed(stage, resources):
                    changed = {name: value for name, value in resources if value != getattr(own, name)}
                    return Change(settings, changed, memory)
        return None

    def _is_allowed(self, stage: Stage, resources: Resources) -> bool:
        try:
            self.check(stage, resources)
        except UserError:
            return False
        return True

    def _savings(self, resources: Resources) -> Iterator[Values]:
        """Those that cost only time."""
        if self.work.training is None:
            yield {}
            return
        rows = largest_pass(self.work.training, self.hardware, resources).rows
        sizes = [{"micro_batch": 2**power} for power in reversed(range((rows - 1).bit_length()))]
        recomputed = {} if is_checkpointed(self.hardware, resources) else {"gradient_checkpointing": True}
        for kept, size in product([{}, recomputed, recomputed | {"activation_offloading": True}], [{}, *sizes]):
            yield kept | size

    def _sharings(self) -> list[Values]:
        """Other uses of the devices that the stage has. Each rank on a CPU takes from the same memory."""
        if self.context.resources.ranks == 1:
            return [{}]
        fewer = [{"devices": 1, "context_parallel": 1}] if self.hardware.device.type == "cpu" else []
        return [{}, *[{"strategy": "fsdp"}] * bool(self.work.training), *fewer]

    def _variants(self) -> Iterator[tuple[Values, Stage, Workload]]:
        yield {}, self.stage, self.work
        if not isinstance(stage := self.stage, TrainingStage) or (training := self.work.training) is None:
            return
        lora: Values = {"lora": True} if stage.lora is None else {}
        for settings in filter(None, [lora, None if stage.quantize else lora | {"quantize": "nf4"}]):
            try:
                changed = stage.model_validate(stage.model_dump(exclude_unset=True) | settings)
                head = changed.trainer_class().model_head
                adapter = training.adapter or adapter_weights(self.context.model(stage.model), head, {})
            except (ValueError, UserError):
                return
            # The trainer refuses an adapter beside a reference that moves.
            if not stage.trainer.get("sync_ref_model"):
                yield settings, changed, self.work.trained_with(adapter=adapter, is_quantised=bool(changed.quantize))

    def _more_shards(self) -> Iterator[Values]:
        yield {}
        if self.hardware.device.type != "cuda":
            return
        own = self.context.resources
        if self.work.training is None:
            for size in range(2, _IN_A_NODE + 1):
                if can_split(self.work.model.heads, self.work.model.key_heads, size):
                    yield from ({"tensor_parallel": size}, {"devices": size, "tensor_parallel": size})
            return
        in_a_node = own.devices if own.nodes > 1 else max(own.devices, _IN_A_NODE)
        for ranks in (own.ranks, *(2**power for power in range(own.ranks.bit_length(), MOST_RANKS.bit_length()))):
            more: Values = {"devices": ranks}
            if ranks > in_a_node:
                more = {"devices": in_a_node, "nodes": -(-ranks // in_a_node), "launcher": "ray"}
            for together in (size for size in (1, 2, 4, 8) if size <= ranks):
                spread = {"context_parallel": max(together, own.context_parallel)}
                yield from (more | strategy | spread for strategy in ({"strategy": "fsdp"}, {}))
