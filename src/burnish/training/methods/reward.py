"""A Bradley-Terry reward model, with TRL's trainer on our tokens."""

from contextlib import ExitStack

import torch
from trl import RewardConfig, RewardTrainer

from burnish.errors import BurnishError
from burnish.models.outputs import distance, evaluating, tolerance
from burnish.models.precision import in_float32
from burnish.scoring.reward_model import SCORES_STEPS, score_batch
from burnish.training.job import TrainingJob
from burnish.training.trainer import BaseTrainer


class RewardModelTrainer(RewardTrainer, BaseTrainer):
    """Train a model to score each pair's chosen conversation above its rejected one."""

    config_class = RewardConfig
    model_head = "new_score"
    sides = 2
    _prepare_dataset = BaseTrainer._prepare_dataset

    def set_up(self, job: TrainingJob, undo: ExitStack) -> None:
        super().set_up(job, undo)
        # The input may be a process reward model, and the result is not one.
        vars(self.unwrapped_model.config).pop(SCORES_STEPS, None)

    def finish(self) -> dict[str, float]:
        self._check_padding()
        return self._length_preference()

    def _length_preference(self) -> dict[str, float]:
        """Measure how often the model prefers a pair's longer side, and how often the data does.

        It reads validation pairs if the stage has them, and otherwise the first training pairs.
        """
        dataset = self.held_out if self.job.validation else self.train_dataset
        rows = dataset[: self.job.resources.monitor_rows]
        pairs = [pair for pair in zip(rows["chosen_ids"], rows["rejected_ids"], strict=True) if _length_gap(pair)]
        if not pairs:
            return {}
        with evaluating(self.model), self.accelerator.autocast():
            scores = torch.stack([score_batch(self.model, pair) for pair in pairs]).cpu()
        is_chosen_longer = torch.tensor([_length_gap(pair) > 0 for pair in pairs])
        prefers_longer = (scores[:, 0] > scores[:, 1]) == is_chosen_longer
        return {
            "length/pairs": len(pairs),
            "length/longer_is_chosen": float(is_chosen_longer.float().mean()),
            "length/prefers_longer": float(prefers_longer.float().mean()),
        }

    def _check_padding(self) -> None:
        """Check that padding does not change a score.

        A model that reads its score from a padded position would train well and then score nonsense.
        """
        rows = self.train_dataset[:2]
        conversations = [*rows["chosen_ids"], *rows["rejected_ids"]]
        conversations.append(conversations[0][:-2])
        with evaluating(self.model), in_float32(self.model):
            together = score_batch(self.model, conversations)
            alone = torch.cat([score_batch(self.model, [ids]) for ids in conversations])
        if not distance(together, alone) <= tolerance(exact=not self.args.bf16):
            raise BurnishError(
                "The reward model scores a conversation differently alone and in a padded batch, "
                "so it was not kept. Its architecture does not honour the attention mask or the pad token."
            )


def _length_gap(pair: tuple[list[int], list[int]]) -> int:
    """Return by how many tokens a pair's chosen side is the longer."""
    return len(pair[0]) - len(pair[1])
