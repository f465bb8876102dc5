"""TRL's DPO trainer on our tokens."""

from contextlib import ExitStack
from typing import Any

import torch
from trl import DPOConfig, DPOTrainer

from burnish.engine.head import HeadOutputs
from burnish.errors import BurnishError
from burnish.models.outputs import distance, evaluating, tolerance
from burnish.training.job import TrainingJob
from burnish.training.reference import LiveReference, PrecomputedReference
from burnish.training.trainer import BaseTrainer


class _Dpo(DPOTrainer, BaseTrainer):
    config_class = DPOConfig
    sides = 2
    _prepare_dataset = BaseTrainer._prepare_dataset
    _precompute_ref_logps = PrecomputedReference._precompute_ref_logps

    def head(self) -> HeadOutputs:
        return HeadOutputs(("entropy", "mean_logits", "top1", *(["log_sum_sq_probs"] if self.use_weighting else [])))

    def full_batch_reason(self) -> str | None:
        # The first two sort the batch, and the third is a mean over its tokens.
        coupled = sorted({"aot", "aot_unpaired", "sft"} & set(self.loss_types))
        return f"the {coupled[0]} loss ties a batch's pairs together" if coupled else None


class LiveDpoTrainer(LiveReference, _Dpo):
    """For a reference that moves, or pairs that are not known beforehand."""

    def __init__(self, **arguments: Any) -> None:
        # Told that the figures come with the data, TRL loads no reference of its own.
        arguments["args"].precompute_ref_log_probs = True
        super().__init__(**arguments)
        self.precompute_ref_logps = False


class DpoTrainer(_Dpo, PrecomputedReference):
    reference_columns = ("ref_chosen_logps", "ref_rejected_logps")

    def __init__(self, rows_digest: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.rows_digest = rows_digest

    def reference_settings(self) -> list[Any]:
        return [self.ld_alpha]

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        super().set_up(job, undo)
        with evaluating(self.model):
            self._check_reference()

    @torch.no_grad()
    def _check_reference(self) -> None:
        """Before the first step the log-ratio is 0, which makes the sigmoid loss ln 2."""
        batch = self._prepare_inputs(self.data_collator([self.train_dataset[0]]))
        reference = torch.cat([batch[name] for name in self.reference_columns]).cpu()
        with self.accelerator.autocast():
            self.compute_loss(self.model, batch)
        figures = self._metrics["eval"]
        policy = torch.tensor([figures["logps/chosen"][-1], figures["logps/rejected"][-1]])
        figures.clear()
        if not distance(policy, reference) <= 5 * tolerance(exact=not (self.args.bf16 or self.args.tf32)):
            raise BurnishError(
                f"The reference is not the stage's input model: it gives the first pair the log-probabilities "
                f"{reference.tolist()}, and the model gives {policy.tolist()}. "
                "The cache may be damaged: `burnish clean --yes` empties it."
            )
