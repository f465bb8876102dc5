"""Hand a `Trainer`'s placing of the model, its optimiser and its checkpoints to a strategy."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME

from burnish.training import state_files
from burnish.training.job import Job
from burnish.training.strategy import Strategy


def is_placed_late(args: TrainingArguments) -> bool:
    """`Job.is_placed_late`, for a constructor, which has no job yet."""
    return getattr(args, "is_placed_late", False)


class Placed(Trainer):
    job: Job
    strategy: Strategy
    optimizer: Any

    def further_state(self) -> dict[str, torch.Tensor]:
        """What training changes besides the model, and so a checkpoint must hold."""
        return {}

    def companions(self) -> list[PreTrainedModel]:
        """The frozen models that the loss reads, which FSDP shards too."""
        return []

    def share_random_state(self) -> None:
        """Before anything that the ranks must draw alike."""
        torch.set_rng_state(self.job.team.from_first(torch.get_rng_state))

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        # TRL would have it move a teacher to the device whole.
        self.accelerator.device_placement = not is_placed_late(self.args)

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        if not is_placed_late(self.args):
            super()._move_model_to_device(model, device)

    def is_world_process_zero(self) -> bool:
        """By which callbacks know whether to write."""
        return "job" not in vars(self) or self.job.team.is_first

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        self.strategy.settle()
        return super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """The last call before a checkpoint's optimiser is loaded."""
        stepping = self.strategy.stepping(self.optimizer, self.args.max_grad_norm)
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        self.optimizer = stepping
        return scheduler

    def _save(self, output_dir: str, state_dict: Any = None) -> None:
        """Transformers renames some weights when it saves, and then skips them with a warning when it resumes."""
        state_files.save_weights(self._changing(), Path(output_dir), self.job.team)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._save(str(folder := self.job.checkpoints / f"checkpoint-{self.state.global_step}"))
        self.strategy.save_optimizer(self.optimizer, folder)
        if self.job.team.is_first:
            torch.save(self.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)
            self._save_rng_state(str(folder))
            self.state.save_to_json(folder / TRAINER_STATE_NAME)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        state_files.load_weights(self._changing(), Path(resume_from_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        self.strategy.load_optimizer(self.optimizer, Path(checkpoint))
        self.lr_scheduler.load_state_dict(torch.load(f"{checkpoint}/{SCHEDULER_NAME}", weights_only=True))

    def _changing(self) -> dict[str, torch.Tensor]:
        return self.changing_in_model() | self.further_state()

    def changing_in_model(self) -> dict[str, torch.Tensor]:
        self.strategy.settle()
        stored = self.model.state_dict().keys()
        trained = {name: weight.data for name, weight in self.model.named_parameters() if weight.requires_grad}
        buffers = {name: buffer for name, buffer in self.model.named_buffers() if name in stored}
        return trained | buffers
