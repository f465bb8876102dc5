"""What trainers have in common whose model answers prompts as it learns.

These classes stand before TRL's among a trainer's bases, and `BaseTrainer` after it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from math import ceil
from typing import Any

import numpy as np
from datasets import Dataset
from torch.distributed.tensor import DTensor
from trl.trainer.utils import RepeatSampler

from burnish.errors import BurnishError, SettingError
from burnish.models.outputs import PROBE_TOKENS
from burnish.sampling.generation import Generation, SampleRequest
from burnish.sampling.packed_weights import packed_weights
from burnish.sampling.sampler import BuiltinSampler
from burnish.sampling.vllm.base import VllmSampler
from burnish.sampling.vllm.start import VllmLauncher
from burnish.scoring.completions import Prompt, rollout_row
from burnish.scoring.functions import Rollout
from burnish.scoring.scorer import Score, Scorer
from burnish.system.storage import write_lines
from burnish.training.batching import Batch
from burnish.training.job import TrainingJob
from burnish.training.rl.weight_sync import VllmWeightSync
from burnish.training.trainer import BaseTrainer

# How many generations in a row may teach nothing.
PATIENCE = 20


def prompt_dataset(prompts: Sequence[Prompt], first: int = 0) -> Dataset:
    """TRL gets row numbers only. In Arrow, users' columns would gain each other's keys."""
    return Dataset.from_dict({"prompt": [""] * len(prompts), "row": list(range(first, first + len(prompts)))})


def _prompt_of(request: SampleRequest) -> tuple[int, ...]:
    return tuple(request.prompt)


class SeededByEpoch(RepeatSampler):
    """TRL's generator runs on through the epochs, so a resumed run would get the first one's order."""

    step: Callable[[], int]

    def __iter__(self) -> Iterator[int]:
        if self.shuffle:
            steps_in_epoch = len(self) // (self.batch_size * self.mini_repeat_count)
            self.generator.manual_seed(self.seed + self.step() // steps_in_epoch)
        return super().__iter__()


class Sampling(BaseTrainer):
    def __init__(
        self, prompts: Sequence[Prompt], generation: Generation, vllm: VllmLauncher | None = None, **arguments: Any
    ) -> None:
        self.prompts, self.generation, self.vllm = prompts, generation, vllm
        self.weight_sync: VllmWeightSync | None = None
        self._log_probs_of_sampler: list[Any] | None = None
        super().__init__(**arguments)

    @classmethod
    def config_overrides(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        return {"per_device_train_batch_size": batch_size}

    def prompts_at_once(self) -> int:
        return self.args.per_device_train_batch_size

    def steps_per_rollout(self) -> int:
        """How many optimiser steps follow each generation."""
        return 1

    def can_resume_here(self) -> bool:
        """In the middle of a generation's steps, its answers would be lost."""
        return self.state.global_step % self.steps_per_rollout() == 0

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        if len(self.prompts) < (needed := self.prompts_at_once()):
            raise SettingError(("batch_size",), f"needs {needed} prompts, and the data has {len(self.prompts)}.")
        super().set_up(job, undo)
        self.eos_token_ids = list(job.encoder.stop_ids)
        self.sampler = BuiltinSampler(self.unwrapped_model, self.engine, self.eos_token_ids, job.hardware.cached_tokens)
        longest = max(len(prompt.token_ids) for prompt in self.prompts) + self.generation.max_new_tokens
        answers = ceil(needed / job.world.size) * self.sides * getattr(self.args, "num_generations", 1)
        if self.vllm and (sampler := self.vllm.start(longest, self._lead, answers, self._memory_to_come())):
            undo.callback(self._let_go, sampler)
        if spare := len(self.prompts) % needed:
            job.reporter.note(f"{spare} prompts sit out each epoch, since they do not fill a batch.")

    def _memory_to_come(self) -> int:
        """Return the bytes that the first step will add to vLLM's device: a gradient and Adam's two moments."""
        if self.job.resources.sampler_devices:
            return 0
        self.strategy.settle()
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        trained += self.further_state().values()
        return 12 * sum((one.to_local() if isinstance(one, DTensor) else one).numel() for one in trained)

    def _lead(self, sampler: VllmSampler) -> None:
        probe_ids = self.prompts[0].token_ids[-PROBE_TOKENS:]
        self.weight_sync = VllmWeightSync(self, sampler, probe_ids, self.job.checkpoints.parent)

    def _let_go(self, sampler: VllmSampler) -> None:
        self.weight_sync = None
        sampler.close()

    def prepare_validation(self, held_out: Any) -> None:
        self.held_out = prompt_dataset(held_out, len(self.prompts))
        self.prompts = [*self.prompts, *held_out]

    def answer(self, prompt_ids: Sequence[list[int]]) -> list[list[int]]:
        """One sampled answer to each, by the model as it is now."""
        step = self.state.global_step if self.model.training else 0
        requests = [SampleRequest(ids, (self.args.seed, step, index)) for index, ids in enumerate(prompt_ids)]
        if self.weight_sync is None:
            return self.sample(requests, self.generation, repacks=True)
        self.record(sampler_gap=self.weight_sync.update())
        rollouts = partial(self.weight_sync.sampler.rollouts, generation=self.generation)
        answers, log_probs = zip(*self.job.world.share(requests, rollouts, _prompt_of), strict=True)
        self.weight_sync.rest()
        self._log_probs_of_sampler = list(log_probs)
        return list(answers)

    def sample(self, requests: Sequence[SampleRequest], generation: Generation, repacks: bool = False) -> list[list[int]]:
        """With the built-in sampler. Each rank answers some of the prompts."""
        # The copies of the weights take the room that the gradients have just left.
        with (
            self.strategy.alone(),
            self.accelerator.autocast(),
            packed_weights(self.unwrapped_model) if repacks else nullcontext(),
        ):
            return self.job.world.share(requests, lambda own: self.sampler(own, generation), _prompt_of)

    def _get_train_sampler(self, dataset: Dataset | None = None) -> RepeatSampler:
        sampler = SeededByEpoch(
            self.train_dataset,
            getattr(self.args, "num_generations", 1),
            self.prompts_at_once(),
            self.steps_per_rollout(),
            getattr(self.args, "shuffle_dataset", True),
            self.args.seed,
        )
        sampler.step = lambda: self.state.global_step
        return sampler

    def check_learning(self) -> None:
        recent = [step for step in self.state.log_history if "completions/clipped_ratio" in step][-PATIENCE:]
        if len(recent) < PATIENCE:
            return
        if all(step["completions/clipped_ratio"] == 1 for step in recent):
            raise BurnishError(
                f"For {PATIENCE} generations every answer was cut off at {self.generation.max_new_tokens} tokens. "
                "Raise `generation.max_new_tokens`, or teach the model to stop with an `sft` stage first."
            )
        if all(step.get("frac_reward_zero_std") == 1 or step.get("reward", 0) is None for step in recent):
            raise BurnishError(
                f"For {PATIENCE} generations no prompt had answers with different rewards, so there is nothing to "
                "learn from. Use a reward with partial credit, more `trainer.num_generations`, a higher "
                "`generation.temperature`, or prompts that the model sometimes gets right and sometimes wrong."
            )

    def attempts(self, prompts: Sequence[Prompt], answers: Sequence[list[int]]) -> list[Rollout]:
        return [Rollout(one.row, self.job.encoder.answer(ids), ids) for one, ids in zip(prompts, answers, strict=True)]

    def record_lengths(self, answers: Sequence[Sequence[int]]) -> None:
        """Under the names that TRL's online trainers use."""
        cut_off = np.mean([ids[-1] not in self.eos_token_ids for ids in answers])
        self.record(
            **{"completions/mean_length": np.mean(list(map(len, answers))), "completions/clipped_ratio": cut_off}
        )


class AskedByRow(Sampling):
    """For TRL's trainers that run the generation themselves: their row numbers become our prompts' tokens."""

    _asked: list[Prompt]

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        self._asked = [self.prompts[row["row"]] for row in inputs]
        batch = super()._generate_and_score_completions(inputs)
        # TRL shuffles it next, and a sampler or a reward may have drawn other numbers on each rank.
        self.share_random_state()
        return batch

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return [prompt.token_ids for prompt in self._asked], None, {}


class Rewarded(Sampling):
    primary_metric = "reward"

    def __init__(self, scorer: Scorer, **arguments: Any) -> None:
        self.scorer = scorer
        self._last_answers: list[dict[str, Any]] = []
        super().__init__(**arguments)

    def score(self, prompts: Sequence[Prompt], answers: Sequence[list[int]]) -> list[Score]:
        attempts = self.attempts(prompts, answers)
        self.scorer.extras |= {"trainer_state": self.state, "log_metric": self._log_metric}
        timeouts = self.scorer.timeouts
        scores = self.scorer(attempts)
        # A reward may have read one of the stage's `deps` just now.
        self.job.world.stop_together(self.job.watch.check_inputs)
        self._last_answers = [rollout_row(*scored) for scored in zip(attempts, scores, strict=True)]
        unscored = sum(score.total is None for score in scores)
        self.record(unscored=unscored, verifier_timeouts=self.scorer.timeouts - timeouts)
        return scores

    def totals(self, prompts: Sequence[Prompt], answers: Sequence[list[int]]) -> np.ndarray:
        """NaN for an unscored answer. For trainers that do not leave the rewards' figures to TRL."""
        scores = self.score(prompts, answers)
        totals = np.array([score.total for score in scores], dtype=float)
        if not np.isnan(totals).all():
            self.record(reward=np.nanmean(totals), reward_std=np.nanstd(totals))
        for name in (reward.metric for reward in self.scorer.rewards):
            if found := [value for score in scores if (value := score.parts.get(name)) is not None]:
                self.record(**{f"rewards/{name}/mean": np.mean(found)})
        return totals

    def _log_metric(self, name: str, value: float) -> None:
        self.record(**{name: value})

    def finish(self) -> dict[str, float]:
        write_lines(self.job.out / "answers.jsonl", self._last_answers)
        self.scorer.report(self.job.reporter)
        # From the history, which also has the steps before a resume.
        counts = ("unscored", "verifier_timeouts")
        return {name: round(sum(step.get(name, 0) for step in self.state.log_history)) for name in counts}

    def prepare_validation(self, held_out: Sequence[Prompt]) -> None:
        self.held_out = held_out, self.scorer.on_rows([prompt.row for prompt in held_out])

    def validate(self) -> float:
        """The mean reward of one greedy answer to each prompt."""
        prompts, scorer = self.held_out
        scorer.extras["trainer_state"] = self.state
        scores = scorer(self.greedy_attempts(prompts, self.generation.model_copy(update={"temperature": 0})))
        if not (totals := [score.total for score in scores if score.total is not None]):
            raise BurnishError(f"The rewards scored none of the {len(scores)} answers on validation.")
        return float(np.mean(totals))

    def greedy_attempts(self, prompts: Sequence[Prompt], greedy: Generation) -> list[Rollout]:
        requests = [SampleRequest(prompt.token_ids, (0,)) for prompt in prompts]
        if self.weight_sync is None:
            return self.attempts(prompts, self.sample(requests, greedy))
        self.weight_sync.update()
        answers = self.job.world.share(requests, partial(self.weight_sync.sampler, generation=greedy))
        self.weight_sync.rest()
        return self.attempts(prompts, answers)
