"""TRL's DPO trainer on our tokens, with the reference's log-probabilities computed once and cached."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from burnish.engine.head import Head
from burnish.errors import BurnishError
from burnish.models.outputs import distance, evaluating, tolerance
from burnish.storage import digest, read_json, write_json
from burnish.training.adapter import Adapter
from burnish.training.job import Job
from burnish.training.micro_batches import Batch, select

_REFERENCE_ROWS = 256


class DpoTrainer(DPOTrainer, Adapter):
    config_class = DPOConfig
    sides = 2
    _prepare_dataset = Adapter._prepare_dataset

    def __init__(self, rows_digest: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.rows_digest = rows_digest

    @classmethod
    def own_fields(cls, options: dict[str, Any], batch_size: int) -> dict[str, Any]:
        return super().own_fields(options, batch_size) | {"precompute_ref_log_probs": True}

    def head(self) -> Head:
        return Head(("entropy", "mean_logits", "top1", *(["log_sum_sq_probs"] if self.use_weighting else [])))

    def why_whole(self) -> str | None:
        # The first two sort the batch, and the third is a mean over its tokens.
        coupled = sorted({"aot", "aot_unpaired", "sft"} & set(self.loss_types))
        return f"the {coupled[0]} loss ties a batch's pairs together" if coupled else None

    def _precompute_ref_logps(self, dataset: Dataset, *_: Any) -> Dataset:
        """TRL calls this before the engine is attached, so `set_up` does the work."""
        return dataset

    def set_up(self, job: Job, undo: ExitStack) -> None:
        super().set_up(job, undo)
        # TRL has hashed the input model's weights.
        key = [self._precompute_model_hash, self.bare_model.config.to_json_string(), self.rows_digest]
        key += [self.ld_alpha, self.args.bf16, job.hardware.device.type, job.resources.shared_prefix]
        file = job.cache / "reference" / f"{digest(*key, job.resources.micro_batch)}.json"
        with evaluating(self.model):
            if not file.exists():
                write_json(file, self._reference())
            reference = np.array(read_json(file), dtype=np.float32)
            self._check_reference(torch.from_numpy(reference))
        for side, name in enumerate(("ref_chosen_logps", "ref_rejected_logps")):
            self.train_dataset: Dataset = self.train_dataset.add_column(name, reference[:, side])

    def _reference(self) -> list[list[float]]:
        """Here the order is free, so a prompt's pairs go together wherever they are in the epoch."""
        order = np.argsort([hash(tuple(ids)) for ids in self.train_dataset["prompt_ids"]], kind="stable")
        done = 0

        def sides(batch: Batch, part: list[int]) -> torch.Tensor:
            nonlocal done
            logps = self.compute_ref_log_probs(self.model, select(batch, part, len(batch["input_ids"]) // 2))
            self.job.reporter.progress(done := done + len(part), len(order), "reference")
            return torch.stack(logps, dim=1)

        found = []
        for start in range(0, len(order), _REFERENCE_ROWS):
            rows = self.train_dataset.select(order[start : start + _REFERENCE_ROWS], keep_in_memory=True)
            batch = self._prepare_inputs(self.data_collator(list(rows)))
            found.append(self.in_parts(self.units(batch), partial(sides, batch)))
        return torch.cat(found)[order.argsort()].tolist()

    @torch.no_grad()
    def _check_reference(self, reference: torch.Tensor) -> None:
        """Before the first step the log-ratio is 0, which makes the sigmoid loss ln 2."""
        batch = self._prepare_inputs(self.data_collator([self.train_dataset[0]]))
        batch["ref_chosen_logps"], batch["ref_rejected_logps"] = reference[:1].T.to(self.args.device)
        with self.accelerator.autocast():
            self.compute_loss(self.model, batch)
        figures = self._metrics["eval"]
        policy = torch.tensor([figures["logps/chosen"][-1], figures["logps/rejected"][-1]])
        figures.clear()
        if not distance(policy, reference[0]) <= 5 * tolerance(exact=not self.args.bf16):
            raise BurnishError(
                f"The reference is not the stage's input model: it gives the first pair the log-probabilities "
                f"{reference[0].tolist()}, and the model gives {policy.tolist()}. "
                "The cache may be damaged: `burnish clean --yes` empties it."
            )
