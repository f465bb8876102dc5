"""The reference of the methods that stay near their input model: as figures computed once, or as a model."""

import copy
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from datasets import Dataset
from trl.trainer.callbacks import SyncRefModelCallback
from trl.trainer.utils import add_fused_lm_head

from burnish.errors import SettingError
from burnish.models.outputs import evaluating
from burnish.models.placement import shallow_copy
from burnish.models.precision import hold_in_bfloat16
from burnish.system.storage import digest, read_json, write_json
from burnish.training.batching import Batch, select
from burnish.training.job import TrainingJob
from burnish.training.trainer import BaseTrainer, is_placed_late

_ROWS_AT_ONCE = 256


class PrecomputedReference(BaseTrainer):
    """Has `compute_ref_log_probs` run before training, and caches what it gives by content."""

    reference_columns: ClassVar[tuple[str, ...]]
    rows_digest: str

    @classmethod
    def config_overrides(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        if options.get("sync_ref_model"):
            raise SettingError(("sync_ref_model",), "is not for this kind, whose reference is held fixed.")
        return super().config_overrides(options, batch_size) | {"precompute_ref_log_probs": True}

    def reference_settings(self) -> list[Any]:
        """Those on which the log-probabilities depend."""
        return []

    def _precompute_ref_logps(self, dataset: Dataset, *_: Any) -> Dataset:
        """TRL calls this before the engine is attached, so `set_up` does the work."""
        return dataset

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        super().set_up(job, undo)
        self.train_dataset: Dataset = self._with_reference(self.train_dataset, self.rows_digest)

    def ready_to_validate(self, dataset: Dataset, rows_digest: str) -> Dataset:
        return self._with_reference(self._prepare_dataset(dataset), rows_digest)

    def _with_reference(self, dataset: Dataset, rows_digest: str) -> Dataset:
        job = self.job
        # The trainer has hashed the input model's weights.
        key = [self._precompute_model_hash, self.unwrapped_model.config.to_json_string(), rows_digest]
        key += [*self.reference_settings(), self.args.bf16, job.hardware.device.type, job.resources.shared_prefix]
        key += [job.resources.micro_batch, *filter(None, [job.quantize, self.args.tf32])]
        file = job.cache / "reference" / f"{digest(*key)}.json"
        if (found := job.world.broadcast(lambda: read_json(file) if file.exists() else None)) is None:
            with evaluating(self.model):
                found = self._reference(dataset)
            job.world.broadcast(lambda: write_json(file, found))
        for name, column in zip(self.reference_columns, np.array(found, dtype=np.float32).T, strict=False):
            dataset = dataset.add_column(name, column)
        return dataset

    def _reference(self, dataset: Dataset) -> list[list[float]]:
        """Here the order is free, so a prompt's rows go together wherever they are in the epoch."""
        order = np.argsort([hash(tuple(ids)) for ids in dataset["prompt_ids"]], kind="stable")
        done = 0

        def columns(batch: Batch, part: list[int]) -> torch.Tensor:
            nonlocal done
            found = self.compute_ref_log_probs(self.model, select(batch, part, len(batch["input_ids"]) // self.sides))
            done = min(len(order), done + len(part) * self.job.world.size // self.micro_batch_scheduler.ranks_a_part)
            self.job.reporter.progress(done, len(order), "reference")
            return torch.stack([column for column in found if column is not None], dim=1)

        found = []
        for start in range(0, len(order), _ROWS_AT_ONCE):
            rows = dataset.select(order[start : start + _ROWS_AT_ONCE], keep_in_memory=True)
            batch = self._prepare_inputs(self.data_collator(list(rows)))
            found.append(self.in_micro_batches(self.examples(batch), partial(columns, batch)))
        return torch.cat(found)[order.argsort()].tolist()


class LiveReference(BaseTrainer):
    """A copy of the input model, or under LoRA the model without its adapter. It stands before TRL's class.

    TRL would load the reference again by name, without its pinned commit or new tokens.
    """

    def __init__(self, args: Any, is_read: bool = True, **arguments: Any) -> None:
        is_copied = is_read and arguments["peft_config"] is None
        if (is_synced := args.sync_ref_model) and not is_copied:
            raise SettingError(("trainer", "sync_ref_model"), "needs a `trainer.beta` above 0, and no `lora`.")
        copy_of = shallow_copy if is_placed_late(args) else copy.deepcopy
        copied, args.sync_ref_model = copy_of(arguments["model"]) if is_copied else None, False
        super().__init__(args=args, **arguments)
        self.ref_model, args.sync_ref_model = copied, is_synced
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
        moving = self.ref_model.named_parameters() if self.ref_model is not None and self.args.sync_ref_model else ()
        return {f"reference.{name}": weight.data for name, weight in moving}
