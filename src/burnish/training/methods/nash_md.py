"""Nash-MD (Munos et al., 2024), in its policy-gradient form.

The policy plays against a geometric mixture of itself and the reference, and is pushed towards the completions that
win. As in TRL, the KL penalty of a token is its own log-ratio, without those of later tokens.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import TrainingArguments
from typing_extensions import override

from burnish.errors import SettingError
from burnish.sampling.generation import Sampler
from burnish.sampling.mixture import MixedEngine
from burnish.training.batching import Batch
from burnish.training.job import TrainingJob
from burnish.training.rl.rivals import RivalTrainer


@dataclass
class NashMDConfig(TrainingArguments):
    """The `trainer:` settings of a Nash-MD stage."""

    beta: float = field(default=0.01, metadata={"help": "The weight of the KL penalty."})
    mixture_coef: float = field(default=0.5, metadata={"help": "The reference's share of the rival, from 0 to 1."})

    def __post_init__(self) -> None:
        if self.beta < 0 or not 0 <= self.mixture_coef <= 1:
            raise ValueError("beta must be at least 0, and mixture_coef lie between 0 and 1")
        super().__post_init__()


class NashMdTrainer(RivalTrainer):
    """Train with Nash-MD, on rewards."""

    config_class = NashMDConfig
    primary_metric = "reward"

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        super().set_up(job, undo)
        if self.engine is None or self.reference_engine is None or self.engine.recurrent_layers:
            raise SettingError(("model",), "must run on the engine and have no recurrent layers, to be mixed.")
        self._mixture: Any = MixedEngine(self.engine, self.reference_engine, self.as_reference, self.args.mixture_coef)

    @contextmanager
    def rival(self) -> Iterator[Sampler]:
        yield replace(self.rollouts.sampler, engine=self._mixture)

    @override
    def compute_loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        log_probs = self.log_probs(model, batch)
        log_ratios = log_probs.detach() - batch["reference"]
        advantages = batch["preference"][:, None] - 0.5 - self.args.beta * log_ratios
        self.record(kl=log_ratios.sum(dim=1).mean())
        losses = -(advantages * log_probs).sum(dim=1)
        return (losses * batch["is_judged"]).sum() / batch["is_judged"].sum().clamp(min=1)


class JudgedNashMdTrainer(NashMdTrainer):
    """Train with Nash-MD, on a judge's verdicts."""

    primary_metric = "preference"
