"""The base classes of every trainer. They add the engine, micro-batches and the guards of a step to TRL's.

`BaseTrainer` comes after TRL's class among a trainer's bases, so that it replaces the step of Transformers' `Trainer`
while TRL's own wrappers of that step still run.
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

from burnish.data.tokenization.rows import PROMPT_KEY
from burnish.engine.head import HeadOutputs, serve_plain, serve_shared
from burnish.engine.probe import try_attach_engine
from burnish.engine.shared_prefix import SharedPrefix
from burnish.errors import BurnishError, SettingError
from burnish.models.loading import ModelHead
from burnish.models.outputs import evaluating
from burnish.training.batching import Batch, PromptGroupedSampler, MicroBatcher, Example, select, examples_of
from burnish.training.distributed import state_dict as state_files
from burnish.training.distributed.schedule import StepProgress, MicroBatch, MicroBatchScheduler
from burnish.training.distributed.strategy import Strategy
from burnish.training.job import TrainingJob


def is_placed_late(args: TrainingArguments) -> bool:
    """`TrainingJob.is_placed_late`, for a constructor, which has no job yet."""
    return getattr(args, "is_placed_late", False)


class StrategyTrainer(Trainer):
    job: TrainingJob
    strategy: Strategy
    optimizer: Any

    def further_state(self) -> dict[str, torch.Tensor]:
        """What training changes besides the model, and so a checkpoint must hold."""
        return {}

    def aux_models(self) -> list[PreTrainedModel]:
        """The frozen models that the loss reads, which FSDP shards too."""
        return []

    def share_random_state(self) -> None:
        """Before anything that the ranks must draw alike."""
        torch.set_rng_state(self.job.world.broadcast(torch.get_rng_state))

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        # TRL would have it move a teacher to the device whole.
        self.accelerator.device_placement = not is_placed_late(self.args)

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        if not is_placed_late(self.args):
            super()._move_model_to_device(model, device)

    def is_world_process_zero(self) -> bool:
        """By which callbacks know whether to write."""
        return "job" not in vars(self) or self.job.world.is_main_process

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
        state_files.save_weights(self._changing(), Path(output_dir), self.job.world)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._save(str(folder := self.job.checkpoints / f"checkpoint-{self.state.global_step}"))
        self.strategy.save_optimizer(self.optimizer, folder)
        if self.job.world.is_main_process:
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


class BaseTrainer(StrategyTrainer):
    config_class: ClassVar[type[TrainingArguments]]
    model_head: ClassVar[ModelHead] = "language"
    sides: ClassVar[int] = 1
    primary_metric: ClassVar[str] = "loss"  # the figure on the progress bar

    engine: SharedPrefix | None
    micro_batcher: MicroBatcher

    @classmethod
    def config_overrides(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        """The fields of the config that hand TRL our batches and our tokens."""
        return {"per_device_train_batch_size": batch_size, "max_length": None}

    def head(self) -> HeadOutputs | None:
        """What the loss reads from the LM head."""
        return None

    def examples(self, batch: Batch) -> list[Example]:
        return examples_of(batch["input_ids"], batch["attention_mask"], self.sides)

    def example_weights(self, batch: Batch) -> np.ndarray:
        """What the loss is a mean over: by default, every unit alike."""
        return np.ones(len(batch["input_ids"]) // self.sides)

    def examples_with_gradient(self, batch: Batch, count: int) -> Sequence[int]:
        return range(count)

    def prepare_full_batch(self, batch: Batch) -> Batch:
        """Add what the loss needs to know of the whole batch, before it is cut."""
        return batch

    def micro_batch_loss(self, model: torch.nn.Module, part: Batch, share: float) -> torch.Tensor:
        return self.compute_loss(model, part) * share

    def full_batch_reason(self) -> str | None:
        """The reason, if the loss is not a mean over units and so cannot be computed in parts."""
        return None

    def record(self, **figures: Any) -> None:
        """For the step's log, which takes their means."""
        for name, value in figures.items():
            value = value.detach() if torch.is_tensor(value) else value
            self._metrics["train" if self.model.training else "eval"][name].append(float(value))

    def can_resume_here(self) -> bool:
        return True

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        """Runs while the model is still the stage's input, also when training will resume."""
        self.job, self.strategy = job, vars(self).get("strategy") or Strategy(job, undo)
        undo.callback(self.strategy.release_buckets)
        self._cp_group = job.world.subgroup(size) if (size := job.resources.context_parallel) > 1 else None
        self.engine = self.attach_engine(self.unwrapped_model, undo)
        together = job.resources.context_parallel
        self.micro_batcher = MicroBatcher(job.resources.micro_batch, together * job.hardware.batch_tokens, bool(self.engine))
        self.micro_batch_scheduler = MicroBatchScheduler(self.micro_batcher, job.world, together, self.strategy.in_lockstep, job.reporter)
        if reason := self.full_batch_reason():
            where = " on every rank" * (job.world.size > together)
            job.reporter.note(f"Each batch runs whole{where}, without micro-batches, since {reason}.")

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
                batch = self.prepare_full_batch(self._prepare_inputs(self.data_collator(rows)))
                weights = self.example_weights(batch)
                loss = partial(self._loss_by_example, batch, weights)
                losses = loss(list(range(len(weights)))) if self.full_batch_reason() else self.in_micro_batches(self.examples(batch), loss)
                sums.append(losses.sum() * weights.sum())
                total += weights.sum()
        self._metrics["eval"].clear()
        self._require_finite("validation loss", mean := torch.stack(sums).sum() / total)
        return float(mean)

    def _loss_by_example(self, batch: Batch, weights: np.ndarray, part: list[int]) -> torch.Tensor:
        loss = self.micro_batch_loss(self.model, select(batch, part, len(weights)), float(weights[part].sum() / weights.sum()))
        return (loss / len(part)).expand(len(part))

    def finish(self) -> dict[str, float]:
        """Further figures for the stage's metrics."""
        return {}

    @property
    def unwrapped_model(self) -> PreTrainedModel:
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def attach_engine(self, model: PreTrainedModel, undo: ExitStack) -> SharedPrefix | None:
        engine = try_attach_engine(model, self.job.reporter) if self.job.resources.shared_prefix else None
        if engine:
            undo.callback(engine.close)
            engine.cp_group = self._cp_group
        elif self._cp_group:
            raise SettingError(("resources", "context_parallel"), "needs the engine, which cannot run this model.")
        if head := self.head():
            serve_shared(engine, head) if engine else serve_plain(model, undo)
        return engine

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def _get_train_sampler(self, *arguments: Any) -> Any:
        if PROMPT_KEY in self.train_dataset.column_names:
            return PromptGroupedSampler(map(tuple, self.train_dataset[PROMPT_KEY]), self.args.seed)
        return super()._get_train_sampler(*arguments)

    def in_micro_batches(self, examples: Sequence[Example], compute: Callable[[list[int]], torch.Tensor]) -> torch.Tensor:
        """A pass without gradients, in micro-batches. `compute` gives a row for each unit of its part."""
        return self.micro_batch_scheduler.rows(examples, compute).to(self.args.device)

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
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
            self._take_figures(logged)
        self._require_finite("loss", loss)
        # The next epoch's order may be drawn from it.
        self.share_random_state()
        return loss

    def _stepped_weights(self) -> list[torch.Tensor]:
        """List the optimiser's weights in the model's order, so that DDP's buckets fill one after another."""
        places = {weight: place for place, weight in enumerate(self.model.parameters())}
        stepped = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        return sorted(stepped, key=lambda weight: places.get(weight, len(places)))

    def _seed(self, *more: int) -> None:
        entropy = [self.args.seed, self.state.global_step, *more]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def _accumulate(self, model: torch.nn.Module, batch: Batch, logged: dict[str, int]) -> torch.Tensor | None:
        """Compute the batch's gradient and return its loss, or None if a rank must try again in smaller parts."""
        stepped = self._stepped_weights()
        # Transformers clears only the model's gradients, and a trainer may step further weights, such as a critic's.
        for weight in set(stepped) - set(model.parameters()):
            weight.grad = None
        self.strategy.start_step(stepped)
        examples, weights = self.examples(batch), self.example_weights(batch)
        parts, fillers, copies = [list(range(len(examples)))], list[MicroBatch](), self.job.world.size
        if not self.full_batch_reason():
            parts, fillers = self.micro_batch_scheduler.own(examples, self.examples_with_gradient(batch, len(examples)))
            copies = self.micro_batch_scheduler.ranks_a_part
        done = StepProgress(zlib.crc32(b"".join(sequence.tobytes() for example in examples for sequence in example)))
        is_out_of_memory = False
        for index, part in enumerate([*fillers, *parts]):
            is_filler, share = index < len(fillers), float(weights[part].sum() / max(weights.sum(), 1))
            try:
                with self.compute_loss_context_manager():
                    loss = self.strategy.run(partial(self.micro_batch_loss, model, select(batch, part, len(examples)), share))
                self.strategy.backward(loss * (0 if is_filler else 1 / copies), index + 1 == len(fillers) + len(parts))
            except (RuntimeError, MemoryError) as error:
                is_whole = bool(self.full_batch_reason())
                self.micro_batch_scheduler.shrink(*((1, error, "a batch that cannot be split") if is_whole else (len(part), error)))
                is_out_of_memory = True
                break
            if is_filler:
                self._take_figures(logged)
            else:
                done.add(share, loss)
        self.strategy.sum_gradients(stepped)
        # The sum then includes an incomplete gradient, so every rank starts the step again.
        if any(self.job.world.gather(is_out_of_memory)):
            return None
        loss, figures = done.of_all(self._take_figures(logged), self.job.world, copies)
        for name, values in figures.items():
            self._metrics["train"][name] += values
        return loss.to(self.args.device)

    def _take_figures(self, logged: dict[str, int]) -> dict[str, list[float]]:
        """Remove those that have been recorded since."""
        figures, taken = self._metrics["train"], {}
        for name in [name for name, values in figures.items() if len(values) > logged.get(name, 0)]:
            values, count = figures.pop(name), logged.get(name, 0)
            taken[name] = values[count:]
            figures |= {name: values[:count]} if count else {}
        return taken

    def _clip_grad_norm(self, model: torch.nn.Module) -> torch.Tensor:
        return self.strategy.clip(model, self.args.max_grad_norm)

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        """Called between the backward pass and the optimiser's step."""
        grad_norm = self.strategy.clip(model, float("inf")) if grad_norm is None else grad_norm
        self._require_finite("gradient", grad_norm)
        return grad_norm

    def _require_finite(self, what: str, value: torch.Tensor) -> None:
        if not value.isfinite():
            raise BurnishError(
                f"The {what} is {float(value)} at step {self.state.global_step + 1}, so training stopped. "
                "Lower `trainer.learning_rate`, or look for a broken row or weight."
            )


class CustomTrainer(BaseTrainer):
    """A subclass gives `config_class`, `collate` and `compute_loss`, which is a mean over the batch's units."""

    def __init__(self, model: PreTrainedModel, peft_config: LoraConfig | None, **arguments: Any) -> None:
        adapted = model if peft_config is None else get_peft_model(model, peft_config)
        super().__init__(model=adapted, data_collator=self.collate, **arguments)
        self._metrics: dict[str, dict[str, list[float]]] = {"train": defaultdict(list), "eval": defaultdict(list)}

    @classmethod
    def config_overrides(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        return {"per_device_train_batch_size": batch_size}

    @abstractmethod
    def collate(self, rows: list[dict[str, Any]]) -> Any: ...

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs |= {name: fmean(values) for name, values in self._metrics["train"].items() if values}
        super().log(logs, start_time)
        self._metrics["train"].clear()
