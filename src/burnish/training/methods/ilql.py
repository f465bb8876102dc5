"""Implicit language Q-learning (ILQL; Snell et al., 2022), on completions that each have a reward.

The paper keeps the Q and value heads, and adds their advantage to the logits as it decodes. Here the heads are
dropped after training, so that the output is a plain model. As in implicit Q-learning, the model instead learns each
token with the weight exp(beta * advantage). The heads are linear, and Q learns lambda-returns: with the paper's
one-step targets, a short run ends before the reward has reached a completion's early tokens.
"""

import copy
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy, layer_norm
from transformers import TrainingArguments
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from typing_extensions import override

from burnish.data.tokenization.encoder import IGNORED
from burnish.engine.positions import predictions
from burnish.training.batching import Batch
from burnish.training.job import TrainingJob
from burnish.training.trainer import CustomTrainer

_MOST_WEIGHT = 20.0


@dataclass
class ILQLConfig(TrainingArguments):
    """The `trainer:` settings of an ILQL stage."""

    beta: float = field(default=3.0, metadata={"help": "How strongly a token's advantage weights it. 0 is SFT."})
    tau: float = field(default=0.7, metadata={"help": "The expectile of Q that the value learns, from 0.5 to 1."})
    gamma: float = field(default=0.99, metadata={"help": "The discount factor for each token, from 0 to 1."})
    lam: float = field(default=0.9, metadata={"help": "The lambda of Q's targets, from 0 (the paper's) to 1."})
    cql_scale: float = field(default=0.1, metadata={"help": "The weight of the loss that lowers unseen tokens' Q."})
    target_rate: float = field(default=0.2, metadata={"help": "How far each step moves the target Q heads."})
    head_learning_rate: float = field(default=3e-3, metadata={"help": "The heads' initial learning rate."})

    def __post_init__(self) -> None:
        if not (0.5 <= self.tau < 1 and 0 <= self.gamma <= 1 and 0 <= self.lam <= 1 and 0 < self.target_rate <= 1):
            raise ValueError("tau must lie between 0.5 and 1, and gamma, lam and target_rate between 0 and 1")
        if min(self.beta, self.cql_scale) < 0 or self.head_learning_rate <= 0:
            raise ValueError("beta and cql_scale must be at least 0, and head_learning_rate above 0")
        super().__post_init__()


class IlqlTrainer(CustomTrainer):
    """Train two Q heads, a value head, and the model on the advantages that they give."""

    config_class = ILQLConfig

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        rewards = np.array(self.train_dataset["reward"])
        self._mean, self._spread = rewards.mean(), rewards.std()
        vocabulary, width = self.unwrapped_model.get_output_embeddings().weight.shape
        sizes = {"value": 1, "q1": vocabulary, "q2": vocabulary}
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.args.seed)
            self.heads = torch.nn.ModuleDict({name: torch.nn.Linear(width, size) for name, size in sizes.items()})
        for weight in self.heads.to(self.args.device).parameters():
            weight.data *= 0.1
        self.targets = copy.deepcopy(self.heads).requires_grad_(False)

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        super().set_up(job, undo)
        if not self._spread:
            job.reporter.note("Every row has the same `reward`, so no completion is preferred.")

    def collate(self, rows: list[dict[str, Any]]) -> Batch:
        batch = DataCollatorForLanguageModeling(self.processing_class.pad_token_id)(rows)
        rewards = [(row["reward"] - self._mean) / (self._spread or 1) for row in rows]
        return batch | {"reward": torch.tensor(rewards, dtype=torch.float32)}

    def example_weights(self, batch: Batch) -> np.ndarray:
        return (batch["labels"][:, 1:] != IGNORED).sum(dim=1).cpu().numpy()

    def further_state(self) -> dict[str, torch.Tensor]:
        modules = {"heads": self.heads, "targets": self.targets}
        return {name: weight.data for key, one in modules.items() for name, weight in one.named_parameters(key)}

    @override
    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        """Also step the heads, at their own learning rate."""
        optimizer = super().create_optimizer(model)
        group = {"params": list(self.heads.parameters()), "lr": self.args.head_learning_rate, "weight_decay": 0.0}
        optimizer.add_param_group(group)
        return optimizer

    def prepare_full_batch(self, batch: Batch) -> Batch:
        """Move the target heads towards the heads, once in each step."""
        if self.model.training:
            for target, weight in zip(self.targets.parameters(), self.heads.parameters(), strict=True):
                target.lerp_(weight.data, self.args.target_rate)
        return batch

    @override
    def compute_loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        is_action = batch["labels"] != IGNORED
        with self.accelerator.autocast():
            policy = predictions(model, batch["input_ids"], batch["attention_mask"], is_action)
        actions, counts = batch["input_ids"][:, 1:][is_action[:, 1:]], is_action[:, 1:].sum(dim=1)
        # Scaled so that one step of the heads changes their outputs by about as much at any width.
        states = layer_norm(policy.hidden.float(), policy.hidden.shape[-1:]) / policy.hidden.shape[-1] ** 0.5
        is_last = torch.zeros_like(actions, dtype=torch.bool).index_fill(0, counts.cumsum(0) - 1, True)
        rewards = batch["reward"].repeat_interleave(counts)

        values = self.heads["value"](states)[:, 0]
        target_q = torch.minimum(*(self._q_of(self.targets[name], states.detach(), actions) for name in ("q1", "q2")))
        all_q = [self.heads[name](states) for name in ("q1", "q2")]
        losses = ilql_losses(self.args, policy.log_probs, all_q, target_q, values, actions, rewards, is_last)
        self.record(**losses)
        return losses["q_loss"] + losses["value_loss"] + self.args.cql_scale * losses["cql_loss"] + losses["lm_loss"]

    @staticmethod
    def _q_of(head: Any, states: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return (head.weight[actions] * states).sum(dim=1) + head.bias[actions]


def ilql_losses(
    config: Any,
    log_probs: torch.Tensor,
    all_q: list[torch.Tensor],
    target_q: torch.Tensor,
    values: torch.Tensor,
    actions: torch.Tensor,
    rewards: torch.Tensor,
    is_last: torch.Tensor,
) -> dict[str, torch.Tensor]:
    """Return the four losses, each a mean over tokens. Each tensor has a row for each token, sequence after sequence.

    A sequence's reward comes with its last token.
    """
    returns, next_values = rewards.tolist(), values.roll(-1).tolist()
    for token in reversed((~is_last).nonzero().flatten().tolist()):
        returns[token] = config.gamma * ((1 - config.lam) * next_values[token] + config.lam * returns[token + 1])
    backups = values.new_tensor(returns)
    advantages = target_q - values
    weights = (config.beta * advantages.detach()).exp().clamp(max=_MOST_WEIGHT)
    return {
        "q_loss": torch.stack([(q.gather(1, actions[:, None])[:, 0] - backups).square().mean() for q in all_q]).sum(),
        "value_loss": (torch.where(advantages > 0, config.tau, 1 - config.tau) * advantages.square()).mean(),
        "cql_loss": torch.stack([cross_entropy(q, actions) for q in all_q]).sum(),
        "lm_loss": -(weights * log_probs).mean(),
    }
