"""Save what training has made, as plain folders. Every rank calls this, and the first one writes."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model

from burnish.errors import BurnishError
from burnish.models.loading import fit_to_tokenizer, load_model
from burnish.models.merging import save_for_merging
from burnish.models.outputs import HALF_TOLERANCE, distance, outputs_on
from burnish.models.precision import rounded
from burnish.models.saving import save_adapter, save_model
from burnish.training.adapter import Adapter
from burnish.training.state_files import whole


class Results:
    def __init__(self, trainer: Adapter) -> None:
        self.trainer, self.job = trainer, trainer.job
        self.trained = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)

    def save_step(self, step: int) -> None:
        if model := self._plain():
            self._save_as_it_is(model, self.job.out / "checkpoints" / f"step-{step}")

    def save_final(self, witness: Sequence[int], outputs: torch.Tensor) -> torch.Tensor:
        """What the saved model must give. That is `outputs`, unless those came from coarser weights than it has."""
        job = self.job
        if not (model := self._plain()):
            return outputs
        is_rounded = job.is_placed_late and job.hardware.bfloat16
        expected = outputs_on(model, witness) if job.quantize or is_rounded else outputs
        if is_rounded and not job.quantize:
            self._check_gathered(model, witness, outputs)
        if job.lora is None or job.saves_adapter_alone:
            self._save_as_it_is(model, job.out / ("model" if job.lora is None else "adapter"))
        else:
            save_adapter(model, job.source.path or job.source.location, job.out / "adapter")
            self._save_as_it_is(model.to("cpu", torch.float32).merge_and_unload(safe_merge=True), job.out / "model")
        return expected

    def _check_gathered(self, model: Any, witness: Sequence[int], outputs: torch.Tensor) -> None:
        """FSDP computes with every weight but an adapter's in bfloat16."""
        with rounded(model, (one for one in model.parameters() if self.job.lora is None or not one.requires_grad)):
            gap = distance(outputs_on(model, witness), outputs)
        if not gap <= HALF_TOLERANCE:
            raise BurnishError(
                f"The model gathered from the ranks differs from theirs by {gap:.1e}, so it was not kept."
            )

    def _plain(self) -> Any:
        """For the first rank, the model in one piece and in full precision."""
        is_first = self.job.team.is_first
        if not self.job.is_placed_late:
            return self.trained if is_first else None
        targets = self._on_host.state_dict() if is_first else {}
        for name, tensor in self.trainer.changing_in_model().items():
            gathered = whole(tensor)
            if is_first:
                targets[name].copy_(gathered)
        return self._on_host if is_first else None

    @cached_property
    def _on_host(self) -> Any:
        """The stage's input model again, with the settings of the trained one."""
        job, bare = self.job, self.trainer.bare_model
        model = load_model(job.source, self.trainer.model_head, torch.float32, torch.device("cpu"))
        fit_to_tokenizer(model, job.encoder)
        model.config = bare.config
        if bare.can_generate():
            model.generation_config = bare.generation_config
        return model if job.lora is None else get_peft_model(model, self.trained.active_peft_config)

    def _save_as_it_is(self, model: Any, folder: Path) -> None:
        # Trainers set the tokenizer's stop token in place of ours.
        fit_to_tokenizer(model.get_base_model() if isinstance(model, PeftModel) else model, self.job.encoder)
        if isinstance(model, PeftModel):
            save_for_merging(model, self.job.encoder, *self.job.base, folder)
        else:
            save_model(model, self.job.encoder, folder)
