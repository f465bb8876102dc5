"""Kahneman-Tversky optimisation (KTO), with TRL's trainer on our tokens."""

from typing import Any

import torch
from datasets import Dataset
from trl import KTOConfig, KTOTrainer
from typing_extensions import override

from burnish.engine.head import HeadOutputs
from burnish.models.loading import context_length
from burnish.training.batching import Batch, examples_of, select
from burnish.training.reference import PrecomputedReference


class KtoTrainer(KTOTrainer, PrecomputedReference):
    """Run TRL's KTO loss, with its KL baseline taken over the whole batch and not over each micro-batch."""

    config_class = KTOConfig
    reference_columns = ("ref_logps", "ref_KL_logps")
    _precompute_ref_logps = PrecomputedReference._precompute_ref_logps

    def __init__(self, rows_digest: str, **arguments: Any) -> None:
        self._order = arguments["args"].seed, arguments["args"].per_device_train_batch_size
        super().__init__(**arguments)
        self.rows_digest = rows_digest
        # Our rows fit the context, but a prompt with another row's completion may not.
        self.data_collator.max_length = context_length(self.unwrapped_model.config)

    def reference_settings(self) -> list[Any]:
        return [self._order, self.calculate_KL]

    def head(self) -> HeadOutputs:
        return HeadOutputs(("entropy", "mean_logits"))

    @override
    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        """Shuffle the rows once, as TRL does, and pair each prompt with its neighbour's completion for the baseline."""
        seed, size = self._order

        def add_columns(rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
            completions = rows["completion_ids"]
            borrowed = {"KL_completion_ids": completions[-1:] + completions[:-1]} if self.calculate_KL else {}
            return {"label": [bool(flag) for (flag,) in rows["is_good"]], **borrowed}

        uncached: dict[str, Any] = {"keep_in_memory": True, "load_from_cache_file": False}
        shuffled = dataset.shuffle(seed=seed, **uncached)
        return shuffled.map(add_columns, batched=True, batch_size=size, new_fingerprint="kto", **uncached)

    def prepare_full_batch(self, batch: Batch) -> Batch:
        """Compute the KL baseline over the whole batch."""
        if not self.calculate_KL:
            return batch
        examples = examples_of(batch["KL_input_ids"], batch["KL_attention_mask"], self.sides)

        def kl_log_probs(micro_batch: list[int]) -> torch.Tensor:
            return KTOTrainer._compute_kl_logps(self, self.model, select(batch, micro_batch, len(examples)))

        with self.accelerator.autocast():
            policy = self.in_micro_batches(examples, kl_log_probs)
        # TRL's baseline is the mean of the policy's log-probabilities less `ref_KL_logps`. Our `_compute_kl_logps`
        # gives it zeros for the policy, so with this column every micro-batch gets the whole batch's baseline.
        return batch | {"ref_KL_logps": (batch["ref_KL_logps"] - policy).mean().expand(len(examples))}

    @override
    def _compute_kl_logps(self, model: Any, batch: Batch) -> torch.Tensor | None:
        return torch.zeros_like(batch["ref_KL_logps"]) if self.calculate_KL else None
