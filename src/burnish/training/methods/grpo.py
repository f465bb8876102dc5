"""Group relative policy optimisation (GRPO), with TRL's trainer on our prompts, sampler and rewards."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from trl import GRPOConfig, GRPOTrainer
from typing_extensions import override

from burnish.engine.head import HeadOutputs
from burnish.sampling.generation import Generation
from burnish.training.batching import Batch
from burnish.training.job import TrainingJob
from burnish.training.rl.trainer import GroupTrainer
from burnish.training.trainer import BaseTrainer

# The losses that are a mean over the batch's tokens. The others are a mean over its completions.
_TOKEN_MEANS = ("bnpo", "dapo", "cispo", "vespo")


class GrpoTrainer(GroupTrainer, GRPOTrainer, BaseTrainer):
    """Run TRL's GRPO loss on our rollouts, in micro-batches."""

    config_class = GRPOConfig

    def head(self) -> HeadOutputs:
        differentiable = ("entropy",) if self._entropy_bonus_enabled else ()
        return HeadOutputs(("entropy",), differentiable, self.temperature)

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        super().set_up(job, undo)
        if self.rollouts.weight_sync and self.args.vllm_importance_sampling_correction:
            self._correct_for_vllm()

    def _correct_for_vllm(self) -> None:
        """Switch on TRL's importance weights, which make up for the gap between the sampler and the trainer."""
        generation = self.rollouts.generation
        if generation != Generation(**generation.model_dump(include={"max_new_tokens", "temperature", "fixed_length"})):
            self.job.reporter.note(
                "Completions get no importance weights, since with `top_p`, `top_k`, `min_p` or `repetition_penalty` "
                "vLLM's log-probabilities are not the model's."
            )
            return
        self.use_vllm = True
        if self.loss_type == "vespo":  # this loss takes a weight for each token, and not for each sequence
            self.vllm_importance_sampling_mode = self.args.vllm_importance_sampling_mode.replace("sequence", "token")

    def example_weights(self, batch: Batch) -> np.ndarray:
        tokens = (batch["completion_mask"] * batch.get("tool_mask", 1)).sum(dim=1).cpu().numpy()
        return tokens if self.loss_type in _TOKEN_MEANS else np.ones(len(tokens))

    def examples_with_gradient(self, batch: Batch, count: int) -> Sequence[int]:
        """Skip completions without an advantage, unless the KL penalty gives every completion a gradient."""
        return range(count) if self.beta else super().examples_with_gradient(batch, count)

    def micro_batch_loss(self, model: torch.nn.Module, part: Batch, share: float) -> torch.Tensor:
        # Some losses divide by the whole batch's tokens. This makes them means over the micro-batch, like the rest.
        return super().micro_batch_loss(model, part | {"num_items_in_batch": part["num_items_in_batch"] * share}, share)

    def full_batch_reason(self) -> str | None:
        if self.top_entropy_quantile < 1 or self._entropy_bonus_enabled:
            return "its entropy settings read the whole batch"
        return None

    @override
    def _generate_single_turn(self, prompt_ids: list[list[int]], *_: Any) -> tuple[list[list[int]], Any, None]:
        completions, log_probs = self.rollouts.generate(prompt_ids)
        return completions, log_probs if self.use_vllm else None, None
