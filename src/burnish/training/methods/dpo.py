"""Direct preference optimisation (DPO), with TRL's trainer on our tokens."""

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
    """The base class of both DPO trainers: with a precomputed reference, and with a live one."""

    config_class = DPOConfig
    sides = 2
    # TRL's class comes first among the bases, so ours must be named to replace its methods.
    _prepare_dataset = BaseTrainer._prepare_dataset
    _precompute_ref_logps = PrecomputedReference._precompute_ref_logps

    def head(self) -> HeadOutputs:
        statistics: tuple[str, ...] = ("entropy", "mean_logits", "top1")
        if self.use_weighting:
            statistics += ("log_sum_sq_probs",)
        return HeadOutputs(statistics)

    def full_batch_reason(self) -> str | None:
        # The first two sort the batch, and the third is a mean over its tokens.
        coupled = sorted({"aot", "aot_unpaired", "sft"} & set(self.loss_types))
        return f"the {coupled[0]} loss ties a batch's pairs together" if coupled else None


class LiveDpoTrainer(LiveReference, _Dpo):
    """DPO that runs its reference at each step, for a reference that is synced or pairs that are generated online."""

    def __init__(self, **arguments: Any) -> None:
        # If it is told that the reference's log-probabilities come with the data, TRL loads no reference of its own.
        arguments["args"].precompute_ref_log_probs = True
        super().__init__(**arguments)
        self.precompute_ref_logps = False


class DpoTrainer(_Dpo, PrecomputedReference):
    """DPO on a fixed dataset, with the reference's log-probabilities computed before training."""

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
        """Check that the untrained model gives the first pair its cached reference log-probabilities."""
        batch = self._prepare_inputs(self.data_collator([self.train_dataset[0]]))
        reference = torch.cat([batch[name] for name in self.reference_columns]).cpu()
        with self.accelerator.autocast():
            self.compute_loss(self.model, batch)
        metrics = self._metrics["eval"]
        policy = torch.tensor([metrics["logps/chosen"][-1], metrics["logps/rejected"][-1]])
        metrics.clear()
        if not distance(policy, reference) <= 5 * tolerance(exact=not (self.args.bf16 or self.args.tf32)):
            raise BurnishError(
                f"The reference is not the stage's input model: it gives the first pair the log-probabilities "
                f"{reference.tolist()}, and the model gives {policy.tolist()}. "
                "The cache may be damaged: `burnish clean --yes` empties it."
            )
