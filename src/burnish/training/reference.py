"""The reference of methods that stay near their input model: log-probabilities computed once, or a live model."""

import copy
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from datasets import Dataset
from trl.trainer.callbacks import SyncRefModelCallback
from trl.trainer.utils import add_fused_lm_head
from typing_extensions import override

from burnish.errors import SettingError
from burnish.models.outputs import evaluating
from burnish.models.placement import shallow_copy
from burnish.models.precision import hold_in_bfloat16
from burnish.system.storage import digest, read_json, write_json
from burnish.training.batching import Batch, select
from burnish.training.job import TrainingJob
from burnish.training.trainer import BaseTrainer, is_placed_late

__all__ = ["LiveReference", "PrecomputedReference"]

_ROWS_AT_ONCE = 256


class PrecomputedReference(BaseTrainer):
    """A trainer whose reference log-probabilities are computed before training, and cached on disk by content.

    A subclass supplies `compute_ref_log_probs`, and names its results in `reference_columns`.
    """

    reference_columns: ClassVar[tuple[str, ...]]
    rows_digest: str

    @classmethod
    def config_overrides(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        if options.get("sync_ref_model"):
            raise SettingError(("sync_ref_model",), "is not for this kind, whose reference is held fixed.")
        return super().config_overrides(options, batch_size) | {"precompute_ref_log_probs": True}

    def reference_settings(self) -> list[Any]:
        """Return the settings on which the reference's log-probabilities depend, for the cache's key."""
        return []

    @override
    def _precompute_ref_logps(self, dataset: Dataset, *_: Any) -> Dataset:
        """Do nothing. TRL calls this before the engine is attached, so `set_up` does the work."""
        return dataset

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        super().set_up(job, undo)
        self.train_dataset: Dataset = self._with_reference(self.train_dataset, self.rows_digest)

    def ready_to_validate(self, dataset: Dataset, rows_digest: str) -> Dataset:
        return self._with_reference(self._prepare_dataset(dataset), rows_digest)

    def _with_reference(self, dataset: Dataset, rows_digest: str) -> Dataset:
        """Return the dataset with the reference's columns added, from the cache if they are there."""
        job = self.job
        # The trainer has hashed the input model's weights.
        key = [self._precompute_model_hash, self.unwrapped_model.config.to_json_string(), rows_digest]
        key += [*self.reference_settings(), self.args.bf16, job.hardware.device.type, job.resources.shared_prefix]
        key.append(job.resources.micro_batch)
        key += [option for option in (job.quantize, self.args.tf32) if option]
        file = job.cache / "reference" / f"{digest(*key)}.json"
        log_probs = job.world.broadcast(lambda: read_json(file) if file.exists() else None)
        if log_probs is None:
            with evaluating(self.model):
                log_probs = self._reference(dataset)
            job.world.broadcast(lambda: write_json(file, log_probs))
        for name, column in zip(self.reference_columns, np.array(log_probs, dtype=np.float32).T, strict=False):
            dataset = dataset.add_column(name, column)
        return dataset

    def _reference(self, dataset: Dataset) -> list[list[float]]:
        """Compute each row's reference log-probabilities."""
        # Any order will do here, so rows with the same prompt are batched together and share it.
        order = np.argsort([hash(tuple(ids)) for ids in dataset["prompt_ids"]], kind="stable")
        done = 0

        def columns(batch: Batch, micro_batch: list[int]) -> torch.Tensor:
            nonlocal done
            log_probs = self.compute_ref_log_probs(
                self.model, select(batch, micro_batch, len(batch["input_ids"]) // self.sides)
            )
            done = min(len(order), done + len(micro_batch) * self.job.world.size // self.micro_batch_scheduler.cp_size)
            self.job.reporter.progress(done, len(order), "reference")
            return torch.stack([column for column in log_probs if column is not None], dim=1)

        batches = []
        for start in range(0, len(order), _ROWS_AT_ONCE):
            rows = dataset.select(order[start : start + _ROWS_AT_ONCE], keep_in_memory=True)
            batch = self._prepare_inputs(self.data_collator(list(rows)))
            batches.append(self.in_micro_batches(self.examples(batch), partial(columns, batch)))
        return torch.cat(batches)[order.argsort()].tolist()


class LiveReference(BaseTrainer):
    """A trainer whose reference is a copy of the input model, or under LoRA the model with its adapter off.

    It comes before TRL's class among a trainer's bases. TRL would load the reference again by name, without its pinned
    commit or its new tokens.
    """

    def __init__(self, args: Any, needs_reference: bool = True, **arguments: Any) -> None:
        """Copy the model for the reference, unless the loss does not read one (`needs_reference`) or LoRA is used."""
        is_copied = needs_reference and arguments["peft_config"] is None
        is_synced = args.sync_ref_model
        if is_synced and not is_copied:
            raise SettingError(("trainer", "sync_ref_model"), "needs a `trainer.beta` above 0, and no `lora`.")
        copy_of = shallow_copy if is_placed_late(args) else copy.deepcopy
        copied = copy_of(arguments["model"]) if is_copied else None
        # TRL would sync a reference of its own, so it does not see this setting.
        args.sync_ref_model = False
        super().__init__(args=args, **arguments)
        self.ref_model = copied
        args.sync_ref_model = is_synced
        if is_synced:
            self.add_callback(SyncRefModelCallback(copied, self.accelerator))

    def aux_models(self) -> list[Any]:
        return [] if self.ref_model is None else [self.ref_model]

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        super().set_up(job, undo)
        if self.ref_model is not None and (head := self.head()):
            add_fused_lm_head(self.ref_model.eval().requires_grad_(False), temperature=head.temperature)
            self.attach_engine(self.ref_model, undo)
            if job.frozen_dtype == torch.bfloat16 and not job.is_placed_late:
                hold_in_bfloat16(self.ref_model)
            # So that it computes in the policy's precision.
            self.accelerator.prepare_model(self.ref_model, evaluation_mode=True)

    def further_state(self) -> dict[str, torch.Tensor]:
        if self.ref_model is None or not self.args.sync_ref_model:
            return {}
        return {f"reference.{name}": weight.data for name, weight in self.ref_model.named_parameters()}
