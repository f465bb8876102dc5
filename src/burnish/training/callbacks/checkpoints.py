"""Save checkpoints during training, and find the one to resume from."""

import os
import shutil
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from burnish.system.storage import read_json, write_json
from burnish.training.trainer import BaseTrainer

# Written last, with the size of every other file. A checkpoint is complete only if its files match it.
_SIZES = "complete.json"
# Unless the recipe sets an interval, checkpoints are this many times a save's duration apart, and at least this long.
_WORK_PER_SAVE = 20
_LEAST_SECONDS = 120
# To estimate a save until one has been timed: a weight and Adam's two moments, written to a slow disk.
_BYTES_PER_WEIGHT = 12
_BYTES_PER_SECOND = 200e6


class CheckpointCallback(TrainerCallback):
    """Save a checkpoint when one is due, and stop training between steps if the stage is interrupted."""

    def __init__(self, trainer: BaseTrainer) -> None:
        self.trainer = trainer
        self.job = trainer.job
        self.saved_step = 0
        self._saved_at = time.monotonic()
        trained = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
        self._save_seconds = trained * _BYTES_PER_WEIGHT / _BYTES_PER_SECOND

    def newest(self) -> str | None:
        """Return the newest complete checkpoint's folder, or None. Incomplete newer ones are deleted."""
        world, folder = self.job.world, self.job.checkpoints
        checkpoints = world.broadcast(lambda: [(path.name, _is_whole(path)) for path in _newest_first(folder)])
        for name, is_whole in checkpoints:
            if is_whole:
                self.saved_step = _step(folder / name)
                self.job.reporter.note(f"Resuming from step {self.saved_step}.")
                return str(folder / name)
            self.job.reporter.note(f"Skipping the checkpoint of step {_step(folder / name)}, which is not whole.")
            world.remove(folder / name)
        return None

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self.trainer.can_resume_here():
            self.job.world.stop_together(self.job.watch.check)
            if self.job.world.broadcast(self._is_due):
                self.save()

    def _is_due(self) -> bool:
        resources = self.job.resources
        steps = self.trainer.state.global_step - self.saved_step
        is_late = time.monotonic() - self._saved_at >= self.interval()
        return is_late or steps >= (resources.checkpoint_steps or float("inf"))

    def interval(self) -> float:
        """Return the seconds between checkpoints: the recipe's, or enough that saving takes about 5% of the time."""
        if "checkpoint_minutes" in self.job.resources.model_fields_set:
            return 60 * self.job.resources.checkpoint_minutes
        return max(_LEAST_SECONDS, _WORK_PER_SAVE * self._save_seconds)

    def save(self) -> None:
        """Save the current step unless it is saved already, and delete older checkpoints. Every rank calls this."""
        step = self.trainer.state.global_step
        world = self.job.world
        if step <= self.saved_step:
            return
        folder = self.job.checkpoints / f"checkpoint-{step}"
        started = time.monotonic()
        try:
            self.trainer._save_checkpoint(self.trainer.model, None)
            world.wait()
            for file in _files(folder):
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            world.publish(folder)
            sizes = {name: size for of_rank in world.gather(_sizes(folder)) for name, size in of_rank.items()}
            world.broadcast(lambda: write_json(folder / _SIZES, sizes))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        world.publish(folder / _SIZES)
        self.saved_step = step
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - started
        names = world.broadcast(lambda: [path.name for path in _newest_first(self.job.checkpoints)])
        for old in names[max(1, self.job.resources.keep_checkpoints) :]:
            world.remove(self.job.checkpoints / old)


def _is_whole(checkpoint: Path) -> bool:
    return (checkpoint / _SIZES).is_file() and read_json(checkpoint / _SIZES) == _sizes(checkpoint)


def _files(checkpoint: Path) -> list[Path]:
    return [file for file in checkpoint.rglob("*") if file.is_file() and file.name != _SIZES]


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("checkpoint-*"), key=_step, reverse=True)


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def _sizes(checkpoint: Path) -> dict[str, int]:
    return {str(file.relative_to(checkpoint)): file.stat().st_size for file in _files(checkpoint)}
