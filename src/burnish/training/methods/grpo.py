"""Group relative policy optimisation (GRPO), with TRL's trainer on our prompts, sampler and rewards."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from trl import GRPOConfig, GRPOTrainer
from typing_extensions import override

from burnish.engine.head import HeadOutputs
from burnish.errors import SettingError
from burnish.sampling.generation import Generation
from burnish.system.storage import read_json, write_json
from burnish.training.batching import Batch
from burnish.training.job import TrainingJob
from burnish.training.rl.groups import GroupOptions, GroupSelector
from burnish.training.rl.rollouts import Trajectory
from burnish.training.rl.trainer import GroupTrainer
from burnish.training.trainer import BaseTrainer

# The losses that are a mean over the batch's tokens. The others are a mean over its completions.
_TOKEN_MEANS = ("bnpo", "dapo", "cispo", "vespo")
_GROUPS_FILE = "groups.json"


class GrpoTrainer(GroupTrainer, GRPOTrainer, BaseTrainer):
    """Run TRL's GRPO loss on our rollouts, in micro-batches."""

    config_class = GRPOConfig

    def __init__(self, group_options: GroupOptions | None = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.selector = GroupSelector(self, group_options) if group_options else None
        if group_options and group_options.filter and group_options.filter.sample <= self.num_generations:
            raise SettingError(
                ("filter", "sample"), f"must be above `trainer.num_generations`, {self.num_generations}."
            )
        self._gspo_token_batch: Batch | None = None
        if self.args.importance_sampling_level == "sequence_token":
            self.importance_sampling_level = "token"

    def head(self) -> HeadOutputs:
        differentiable = ("entropy",) if self._entropy_bonus_enabled else ()
        return HeadOutputs(("entropy",), differentiable, self.temperature)

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        super().set_up(job, undo)
        if self.rollouts.weight_sync and self.args.vllm_importance_sampling_correction:
            self._correct_for_vllm()
        if self.selector and self.selector.options.max_staleness and not self.use_vllm:
            raise SettingError(
                ("max_staleness",),
                "needs vLLM's importance weights. Leave them on, and give `generation` only a temperature and length.",
            )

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
        return list(self.played), [one.log_probs for one in self.played] if self.use_vllm else None, None

    def play(self, rows: list[int]) -> list[Trajectory]:
        return self.selector.select(rows[:: self.num_generations]) if self.selector else super().play(rows)

    @override
    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        batch = super()._generate_and_score_completions(inputs)
        if self.selector and self.selector.sampled_reward is not None:
            # That of the chosen groups would say more of the choice than of the model.
            self._metrics["train"]["reward"][-1] = self.selector.sampled_reward
        return batch

    @override
    def _compute_loss(self, model: Any, inputs: Batch) -> torch.Tensor:
        if self.args.importance_sampling_level != "sequence_token" or inputs.get("old_per_token_logps") is None:
            return super()._compute_loss(model, inputs)
        # TRL reads the old log-probabilities after its forward pass, which is when these can be computed.
        self._gspo_token_batch = inputs = dict(inputs)
        try:
            return super()._compute_loss(model, inputs)
        finally:
            self._gspo_token_batch = None

    @override
    def _get_per_token_logps_and_entropies(self, *arguments: Any, **options: Any) -> Any:
        outputs = super()._get_per_token_logps_and_entropies(*arguments, **options)
        if self._gspo_token_batch:
            use_sequence_ratio(self._gspo_token_batch, outputs[0].detach())
        return outputs

    @override
    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        if self.selector:
            state, folder = self.selector.state(), self.job.checkpoints / f"checkpoint-{self.state.global_step}"
            self.job.world.broadcast(lambda: write_json(folder / _GROUPS_FILE, state))

    @override
    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if self.selector:
            self.selector.load_state(self.job.world.broadcast(lambda: read_json(Path(checkpoint, _GROUPS_FILE))))


def use_sequence_ratio(batch: Batch, log_probs: torch.Tensor) -> None:
    """Change a batch's old log-probabilities so that each token has its sequence's ratio, as in GSPO-token.

    The ratio's gradient is then that of the token's own log-probability. vLLM's move alike, and keep their gap.
    """
    mask = batch["completion_mask"] * batch.get("tool_mask", 1)
    log_ratios = log_probs - batch["old_per_token_logps"]
    shift = log_ratios - (log_ratios * mask).sum(dim=1, keepdim=True) / mask.sum(dim=1, keepdim=True).clamp(min=1)
    for name in batch.keys() & {"old_per_token_logps", "sampling_per_token_logps"}:
        batch[name] = batch[name] + shift
