"""The base class of methods that compare each of the policy's completions with one from a rival model."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from typing_extensions import override

from burnish.engine.positions import predictions
from burnish.models.outputs import evaluating
from burnish.models.precision import hold_in_bfloat16
from burnish.sampling.generation import Sampler
from burnish.scoring.completions import Prompt
from burnish.scoring.judges import PairwiseJudge
from burnish.training.batching import Batch, select
from burnish.training.job import TrainingJob
from burnish.training.rl.rollouts import Trajectory, padded
from burnish.training.rl.trainer import OnlineTrainer
from burnish.training.trainer import CustomTrainer


class RivalTrainer(OnlineTrainer, CustomTrainer):
    """Each batch has the policy's completions and, if `sides` is 2, then the rival's.

    `preference` is the probability that the policy's is the better, and `reference` each token's log-probability.
    """

    def __init__(self, referee: PairwiseJudge | None = None, **arguments: Any) -> None:
        self.referee = referee
        super().__init__(**arguments)

    @abstractmethod
    def rival(self) -> AbstractContextManager[Sampler]:
        """Return a context in which the rival's sampler can be used."""

    def disables_dropout(self) -> bool:
        return True

    def collate(self, rows: list[dict[str, Any]]) -> list[Prompt]:
        return [self.rollouts.prompts[row["row"]] for row in rows]

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        self.reference = self.unwrapped_model
        self.as_reference = self.model.disable_adapter if job.lora is not None else nullcontext
        if job.lora is None:
            self.reference = copy.deepcopy(self.model).eval().requires_grad_(False)
        super().set_up(job, undo)
        self.reference_engine = self.engine if job.lora is not None else self.attach_engine(self.reference, undo)
        if job.lora is None and job.hardware.bfloat16:
            hold_in_bfloat16(self.reference)

    def log_probs(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        """Return [rows, columns]: the log-probability of each of the model's tokens, and 0 elsewhere."""
        is_target, temperature = batch["is_target"], self.rollouts.generation.temperature or 1
        with self.accelerator.autocast():
            values = predictions(model, batch["input_ids"], batch["attention_mask"], is_target, temperature).log_probs
        return values.new_zeros(is_target.shape).masked_scatter(is_target, values)

    def example_weights(self, batch: Batch) -> np.ndarray:
        return batch["is_judged"].cpu().numpy().astype(float)

    @override
    def _prepare_inputs(self, prompts: list[Prompt]) -> Batch:
        rollouts = self.rollouts
        rollouts.check_learning()
        own = rollouts.play(prompts)
        with self.rival() as sampler:
            rivals = rollouts.play(prompts, first=len(prompts), sampler=sampler)
        preference = self._preference(prompts, own, rivals)
        rollouts.record_lengths(own)
        is_judged = ~np.isnan(preference)
        preference = np.nan_to_num(preference, nan=0.5)
        self.record(preference=preference.mean(), frac_reward_zero_std=np.mean(preference == 0.5))
        batch = padded([*own, *rivals][: self.sides * len(own)], self.processing_class.pad_token_id)
        batch |= {"preference": torch.tensor(preference, dtype=torch.float32), "is_judged": torch.tensor(is_judged)}
        return self._with_reference(super()._prepare_inputs(batch))

    def _preference(self, prompts: Sequence[Prompt], own: list[Trajectory], rivals: list[Trajectory]) -> np.ndarray:
        """Return the judge's verdicts or, from rewards, Bradley and Terry's probabilities. NaN is unknown."""
        if self.referee is None:
            of_rivals = np.array([score.total for score in self.rollouts.score(prompts, rivals)], dtype=float)
            return expit(self.rollouts.total_rewards(prompts, own) - of_rivals)
        pairs = zip(self.rollouts.decode(prompts, own), self.rollouts.decode(prompts, rivals), strict=True)
        shares = np.array(self.referee(list(pairs)), dtype=float)
        self.record(unreadable_verdicts=np.isnan(shares).sum())
        return shares

    @torch.no_grad()
    def _with_reference(self, batch: Batch) -> Batch:
        def read(part: list[int]) -> torch.Tensor:
            log_probs = self.log_probs(self.reference, select(batch, part, len(batch["preference"])))
            return log_probs.unflatten(0, (self.sides, -1)).transpose(0, 1)

        with evaluating(self.model), self.as_reference():
            return batch | {
                "reference": self.in_micro_batches(self.examples(batch), read).transpose(0, 1).flatten(0, 1)
            }
