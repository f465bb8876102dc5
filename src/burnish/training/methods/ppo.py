"""Proximal policy optimisation (PPO): a clipped policy loss, a value model, and a KL penalty at every token."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel, TrainingArguments
from typing_extensions import override

from burnish.engine.positions import Predictions, predictions, token_scores
from burnish.models.outputs import PROBE_TOKENS, evaluating, outputs_on, tolerance, without_dropout
from burnish.models.precision import hold_in_bfloat16
from burnish.scoring.completions import Prompt
from burnish.training.batching import Batch, select
from burnish.training.job import TrainingJob
from burnish.training.methods.ppo_reference import (
    CopiedReference,
    DisabledAdapterReference,
    SharedTrunkReference,
    train_only_top,
)
from burnish.training.rl.rollouts import padded
from burnish.training.rl.trainer import OnlineTrainer
from burnish.training.trainer import CustomTrainer


@dataclass
class PPOConfig(TrainingArguments):
    """The `trainer:` settings of a PPO stage."""

    learning_rate: float = field(default=3e-6, metadata={"help": "The policy's initial learning rate."})
    value_learning_rate: float | None = field(
        default=None, metadata={"help": "The value model's initial learning rate. None is the policy's."}
    )
    num_iterations: int = field(default=2, metadata={"help": "Optimiser steps on each batch of rollouts."})
    kl_coef: float = field(default=0.05, metadata={"help": "The weight of the KL penalty in each token's reward."})
    cliprange: float = field(default=0.2, metadata={"help": "How far from 1 a token's probability ratio is clipped."})
    cliprange_value: float = field(
        default=0.2, metadata={"help": "How far from its value at rollout time a predicted value is clipped."}
    )
    vf_coef: float = field(default=0.1, metadata={"help": "The weight of the value loss."})
    gamma: float = field(default=1.0, metadata={"help": "The discount factor for each token, from 0 to 1."})
    # Below 1, early tokens' advantages lean on the values, and untrained values turn the reward into a push on length.
    lam: float = field(default=1.0, metadata={"help": "The lambda of generalised advantage estimation, from 0 to 1."})
    whiten_rewards: bool = field(
        default=False, metadata={"help": "Whether to scale a batch's rewards to a variance of 1, keeping their mean."}
    )
    whiten_advantages: bool = field(
        default=True, metadata={"help": "Whether to give a batch's advantages a mean of 0 and a variance of 1."}
    )
    missing_eos_penalty: float = field(
        default=0.0, metadata={"help": "What is subtracted from the score of a completion that was cut off."}
    )

    def __post_init__(self) -> None:
        for name in ("kl_coef", "cliprange", "cliprange_value", "vf_coef", "missing_eos_penalty"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} must not be negative")
        if not (0 <= self.gamma <= 1 and 0 <= self.lam <= 1 and self.num_iterations >= 1):
            raise ValueError("gamma and lam must lie between 0 and 1, and num_iterations be at least 1")
        super().__post_init__()


class PpoTrainer(OnlineTrainer, CustomTrainer):
    """Train a policy and a critic with PPO. `train_layers` trains only that many of their top blocks."""

    config_class = PPOConfig
    primary_metric = "reward"

    def __init__(self, value_model: PreTrainedModel | None, train_layers: int | None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.value_model = value_model
        self.train_layers = train_layers
        self._batch: Batch = {}
        # Without a value model, the critic is a linear layer on the policy's last hidden state.
        self.critic = value_model or torch.nn.Linear(self.unwrapped_model.get_output_embeddings().weight.shape[1], 1)
        if not value_model:
            for weight in self.critic.to(self.args.device).parameters():
                torch.nn.init.zeros_(weight)
        if train_layers:
            train_only_top(self.model, train_layers)
        if train_layers and value_model:
            train_only_top(value_model.base_model, train_layers)

    def disables_dropout(self) -> bool:
        return True

    def collate(self, rows: list[dict[str, Any]]) -> list[Prompt]:
        return [self.rollouts.prompts[row["row"]] for row in rows]

    def steps_per_rollout(self) -> int:
        return self.args.num_iterations

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        self.reference = self._reference(job)
        super().set_up(job, undo)
        undo.enter_context(without_dropout(self.critic))
        if isinstance(self.reference, CopiedReference):
            self.attach_engine(self.reference.model, undo)
            if job.hardware.bfloat16:
                hold_in_bfloat16(self.reference.model)
        if self.value_model and (engine := self.attach_engine(self.value_model, undo)):
            engine.reads_last_token = False
        if self.value_model and self.args.activation_checkpointing:
            self.value_model.train().activation_checkpointing_enable()

    def _reference(self, job: TrainingJob) -> CopiedReference | DisabledAdapterReference | SharedTrunkReference:
        """Return the cheapest kind of reference that gives the right numbers for this model."""
        if job.lora is not None:
            return DisabledAdapterReference(self.model)
        if self.train_layers:
            shared_trunk = SharedTrunkReference(self.model, self.train_layers)
            run = partial(outputs_on, token_ids=self.rollouts.prompts[0].token_ids[-PROBE_TOKENS:])
            reason = shared_trunk.why_wrong(run, tolerance(exact=True))
            if not reason:
                return shared_trunk
            job.reporter.note(f"The reference is a whole copy of the model, since {reason}.")
        return CopiedReference(self.model)

    def further_state(self) -> dict[str, torch.Tensor]:
        return {
            f"critic.{name}": weight.data for name, weight in self.critic.named_parameters() if weight.requires_grad
        }

    @override
    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        """Also step the critic, at its own learning rate."""
        optimizer = super().create_optimizer(model)
        rate = self.args.value_learning_rate or self.args.learning_rate
        trained = [weight for weight in self.critic.parameters() if weight.requires_grad]
        optimizer.add_param_group({"params": trained, "lr": rate, "weight_decay": 0.0})
        return optimizer

    @override
    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        """Also clip the critic's gradient, and stop if it is not finite."""
        max_norm = self.args.max_grad_norm if self.args.max_grad_norm > 0 else float("inf")
        self._require_finite("value model's gradient", self.strategy.clip(self.critic, max_norm))
        return super()._get_grad_norm(model, grad_norm)

    def _accumulate(self, *arguments: Any) -> torch.Tensor | None:
        # Activation checkpointing asks for the embeddings' gradient, which would take the backward pass through the
        # frozen blocks.
        if self.train_layers:
            self.model.disable_input_require_grads()
            if self.value_model:
                self.value_model.disable_input_require_grads()
        return super()._accumulate(*arguments)

    @override
    def _prepare_inputs(self, prompts: list[Prompt]) -> Batch:
        """Return the current batch of rollouts, generating a new one every `num_iterations` steps."""
        if self.state.global_step % self.steps_per_rollout() == 0 or not self._batch:
            self.rollouts.check_learning()
            batch = self._scored_rollouts(prompts)
            if self.state.global_step == 0 and self.value_model is None:
                # The values start at the scores' level, so that adding a constant to a reward changes nothing.
                self.critic.bias.data.fill_(batch["scores"].mean())
            self._batch = self._with_advantages(batch)
        return self._batch

    def _scored_rollouts(self, prompts: Sequence[Prompt]) -> Batch:
        """Generate and score a completion for each prompt, and return the scored ones as a padded batch."""
        completions = self.rollouts.play(prompts)
        scores = self.rollouts.total_rewards(prompts, completions)
        scores -= [0.0 if ids[-1] in self.eos_token_ids else self.args.missing_eos_penalty for ids in completions]
        self.rollouts.record_lengths(completions)
        is_scored = ~np.isnan(scores)
        self.record(frac_reward_zero_std=not is_scored.any())
        # If none is scored, one is kept with a weight of 0, so that the step still has a loss.
        scored = np.flatnonzero(is_scored).tolist() or [0]
        batch = padded([completions[index] for index in scored], self.processing_class.pad_token_id)
        batch |= {
            "is_supervised_turn": batch.pop("is_target"),
            "scores": torch.tensor(np.nan_to_num(scores[scored]), dtype=torch.float32),
            "is_scored": torch.tensor(is_scored[scored]),
        }
        return super()._prepare_inputs(batch)

    @torch.no_grad()
    def _with_advantages(self, batch: Batch) -> Batch:
        """Add each token's log-probability, value, return and advantage under the model as it is now."""
        args = self.args
        is_completion = batch["is_supervised_turn"]

        def read(micro_batch: list[int]) -> torch.Tensor:
            rows = select(batch, micro_batch, len(is_completion))
            of_policy, of_reference = self.reference.both(partial(self._predictions, rows))
            per_token = torch.stack([of_policy.log_probs, of_reference.log_probs, self._values(rows, of_policy)], dim=1)
            return per_token.new_zeros(*rows["is_supervised_turn"].shape, 3).index_put(
                (rows["is_supervised_turn"],), per_token
            )

        with evaluating(self.model), self.accelerator.autocast():
            log_probs, reference, values = self.in_micro_batches(self.examples(batch), read).unbind(dim=2)
        self.record(kl=(log_probs - reference).sum(dim=1).mean())
        rewards = token_rewards(batch["scores"], log_probs - reference, is_completion, args.kl_coef)
        if args.whiten_rewards:
            rewards = whitened(rewards, is_completion, keep_mean=True)
        advantages = advantages_of(rewards, values, is_completion, args.gamma, args.lam)
        return batch | {
            "log_probs": log_probs,
            "values": values,
            "returns": advantages + values,
            "advantages": whitened(advantages, is_completion) if args.whiten_advantages else advantages,
        }

    def _predictions(self, batch: Batch, model: torch.nn.Module) -> Predictions:
        ids, mask = batch["input_ids"], batch["attention_mask"]
        return predictions(model, ids, mask, batch["is_supervised_turn"], self.rollouts.generation.temperature or 1)

    def _values(self, batch: Batch, policy: Predictions) -> torch.Tensor:
        """Return the critic's value of the state before each completion token."""
        if self.value_model is None:
            return self.critic(policy.hidden.float())[:, 0].float()
        scores = token_scores(self.value_model, batch["input_ids"], batch["attention_mask"])
        return scores[:, :-1][batch["is_supervised_turn"][:, 1:]]

    def example_weights(self, batch: Batch) -> np.ndarray:
        return (batch["is_supervised_turn"].sum(dim=1) * batch["is_scored"]).cpu().numpy()

    @override
    def compute_loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        old = {
            name: batch[name][batch["is_supervised_turn"]] for name in ("log_probs", "values", "returns", "advantages")
        }
        with self.accelerator.autocast():
            current = self._predictions(batch, model)
            values = self._values(batch, current)
        policy = policy_losses(current.log_probs, old["log_probs"], old["advantages"], self.args.cliprange)
        value = value_losses(values, old["values"], old["returns"], self.args.cliprange_value)
        is_clipped = ((current.log_probs - old["log_probs"]).exp() - 1).abs() > self.args.cliprange
        self.record(policy_loss=policy.mean(), value_loss=value.mean(), entropy=current.entropy.mean())
        self.record(clip_ratio=is_clipped.float().mean())
        return policy.mean() + self.args.vf_coef * value.mean()


def token_rewards(
    scores: torch.Tensor, kl: torch.Tensor, is_supervised_turn: torch.Tensor, kl_coef: float
) -> torch.Tensor:
    """Return each token's reward: a KL penalty at every completion token, plus the completion's score at its last."""
    is_last = is_supervised_turn & (is_supervised_turn.cumsum(dim=1) == is_supervised_turn.sum(dim=1, keepdim=True))
    return scores[:, None] * is_last - kl_coef * kl * is_supervised_turn


def advantages_of(
    rewards: torch.Tensor, values: torch.Tensor, is_supervised_turn: torch.Tensor, gamma: float, lam: float
) -> torch.Tensor:
    """Return each token's advantage, by generalised advantage estimation.

    All tensors are [completions, columns]. After a completion's last token the value is 0.
    A tool's tokens are passed over.
    """
    advantages = torch.zeros_like(values)
    next_value, later = torch.zeros_like(values[:, 0]), torch.zeros_like(values[:, 0])
    for column in reversed(is_supervised_turn.any(dim=0).nonzero().flatten().tolist()):
        is_own = is_supervised_turn[:, column]
        td_errors = rewards[:, column] + gamma * next_value - values[:, column]
        advantages[:, column] = later = torch.where(is_own, td_errors + gamma * lam * later, later)
        next_value = torch.where(is_own, values[:, column], next_value)
    return advantages * is_supervised_turn


def whitened(values: torch.Tensor, is_supervised_turn: torch.Tensor, keep_mean: bool = False) -> torch.Tensor:
    """Scale the completion tokens' values to a variance of 1, and shift their mean to 0 unless `keep_mean` is set."""
    variance, mean = torch.var_mean(values[is_supervised_turn], correction=0)
    return ((values - mean) / (variance + 1e-8).sqrt() + mean * keep_mean) * is_supervised_turn


def policy_losses(log_probs: torch.Tensor, old: torch.Tensor, advantages: torch.Tensor, clip: float) -> torch.Tensor:
    """Return each token's clipped surrogate loss. `old` holds the log-probabilities at rollout time."""
    ratio = (log_probs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_losses(values: torch.Tensor, old: torch.Tensor, returns: torch.Tensor, clip: float) -> torch.Tensor:
    """Return each token's clipped value loss. `old` holds the values at rollout time."""
    clipped = old + (values - old).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2
