"""On-policy distillation with TRL's trainer: the teacher corrects the student's own completions."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel
from trl import DistillationConfig, DistillationTrainer
from typing_extensions import override

from burnish.engine.positions import completion_positions
from burnish.sampling.generation import Generation
from burnish.training.batching import Batch, Example, rollout_examples
from burnish.training.job import TrainingJob
from burnish.training.rl.trainer import OnlineTrainer
from burnish.training.trainer import BaseTrainer


class DistillTrainer(OnlineTrainer, DistillationTrainer, BaseTrainer):
    """Run TRL's distillation trainer on our prompts and sampler."""

    config_class = DistillationConfig

    def __init__(self, args: Any, generation: Generation, teacher: PreTrainedModel, **arguments: Any) -> None:
        args.temperature = generation.temperature
        args.max_completion_length = generation.max_new_tokens
        super().__init__(args=args, generation=generation, teacher_model=teacher, **arguments)

    def aux_models(self) -> list[PreTrainedModel]:
        return list(self.teacher_models.values())

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        super().set_up(job, undo)
        for teacher in self.teacher_models.values():
            self.attach_engine(teacher.eval().requires_grad_(False), undo)

    def examples(self, batch: Batch) -> list[Example]:
        return rollout_examples(batch)

    def example_weights(self, batch: Batch) -> np.ndarray:
        return batch["completion_mask"].sum(dim=1).cpu().numpy()

    def micro_batch_loss(self, model: torch.nn.Module, part: Batch, share: float) -> torch.Tensor:
        return super().micro_batch_loss(model, part | {"num_items_in_batch": part["completion_mask"].sum()}, share)

    @override
    def _get_last_hidden_state(
        self, model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, kept: int
    ) -> torch.Tensor:
        """Run TRL's pass on right-padded rows, since its left padding would shift absolute positions."""
        ids, mask, cells = completion_positions(input_ids, attention_mask, kept)
        # TRL leaves out the last position, so a column of padding makes it return all of the real ones.
        ids, mask = (torch.nn.functional.pad(x, (0, 1)) for x in (ids, mask))
        hidden = super()._get_last_hidden_state(model, ids, mask, ids.shape[1] - 1)
        return hidden.take_along_dim(cells[..., None], dim=1)
