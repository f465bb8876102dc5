"""On-policy distillation with TRL's trainer: the teacher corrects the student's own completions."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel
from trl import DistillationConfig, DistillationTrainer
from typing_extensions import override

from burnish.engine.positions import completion_positions
from burnish.models.loading import context_length
from burnish.sampling.generation import Generation
from burnish.scoring.completions import rollout_of
from burnish.training.batching import Batch, Example, rollout_examples
from burnish.training.job import TrainingJob
from burnish.training.rl.rollouts import Trajectory
from burnish.training.rl.trainer import OnlineTrainer
from burnish.training.trainer import BaseTrainer


class DistillTrainer(OnlineTrainer, DistillationTrainer, BaseTrainer):
    """Run TRL's distillation trainer on our prompts and sampler."""

    config_class = DistillationConfig

    def __init__(
        self, args: Any, generation: Generation, teacher: PreTrainedModel, dataset_share: float = 0, **arguments: Any
    ) -> None:
        self.dataset_share = dataset_share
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
        return _targets(batch).sum(dim=1).cpu().numpy()

    def play(self, rows: list[int]) -> list[Trajectory]:
        """Use the dataset's own completion for a seeded share of the prompts, as GKD does."""
        if not self.dataset_share:
            return super().play(rows)
        step = self.state.global_step if self.model.training else 0
        is_stored = np.random.default_rng([self.args.seed, step]).random(len(rows)) < self.dataset_share
        self.record(dataset_share=is_stored.mean())
        sampled = iter(super().play(np.array(rows)[~is_stored].tolist()) if not is_stored.all() else ())
        return [self._stored(row) if stored else next(sampled) for row, stored in zip(rows, is_stored, strict=True)]

    def _stored(self, row: int) -> Trajectory:
        prompt, encoder = self.rollouts.prompts[row], self.job.encoder
        _, ids = encoder.completion(prompt.row, [{"role": "assistant", "content": str(prompt.row["solution"])}])
        room = (context_length(self.unwrapped_model.config) or np.inf) - len(prompt.token_ids)
        ids = ids[: int(min(room, self.rollouts.generation.max_new_tokens))]
        return Trajectory(rollout_of(prompt, ids, encoder), prompt.token_ids, [1] * len(ids), None)

    def micro_batch_loss(self, model: torch.nn.Module, part: Batch, share: float) -> torch.Tensor:
        return super().micro_batch_loss(model, part | {"num_items_in_batch": _targets(part).sum()}, share)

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


def _targets(batch: Batch) -> torch.Tensor:
    """Return the mask of the tokens that are trained on, which leaves out the results of tools."""
    return batch["completion_mask"] * batch.get("tool_mask", 1)
