"""Choose the groups of rollouts on which GRPO trains, where that is not simply one for each prompt of the batch.

This has DAPO's dynamic sampling (Yu et al., 2025), GFPO's filter (Shrivastava et al., 2025), a replay buffer, and
rollouts that are generated while the previous batch trains.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from burnish.core.variant_settings import DynamicSampling, GroupFilter
from burnish.training.rl.rollouts import Trajectory

Group = list[Trajectory]  # the scored rollouts of one prompt


@dataclass(frozen=True)
class GroupOptions:
    """The settings of a `grpo` stage that bear on its groups."""

    dynamic_sampling: DynamicSampling | None = None
    filter: GroupFilter | None = None
    replay_buffer: int = 0
    max_staleness: int = 0


class GroupSelector:
    """Supplies each batch of groups. Its state is saved with each checkpoint, so that a run resumes exactly."""

    def __init__(self, trainer: Any, options: GroupOptions) -> None:
        self.trainer = trainer
        self.options = options
        self.sampled_reward: float | None = None  # of the last batch's own prompts, before any choice
        self._ties: dict[int, int] = {}  # for each prompt's row, how many of its last groups in a row have tied
        self._buffer: list[Group] = []
        self._ahead: Future[list[Trajectory]] | list[Trajectory] | None = None  # the next batch's rollouts
        self._thread = ThreadPoolExecutor(1)

    def select(self, rows: list[int]) -> list[Trajectory]:
        """Return as many groups as there are `rows`, one after another."""
        random = np.random.default_rng([self.trainer.args.seed, self.trainer.state.global_step])
        spare = self._spare_rows(rows, random)
        rows = [spare.pop() if spare and self._is_skipped(row) else row for row in rows]
        first = self._from_ahead(rows) if self.options.max_staleness else self._play(rows, 0)
        groups, played = self._groups(rows, first), len(first)
        totals = _totals(first)
        self.sampled_reward = fmean(totals) if totals else None
        self.trainer.record(**{"sampled/tied": fmean(map(_is_tied, groups))})

        dynamic = self.options.dynamic_sampling
        for _ in range(dynamic.refills if dynamic else 0):
            tied = [place for place, group in enumerate(groups) if _is_tied(group)][: len(spare)]
            if not tied:
                break
            further_rows = [spare.pop() for _ in tied]
            further = self._play(further_rows, played)
            played += len(further)
            for place, group in zip(tied, self._groups(further_rows, further), strict=True):
                groups[place] = group
        self.trainer.record(**{"sampled/completions": played})
        if self.options.replay_buffer:
            groups = self._with_replays(groups, random)
        return [trajectory for group in groups for trajectory in group]

    def _spare_rows(self, rows: list[int], random: np.random.Generator) -> list[int]:
        """Return the prompts that may stand in for those of the batch, in a seeded order."""
        if not self.options.dynamic_sampling:
            return []
        others, taken = random.permutation(len(self.trainer.train_dataset)).tolist(), set(rows)
        return [row for row in others if row not in taken and not self._is_skipped(row)]

    def _is_skipped(self, row: int) -> bool:
        dynamic = self.options.dynamic_sampling
        return bool(dynamic and dynamic.skip_after and self._ties.get(row, 0) >= dynamic.skip_after)

    def _prompts(self, rows: Sequence[int]) -> list[Any]:
        count = self.options.filter.sample if self.options.filter else self.trainer.num_generations
        return [self.trainer.rollouts.prompts[row] for row in rows for _ in range(count)]

    def _play(self, rows: Sequence[int], played: int) -> list[Trajectory]:
        return self._scored(self.trainer.rollouts.play(self._prompts(rows), first=played))

    def _scored(self, trajectories: list[Trajectory]) -> list[Trajectory]:
        self.trainer.rollouts.score([], trajectories)
        return trajectories

    def _groups(self, rows: Sequence[int], trajectories: list[Trajectory]) -> list[Group]:
        """Cut scored rollouts into their prompts' groups, filter each, and count its ties."""
        size = len(trajectories) // len(rows)
        groups = [trajectories[start : start + size] for start in range(0, len(trajectories), size)]
        if self.options.filter:
            groups = [filtered(group, self.options.filter, self.trainer.num_generations) for group in groups]
        for row, group in zip(rows, groups, strict=True):
            self._ties[row] = self._ties.get(row, 0) + 1 if _is_tied(group) else 0
        return groups

    def _with_replays(self, groups: list[Group], random: np.random.Generator) -> list[Group]:
        """Replace tied groups by earlier ones, drawn by their priority. Then store the new groups that did not tie."""
        fresh = [group for group in groups if not _is_tied(group)]
        count = min(len(groups) - len(fresh), len(self._buffer))
        priorities = np.array(list(map(_priority, self._buffer)))
        drawn: Any = random.choice(len(priorities), count, False, priorities / priorities.sum()) if count else []
        replays = [self._buffer[index] for index in drawn]
        self.trainer.record(**{"sampled/replayed": count})
        self._buffer = sorted([*fresh, *self._buffer], key=_priority, reverse=True)[: self.options.replay_buffer]
        return [replays.pop() if replays and _is_tied(group) else group for group in groups]

    def _from_ahead(self, rows: list[int]) -> list[Trajectory]:
        """Return the rollouts that were generated while the last batch trained, and start on the next batch's."""
        trainer = self.trainer
        ready = self._finish_ahead()
        trainer.record(**{"sampled/staleness": int(ready is not None)})
        if ready is None:
            ready = self._play(rows, 0)
        else:
            trainer.rollouts.send_weights()
        self._ahead = None
        next_step = trainer.state.global_step + trainer.steps_per_rollout()
        if next_step < trainer.state.max_steps:
            prompts = self._prompts(trainer.rows_at(next_step))
            # Only the main process asks the server, since ranks cannot exchange anything from a second thread.
            own = prompts if trainer.job.world.is_main_process else []
            self._ahead = trainer.rollouts.in_flight = self._thread.submit(trainer.rollouts.play_alone, own, next_step)
        return ready

    def _finish_ahead(self) -> list[Trajectory] | None:
        if isinstance(self._ahead, Future):
            future, self._ahead = self._ahead, None
            played = self.trainer.job.world.broadcast(future.result)
            self.trainer.rollouts.record_episodes(played)
            self._ahead = self._scored(played)
        return self._ahead

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint must hold, as JSON. This waits for any rollouts that are being generated."""
        ahead = self._finish_ahead()
        return {
            "ties": list(self._ties.items()),
            "buffer": [[one.as_json() for one in group] for group in self._buffer],
            "ahead": ahead and [one.as_json() for one in ahead],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        """Undo `state`."""
        self._ties = dict(state["ties"])
        self._buffer = [list(map(Trajectory.from_json, group)) for group in state["buffer"]]
        self._ahead = state["ahead"] and list(map(Trajectory.from_json, state["ahead"]))


def filtered(group: Group, settings: GroupFilter, count: int) -> Group:
    """Return the `count` rollouts that are the shortest, or that have the most reward for each token."""

    def cost(trajectory: Trajectory) -> float:
        totals, length = _totals([trajectory]), sum(trajectory.loss_mask)
        if not totals:
            return np.inf
        return length if settings.by == "length" else -totals[0] / length

    return sorted(group, key=cost)[:count]


def _totals(trajectories: Sequence[Trajectory]) -> list[float]:
    return [one.score.total for one in trajectories if one.score and one.score.total is not None]


def _is_tied(group: Group) -> bool:
    return len(set(_totals(group))) < 2


def _priority(group: Group) -> float:
    """Return the sum of the sizes of a group's advantages, times the spread of its rewards."""
    totals = _totals(group)
    return sum(abs(total - fmean(totals)) for total in totals) * pstdev(totals)
