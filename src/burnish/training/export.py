"""Save the trained model as plain folders, and check them. Every rank calls this, and the main process writes.

The change made by training is always added to the input model's weights as its files hold them, even if training ran
on a less precise copy. Only then is the sum rounded to the type in which it is saved.

So a weight has three forms: `start`, from the input's files; `trained`, as the trainer holds it; and `exact`, their
sum before rounding. If the trainer began from a bfloat16 copy of wider files (`started_rounded`), the last two differ.
"""

import copy
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from burnish.errors import BurnishError
from burnish.models.lazy_loading import load_mapped, weights_from_files
from burnish.models.loading import fit_to_tokenizer
from burnish.models.lora_merge import MergedWeights, merge_lora, save_for_merging, with_adapter
from burnish.models.outputs import HALF_TOLERANCE, distance, outputs_on
from burnish.models.precision import rounded
from burnish.models.rounding import round_on_load
from burnish.models.save_check import Expected, check_saved
from burnish.models.saving import Weights, WeightSource, save_adapter, save_configs, save_model
from burnish.models.weight_files import stored_dtype
from burnish.training.distributed.state_dict import whole
from burnish.training.job import TrainingJob
from burnish.training.trainer import BaseTrainer

T = TypeVar("T")
_NO_MORE_WEIGHTS = ""  # the main process sends this in place of a weight's name when it has finished


class ModelExporter:
    """Save a trainer's model, whole or as a LoRA adapter, in the stage's output folder."""

    def __init__(self, trainer: BaseTrainer) -> None:
        self.trainer = trainer
        self.job = trainer.job
        self.trained = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        # Trainers set the tokenizer's stop token in place of ours.
        fit_to_tokenizer(trainer.unwrapped_model, self.job.encoder)
        input_dtype = stored_dtype(self.job.source)
        self.dtype = input_dtype if self.job.save_dtype == "auto" else getattr(torch, self.job.save_dtype)
        self.started_rounded = self.job.hardware.dtype not in (torch.float32, input_dtype)

    @staticmethod
    def rehearse(model: PreTrainedModel, job: TrainingJob) -> None:
        """Save all but the weights to a temporary folder, so that what cannot be saved shows before training."""
        with TemporaryDirectory() as folder:
            save_configs(model, torch.float32, Path(folder))
            job.encoder.save(folder)

    def save_step(self, step: int) -> None:
        """Save the model as it is now among the stage's kept checkpoints."""
        job = self.job
        folder = job.out / "checkpoints" / f"step-{step}"
        if job.lora is None:
            self._on_main_process(lambda trained: self._save_full(trained, folder))
        elif model := self._adapted_input():
            save_for_merging(model, job.encoder, *job.base, folder, self.dtype)

    def save_final(self, expected: Expected) -> dict[str, float]:
        """Save and check the stage's model. Return, in the main process, how far it is from the trained one."""
        if self.job.lora is None:
            return self._on_main_process(partial(self._finish_full, expected)) or {}
        model = self._adapted_input()
        return self._finish_lora(expected, model) if model else {}

    def _finish_full(self, expected: Expected, trained: WeightSource) -> dict[str, float]:
        folder = self.job.out / "model"
        weights = self._save_full(trained, folder)
        if self.job.is_placed_late and self.job.hardware.bfloat16:
            # FSDP gathers every weight in bfloat16.
            expected = replace(expected, weights=lambda name: trained(name).bfloat16().float())
        elif self.started_rounded:
            expected = replace(expected, weights=trained)
        return self._check(folder, expected, weights)

    def _save_full(self, trained: WeightSource, folder: Path) -> Weights:
        start = weights_from_files(self._input)

        def exact(name: str) -> torch.Tensor:
            if not (self.started_rounded and name in start):
                return trained(name)
            rounded_away = start[name].float() - round_on_load(start[name], self.job.hardware.dtype).float()
            return trained(name) + rounded_away

        weights = Weights(exact, self.dtype, start, self.job.source)
        save_model(self.trainer.unwrapped_model, self.job.encoder, folder, weights)
        return weights

    def _finish_lora(self, expected: Expected, model: PeftModel) -> dict[str, float]:
        job = self.job
        metrics = {}
        if job.quantize or self.started_rounded:
            # It trained on a less precise base than it is merged into, so the trained outputs are not the ones to
            # match.
            on_exact_base = outputs_on(model, expected.token_ids)
            if job.quantize:
                metrics["quantisation_gap"] = distance(expected.outputs, on_exact_base)
            else:
                _check_on_rounded_base(model, expected)
            expected = replace(expected, outputs=on_exact_base)
        weights = Weights(MergedWeights(model, self._input), self.dtype, weights_from_files(self._input), job.source)
        if not job.saves_adapter_alone:
            save_adapter(model, job.source.path or job.source.location, job.out / "adapter")
            save_model(self._input, job.encoder, job.out / "model", weights)
            return metrics | self._check(job.out / "model", expected, weights)
        save_for_merging(model, job.encoder, *job.base, job.out / "adapter", self.dtype)
        # Merge it in scratch space as later stages will, only to check the result.
        folder = job.checkpoints.with_name("as-merged")
        shutil.rmtree(folder, ignore_errors=True)
        merge_lora(job.out / "adapter", job.source, job.base[1], folder)
        return metrics | self._check(folder, expected, weights)

    def _check(self, folder: Path, expected: Expected, weights: Weights) -> dict[str, float]:
        saved = replace(self.job.source, location=str(folder), commit=None)
        gap = check_saved(saved, "language" if self.trainer.model_head == "language" else "score", expected, weights)
        return {} if self.dtype == torch.float32 else {"rounding_gap": gap}

    def _on_main_process(self, work: Callable[[WeightSource], T]) -> T | None:
        """Run `work` in the main process. The other ranks send their shard of each weight when it asks for that."""
        world = self.job.world
        self.trainer.strategy.reshard()
        tensors = self.trainer.unwrapped_model.state_dict()
        if not world.is_main_process:
            while (name := world.broadcast(lambda: _NO_MORE_WEIGHTS)) != _NO_MORE_WEIGHTS:
                whole(tensors[name])
            return None

        @lru_cache(maxsize=1)
        def gather(name: str) -> torch.Tensor:
            world.broadcast(lambda: name)
            return whole(tensors[name]).cpu()

        result = work(gather)
        world.broadcast(lambda: _NO_MORE_WEIGHTS)
        return result

    def _adapted_input(self) -> PeftModel | None:
        """Return the input model as its files hold it, with the trained adapter on top. Other ranks get None."""
        changed = self.trainer.changing_in_model()
        if not self.job.world.is_main_process:
            return None
        model = with_adapter(self._input, self.trained.active_peft_config)
        targets: dict[str, Any] = dict(model.named_parameters()) | dict(model.named_buffers())
        for name, tensor in changed.items():
            targets[name].data = tensor.to("cpu", targets[name].dtype, copy=True)
        return model

    @cached_property
    def _input(self) -> PreTrainedModel:
        """Load the stage's input model again, with the settings of the trained one. Its blocks stay in their files."""
        bare = self.trainer.unwrapped_model
        model = load_mapped(self.job.source, self.trainer.model_head, torch.float32)
        fit_to_tokenizer(model, self.job.encoder)
        model.config = copy.deepcopy(bare.config)
        if bare.can_generate():
            model.generation_config = bare.generation_config
        return model


def _check_on_rounded_base(model: PeftModel, expected: Expected) -> None:
    with rounded(model, (weight for weight in model.parameters() if not weight.requires_grad)):
        gap = distance(outputs_on(model, expected.token_ids), expected.outputs)
    if not gap <= HALF_TOLERANCE:
        raise BurnishError(
            f"The adapter on its input model differs from the trained one by {gap:.1e}, so it was not kept."
        )
