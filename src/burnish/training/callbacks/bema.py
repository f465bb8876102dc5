"""Keep a bias-corrected moving average of the weights (BEMA; Block and Zhang, 2025).

TRL's callback holds a second model and saves it apart. This holds only tensors, which checkpoints include.
"""

from typing import Any

import torch
from transformers import TrainerCallback, TrainerState
from trl.trainer.callbacks import SyncRefModelCallback

from burnish.core.variant_settings import Bema
from burnish.training.trainer import BaseTrainer


class BemaCallback(TrainerCallback):
    """Update the average, and put it into the model at the end or into the reference as that is synced."""

    def __init__(self, trainer: BaseTrainer, settings: Bema) -> None:
        """Create it before a checkpoint is loaded, while the model is still the stage's input."""
        self.trainer = trainer
        self.settings = settings
        self.start = {name: weight.clone() for name, weight in self._trained().items()}
        self.average = {name: weight.clone() for name, weight in self.start.items()}
        trainer.callback_state |= {f"bema.{name}": weight for name, weight in self.average.items()}
        if settings.target == "reference":
            trainer.remove_callback(SyncRefModelCallback)

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        step, settings = state.global_step, self.settings
        if step % settings.every == 0:
            for name, weight in self._trained().items():
                self.average[name].lerp_(weight, (settings.lag + step) ** -settings.ema_power)
        if settings.target == "reference" and step % args.ref_model_sync_steps == 0:
            self._write(dict(self.trainer.ref_model.named_parameters()), step)

    def on_train_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        if self.settings.target == "weights":
            self._write(self._trained(), state.global_step)

    @torch.no_grad()
    def _write(self, targets: dict[str, torch.Tensor], step: int) -> None:
        correction = (self.settings.lag + step) ** -self.settings.bias_power
        for name, weight in self._trained().items():
            targets[name].copy_(self.average[name] + correction * (weight - self.start[name]))

    def _trained(self) -> dict[str, torch.Tensor]:
        self.trainer.strategy.reshard()
        return {name: weight.data for name, weight in self.trainer.model.named_parameters() if weight.requires_grad}
