"""Exploratory preference optimisation (XPO; Xie et al., 2024).

It is online DPO on a completion of the policy's and one of the reference's, plus a term that lowers the probability of
the reference's. Unlike TRL, which counts a tie as the policy's win, a tie has only that term.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch.nn.functional import logsigmoid
from transformers import TrainingArguments
from typing_extensions import override

from burnish.sampling.generation import Sampler
from burnish.training.batching import Batch
from burnish.training.rl.rivals import RivalTrainer


@dataclass
class XPOConfig(TrainingArguments):
    """The `trainer:` settings of an XPO stage."""

    beta: float = field(default=0.1, metadata={"help": "The scale of the log-ratio to the reference, as in DPO."})
    alpha: float = field(default=1e-5, metadata={"help": "The weight of the term that rewards exploration."})

    def __post_init__(self) -> None:
        if self.beta <= 0 or self.alpha < 0:
            raise ValueError("beta must be above 0, and alpha at least 0")
        super().__post_init__()


class XpoTrainer(RivalTrainer):
    """Train with XPO, on rewards."""

    config_class = XPOConfig
    primary_metric = "reward"
    sides = 2

    @contextmanager
    def rival(self) -> Iterator[Sampler]:
        with self.as_reference():
            yield replace(self.rollouts.sampler, model=self.reference, engine=self.reference_engine)

    @override
    def compute_loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        log_probs = self.log_probs(model, batch).sum(dim=1)
        own, rival = (log_probs - batch["reference"].sum(dim=1)).chunk(2)
        winner = (batch["preference"] - 0.5).sign()
        losses = -logsigmoid(self.args.beta * winner * (own - rival)) + self.args.alpha * log_probs.chunk(2)[1]
        self.record(kl=own.mean())
        return (losses * batch["is_judged"]).sum() / batch["is_judged"].sum().clamp(min=1)


class JudgedXpoTrainer(XpoTrainer):
    """Train with XPO, on a judge's verdicts."""

    primary_metric = "preference"
