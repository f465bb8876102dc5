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
        return {}
