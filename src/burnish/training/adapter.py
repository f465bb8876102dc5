"""What every one of our trainers adds to TRL's: the engine, micro-batches and the guards of a step.

It stands after TRL's class among a trainer's bases, so that it replaces the step of Transformers' `Trainer`
and TRL's own wrappers of that step still run.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import PreTrainedModel, Trainer, TrainingArguments

from burnish.data.encoding_rows import PROMPT_KEY
from burnish.engine.head import Head, serve_plain, serve_shared
from burnish.engine.probe import accelerate
from burnish.engine.shared import SharedPrefix
from burnish.errors import BurnishError
from burnish.models.loading import ModelHead
from burnish.models.outputs import evaluating
from burnish.training.grouping import ByPrompt
from burnish.training.job import Job
from burnish.training.micro_batches import Batch, Splitter, Unit, is_out_of_memory, select, units_of

_WEIGHTS = "trained.safetensors"


class Adapter(Trainer):
    config_class: ClassVar[type[TrainingArguments]]
    model_head: ClassVar[ModelHead] = "language"
    sides: ClassVar[int] = 1
    headline: ClassVar[str] = "loss"  # the figure on the progress bar

    job: Job
    engine: SharedPrefix | None
    splitter: Splitter

    @classmethod
    def own_fields(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        """The fields of the config that hand TRL our batches and our tokens."""
        return {"per_device_train_batch_size": batch_size, "max_length": None}

    def head(self) -> Head | None:
        """What the loss reads from the LM head."""
        return None

    def units(self, batch: Batch) -> list[Unit]:
        return units_of(batch["input_ids"], batch["attention_mask"], self.sides)

    def unit_weights(self, batch: Batch) -> np.ndarray:
        """What the loss is a mean over: by default, every unit alike."""
        return np.ones(len(batch["input_ids"]) // self.sides)

    def units_with_gradient(self, batch: Batch, count: int) -> Sequence[int]:
        return range(count)

    def whole_batch(self, batch: Batch) -> Batch:
        """Add what the loss needs to know of the whole batch, before it is cut."""
        return batch

    def part_loss(self, model: torch.nn.Module, part: Batch, share: float) -> torch.Tensor:
        return self.compute_loss(model, part) * share

    def why_whole(self) -> str | None:
        """The reason, if the loss is not a mean over units and so cannot be computed in parts."""
        return None

    def further_state(self) -> dict[str, torch.Tensor]:
        """What training changes besides the model, and so a checkpoint must hold."""
        return {}

    def record(self, **figures: Any) -> None:
        """For the step's log, which takes their means."""
        for name, value in figures.items():
            value = value.detach() if torch.is_tensor(value) else value
            self._metrics["train" if self.model.training else "eval"][name].append(float(value))

    def can_resume_here(self) -> bool:
        return True

    def set_up(self, job: Job, undo: ExitStack) -> None:
        """Runs while the model is still the stage's input, also when training will resume."""
        self.job = job
        self.engine = self.attach_engine(self.bare_model, undo)
        self.splitter = Splitter(job.resources.micro_batch, job.hardware.batch_tokens, self.engine is not None)
        if reason := self.why_whole():
            job.reporter.note(f"Each batch runs whole, without micro-batches, since {reason}.")

    def prepare_validation(self, held_out: Any) -> None:
        """After `set_up`, and so also on the stage's input model."""
        self.held_out = self.ready_to_validate(held_out.dataset(), held_out.digest)

    def ready_to_validate(self, dataset: Any, rows_digest: str) -> Any:
        return dataset

    @torch.no_grad()
    def validate(self) -> float:
        """The `headline` figure on the validation rows: the training loss, batch by batch, weighted as in training."""
        total, size, sums = 0.0, self.args.per_device_train_batch_size, []
        with evaluating(self.model), self.accelerator.autocast():
            for start in range(0, len(self.held_out), size):
                rows = [self.held_out[row] for row in range(start, min(len(self.held_out), start + size))]
                batch = self.whole_batch(self._prepare_inputs(self.data_collator(rows)))
                weights = self.unit_weights(batch)
                loss = partial(self._loss_by_unit, batch, weights)
                losses = loss(list(range(len(weights)))) if self.why_whole() else self.in_parts(self.units(batch), loss)
                sums.append(losses.sum() * weights.sum())
                total += weights.sum()
        self._metrics["eval"].clear()
        self._require_finite("validation loss", mean := torch.stack(sums).sum() / total)
        return float(mean)

    def _loss_by_unit(self, batch: Batch, weights: np.ndarray, part: list[int]) -> torch.Tensor:
        loss = self.part_loss(self.model, select(batch, part, len(weights)), float(weights[part].sum() / weights.sum()))
        return (loss / len(part)).expand(len(part))

    def finish(self) -> dict[str, float]:
        """Further figures for the stage's metrics."""
        return {}

    @property
    def bare_model(self) -> PreTrainedModel:
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def attach_engine(self, model: PreTrainedModel, undo: ExitStack) -> SharedPrefix | None:
        engine = accelerate(model, self.job.reporter) if self.job.resources.shared_prefix else None
        if engine:
            undo.callback(engine.close)
        if head := self.head():
            serve_shared(engine, head) if engine else serve_plain(model, undo)
        return engine

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def _get_train_sampler(self, *arguments: Any) -> Any:
        if PROMPT_KEY in self.train_dataset.column_names:
            return ByPrompt(map(tuple, self.train_dataset[PROMPT_KEY]), self.args.seed)
        return super()._get_train_sampler(*arguments)

    def _save(self, output_dir: str, state_dict: Any = None) -> None:
        """Transformers renames some weights when it saves, and then skips them with a warning when it resumes."""
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        save_file({name: tensor.contiguous() for name, tensor in self._changing().items()}, f"{output_dir}/{_WEIGHTS}")

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with safe_open(f"{resume_from_checkpoint}/{_WEIGHTS}", "pt") as saved:
            for name, tensor in self._changing().items():
                tensor.copy_(saved.get_tensor(name))

    def _changing(self) -> dict[str, torch.Tensor]:
        stored = self.model.state_dict().keys()
        trained = {name: weight.data for name, weight in self.model.named_parameters() if weight.requires_grad}
        buffers = {name: buffer for name, buffer in self.model.named_buffers() if name in stored}
        return trained | buffers | self.further_state()

    def in_parts(self, units: Sequence[Unit], compute: Callable[[list[int]], torch.Tensor]) -> torch.Tensor:
        """A pass without gradients, in micro-batches. `compute` gives a row for each unit of its part."""
        parts, rows, order = self.splitter.cut(units), [], []
        while parts:
            try:
                rows.append(compute(parts[0]))
                order += parts.pop(0)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._shrink(len(parts[0]), error)
                left = [index for part in parts for index in part]
                parts = [[left[i] for i in part] for part in self.splitter.cut([units[i] for i in left])]
        return torch.cat(rows)[np.argsort(order)]

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        # Dropout and shuffles then depend on the step alone, and a resumed run repeats an unbroken one.
        torch.manual_seed(int(np.random.SeedSequence([self.args.seed, self.state.global_step]).generate_state(1)[0]))
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        batch = self.whole_batch(self._prepare_inputs(inputs))
        logged = {name: len(values) for name, values in self._metrics["train"].items()}
        while (loss := self._accumulate(model, batch, logged)) is None:
            model.zero_grad()
            for name, values in self._metrics["train"].items():
                del values[logged.get(name, 0) :]
        self._require_finite("loss", loss)
        return loss

    def _accumulate(self, model: torch.nn.Module, batch: Batch, logged: dict[str, int]) -> torch.Tensor | None:
        """The batch's loss, with its gradient in the model. None if it has to be tried again in smaller parts."""
        units, weights = self.units(batch), self.unit_weights(batch)
        parts = [list(range(len(units)))]
        if not self.why_whole():
            needed = self.units_with_gradient(batch, len(units))
            parts = [[needed[i] for i in part] for part in self.splitter.cut([units[i] for i in needed])]
        shares = [float(weights[part].sum() / max(weights.sum(), 1)) for part in parts]
        losses = []
        for part, share in zip(parts, shares, strict=True):
            try:
                with self.compute_loss_context_manager():
                    loss = self.part_loss(model, select(batch, part, len(units)), share)
                self.accelerator.backward(loss)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._shrink(1 if self.why_whole() else len(part), error)
                return None
            losses.append(loss.detach())
        # TRL would average the parts' figures as if the parts were of one size.
        for name, values in self._metrics["train"].items():
            if len(new := values[logged.get(name, 0) :]) == len(parts) > 1 and any(shares):
                values[-len(parts) :] = [float(np.average(new, weights=shares))]
        return torch.stack(losses).sum()

    def _shrink(self, units: int, error: BaseException) -> None:
        if units == 1:
            what = "a batch that cannot be split" if self.why_whole() else "one row"
            raise BurnishError(
                f"Out of memory on {what}. Set `resources.gradient_checkpointing: true`, use `lora`, "
                "or lower `max_length` or `batch_size`."
            ) from error
        self.splitter.max_units = units // 2
        self.job.reporter.note(
            f"Out of memory on {units} rows at once. Going on with `resources.micro_batch: {units // 2}` "
            "and the same batch size."
        )

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        """Called between the backward pass and the optimiser's step."""
        grad_norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        self._require_finite("gradient", torch.as_tensor(grad_norm))
        return grad_norm

    def _require_finite(self, what: str, value: torch.Tensor) -> None:
        if not value.isfinite():
            raise BurnishError(
                f"The {what} is {float(value)} at step {self.state.global_step + 1}, so training stopped. "
                "Lower `trainer.learning_rate`, or look for a broken row or weight."
            )
