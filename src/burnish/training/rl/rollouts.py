"""Rollouts for online training: generate completions with the model as it is now, and score them."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset
from torch.distributed.tensor import DTensor

from burnish.errors import BurnishError
from burnish.models.outputs import PROBE_TOKENS
from burnish.sampling.generation import Generation, SampleRequest
from burnish.sampling.packed_weights import packed_weights
from burnish.sampling.sampler import BuiltinSampler
from burnish.sampling.vllm.base import VllmSampler
from burnish.sampling.vllm.start import VllmLauncher
from burnish.scoring.completions import Prompt, rollout_of, rollout_row
from burnish.scoring.functions import Rollout
from burnish.scoring.scorer import Score, Scorer
from burnish.system.storage import write_lines
from burnish.training.rl.weight_sync import VllmWeightSync
from burnish.training.trainer import BaseTrainer

__all__ = ["Generated", "RolloutManager"]

# Training stops after this many batches of rollouts in a row that teach nothing.
PATIENCE = 20
# A float32 gradient and Adam's two moments.
_BYTES_PER_TRAINED_WEIGHT = 12


def prompt_dataset(prompts: Sequence[Prompt], first: int = 0) -> Dataset:
    """Return a dataset of row numbers that stands in for the prompts, counting from `first`.

    The rows themselves stay out of Arrow, where users' columns would gain each other's keys. TRL passes some of our
    overrides only the `prompt` column, so that holds the number too, as text.
    """
    rows = list(range(first, first + len(prompts)))
    return Dataset.from_dict({"prompt": [str(row) for row in rows], "row": rows})


class Generated(NamedTuple):
    """One completion for each prompt."""

    completions: list[list[int]]
    log_probs: list[Any] | None  # vLLM's, for each token. The built-in sampler gives none.


class RolloutManager:
    """Generate and score an online trainer's rollouts, and keep vLLM's weights in sync with the trainer's.

    Every rank makes each call, and gets the results of the whole batch.
    """

    def __init__(
        self,
        trainer: BaseTrainer,
        prompts: Sequence[Prompt],
        generation: Generation,
        vllm: VllmLauncher | None,
        scorer: Scorer | None,
    ) -> None:
        self.trainer = trainer
        self.prompts = prompts
        self.generation = generation
        self.vllm = vllm
        self.scorer = scorer
        self.weight_sync: VllmWeightSync | None = None  # None while the built-in sampler generates
        self._last_scored: list[dict[str, Any]] = []

    def start(self, completions_per_rank: int, undo: ExitStack) -> None:
        """Build the built-in sampler, and start vLLM if the stage uses it. `undo` stops vLLM again."""
        trainer, job = self.trainer, self.trainer.job
        self.stop_ids = list(job.encoder.stop_ids)
        self.sampler = BuiltinSampler(
            trainer.unwrapped_model, trainer.engine, self.stop_ids, job.hardware.cached_tokens
        )
        if not self.vllm:
            return
        prompts = [*self.prompts, *(job.held_out or [])]
        longest = max(len(prompt.token_ids) for prompt in prompts) + self.generation.max_new_tokens
        vllm = self.vllm.start(longest, self._start_weight_sync, completions_per_rank, self._bytes_of_first_step())
        if vllm:
            undo.callback(self._stop_vllm, vllm)

    def _bytes_of_first_step(self) -> int:
        """Return how much memory the first optimiser step will add on vLLM's device."""
        trainer = self.trainer
        if trainer.job.resources.sampler_devices:
            return 0
        trainer.strategy.reshard()
        trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
        trained += trainer.further_state().values()
        shards = [weight.to_local() if isinstance(weight, DTensor) else weight for weight in trained]
        return _BYTES_PER_TRAINED_WEIGHT * sum(shard.numel() for shard in shards)

    def _start_weight_sync(self, vllm: VllmSampler) -> None:
        probe_ids = self.prompts[0].token_ids[-PROBE_TOKENS:]
        self.weight_sync = VllmWeightSync(self.trainer, vllm, probe_ids, self.trainer.job.checkpoints.parent)

    def _stop_vllm(self, vllm: VllmSampler) -> None:
        self.weight_sync = None
        vllm.close()

    def generate(self, prompt_ids: Sequence[list[int]]) -> Generated:
        """Sample one completion for each prompt. The seed depends only on the step and the prompt's place."""
        trainer = self.trainer
        step = trainer.state.global_step if trainer.model.training else 0
        requests = [SampleRequest(ids, (trainer.args.seed, step, index)) for index, ids in enumerate(prompt_ids)]
        if self.weight_sync is None:
            return Generated(self.sample(requests, self.generation, repacks=True), None)
        trainer.record(sampler_gap=self.weight_sync.update())
        sample = partial(self.weight_sync.sampler.sample_with_log_probs, generation=self.generation)
        completions, log_probs = zip(*trainer.job.world.share(requests, sample, _prompt_key), strict=True)
        self.weight_sync.rest()
        return Generated(list(completions), list(log_probs))

    def sample(
        self, requests: Sequence[SampleRequest], generation: Generation, repacks: bool = False
    ) -> list[list[int]]:
        """Run the built-in sampler, with the prompts divided among the ranks.

        `repacks` lets it decode from packed copies of the weights, which fit where the last step's gradients were.
        """
        trainer = self.trainer
        packing = packed_weights(trainer.unwrapped_model) if repacks else nullcontext()
        with trainer.strategy.unsharded(), trainer.accelerator.autocast(), packing:
            return trainer.job.world.share(requests, lambda own: self.sampler(own, generation), _prompt_key)

    def greedy_rollouts(self, prompts: Sequence[Prompt], greedy: Generation) -> list[Rollout]:
        """Return one rollout for each prompt, decoded with `greedy`."""
        requests = [SampleRequest(prompt.token_ids, (0,)) for prompt in prompts]
        if self.weight_sync is None:
            return self.decode(prompts, self.sample(requests, greedy))
        self.weight_sync.update()
        completions = self.trainer.job.world.share(requests, partial(self.weight_sync.sampler, generation=greedy))
        self.weight_sync.rest()
        return self.decode(prompts, completions)

    def decode(self, prompts: Sequence[Prompt], completions: Sequence[list[int]]) -> list[Rollout]:
        """Pair each completion's text and tokens with its prompt's row, which is what rewards and judges read."""
        encoder = self.trainer.job.encoder
        return [rollout_of(prompt, ids, encoder) for prompt, ids in zip(prompts, completions, strict=True)]

    def score(self, prompts: Sequence[Prompt], completions: Sequence[list[int]]) -> list[Score]:
        """Run the stage's rewards on the completions."""
        trainer, scorer = self.trainer, self._scorer()
        rollouts = self.decode(prompts, completions)
        scorer.extras |= {"trainer_state": trainer.state, "log_metric": self._log_metric}
        timeouts_before = scorer.timeouts
        scores = scorer(rollouts)
        # A reward may have read one of the stage's `deps` just now.
        trainer.job.world.stop_together(trainer.job.watch.check_inputs)
        self._last_scored = [rollout_row(rollout, score) for rollout, score in zip(rollouts, scores, strict=True)]
        unscored = sum(score.total is None for score in scores)
        trainer.record(unscored=unscored, verifier_timeouts=scorer.timeouts - timeouts_before)
        return scores

    def total_rewards(self, prompts: Sequence[Prompt], completions: Sequence[list[int]]) -> np.ndarray:
        """Return each completion's total reward, or NaN if it is unscored, and log the rewards' means.

        TRL's GRPO and RLOO log those themselves, so they call `score`.
        """
        scores = self.score(prompts, completions)
        totals = np.array([score.total for score in scores], dtype=float)
        if not np.isnan(totals).all():
            self.trainer.record(reward=np.nanmean(totals), reward_std=np.nanstd(totals))
        for reward in self._scorer().rewards:
            values = [score.parts.get(reward.metric) for score in scores]
            scored = [value for value in values if value is not None]
            if scored:
                self._log_metric(f"rewards/{reward.metric}/mean", float(np.mean(scored)))
        return totals

    def mean_greedy_reward(self, prompts: Sequence[Prompt], scorer: Scorer) -> float:
        """Return the mean reward of one greedy completion for each prompt."""
        scorer.extras["trainer_state"] = self.trainer.state
        scores = scorer(self.greedy_rollouts(prompts, self.generation.model_copy(update={"temperature": 0})))
        totals = [score.total for score in scores if score.total is not None]
        if not totals:
            raise BurnishError(f"The rewards scored none of the {len(scores)} completions on validation.")
        return float(np.mean(totals))

    def record_lengths(self, completions: Sequence[Sequence[int]]) -> None:
        """Log the completions' mean length and the share that was cut off, under TRL's names."""
        was_cut_off = [ids[-1] not in self.stop_ids for ids in completions]
        self._log_metric("completions/mean_length", float(np.mean([len(ids) for ids in completions])))
        self._log_metric("completions/clipped_ratio", float(np.mean(was_cut_off)))

    def check_learning(self) -> None:
        """Stop the run if the last `PATIENCE` batches of rollouts gave nothing to learn from."""
        recent = [step for step in self.trainer.state.log_history if "completions/clipped_ratio" in step][-PATIENCE:]
        if len(recent) < PATIENCE:
            return
        if not self.generation.fixed_length and all(step["completions/clipped_ratio"] == 1 for step in recent):
            raise BurnishError(
                f"For {PATIENCE} generations every completion was cut off at {self.generation.max_new_tokens} tokens. "
                "Raise `generation.max_new_tokens`, or teach the model to stop with an `sft` stage first. If that "
                "length is intended, set `generation.fixed_length: true`."
            )
        if all(map(_taught_nothing, recent)):
            raise BurnishError(
                f"For {PATIENCE} generations no prompt had completions with different rewards, so there is nothing to "
                "learn from. Use a reward with partial credit, more `trainer.num_generations`, a higher "
                "`generation.temperature`, or prompts that the model sometimes gets right and sometimes wrong."
            )

    def finish(self) -> dict[str, float]:
        """Write the last batch of scored rollouts, and return how many rollouts the whole run failed to score."""
        if self.scorer is None:
            return {}
        write_lines(self.trainer.job.out / "answers.jsonl", self._last_scored)
        self.scorer.report(self.trainer.job.reporter)
        # The history also has the steps from before a resume.
        history = self.trainer.state.log_history
        counts = {name: round(sum(step.get(name, 0) for step in history)) for name in ("unscored", "verifier_timeouts")}
        return counts | {f"{name}/agreement": summary["mean"] for name, summary in self.scorer.agreement.items()}

    def _scorer(self) -> Scorer:
        assert self.scorer is not None, "this trainer was given no rewards"
        return self.scorer

    def _log_metric(self, name: str, value: float) -> None:
        self.trainer.record(**{name: value})


def _prompt_key(request: SampleRequest) -> tuple[int, ...]:
    """Return the key that keeps a prompt's completions on one rank, where they share its cache."""
    return tuple(request.prompt)


def _taught_nothing(logs: dict[str, Any]) -> bool:
    """Return whether a step's logs show that no prompt had rollouts with different rewards."""
    is_all_unscored = "reward" in logs and logs["reward"] is None
    return is_all_unscored or logs.get("frac_reward_zero_std") == 1
