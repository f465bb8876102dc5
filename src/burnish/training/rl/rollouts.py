"""Rollouts for online training: generate completions with the model as it is now, and score them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import repeat
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from torch.distributed.tensor import DTensor
from trl.trainer.utils import pad

from burnish.core.world import World
from burnish.errors import BurnishError
from burnish.models.loading import context_length
from burnish.models.outputs import PROBE_TOKENS
from burnish.sampling.generation import Generation, Sampler, SampleRequest
from burnish.sampling.packed_weights import packed_weights
from burnish.sampling.sampler import BuiltinSampler
from burnish.sampling.vllm.base import VllmSampler
from burnish.sampling.vllm.start import VllmLauncher
from burnish.scoring.completions import Prompt, rollout_of, rollout_row
from burnish.scoring.episodes import EpisodeRunner, SampleTurns, TokenPolicy
from burnish.scoring.functions import Rollout
from burnish.scoring.scorer import Score, Scorer
from burnish.system.storage import write_lines
from burnish.training.batching import Batch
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


class Trajectory(list[int]):
    """A rollout's tokens after its prompt, with all that a trainer needs besides."""

    def __init__(
        self, rollout: Rollout, prompt_ids: list[int], loss_mask: list[int], log_probs: list[float] | None
    ) -> None:
        super().__init__(rollout.token_ids)
        self.rollout = rollout
        self.prompt_ids = prompt_ids
        self.loss_mask = loss_mask  # 1 for the tokens that the model sampled
        self.log_probs = log_probs  # vLLM's
        self.score: Score | None = None

    def as_json(self) -> dict[str, Any]:
        """Return what training needs of a scored trajectory, for a checkpoint."""
        rollout = {name: getattr(self.rollout, name) for name in ("row", "text", "token_ids", "turns")}
        return vars(self) | {"rollout": rollout}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Trajectory":
        """Undo `as_json`."""
        trajectory = cls(Rollout(**fields["rollout"]), fields["prompt_ids"], fields["loss_mask"], fields["log_probs"])
        trajectory.score = Score(*fields["score"])
        return trajectory


def padded(trajectories: Sequence[Trajectory], pad_id: int) -> Batch:
    """Return whole sequences, padded on the right. `is_target` marks the tokens that the model sampled."""
    rows = [torch.tensor(one.prompt_ids + one) for one in trajectories]
    targets = [torch.tensor([0] * len(one.prompt_ids) + one.loss_mask) for one in trajectories]
    mask = pad([torch.ones_like(row) for row in rows], 0)
    return {"input_ids": pad(rows, pad_id), "attention_mask": mask, "is_target": pad(targets, 0).bool()}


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
        self.runner: EpisodeRunner | None = None  # None if a rollout is one completion
        self.in_flight: Future[Any] | None = None  # what vLLM is generating in the background
        self._last_scored: list[dict[str, Any]] = []

    def start(self, completions_per_rank: int, undo: ExitStack) -> None:
        """Build the built-in sampler, and start vLLM if the stage uses it. `undo` stops vLLM again."""
        trainer, job = self.trainer, self.trainer.job
        self.stop_ids = list(job.encoder.stop_ids)
        self.sampler = BuiltinSampler(
            trainer.unwrapped_model, trainer.engine, self.stop_ids, job.hardware.cached_tokens
        )
        prompts = [*self.prompts, *(job.held_out or [])]
        longest = max(len(prompt.token_ids) for prompt in prompts) + self.generation.max_new_tokens
        if self.runner:
            undo.callback(self.runner.close)
            longest = self.runner.settings.episode_length(longest, context_length(trainer.unwrapped_model.config))
        self._longest = longest
        if not self.vllm:
            return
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

    def play(self, prompts: Sequence[Prompt], first: int = 0, sampler: Sampler | None = None) -> list[Trajectory]:
        """Return one rollout for each prompt: an episode if the stage has tools, and otherwise one completion.

        `first` counts those that this step has had already. `sampler` takes the place of the model's own.
        """
        if self.runner is None and sampler is None and not first:
            completions, log_probs = self.generate([prompt.token_ids for prompt in prompts])
            return self._single_turns(prompts, list(zip(completions, log_probs or repeat(None), strict=False)))
        step = self.trainer.state.global_step if self.trainer.model.training else 0
        with self._turn_sampler(sampler) as sample:
            trajectories = self._played(prompts, self._seeds(step, first, len(prompts)), sample, self.generation)
        if sampler is None and not first:
            self.record_episodes(trajectories)
        return trajectories

    def play_alone(self, prompts: Sequence[Prompt], step: int) -> list[Trajectory]:
        """Play the rollouts of a later step on vLLM's server as it is now. This may run in a thread, on one rank."""
        assert self.weight_sync is not None
        sample = self.weight_sync.sampler.sample_with_log_probs
        return self._played(prompts, self._seeds(step, 0, len(prompts)), sample, self.generation, World())

    def record_episodes(self, trajectories: Sequence[Trajectory]) -> None:
        """Log the mean numbers of turns, tool calls, failed calls and lost processes."""
        if episodes := [one.rollout.episode for one in trajectories if one.rollout.episode]:
            self._log_metric("turns", fmean(episode.turns for episode in episodes))
            self._log_metric("tools/calls", fmean(episode.tool_calls for episode in episodes))
            self._log_metric("tools/failures", fmean(episode.tool_errors for episode in episodes))
            self._log_metric("tools/crashes", fmean(bool(episode.fault) for episode in episodes))

    def send_weights(self) -> None:
        """Bring vLLM's weights up to date, once it has finished what it is generating."""
        assert self.weight_sync is not None
        wait([self.in_flight] if self.in_flight else [])
        gap = self.weight_sync.update()
        if self.trainer.model.training:
            self.trainer.record(sampler_gap=gap)

    def _seeds(self, step: int, first: int, count: int) -> list[tuple[int, ...]]:
        return [(self.trainer.args.seed, step, index) for index in range(first, first + count)]

    @contextmanager
    def _turn_sampler(self, sampler: Sampler | None = None) -> Iterator[SampleTurns]:
        """Yield a function that samples on all ranks. The weights stay as they are until the block ends."""
        world, weight_sync = self.trainer.job.world, self.weight_sync
        if sampler is not None or weight_sync is None:
            sample = partial(self.sample, repacks=sampler is None, sampler=sampler)
            yield lambda requests, generation: [(ids, None) for ids in sample(requests, generation)]
            return
        self.send_weights()
        on_vllm = weight_sync.sampler.sample_with_log_probs
        yield lambda requests, generation: world.share(requests, partial(on_vllm, generation=generation), _prompt_key)
        weight_sync.rest()

    def _played(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Sequence[int]],
        sample: SampleTurns,
        generation: Generation,
        world: World | None = None,
    ) -> list[Trajectory]:
        if self.runner is None:
            requests = [SampleRequest(prompt.token_ids, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
            return self._single_turns(prompts, sample(requests, generation))
        job = self.trainer.job
        policy = TokenPolicy(sample, job.encoder, generation, self._longest)
        trajectories = []
        for rollout in self.runner.play(prompts, seeds, policy, world or job.world):
            facts = rollout.episode
            assert facts is not None
            trajectories.append(Trajectory(rollout, facts.prompt_ids, facts.loss_mask, facts.log_probs))
        return trajectories

    def _single_turns(self, prompts: Sequence[Prompt], outputs: Sequence[tuple[list[int], Any]]) -> list[Trajectory]:
        rollouts = self.decode(prompts, [ids for ids, _ in outputs])
        return [
            Trajectory(rollout, prompt.token_ids, [1] * len(ids), log_probs)
            for prompt, rollout, (ids, log_probs) in zip(prompts, rollouts, outputs, strict=True)
        ]

    def generate(self, prompt_ids: Sequence[list[int]]) -> Generated:
        """Sample one completion for each prompt. The seed depends only on the step and the prompt's place."""
        trainer = self.trainer
        step = trainer.state.global_step if trainer.model.training else 0
        requests = list(map(SampleRequest, prompt_ids, self._seeds(step, 0, len(prompt_ids))))
        if self.weight_sync is None:
            return Generated(self.sample(requests, self.generation, repacks=True), None)
        self.send_weights()
        sample = partial(self.weight_sync.sampler.sample_with_log_probs, generation=self.generation)
        completions, log_probs = zip(*trainer.job.world.share(requests, sample, _prompt_key), strict=True)
        self.weight_sync.rest()
        return Generated(list(completions), list(log_probs))

    def sample(
        self,
        requests: Sequence[SampleRequest],
        generation: Generation,
        repacks: bool = False,
        sampler: Sampler | None = None,
    ) -> list[list[int]]:
        """Run the built-in sampler, with the prompts divided among the ranks.

        `repacks` lets it decode from packed copies of the weights, which fit where the last step's gradients were.
        """
        trainer = self.trainer
        packing = packed_weights(trainer.unwrapped_model) if repacks else nullcontext()
        with trainer.strategy.unsharded(), trainer.accelerator.autocast(), packing:
            return trainer.job.world.share(
                requests, lambda own: (sampler or self.sampler)(own, generation), _prompt_key
            )

    def greedy_rollouts(self, prompts: Sequence[Prompt], greedy: Generation) -> list[Rollout]:
        """Return one rollout for each prompt, decoded with `greedy`."""
        with self._turn_sampler() as sample:
            return [one.rollout for one in self._played(prompts, [(0,)] * len(prompts), sample, greedy)]

    def decode(self, prompts: Sequence[Prompt], completions: Sequence[list[int]]) -> list[Rollout]:
        """Pair each completion's text and tokens with its prompt's row, which is what rewards and judges read."""
        if played := [one.rollout for one in completions if isinstance(one, Trajectory)]:
            return played
        encoder = self.trainer.job.encoder
        return [rollout_of(prompt, ids, encoder) for prompt, ids in zip(prompts, completions, strict=True)]

    def score(self, prompts: Sequence[Prompt], completions: Sequence[list[int]]) -> list[Score]:
        """Run the stage's rewards on the completions, unless they have been scored already."""
        trainer, scorer = self.trainer, self._scorer()
        rollouts = self.decode(prompts, completions)
        played = [one for one in completions if isinstance(one, Trajectory)]
        if known := [one.score for one in played if one.score is not None]:
            self._last_scored = list(map(rollout_row, rollouts, known))
            return known
        scorer.extras |= {"trainer_state": trainer.state, "log_metric": self._log_metric}
        timeouts_before = scorer.timeouts
        scores = scorer(rollouts)
        for trajectory, score in zip(played, scores, strict=False):
            trajectory.score = score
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
        lengths = [sum(ids.loss_mask) if isinstance(ids, Trajectory) else len(ids) for ids in completions]
        self._log_metric("completions/mean_length", fmean(lengths))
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
