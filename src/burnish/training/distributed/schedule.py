"""Which rank computes which part of a batch, and what happens when a part does not fit in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from burnish.core.reporter import Reporter
from burnish.core.world import World
from burnish.errors import BurnishError
from burnish.training.batching import Example, MicroBatcher, is_out_of_memory, partition

MicroBatch = list[int]
Metrics = dict[str, list[float]]


@dataclass
class MicroBatchScheduler:
    micro_batcher: MicroBatcher
    world: World
    ranks_a_part: int  # under context parallelism, this many neighbours compute each part together
    in_lockstep: bool
    reporter: Reporter

    def own(self, examples: Sequence[Example], wanted: Sequence[int]) -> tuple[list[MicroBatch], list[MicroBatch]]:
        """This rank's parts of the units `wanted`, and fillers, which keep it in step with a rank that has more."""
        group, groups = self.world.rank // self.ranks_a_part, self.world.size // self.ranks_a_part
        own = wanted if groups == 1 else [wanted[i] for i in partition([examples[i] for i in wanted], groups)[group]]
        parts = self._cut(examples, own)
        most = max(self.world.gather(len(parts))) if self.in_lockstep else len(parts)
        return parts, [[min(wanted, key=lambda i: sum(map(len, examples[i])))]] * (most - len(parts))

    def rows(self, examples: Sequence[Example], compute: Callable[[MicroBatch], torch.Tensor]) -> torch.Tensor:
        """`compute` gives a row for each unit of its part. Every rank gets all of them, in order."""
        (parts, fillers), rows, order = self.own(examples, range(len(examples))), [], []
        while parts or fillers:
            try:
                found = compute((parts or fillers)[0])
            except (RuntimeError, MemoryError) as error:
                self.shrink(len((parts or fillers)[0]), error)
                parts = self._cut(examples, [index for part in parts for index in part])
                continue
            if parts:
                rows.append(found)
                order += parts.pop(0)
            else:
                fillers.pop()
        if self.world.size > 1:
            of_all = self.world.gather((order, [one.cpu() for one in rows]))[:: self.ranks_a_part]
            order, rows = ([one for lists in column for one in lists] for column in zip(*of_all, strict=True))
        return torch.cat(rows)[np.argsort(order)]

    def shrink(self, examples: int, error: BaseException, what: str = "one row") -> None:
        """Make the next parts smaller, if that can mend the error. Otherwise raise."""
        if not is_out_of_memory(error):
            raise error
        if examples == 1:
            raise BurnishError(
                f"Out of memory on {what}. Set `resources.gradient_checkpointing: true`, use `lora`, "
                "or lower `max_length` or `batch_size`. `burnish check` tells what would fit."
            ) from error
        if self.in_lockstep or self.ranks_a_part > 1:
            raise BurnishError(
                f"Out of memory on {examples} rows at once, in a pass that the ranks make together and so cannot try "
                f"again. Set `resources.micro_batch: {examples // 2}` and run again; the batch size stays the same."
            ) from error
        self.micro_batcher.max_examples = examples // 2
        self.reporter.note(
            f"Out of memory on {examples} rows at once. Going on with `resources.micro_batch: {examples // 2}` "
            "and the same batch size."
        )

    def _cut(self, examples: Sequence[Example], chosen: Sequence[int]) -> list[MicroBatch]:
        return [[chosen[i] for i in part] for part in self.micro_batcher.cut([examples[i] for i in chosen])]


@dataclass
class StepProgress:
    """The parts of a step that one rank has computed."""

    batch_digest: int
    shares: list[float] = field(default_factory=list)
    losses: list[torch.Tensor] = field(default_factory=list)

    def add(self, share: float, loss: torch.Tensor) -> None:
        self.shares.append(share)
        self.losses.append(loss.detach())

    def of_all(self, figures: Metrics, world: World, copies: int) -> tuple[torch.Tensor, Metrics]:
        """The batch's loss and figures. `copies` neighbours have computed the same parts."""
        own = replace(self, losses=[loss.cpu() for loss in self.losses]) if world.size > 1 else self
        ranks = world.gather((own, figures))
        if len({done.batch_digest for done, _ in ranks}) > 1:
            raise BurnishError("The ranks were given different batches, so their gradients would not add up.")
        shares = [share for done, _ in ranks[::copies] for share in done.shares]
        merged: Metrics = {}
        for name, values in (item for _, theirs in ranks[::copies] for item in theirs.items()):
            merged.setdefault(name, []).extend(values)
        # Each rank's count of its own tokens, and of its fillers', is no count of the run's.
        if world.size > 1:
            merged.pop("num_tokens", None)
        # TRL would average the parts' figures as if the parts were of one size.
        for name, values in merged.items():
            if extreme := {"min_": min, "max_": max}.get(name[:4]):
                merged[name] = [extreme(values)]
            elif len(values) == len(shares) > 1 and any(shares):
                merged[name] = [float(np.average(values, weights=shares))]
        return torch.stack([loss for done, _ in ranks[::copies] for loss in done.losses]).sum(), merged
