"""Validate during training, stop early, and set aside the weights of the steps that the stage keeps."""

from collections.abc import Iterator
from math import ceil
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from burnish.core.world import World
from burnish.training.callbacks.checkpoints import CheckpointCallback
from burnish.training.trainer import BaseTrainer

_VALIDATIONS = 10  # in a run, unless the recipe sets `validation.every`


class ValidationCallback(TrainerCallback):
    """Validate, stop early, and save the weights of the best step and of the steps that `keep_checkpoints` asks for.

    It needs no checkpoint: a resumed run finds the earlier validation scores in the trainer's log.
    """

    def __init__(self, trainer: BaseTrainer, checkpoints: CheckpointCallback) -> None:
        self.trainer = trainer
        self.checkpoints = checkpoints
        self.job = trainer.job
        self.folder = trainer.job.checkpoints.with_name("kept")
        self.name = f"validation/{trainer.primary_metric}"
        self.initial_score: float | None = None

    def validate_input(self) -> None:
        """Validate at step 0, for comparison. Call it before a checkpoint is loaded. That step is never kept."""
        if self.job.validation:
            self.initial_score = self._validate()
            self.job.reporter.metrics({self.name: self.initial_score}, 0)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step = state.global_step
        validation = self.job.validation
        if step in self._spaced_steps():
            self._save(step)
        if validation is None:
            return
        is_last_step = step >= state.max_steps
        every = validation.every or ceil(state.max_steps / _VALIDATIONS)
        if step % every != 0 and not is_last_step:
            return

        scores = self._scores()
        scores[step] = self._validate()
        self.trainer._metrics["train"][self.name].append(scores[step])
        best = self._best(scores)
        if best == step and validation.keep == "best":
            self._save(step)
            self._remove_superseded(step, scores)
        validations_since_best = sum(validated > best for validated in scores)
        if validation.patience and validations_since_best >= validation.patience and not is_last_step:
            self.job.reporter.note(f"Stopping at step {step}, since {self.name} has not improved since step {best}.")
            control.should_training_stop = True

    def on_train_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Validate the last weights, if training was stopped between two validations or BEMA has replaced them."""
        is_averaged = self.job.bema is not None and self.job.bema.target == "weights"
        if self.job.validation and (is_averaged or state.global_step not in self._scores()):
            state.log_history.append({"step": state.global_step, self.name: self._validate()})

    def _validate(self) -> float:
        # Every rank takes the main process's score, so that rounding cannot make them decide differently.
        return self.job.world.gather(self.trainer.validate())[0]

    def _remove_superseded(self, best: int, scores: dict[int, float]) -> None:
        """Delete the saved weights of earlier best steps that cannot be needed again."""
        needed = {best, *self._spaced_steps()}
        # A kill would take training back to the last checkpoint, and so to the step that was best by then.
        checkpointed = {step: score for step, score in scores.items() if step <= self.checkpoints.saved_step}
        if checkpointed:
            needed.add(self._best(checkpointed))
        for step in sorted(scores.keys() - needed):
            self.job.world.remove(self.folder / str(step))

    def kept_steps(self) -> Iterator[int]:
        """Yield each step that is kept as a model, with its weights loaded. Then load the weights of `final_step`."""
        last = self.trainer.state.global_step
        final = self.final_step()
        steps = [step for step in self._spaced_steps() if step <= last]
        if steps and final == last:
            self._save(last)
        for step in steps:
            self._load(step)
            yield step
        if steps or final != last:
            self._load(final)

    def final_step(self) -> int:
        """Return the step whose weights the stage ends with: the best validated one, or the last."""
        keeps_best = self.job.validation is not None and self.job.validation.keep == "best"
        return self._best(self._scores()) if keeps_best else self.trainer.state.global_step

    def metrics(self) -> dict[str, float]:
        """Return the final step, its validation score and that of step 0, or nothing if the stage does not validate."""
        if self.initial_score is None:
            return {}
        step = self.final_step()
        initial_name = f"validation/initial_{self.trainer.primary_metric}"
        return {"kept_step": step, initial_name: self.initial_score, self.name: self._scores()[step]}

    def _spaced_steps(self) -> list[int]:
        """Return the evenly spaced steps that `keep_checkpoints` asks for."""
        count, steps = self.job.keep_checkpoints, self.trainer.state.max_steps
        return sorted({ceil(steps * index / (count + 1)) for index in range(1, count + 1)})

    def _scores(self) -> dict[int, float]:
        """Return the validation score of each step that has one."""
        return {logs["step"]: logs[self.name] for logs in self.trainer.state.log_history if self.name in logs}

    def _best(self, scores: dict[int, float]) -> int:
        """Return the step with the best score. In a tie, that is the earliest."""
        choose = min if self.trainer.is_lower_better() else max
        return choose(scores, key=scores.__getitem__)

    def _save(self, step: int) -> None:
        folder = self.folder / str(step)
        # An interrupted run may have left this step's files there, in another layout.
        self.job.world.remove(folder)
        self.trainer._save(str(folder))
        self.job.world.publish(folder)

    def _load(self, step: int) -> None:
        folder = self.folder / str(step)
        self.job.world.fetch(folder)
        self.trainer._load_from_checkpoint(str(folder))


class SyncStopCallback(TrainerCallback):
    """Stop every rank if a callback asks any one of them to stop. It must be added after the other callbacks."""

    def __init__(self, world: World) -> None:
        self.world = world

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        flags = self.world.gather((control.should_training_stop, control.should_epoch_stop))
        control.should_training_stop = any(stops_training for stops_training, _ in flags)
        control.should_epoch_stop = any(stops_epoch for _, stops_epoch in flags)

    on_log = on_epoch_end = on_step_end
