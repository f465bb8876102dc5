"""PPO on sampled answers: a clipped policy loss, a value model, and a KL penalty at every token."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel, TrainingArguments
from trl.trainer.utils import pad

from burnish.engine.positions import Predictions, predictions, token_scores
from burnish.models.outputs import PROBE_TOKENS, evaluating, outputs_on, remove_dropout, tolerance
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
from burnish.training.rl.trainer import OnlineTrainer
from burnish.training.trainer import CustomTrainer


@dataclass
class PPOConfig(TrainingArguments):
    learning_rate: float = 3e-6
    value_learning_rate: float | None = None  # by default, the policy's
    num_iterations: int = 2  # optimiser steps on each batch of answers
    kl_coef: float = 0.05
    cliprange: float = 0.2
    cliprange_value: float = 0.2
    vf_coef: float = 0.1
    gamma: float = 1.0
    lam: float = 0.95
    whiten_rewards: bool = False
    whiten_advantages: bool = True
    missing_eos_penalty: float = 0.0  # taken from the score of an answer that was cut off

    def __post_init__(self) -> None:
        for name in ("kl_coef", "cliprange", "cliprange_value", "vf_coef", "missing_eos_penalty"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} must not be negative")
        if not (0 <= self.gamma <= 1 and 0 <= self.lam <= 1 and self.num_iterations >= 1):
            raise ValueError("gamma and lam must lie between 0 and 1, and num_iterations be at least 1")
        super().__post_init__()


class PpoTrainer(OnlineTrainer, CustomTrainer):
    config_class = PPOConfig
    primary_metric = "reward"

    def __init__(self, value_model: PreTrainedModel | None, train_layers: int | None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.value_model, self.train_layers = value_model, train_layers
        self._batch: Batch = {}
        # Without a model of its own, the value is read from the policy's last hidden state.
        self.critic = value_model or torch.nn.Linear(self.unwrapped_model.get_output_embeddings().weight.shape[1], 1)
        for weight in () if value_model else self.critic.to(self.args.device).parameters():
            torch.nn.init.zeros_(weight)
        if train_layers:
            train_only_top(self.model, train_layers)
        if train_layers and value_model:
            train_only_top(value_model.base_model, train_layers)
        for model in (self.model, self.critic):
            remove_dropout(model)

    def collate(self, rows: list[dict[str, Any]]) -> list[Prompt]:
        return [self.rollouts.prompts[row["row"]] for row in rows]

    def steps_per_rollout(self) -> int:
        return self.args.num_iterations

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        self.reference = self._reference(job)
        super().set_up(job, undo)
        if isinstance(self.reference, CopiedReference):
            self.attach_engine(self.reference.model, undo)
            if job.hardware.bfloat16:
                hold_in_bfloat16(self.reference.model)
        if self.value_model and (engine := self.attach_engine(self.value_model, undo)):
            engine.reads_last_token = False
        if self.value_model and self.args.activation_checkpointing:
            self.value_model.train().activation_checkpointing_enable()

    def _reference(self, job: TrainingJob) -> CopiedReference | DisabledAdapterReference | SharedTrunkReference:
        if job.lora is not None:
            return DisabledAdapterReference(self.model)
        if self.train_layers:
            branch = SharedTrunkReference(self.model, self.train_layers)
            run = partial(outputs_on, token_ids=self.rollouts.prompts[0].token_ids[-PROBE_TOKENS:])
            if not (reason := branch.why_wrong(run, tolerance(exact=True))):
                return branch
            job.reporter.note(f"The reference is a whole copy of the model, since {reason}.")
        return CopiedReference(self.model)

    def further_state(self) -> dict[str, torch.Tensor]:
        return {f"critic.{name}": x.data for name, x in self.critic.named_parameters() if x.requires_grad}

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        optimizer, rate = super().create_optimizer(model), self.args.value_learning_rate or self.args.learning_rate
        trained = [weight for weight in self.critic.parameters() if weight.requires_grad]
        optimizer.add_param_group({"params": trained, "lr": rate, "weight_decay": 0.0})
        return optimizer

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        most = self.args.max_grad_norm if self.args.max_grad_norm > 0 else float("inf")
        self._require_finite("value model's gradient", self.strategy.clip(self.critic, most))
        return super()._get_grad_norm(model, grad_norm)

    def _accumulate(self, *arguments: Any) -> torch.Tensor | None:
        # Checkpointing asks for the embeddings' gradient, which would take the backward pass through the trunk.
        for model in filter(None, (self.model, self.value_model) if self.train_layers else ()):
            model.disable_input_require_grads()
        return super()._accumulate(*arguments)

    def _prepare_inputs(self, prompts: list[Prompt]) -> Batch:
        if self.state.global_step % self.steps_per_rollout() == 0 or not self._batch:
            self.rollouts.check_learning()
            self._batch = self._with_advantages(self._scored_answers(prompts))
        return self._batch

    def _scored_answers(self, prompts: Sequence[Prompt]) -> Batch:
        answers = self.rollouts.generate([prompt.token_ids for prompt in prompts]).completions
        scores = self.rollouts.total_rewards(prompts, answers)
        scores -= [self.args.missing_eos_penalty * (ids[-1] not in self.eos_token_ids) for ids in answers]
        self.rollouts.record_lengths(answers)
        is_scored = ~np.isnan(scores)
        self.record(frac_reward_zero_std=not is_scored.any())
        # If none is scored, one stays without weight, so that the step still has a loss.
        scored = np.flatnonzero(is_scored).tolist() or [0]
        rows = [torch.tensor(prompts[index].token_ids + answers[index]) for index in scored]
        starts = torch.tensor([[len(prompts[index].token_ids)] for index in scored])
        mask = pad([torch.ones_like(row) for row in rows], 0)
        batch = {
            "input_ids": pad(rows, self.processing_class.pad_token_id),
            "attention_mask": mask,
            "is_answer": mask.bool() & (torch.arange(mask.shape[1]) >= starts),
            "scores": torch.tensor(np.nan_to_num(scores[scored]), dtype=torch.float32),
            "is_scored": torch.tensor(is_scored[scored]),
        }
        return super()._prepare_inputs(batch)

    @torch.no_grad()
    def _with_advantages(self, batch: Batch) -> Batch:
        args, is_answer = self.args, batch["is_answer"]

        def read(part: list[int]) -> torch.Tensor:
            rows = select(batch, part, len(is_answer))
            ours, theirs = self.reference.both(partial(self._predictions, rows))
            found = torch.stack([ours.log_probs, theirs.log_probs, self._values(rows, ours)], dim=1)
            return found.new_zeros(*rows["is_answer"].shape, 3).index_put((rows["is_answer"],), found)

        with evaluating(self.model), self.accelerator.autocast():
            log_probs, reference, values = self.in_micro_batches(self.examples(batch), read).unbind(dim=2)
        self.record(kl=(log_probs - reference).sum(dim=1).mean())
        rewards = token_rewards(batch["scores"], log_probs - reference, is_answer, args.kl_coef)
        if args.whiten_rewards:
            rewards = whitened(rewards, is_answer, keep_mean=True)
        advantages = advantages_of(rewards, values, is_answer, args.gamma, args.lam)
        return batch | {
            "log_probs": log_probs,
            "values": values,
            "returns": advantages + values,
            "advantages": whitened(advantages, is_answer) if args.whiten_advantages else advantages,
        }

    def _predictions(self, batch: Batch, model: torch.nn.Module) -> Predictions:
        ids, mask = batch["input_ids"], batch["attention_mask"]
        return predictions(model, ids, mask, batch["is_answer"], self.rollouts.generation.temperature or 1)

    def _values(self, batch: Batch, policy: Predictions) -> torch.Tensor:
        """Of the state before each token of the answers."""
        if self.value_model is None:
            return self.critic(policy.hidden.float())[:, 0].float()
        scores = token_scores(self.value_model, batch["input_ids"], batch["attention_mask"])
        return scores[:, :-1][batch["is_answer"][:, 1:]]

    def example_weights(self, batch: Batch) -> np.ndarray:
        return (batch["is_answer"].sum(dim=1) * batch["is_scored"]).cpu().numpy()

    def compute_loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        old = {name: batch[name][batch["is_answer"]] for name in ("log_probs", "values", "returns", "advantages")}
        with self.accelerator.autocast():
            now = self._predictions(batch, model)
            values = self._values(batch, now)
        policy = policy_losses(now.log_probs, old["log_probs"], old["advantages"], self.args.cliprange)
        value = value_losses(values, old["values"], old["returns"], self.args.cliprange_value)
        is_clipped = ((now.log_probs - old["log_probs"]).exp() - 1).abs() > self.args.cliprange
        self.record(policy_loss=policy.mean(), value_loss=value.mean(), entropy=now.entropy.mean())
        self.record(clip_ratio=is_clipped.float().mean())
        return policy.mean() + self.args.vf_coef * value.mean()


def token_rewards(scores: torch.Tensor, kl: torch.Tensor, is_answer: torch.Tensor, kl_coef: float) -> torch.Tensor:
    """A penalty at every token of an answer, and its score at the last."""
    is_last = is_answer & (is_answer.cumsum(dim=1) == is_answer.sum(dim=1, keepdim=True))
    return scores[:, None] * is_last - kl_coef * kl * is_answer


def advantages_of(
    rewards: torch.Tensor, values: torch.Tensor, is_answer: torch.Tensor, gamma: float, lam: float
) -> torch.Tensor:
    """All are [answers, columns]. After an answer's last token the value is 0."""
    values = values * is_answer
    surprises = (rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values) * is_answer
    advantages, later = torch.zeros_like(surprises), torch.zeros_like(surprises[:, 0])
    for column in reversed(is_answer.any(dim=0).nonzero().flatten().tolist()):
        advantages[:, column] = later = surprises[:, column] + gamma * lam * later
    return advantages * is_answer


def whitened(values: torch.Tensor, is_answer: torch.Tensor, keep_mean: bool = False) -> torch.Tensor:
    variance, mean = torch.var_mean(values[is_answer], correction=0)
    return ((values - mean) / (variance + 1e-8).sqrt() + mean * keep_mean) * is_answer


def policy_losses(log_probs: torch.Tensor, old: torch.Tensor, advantages: torch.Tensor, clip: float) -> torch.Tensor:
    ratio = (log_probs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_losses(values: torch.Tensor, old: torch.Tensor, returns: torch.Tensor, clip: float) -> torch.Tensor:
    near = old + (values - old).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (near - returns).square()) / 2
