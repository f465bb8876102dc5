"""Score conversations with a reward model, in its own template and tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from burnish.core.reporter import Reporter
from burnish.core.world import World
from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Unencodable
from burnish.engine.positions import token_scores
from burnish.engine.probe import try_attach_engine
from burnish.errors import BurnishError
from burnish.models.hardware import Hardware
from burnish.models.loading import context_length, fit_to_tokenizer, load_encoder, load_model
from burnish.models.source import ModelSource
from burnish.scoring.functions import Rollout

# In the config of a process reward model.
SCORES_STEPS = "scores_steps"
# Tokens, and for such a model where its steps end.
TokenizedConversation = tuple[tuple[int, ...], tuple[int, ...]]


class ModelReward:
    timeouts = 0

    def __init__(
        self,
        source: ModelSource,
        system: str | None,
        hardware: Hardware,
        shared_prefix: bool,
        reporter: Reporter,
        world: World | None = None,
    ) -> None:
        self.source, self.batch_tokens, self.world = source, 2 * hardware.batch_tokens, world or World()
        self.encoder = load_encoder(source, ChatFormat(system=system))
        self.model = load_model(source, "score", hardware.dtype, hardware.device)
        fit_to_tokenizer(self.model, self.encoder)
        self.scores_steps = getattr(self.model.config, SCORES_STEPS, False)
        if shared_prefix and (engine := try_attach_engine(self.model, reporter)) and self.scores_steps:
            engine.reads_last_token = False

    def __call__(self, rollouts: Sequence[Rollout], extras: dict[str, Any]) -> list[float | None]:
        """An answer that the model cannot read whole is left unscored."""
        encoded = [self._tokens(rollout) for rollout in rollouts]
        distinct = sorted({one for one in encoded if one is not None})
        scores = dict(zip(distinct, self.world.share(distinct, self._scores), strict=True))
        return [None if one is None else scores[one] for one in encoded]

    def _scores(self, distinct: Sequence[TokenizedConversation]) -> list[float]:
        rows, scores = max(1, self.batch_tokens // max(len(ids) for ids, _ in distinct)), []
        for start in range(0, len(distinct), rows):
            batch = distinct[start : start + rows]
            values = self._worst_steps(batch) if self.scores_steps else score_batch(self.model, [x for x, _ in batch])
            if not values.isfinite().all():
                raise BurnishError(f"The reward model {self.source.location} gave a score that is not finite.")
            scores += values.tolist()
        return scores

    def _tokens(self, rollout: Rollout) -> TokenizedConversation | None:
        row, ends = rollout.row, list[int]()
        try:
            if self.scores_steps:
                ids, ends = self.encoder.steps(row, [line for line in rollout.text.split("\n") if line.strip()] or [""])
            else:
                ids = self.encoder.conversation(row["prompt"] + rollout.completion, row.get("tools"))
        except Unencodable:
            return None
        return (tuple(ids), tuple(ends)) if len(ids) <= (context_length(self.model.config) or len(ids)) else None

    @torch.no_grad()
    def _worst_steps(self, batch: Sequence[TokenizedConversation]) -> torch.Tensor:
        """The least of the steps' probabilities of being right."""
        scores = token_scores(self.model, *_padded(self.model, [ids for ids, _ in batch]))
        return torch.stack([row[list(ends)].min() for row, (_, ends) in zip(scores, batch, strict=True)]).sigmoid()


@torch.no_grad()
def score_batch(model: PreTrainedModel, conversations: Sequence[Sequence[int]]) -> torch.Tensor:
    input_ids, attention_mask = _padded(model, conversations)
    return model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits[:, 0].float()


def _padded(model: PreTrainedModel, conversations: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    rows = [torch.tensor(ids, device=model.device) for ids in conversations]
    input_ids = pad_sequence(rows, True, model.config.get_text_config().pad_token_id)
    return input_ids, pad_sequence([torch.ones_like(row) for row in rows], True)
