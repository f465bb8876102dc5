"""Save and find the points from which training can go on."""

import os
import shutil
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from burnish.storage import read_json, write_json
from burnish.training.adapter import Adapter

_SIZES = "complete.json"


class Checkpoints(TrainerCallback):
    def __init__(self, trainer: Adapter) -> None:
        self.trainer, self.job = trainer, trainer.job
        self.saved_step = 0
        self._saved_at = time.monotonic()

    def newest(self) -> str | None:
        for folder in _newest_first(self.job.checkpoints):
            if (folder / _SIZES).is_file() and read_json(folder / _SIZES) == _sizes(folder):
                self.saved_step = _step(folder)
                self.job.reporter.note(f"Resuming from step {self.saved_step}.")
                return str(folder)
            self.job.reporter.note(f"Skipping the checkpoint of step {_step(folder)}, which is not whole.")
            shutil.rmtree(folder)
        return None

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self.trainer.can_resume_here():
            self.job.watch.check()
            resources = self.job.resources
            steps = self.trainer.state.global_step - self.saved_step
            minutes = (time.monotonic() - self._saved_at) / 60
            if minutes >= resources.checkpoint_minutes or steps >= (resources.checkpoint_steps or float("inf")):
                self.save()

    def save(self) -> None:
        step = self.trainer.state.global_step
        if step <= self.saved_step:
            return
        folder = self.job.checkpoints / f"checkpoint-{step}"
        try:
            self.trainer._save_checkpoint(self.trainer.model, None)
            for file in folder.iterdir():
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            write_json(folder / _SIZES, _sizes(folder))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self.saved_step, self._saved_at = step, time.monotonic()
        for old in _newest_first(self.job.checkpoints)[max(1, self.job.resources.keep_checkpoints) :]:
            shutil.rmtree(old)


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("checkpoint-*"), key=_step, reverse=True)


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def _sizes(checkpoint: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in checkpoint.iterdir() if file.name != _SIZES}
