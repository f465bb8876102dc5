"""TRL's KTO trainer on our tokens. Its KL baseline is taken over the whole batch, however that is cut."""

from typing import Any

import torch
from datasets import Dataset
from trl import KTOConfig, KTOTrainer

from burnish.engine.head import HeadOutputs
from burnish.models.loading import context_length
from burnish.training.batching import Batch, examples_of, select
from burnish.training.reference import PrecomputedReference


class KtoTrainer(KTOTrainer, PrecomputedReference):
    config_class = KTOConfig
    reference_columns = ("ref_logps", "ref_KL_logps")
    _precompute_ref_logps = PrecomputedReference._precompute_ref_logps

    def __init__(self, rows_digest: str, **arguments: Any) -> None:
        self._order = arguments["args"].seed, arguments["args"].per_device_train_batch_size
        super().__init__(**arguments)
        self.rows_digest = rows_digest
        # Our rows fit, but a prompt with another row's answer may not.
        self.data_collator.max_length = context_length(self.unwrapped_model.config)

    def reference_settings(self) -> list[Any]:
        return [self._order, self.calculate_KL]

    def head(self) -> HeadOutputs:
        return HeadOutputs(("entropy", "mean_logits"))

    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        """Shuffled once, as TRL's is: each row borrows the answer before it in its batch, for the baseline."""
        seed, size = self._order

        def complete(rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
            answers = rows["completion_ids"]
            borrowed = {"KL_completion_ids": answers[-1:] + answers[:-1]} if self.calculate_KL else {}
            return {"label": [bool(flag) for (flag,) in rows["is_good"]], **borrowed}

        uncached: dict[str, Any] = {"keep_in_memory": True, "load_from_cache_file": False}
        shuffled = dataset.shuffle(seed=seed, **uncached)
        return shuffled.map(complete, batched=True, batch_size=size, new_fingerprint="kto", **uncached)

    def prepare_full_batch(self, batch: Batch) -> Batch:
        if not self.calculate_KL:
            return batch
        examples = examples_of(batch["KL_input_ids"], batch["KL_attention_mask"], self.sides)
        with self.accelerator.autocast():
            ours = self.in_micro_batches(
                examples,
                lambda part: KTOTrainer._compute_kl_logps(self, self.model, select(batch, part, len(examples))),
            )
        # TRL takes the mean of the policy's figures less these. With zeros for the policy, every part gets the whole's.
        return batch | {"ref_KL_logps": (batch["ref_KL_logps"] - ours).mean().expand(len(examples))}

    def _compute_kl_logps(self, model: Any, batch: Batch) -> torch.Tensor | None:
        return torch.zeros_like(batch["ref_KL_logps"]) if self.calculate_KL else None
