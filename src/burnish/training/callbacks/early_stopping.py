"""Validate during training, stop early, and set aside the weights of the steps that the stage keeps."""

from collections.abc import Iterator
from math import ceil
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from burnish.core.world import World
from burnish.training.callbacks.checkpoints import CheckpointCallback
from burnish.training.trainer import BaseTrainer

_VALIDATIONS = 10


class ValidationCallback(TrainerCallback):
    """It has no state of its own: a resumed run finds the earlier figures in the trainer's log."""

    def __init__(self, trainer: BaseTrainer, checkpoints: CheckpointCallback) -> None:
        self.trainer, self.checkpoints, self.job = trainer, checkpoints, trainer.job
        self.folder, self.name = trainer.job.checkpoints.with_name("kept"), f"validation/{trainer.primary_metric}"

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step, validation = state.global_step, self.job.validation
        if step in self._spaced_steps():
            self._save(step)
        if validation is None or (
            step % (validation.every or ceil(state.max_steps / _VALIDATIONS)) and step < state.max_steps
        ):
            return
        # The first rank's figure, so that rounding cannot make the ranks decide differently.
        figures = self._figures() | {step: self.job.world.gather(self.trainer.validate())[0]}
        self.trainer._metrics["train"][self.name].append(figures[step])
        if (best := self._best(figures)) == step and validation.keep == "best":
            self._save(step)
            # A kill would take training back to the last checkpoint, and to what was best by then.
            earlier = {one: figure for one, figure in figures.items() if one <= self.checkpoints.saved_step}
            needed = {step, *self._spaced_steps(), self._best(earlier) if earlier else step}
            for one in sorted(figures.keys() - needed):
                self.job.world.remove(self.folder / str(one))
        if validation.patience and sum(one > best for one in figures) >= validation.patience and step < state.max_steps:
            self.job.reporter.note(f"Stopping at step {step}, since {self.name} has not improved since step {best}.")
            control.should_training_stop = True

    def kept_steps(self) -> Iterator[int]:
        """While each is given, the model has its weights. Afterwards it has those that the stage ends with."""
        last, final = self.trainer.state.global_step, self.final_step()
        steps = [step for step in self._spaced_steps() if step <= last]
        if steps and final == last:
            self._save(last)
        for step in steps:
            self._load(step)
            yield step
        if steps or final != last:
            self._load(final)

    def final_step(self) -> int:
        keeps_best = self.job.validation is not None and self.job.validation.keep == "best"
        return self._best(self._figures()) if keeps_best else self.trainer.state.global_step

    def metrics(self) -> dict[str, float]:
        return (
            {"kept_step": self.final_step(), self.name: self._figures()[self.final_step()]}
            if self.job.validation
            else {}
        )

    def _spaced_steps(self) -> list[int]:
        count, steps = self.job.keep_checkpoints, self.trainer.state.max_steps
        return sorted({ceil(steps * part / (count + 1)) for part in range(1, count + 1)})

    def _figures(self) -> dict[int, float]:
        return {logs["step"]: logs[self.name] for logs in self.trainer.state.log_history if self.name in logs}

    def _best(self, figures: dict[int, float]) -> int:
        """Of equals, the earliest."""
        return (min if self.trainer.primary_metric == "loss" else max)(figures, key=figures.__getitem__)

    def _save(self, step: int) -> None:
        # What an interrupted run left of this step may be in another layout.
        self.job.world.remove(folder := self.folder / str(step))
        self.trainer._save(str(folder))
        self.job.world.publish(folder)

    def _load(self, step: int) -> None:
        self.job.world.fetch(folder := self.folder / str(step))
        self.trainer._load_from_checkpoint(str(folder))


class SyncStopCallback(TrainerCallback):
    """It comes after the others."""

    def __init__(self, world: World) -> None:
        self.world = world

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        wishes = self.world.gather((control.should_training_stop, control.should_epoch_stop))
        control.should_training_stop, control.should_epoch_stop = map(any, zip(*wishes, strict=True))

    on_log = on_epoch_end = on_step_end
