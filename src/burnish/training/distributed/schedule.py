"""Decide which rank computes which micro-batch, and make micro-batches smaller when memory runs out."""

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
    """Divide a batch among the ranks, and cut each rank's share into micro-batches."""

    micro_batcher: MicroBatcher
    world: World
    cp_size: int  # how many consecutive ranks compute each micro-batch together, under context parallelism
    in_lockstep: bool  # whether all ranks must make the same number of passes
    reporter: Reporter

    def assign(self, examples: Sequence[Example], wanted: Sequence[int]) -> tuple[list[MicroBatch], list[MicroBatch]]:
        """Return this rank's micro-batches of the examples `wanted`, and its fillers.

        A filler is a pass over the shortest example. It keeps this rank in step with one that has more micro-batches.
        """
        group = self.world.rank // self.cp_size
        groups = self.world.size // self.cp_size
        assigned = wanted
        if groups > 1:
            assigned = [wanted[i] for i in partition([examples[i] for i in wanted], groups)[group]]
        micro_batches = self._cut(examples, assigned)
        passes = max(self.world.gather(len(micro_batches))) if self.in_lockstep else len(micro_batches)
        shortest = min(wanted, key=lambda i: sum(map(len, examples[i])))
        return micro_batches, [[shortest]] * (passes - len(micro_batches))

    def map_micro_batches(
        self, examples: Sequence[Example], compute: Callable[[MicroBatch], torch.Tensor]
    ) -> torch.Tensor:
        """Call `compute` on each of this rank's micro-batches, and return all the ranks' results in the batch's order.

        `compute` returns one row for each example of its micro-batch.
        """
        micro_batches, fillers = self.assign(examples, range(len(examples)))
        results: list[torch.Tensor] = []
        order: list[int] = []
        while micro_batches or fillers:
            current = (micro_batches or fillers)[0]
            try:
                result = compute(current)
            except (RuntimeError, MemoryError) as error:
                self.halve_or_raise(len(current), error)
                remaining = [index for micro_batch in micro_batches for index in micro_batch]
                micro_batches = self._cut(examples, remaining)
                continue
            if micro_batches:
                results.append(result)
                order += micro_batches.pop(0)
            else:
                fillers.pop()
        if self.world.size > 1:
            # The ranks of a context-parallel group have the same results, so one of each group is read.
            gathered = self.world.gather((order, [result.cpu() for result in results]))[:: self.cp_size]
            order = [index for rank_order, _ in gathered for index in rank_order]
            results = [result for _, rank_results in gathered for result in rank_results]
        return torch.cat(results)[np.argsort(order)]

    def halve_or_raise(self, examples: int, error: BaseException, what: str = "one row") -> None:
        """Halve the micro-batches after `error` in a pass over that many examples. Raise if that cannot help."""
        if not is_out_of_memory(error):
            raise error
        if examples == 1:
            raise BurnishError(
                f"Out of memory on {what}. Set `resources.gradient_checkpointing: true`, use `lora`, "
                "or lower `max_length` or `batch_size`. `burnish check` tells what would fit."
            ) from error
        if self.in_lockstep or self.cp_size > 1:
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
        return [
            [chosen[i] for i in micro_batch] for micro_batch in self.micro_batcher.cut([examples[i] for i in chosen])
        ]


@dataclass
class StepProgress:
    """The losses of the micro-batches that one rank has computed in the current step."""

    batch_digest: int
    shares: list[float] = field(default_factory=list)
    losses: list[torch.Tensor] = field(default_factory=list)

    def add(self, share: float, loss: torch.Tensor) -> None:
        """Record a micro-batch's loss, and its share of the batch's weight."""
        self.shares.append(share)
        self.losses.append(loss.detach())

    def reduce(self, rank_metrics: Metrics, world: World, copies: int) -> tuple[torch.Tensor, Metrics]:
        """Return the whole batch's loss and metrics, from all ranks' progress and this rank's metrics (`rank_metrics`).

        `copies` consecutive ranks have computed the same micro-batches.
        """
        sent = replace(self, losses=[loss.cpu() for loss in self.losses]) if world.size > 1 else self
        ranks = world.gather((sent, rank_metrics))
        if len({progress.batch_digest for progress, _ in ranks}) > 1:
            raise BurnishError("The ranks were given different batches, so their gradients would not add up.")
        shares: list[float] = []
        losses: list[torch.Tensor] = []
        merged: Metrics = {}
        for progress, metrics in ranks[::copies]:
            shares += progress.shares
            losses += progress.losses
            for name, values in metrics.items():
                merged.setdefault(name, []).extend(values)
        # Each rank counts only its own tokens, and its fillers' too, so these are not the run's count.
        if world.size > 1:
            merged.pop("num_tokens", None)
        # TRL would take a plain mean of the micro-batches' values, as if they all had the same size.
        for name, values in merged.items():
            if name.startswith("min_"):
                merged[name] = [min(values)]
            elif name.startswith("max_"):
                merged[name] = [max(values)]
            elif len(values) == len(shares) > 1 and any(shares):
                merged[name] = [float(np.average(values, weights=shares))]
        return torch.stack(losses).sum(), merged
