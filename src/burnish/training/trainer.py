"""The base class of every trainer, with the optimiser step that all methods share.

`BaseTrainer` comes after TRL's class among a trainer's bases. It therefore replaces `training_step` of Transformers'
`Trainer`, while TRL's own wrappers of that step still run. TRL supplies the loss. burnish supplies the micro-batches,
the shared-prefix engine, the sum over ranks, the checkpoints and the checks for non-finite values.

In this package `@override` marks the methods that Transformers or TRL calls. Many are private there, so
tests/training/test_overrides.py checks that each still exists and is still called.
"""

import zlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME
from typing_extensions import override

from burnish.data.tokenization.rows import PROMPT_KEY
from burnish.engine.head import HeadOutputs, serve_plain, serve_shared
from burnish.engine.probe import try_attach_engine
from burnish.engine.shared_prefix import SharedPrefix
from burnish.errors import BurnishError, SettingError
from burnish.models.loading import ModelHead
from burnish.models.outputs import evaluating, without_dropout
from burnish.training.batching import Batch, Example, MicroBatcher, PromptGroupedSampler, examples_of, select
from burnish.training.distributed.schedule import MicroBatch, MicroBatchScheduler, StepProgress
from burnish.training.distributed.state_dict import load_weights, save_weights
from burnish.training.distributed.strategy import Strategy
from burnish.training.job import TrainingJob

__all__ = ["BaseTrainer", "CustomTrainer"]


def is_placed_late(args: TrainingArguments) -> bool:
    """Return `TrainingJob.is_placed_late` inside a trainer's constructor, which has no job yet."""
    return getattr(args, "is_placed_late", False)


class BaseTrainer(Trainer):
    """Take optimiser steps in micro-batches, on one rank or many, with the gradient of the whole batch.

    An example is the smallest piece of a batch that has a loss: a row, or the two sides of a preference pair.
    """

    config_class: ClassVar[type[TrainingArguments]]
    model_head: ClassVar[ModelHead] = "language"
    sides: ClassVar[int] = 1  # sequences in one example
    primary_metric: ClassVar[str] = "loss"  # shown on the progress bar, and measured by validation

    job: TrainingJob
    strategy: Strategy
    optimizer: Any
    engine: SharedPrefix | None
    micro_batcher: MicroBatcher
    callback_state: dict[str, torch.Tensor]  # like `further_state`, for callbacks

    # What a method overrides.

    @classmethod
    def config_overrides(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        """Return the fields of TRL's config that burnish sets, so that TRL takes our batches and tokens as they are."""
        return {"per_device_train_batch_size": batch_size, "max_length": None}

    def head(self) -> HeadOutputs | None:
        """Return what the loss reads from the LM head, or None if it does not use TRL's fused head."""
        return None

    def examples(self, batch: Batch) -> list[Example]:
        """Return the token ids of each example, without padding."""
        return examples_of(batch["input_ids"], batch["attention_mask"], self.sides)

    def example_weights(self, batch: Batch) -> np.ndarray:
        """Return each example's weight in the batch's mean loss. For a mean over tokens, that is its token count."""
        return np.ones(len(batch["input_ids"]) // self.sides)

    def examples_with_gradient(self, batch: Batch, count: int) -> Sequence[int]:
        """Return which of the `count` examples to compute. A method may skip those whose gradient is zero."""
        return range(count)

    def prepare_full_batch(self, batch: Batch) -> Batch:
        """Add what the loss needs to know about the whole batch, before it is cut into micro-batches."""
        return batch

    def micro_batch_loss(self, model: torch.nn.Module, part: Batch, share: float) -> torch.Tensor:
        """Return what the micro-batch `part` adds to the batch's loss. It holds `share` of the batch's weight."""
        return self.compute_loss(model, part) * share

    def full_batch_reason(self) -> str | None:
        """Return why the loss cannot be computed in micro-batches, or None if it is a mean over examples."""
        return None

    def further_state(self) -> dict[str, torch.Tensor]:
        """Return the tensors outside the model that training changes, so that checkpoints hold them too."""
        return {}

    def aux_models(self) -> list[PreTrainedModel]:
        """Return the frozen models that the loss reads, such as a reference or a teacher. FSDP shards them too."""
        return []

    def disables_dropout(self) -> bool:
        """Return whether the model trains without any dropout, as a loss that compares two passes needs."""
        return getattr(self.args, "disable_dropout", False)

    def can_resume_here(self) -> bool:
        """Return whether a checkpoint of the current step would resume exactly."""
        return True

    def finish(self) -> dict[str, float]:
        """Run after training, and return further metrics for the stage."""
        return {}

    # What a method calls.

    @property
    def unwrapped_model(self) -> PreTrainedModel:
        """The Transformers model, without PEFT's wrapper."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def record(self, **metrics: Any) -> None:
        """Add values to the current step's log, which shows each metric's mean."""
        for name, value in metrics.items():
            value = value.detach() if torch.is_tensor(value) else value
            self._metrics["train" if self.model.training else "eval"][name].append(float(value))

    def in_micro_batches(
        self, examples: Sequence[Example], compute: Callable[[list[int]], torch.Tensor]
    ) -> torch.Tensor:
        """Run a pass without gradients in micro-batches. `compute` returns one row for each example it is given."""
        return self.micro_batch_scheduler.map_micro_batches(examples, compute).to(self.args.device)

    def sync_random_state(self) -> None:
        """Give every rank the main process's random state, before they draw something that must agree."""
        torch.set_rng_state(self.job.world.broadcast(torch.get_rng_state))

    def attach_engine(self, model: PreTrainedModel, undo: ExitStack) -> SharedPrefix | None:
        """Run `model` on the shared-prefix engine until `undo` closes. Return None if the engine cannot run it."""
        engine = try_attach_engine(model, self.job.reporter) if self.job.resources.shared_prefix else None
        if engine:
            undo.callback(engine.close)
            engine.cp_group = self._cp_group
        if self._cp_group and (engine is None or engine.recurrent_layers):
            raise SettingError(
                ("resources", "context_parallel"), "needs the engine, and a model that mixes tokens only in attention."
            )
        if self._cp_group and self.job.encoder.images:
            raise SettingError(("resources", "context_parallel"), "cannot divide sequences that have images.")
        head = self.head()
        if head and engine:
            serve_shared(engine, head)
        elif head:
            serve_plain(model, undo)
        return engine

    # Before training.

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        """Prepare to train. The model is still the stage's input here, even if training then resumes."""
        self.job = job
        self.callback_state = {}
        if "strategy" not in vars(self):
            self.strategy = Strategy(job, undo)
        undo.callback(self.strategy.release_buckets)
        if self.disables_dropout():
            undo.enter_context(without_dropout(self.model))
            if (job.lora or {}).get("lora_dropout"):
                job.reporter.note("`lora.lora_dropout` has no effect, since this method trains without dropout.")
        cp_size = job.resources.context_parallel
        self._cp_group = job.world.subgroup(cp_size) if cp_size > 1 else None
        self.engine = self.attach_engine(self.unwrapped_model, undo)
        max_tokens = cp_size * job.hardware.batch_tokens
        self.micro_batcher = MicroBatcher(job.resources.micro_batch, max_tokens, bool(self.engine))
        self.micro_batch_scheduler = MicroBatchScheduler(
            self.micro_batcher, job.world, cp_size, self.strategy.in_lockstep, job.reporter
        )
        if reason := self.full_batch_reason():
            where = " on every rank" if job.world.size > cp_size else ""
            job.reporter.note(f"Each batch runs whole{where}, without micro-batches, since {reason}.")

    @override
    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        # Otherwise TRL would move a whole teacher to the device before it is sharded.
        self.accelerator.device_placement = not is_placed_late(self.args)

    @override
    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        if not is_placed_late(self.args):
            super()._move_model_to_device(model, device)

    @override
    def is_world_process_zero(self) -> bool:
        """Tell callbacks whether to write. Accelerate sees one process, so it would say yes on every rank."""
        return "job" not in vars(self) or self.job.world.is_main_process

    @override
    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        self.strategy.reshard()
        return super().create_optimizer(model)

    @override
    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Create the scheduler, and let the strategy wrap the optimiser before a checkpoint's state is loaded."""
        wrapped = self.strategy.wrap_optimizer(self.optimizer, self.args.max_grad_norm)
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        self.optimizer = wrapped
        return scheduler

    @override
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        """Keep the dataset as it is: burnish has tokenised it already."""
        return dataset

    @override
    def _get_train_sampler(self, *arguments: Any) -> Any:
        if PROMPT_KEY in self.train_dataset.column_names:
            return PromptGroupedSampler(map(tuple, self.train_dataset[PROMPT_KEY]), self.args.seed)
        return super()._get_train_sampler(*arguments)

    # One optimiser step.

    @override
    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Compute the whole batch's gradient, summed over ranks, and return its loss."""
        # Dropout and shuffles then depend on the step alone, and a resumed run repeats an unbroken one.
        self._seed()
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        batch = self.prepare_full_batch(self._prepare_inputs(inputs))
        if not self.job.world.is_main_process:
            self._seed(self.job.world.rank)
        logged = {name: len(values) for name, values in self._metrics["train"].items()}
        while (loss := self._accumulate(model, batch, logged)) is None:
            model.zero_grad()
            self._take_metrics(logged)
        self._require_finite("loss", loss)
        # The next epoch's order may be drawn from it.
        self.sync_random_state()
        return loss

    def _accumulate(self, model: torch.nn.Module, batch: Batch, logged: dict[str, int]) -> torch.Tensor | None:
        """Run every micro-batch forward and backward. Return the loss, or None to try again with smaller ones."""
        places = {weight: place for place, weight in enumerate(model.parameters())}
        stepped = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        # In the model's order, so that DDP's buckets fill one after another.
        stepped.sort(key=lambda weight: places.get(weight, len(places)))
        # Transformers clears only the model's gradients, and a trainer may step further weights, such as a critic's.
        for weight in set(stepped) - places.keys():
            weight.grad = None
        self.strategy.start_step(stepped)

        examples, weights = self.examples(batch), self.example_weights(batch)
        micro_batches, fillers, copies = self._plan_step(batch, examples)
        passes = [*fillers, *micro_batches]
        progress = StepProgress(zlib.crc32(b"".join(ids.tobytes() for example in examples for ids in example)))
        is_out_of_memory = False
        for index, micro_batch in enumerate(passes):
            is_filler = index < len(fillers)
            share = float(weights[micro_batch].sum() / max(weights.sum(), 1))
            try:
                with self.compute_loss_context_manager():
                    part = select(batch, micro_batch, len(examples))
                    loss = self.strategy.run(partial(self.micro_batch_loss, model, part, share))
                self.strategy.backward(loss * (0 if is_filler else 1 / copies), index + 1 == len(passes))
            except (RuntimeError, MemoryError) as error:
                if self.full_batch_reason():
                    self.micro_batch_scheduler.halve_or_raise(1, error, "a batch that cannot be split")
                else:
                    self.micro_batch_scheduler.halve_or_raise(len(micro_batch), error)
                is_out_of_memory = True
                break
            if is_filler:
                self._take_metrics(logged)
            else:
                progress.add(share, loss)
        self.strategy.sum_gradients(stepped)

        # The sum then includes an incomplete gradient, so every rank starts the step again.
        if any(self.job.world.gather(is_out_of_memory)):
            return None
        loss, metrics = progress.reduce(self._take_metrics(logged), self.job.world, copies)
        for name, values in metrics.items():
            self._metrics["train"][name] += values
        return loss.to(self.args.device)

    def _plan_step(self, batch: Batch, examples: list[Example]) -> tuple[list[MicroBatch], list[MicroBatch], int]:
        """Return this rank's micro-batches, its fillers, and how many ranks compute each micro-batch.

        A filler is a pass that counts for nothing. It keeps this rank in step with one that has more micro-batches.
        """
        if self.full_batch_reason():
            return [list(range(len(examples)))], [], self.job.world.size
        scheduler = self.micro_batch_scheduler
        micro_batches, fillers = scheduler.assign(examples, self.examples_with_gradient(batch, len(examples)))
        return micro_batches, fillers, scheduler.cp_size

    def _seed(self, *more: int) -> None:
        entropy = [self.args.seed, self.state.global_step, *more]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def _take_metrics(self, logged: dict[str, int]) -> dict[str, list[float]]:
        """Remove and return the values recorded after the first `logged[name]` of each metric."""
        metrics, taken = self._metrics["train"], {}
        for name in list(metrics):
            count = logged.get(name, 0)
            if len(metrics[name]) <= count:
                continue
            values = metrics.pop(name)
            taken[name] = values[count:]
            if count:
                metrics[name] = values[:count]
        return taken

    @override
    def floating_point_ops(self, inputs: Any) -> int:
        """Count nothing. Transformers would add up the model's weights at each step, for a figure that is not used."""
        return 0

    @override
    def _clip_grad_norm(self, model: torch.nn.Module) -> torch.Tensor:
        return self.strategy.clip(model, self.args.max_grad_norm)

    @override
    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        """Stop on a non-finite gradient. Transformers calls this between the backward pass and the update."""
        if grad_norm is None:
            grad_norm = self.strategy.clip(model, float("inf"))
        self._require_finite("gradient", grad_norm)
        return grad_norm

    def _require_finite(self, what: str, value: torch.Tensor) -> None:
        if not value.isfinite():
            raise BurnishError(
                f"The {what} is {float(value)} at step {self.state.global_step + 1}, so training stopped. "
                "Lower `trainer.learning_rate`, or look for a broken row or weight."
            )

    # Validation.

    def is_lower_better(self) -> bool:
        """Return whether validation should keep the step with the lowest `primary_metric`, and not the highest."""
        return self.primary_metric == "loss"

    def prepare_validation(self, held_out: Any) -> None:
        """Keep the validation rows. This runs right after `set_up`, so the model is still the stage's input."""
        self.held_out = self.ready_to_validate(held_out.dataset(), held_out.digest)

    def ready_to_validate(self, dataset: Any, rows_digest: str) -> Any:
        """Add the columns that the loss needs to the validation rows."""
        return dataset

    @torch.no_grad()
    def validate(self) -> float:
        """Return the primary metric on the validation rows: here the loss, batched and weighted as in training."""
        batch_size = self.args.per_device_train_batch_size
        weighted_losses, total_weight = [], 0.0
        with evaluating(self.model), self.accelerator.autocast():
            for start in range(0, len(self.held_out), batch_size):
                rows = [self.held_out[row] for row in range(start, min(len(self.held_out), start + batch_size))]
                batch = self.prepare_full_batch(self._prepare_inputs(self.data_collator(rows)))
                weights = self.example_weights(batch)
                loss_of = partial(self._loss_by_example, batch, weights)
                if self.full_batch_reason():
                    losses = loss_of(list(range(len(weights))))
                else:
                    losses = self.in_micro_batches(self.examples(batch), loss_of)
                weighted_losses.append(losses.sum() * weights.sum())
                total_weight += weights.sum()
        self._metrics["eval"].clear()
        mean = torch.stack(weighted_losses).sum() / total_weight
        self._require_finite("validation loss", mean)
        return float(mean)

    def _loss_by_example(self, batch: Batch, weights: np.ndarray, micro_batch: list[int]) -> torch.Tensor:
        """Return the micro-batch's loss, spread evenly over its examples."""
        share = float(weights[micro_batch].sum() / weights.sum())
        loss = self.micro_batch_loss(self.model, select(batch, micro_batch, len(weights)), share)
        return (loss / len(micro_batch)).expand(len(micro_batch))

    # Checkpoints.

    def changing_in_model(self) -> dict[str, torch.Tensor]:
        """Return the model's tensors that training can change: trained weights and stored buffers."""
        self.strategy.reshard()
        stored = self.model.state_dict().keys()
        trained = {name: weight.data for name, weight in self.model.named_parameters() if weight.requires_grad}
        buffers = {name: buffer for name, buffer in self.model.named_buffers() if name in stored}
        return trained | buffers

    def _checkpointed_tensors(self) -> dict[str, torch.Tensor]:
        return self.changing_in_model() | self.further_state() | self.callback_state

    @override
    def _save(self, output_dir: str, state_dict: Any = None) -> None:
        """Save the tensors under their own names. Transformers renames some, and then skips them when it resumes."""
        save_weights(self._checkpointed_tensors(), Path(output_dir), self.job.world)

    @override
    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = self.job.checkpoints / f"checkpoint-{self.state.global_step}"
        self._save(str(folder))
        self.strategy.save_optimizer(self.optimizer, folder)
        if self.job.world.is_main_process:
            torch.save(self.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)
            self._save_rng_state(str(folder))
            self.state.save_to_json(folder / TRAINER_STATE_NAME)

    @override
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        load_weights(self._checkpointed_tensors(), Path(resume_from_checkpoint))

    @override
    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        self.strategy.load_optimizer(self.optimizer, Path(checkpoint))
        self.lr_scheduler.load_state_dict(torch.load(f"{checkpoint}/{SCHEDULER_NAME}", weights_only=True))


class CustomTrainer(BaseTrainer):
    """The base class of a method that TRL does not have.

    A subclass sets `config_class`, and defines `collate` and a `compute_loss` that is a mean over the batch's examples.
    """

    def __init__(self, model: PreTrainedModel, peft_config: LoraConfig | None, **arguments: Any) -> None:
        adapted = model if peft_config is None else get_peft_model(model, peft_config)
        super().__init__(model=adapted, data_collator=self.collate, **arguments)
        self._metrics: dict[str, dict[str, list[float]]] = {"train": defaultdict(list), "eval": defaultdict(list)}

    @classmethod
    def config_overrides(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        return {"per_device_train_batch_size": batch_size}

    @abstractmethod
    def collate(self, rows: list[dict[str, Any]]) -> Any:
        """Turn rows of the dataset into a batch."""

    @override
    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs |= {name: fmean(values) for name, values in self._metrics["train"].items() if values}
        super().log(logs, start_time)
        self._metrics["train"].clear()
