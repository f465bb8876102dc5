"""The base classes of trainers that learn from the model's own completions.

In a trainer's list of bases these come before TRL's class, and `BaseTrainer` after it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from math import ceil
from statistics import fmean
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from trl.trainer.utils import RepeatSampler, pad
from typing_extensions import override

from burnish.errors import SettingError
from burnish.sampling.generation import Generation
from burnish.sampling.vllm.start import VllmLauncher
from burnish.scoring.completions import Prompt
from burnish.scoring.episodes import EpisodeRunner
from burnish.scoring.scorer import Scorer
from burnish.training.batching import Batch, Example, examples_of, rollout_examples
from burnish.training.config import checked_options
from burnish.training.job import TrainingJob
from burnish.training.reference import LiveReference
from burnish.training.rl.rollouts import RolloutManager, Trajectory, prompt_dataset
from burnish.training.trainer import BaseTrainer

__all__ = ["OnlineTrainer"]


class OnlineTrainer(BaseTrainer):
    """Train on batches of prompts, for which `self.rollouts` generates and scores completions.

    With a `scorer`, validation measures the mean reward. Without one it measures the loss.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        generation: Generation,
        vllm: VllmLauncher | None = None,
        scorer: Scorer | None = None,
        runner: EpisodeRunner | None = None,
        **arguments: Any,
    ) -> None:
        self.rollouts = self.create_rollouts(prompts, generation, vllm, scorer)
        self.rollouts.runner = runner
        self.played: list[Trajectory] = []  # the batch that TRL is being given
        super().__init__(**arguments)

    def create_rollouts(
        self, prompts: Sequence[Prompt], generation: Generation, vllm: VllmLauncher | None, scorer: Scorer | None
    ) -> RolloutManager:
        """Build `self.rollouts`. Override this to generate or score in another way."""
        return RolloutManager(self, prompts, generation, vllm, scorer)

    @classmethod
    def config_overrides(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        return {"per_device_train_batch_size": batch_size}

    def prompts_at_once(self) -> int:
        """Return how many prompts make one batch of rollouts."""
        return self.args.per_device_train_batch_size

    def steps_per_rollout(self) -> int:
        """Return how many optimiser steps are taken on each batch of rollouts."""
        return 1

    def can_resume_here(self) -> bool:
        """Return whether a checkpoint is safe now. Rollouts are not saved, so it is only between batches of them."""
        return self.state.global_step % self.steps_per_rollout() == 0

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        available, needed = len(self.rollouts.prompts), self.prompts_at_once()
        if available < needed:
            raise SettingError(("batch_size",), f"needs {needed} prompts, and the data has {available}.")
        super().set_up(job, undo)
        self.eos_token_ids = list(job.encoder.stop_ids)  # TRL reads this to find completions that were cut off
        completions_per_prompt = self.sides * getattr(self.args, "num_generations", 1)
        self.rollouts.start(ceil(needed / job.world.size) * completions_per_prompt, undo)
        if spare := available % needed:
            job.reporter.note(f"{spare} prompts sit out each epoch, since they do not fill a batch.")

    def prepare_validation(self, held_out: Sequence[Prompt]) -> None:
        rollouts = self.rollouts
        if rollouts.scorer:
            self.held_out = held_out, rollouts.scorer.on_rows([prompt.row for prompt in held_out])
        else:
            self.held_out = prompt_dataset(held_out, first=len(rollouts.prompts))
            rollouts.prompts = [*rollouts.prompts, *held_out]

    def validate(self) -> float:
        return self.rollouts.mean_greedy_reward(*self.held_out) if self.rollouts.scorer else super().validate()

    def finish(self) -> dict[str, float]:
        return super().finish() | self.rollouts.finish()

    def play(self, rows: list[int]) -> list[Trajectory]:
        """Return a rollout for each of these rows of the prompts, for one of TRL's trainers."""
        return self.rollouts.play([self.rollouts.prompts[row] for row in rows])

    def rows_at(self, step: int) -> list[int]:
        """Return the rows of the prompts that a step's batch will have, each once."""
        sampler = self._get_train_sampler()
        sampler.step = lambda: step
        size = sampler.batch_size * sampler.mini_repeat_count
        start = step % (len(sampler) // size) * size
        return list(islice(sampler, start, start + size, sampler.mini_repeat_count))

    @override
    def _get_train_sampler(self, dataset: Dataset | None = None) -> RepeatSampler:
        sampler = EpochSeededSampler(
            self.train_dataset,
            getattr(self.args, "num_generations", 1),
            self.prompts_at_once(),
            self.steps_per_rollout(),
            getattr(self.args, "shuffle_dataset", True),
            self.args.seed,
        )
        sampler.step = lambda: self.state.global_step
        return sampler

    # TRL's GRPO, RLOO and distillation trainers drive the generation themselves, and call the next three.

    @override
    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        batch = super()._generate_and_score_completions(inputs)
        if self.rollouts.runner:
            batch["tool_mask"] = pad([torch.tensor(one.loss_mask) for one in self.played], 1).to(self.args.device)
            batch["num_items_in_batch"] = (batch["completion_mask"] * batch["tool_mask"]).sum()
            self._metrics["train"]["completions/mean_length"][-1:] = [fmean(sum(one.loss_mask) for one in self.played)]
        # TRL shuffles the batch next, and a sampler or a reward may have drawn other random numbers on each rank.
        self.sync_random_state()
        return batch

    @override
    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict[str, Any]]:
        """Play the rollouts already, since an environment may add to a prompt. TRL's prompts are row numbers."""
        self.played = self.play(list(map(int, prompts)))
        return [trajectory.prompt_ids for trajectory in self.played], None, {}

    @override
    def _generate_single_turn(self, prompt_ids: list[list[int]], *_: Any) -> Any:
        return self.played


class GroupTrainer(OnlineTrainer, LiveReference):
    """Run TRL's GRPO or RLOO trainer, which compare a group of completions to each prompt, on our rollouts."""

    primary_metric = "reward"

    def __init__(
        self,
        args: Any,
        prompts: Sequence[Prompt],
        generation: Generation,
        scorer: Scorer,
        vllm: VllmLauncher | None = None,
        **arguments: Any,
    ) -> None:
        args.temperature = generation.temperature
        args.max_completion_length = generation.max_new_tokens
        args.reward_weights = [reward.weight for reward in scorer.rewards]
        # With a beta, TRL would load a reference of its own.
        beta, args.beta = args.beta, 0.0
        # TRL only counts these: `_calculate_rewards` does the scoring.
        reward_funcs = [scorer] * len(scorer.rewards)
        super().__init__(
            prompts,
            generation,
            vllm,
            scorer,
            args=args,
            reward_funcs=reward_funcs,
            needs_reference=bool(beta),
            **arguments,
        )
        self.beta = args.beta = beta
        self.reward_func_names = [reward.metric for reward in scorer.rewards]

    @classmethod
    def config_overrides(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        """Turn the recipe's `batch_size`, which counts prompts, into TRL's, which counts completions."""
        group_size = checked_options(options, cls.config_class).get("num_generations", cls.config_class.num_generations)
        return {"per_device_train_batch_size": batch_size * max(1, group_size)}

    def prompts_at_once(self) -> int:
        return self.args.generation_batch_size // self.num_generations

    def steps_per_rollout(self) -> int:
        return self.args.steps_per_generation * self.num_iterations

    def examples(self, batch: Batch) -> list[Example]:
        return rollout_examples(batch)

    def example_weights(self, batch: Batch) -> np.ndarray:
        return np.ones(len(batch["completion_ids"]))

    def examples_with_gradient(self, batch: Batch, count: int) -> Sequence[int]:
        """Skip the completions whose advantage is 0, unless a router's loss reads them."""
        if self.aux_loss_enabled:
            return range(count)
        # One completion at least, so that the optimiser gets zeros and its momentum moves as it does under TRL.
        return batch["advantages"].nonzero().flatten().tolist() or [0]

    @override
    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        self.rollouts.check_learning()
        return super()._generate_and_score_completions(inputs)

    @override
    def _calculate_rewards(
        self, inputs: list[dict[str, Any]], prompts: Any, texts: Any, completions: list[list[int]]
    ) -> torch.Tensor:
        """Return a table of [completions, rewards]."""
        scores = self.rollouts.score([self.rollouts.prompts[row["row"]] for row in inputs], completions)
        # TRL leaves a completion out of its group's baseline only when all of its rewards are NaN.
        table = [
            [np.nan if score.total is None else score.parts.get(name, np.nan) for name in self.reward_func_names]
            for score in scores
        ]
        return torch.tensor(table, dtype=torch.float32, device=self.args.device)

    @override
    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, kept: int, *size: int, **options: Any
    ) -> Any:
        """Run the reference's and the old policy's passes in micro-batches, where TRL would take the whole batch."""
        in_one_pass = super()._get_per_token_logps_and_entropies
        if torch.is_grad_enabled():
            return in_one_pass(model, input_ids, attention_mask, kept, *size, **options)

        def log_probs(rows: list[int]) -> torch.Tensor:
            return in_one_pass(model, input_ids[rows], attention_mask[rows], kept)[0]

        return self.in_micro_batches(examples_of(input_ids, attention_mask, self.sides), log_probs), None, None


class EpochSeededSampler(RepeatSampler):
    """Shuffle each epoch by its number. TRL's generator runs on, so a resumed run would repeat the first's order."""

    step: Callable[[], int]

    def __iter__(self) -> Iterator[int]:
        if self.shuffle:
            steps_in_epoch = len(self) // (self.batch_size * self.mini_repeat_count)
            self.generator.manual_seed(self.seed + self.step() // steps_in_epoch)
        return super().__iter__()
