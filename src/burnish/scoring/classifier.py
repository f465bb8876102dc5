"""Score completions with a text classifier, as the probability that it gives one of its labels."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedConfig

from burnish.core.world import World
from burnish.data.records import turn_text
from burnish.data.tokenization.tokenizer import load_tokenizer
from burnish.errors import BurnishError, SettingError, suggest
from burnish.models.hardware import Hardware
from burnish.models.loading import context_length, is_reward_model, load_model
from burnish.models.source import ModelSource
from burnish.scoring.functions import Rollout
from burnish.scoring.settings import Reward


def label_index(config: PreTrainedConfig, reward: Reward) -> int:
    """Return which of the classifier's outputs is the reward's label, or raise a `SettingError`."""
    if not is_reward_model(config):
        raise SettingError(("model",), f"is {reward.model}, which is not a text classifier.")
    indices = {label: index for index, label in config.id2label.items()}
    if reward.probability_of not in indices:
        hint = suggest(str(reward.probability_of), indices)
        raise SettingError(("probability_of",), f"is {reward.probability_of}, which {reward.model} lacks.{hint}")
    return indices[reward.probability_of]


class ClassifierReward:
    """A reward that is a classifier. It reads plain text with its own tokenizer, and no chat template."""

    timeouts = 0

    def __init__(self, reward: Reward, source: ModelSource, hardware: Hardware, world: World) -> None:
        self.reward = reward
        self.world = world
        self.batch_tokens = 2 * hardware.batch_tokens
        self.tokenizer = load_tokenizer(source.location, source.commit, source.trust_remote_code)
        self.model = load_model(source, "classifier", hardware.dtype, hardware.device).eval()
        self.index = label_index(self.model.config, reward)
        self.limit = min(self.tokenizer.model_max_length, context_length(self.model.config) or float("inf"))

    def __call__(self, rollouts: Sequence[Rollout], extras: dict[str, Any]) -> list[float | None]:
        """Return each rollout's probability of the label, or None for one that the model cannot read whole."""
        texts = [self._text(rollout) for rollout in rollouts]
        encoded = self.tokenizer(texts, split_special_tokens=True, verbose=False)["input_ids"]
        rows = [tuple(ids) for ids in encoded]
        readable = sorted({ids for ids in rows if 0 < len(ids) <= self.limit}, key=lambda ids: (len(ids), ids))
        scores = dict(zip(readable, self.world.share(readable, self._probabilities), strict=True))
        return [scores.get(ids) for ids in rows]

    def _text(self, rollout: Rollout) -> str:
        reply = rollout.response.reply
        return turn_text(rollout.row["prompt"][-1]) + reply if self.reward.with_prompt else reply

    @torch.no_grad()
    def _probabilities(self, rows: Sequence[tuple[int, ...]]) -> list[float]:
        config = self.model.config.get_text_config()
        # A classifier on a language model may have no pad token, and can then take only one text at a time.
        can_pad = config.pad_token_id is not None
        size = max(1, self.batch_tokens // max(map(len, rows))) if can_pad else 1
        probabilities = []
        for start in range(0, len(rows), size):
            batch = [torch.tensor(ids, device=self.model.device) for ids in rows[start : start + size]]
            input_ids = torch.nn.utils.rnn.pad_sequence(batch, True, config.pad_token_id or 0)
            mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(ids) for ids in batch], True)
            logits = self.model(input_ids=input_ids, attention_mask=mask).logits.float()
            if not logits.isfinite().all():
                raise BurnishError(f"The classifier {self.reward.model} gave a score that is not finite.")
            are_independent = config.num_labels == 1 or config.problem_type == "multi_label_classification"
            probabilities += (logits.sigmoid() if are_independent else logits.softmax(dim=1))[:, self.index].tolist()
        return probabilities
