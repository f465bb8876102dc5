"""Score conversations with a reward model, using its own chat template and tokenizer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from burnish.core.reporter import Reporter
from burnish.core.world import World
from burnish.data.records import TEMPLATE_ARGS
from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Unencodable
from burnish.engine.positions import token_scores
from burnish.engine.probe import try_attach_engine
from burnish.errors import BurnishError
from burnish.models.hardware import Hardware
from burnish.models.loading import context_length, fit_to_tokenizer, load_encoder, load_model
from burnish.models.source import ModelSource
from burnish.scoring.functions import Rollout

# The key in a model's config that marks it as a process reward model.
SCORES_STEPS = "scores_steps"
# Token ids and, for a process reward model, the index of each reasoning step's last token.
TokenizedConversation = tuple[tuple[int, ...], tuple[int, ...]]


class ModelReward:
    """A reward that is a model.

    An outcome reward model scores the whole conversation. A process reward model scores each line of the completion as
    a reasoning step.
    """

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
        self.source = source
        self.batch_tokens = 2 * hardware.batch_tokens
        self.world = world or World()
        self.encoder = load_encoder(source, ChatFormat(system=system))
        self.model = load_model(source, "score", hardware.dtype, hardware.device)
        fit_to_tokenizer(self.model, self.encoder)
        self.scores_steps = getattr(self.model.config, SCORES_STEPS, False)
        engine = try_attach_engine(self.model, reporter) if shared_prefix else None
        if engine and self.scores_steps:
            engine.reads_last_token = False

    def __call__(self, rollouts: Sequence[Rollout], extras: dict[str, Any]) -> list[float | None]:
        """Return each rollout's score, or None for one that the model cannot read whole."""
        conversations = [self._tokens(rollout) for rollout in rollouts]
        distinct = sorted({conversation for conversation in conversations if conversation is not None})
        scores = dict(zip(distinct, self.world.share(distinct, self._scores), strict=True))
        return [None if conversation is None else scores[conversation] for conversation in conversations]

    def _scores(self, conversations: Sequence[TokenizedConversation]) -> list[float]:
        longest = max(len(ids) for ids, _ in conversations)
        batch_size = max(1, self.batch_tokens // longest)
        scores = []
        for start in range(0, len(conversations), batch_size):
            batch = conversations[start : start + batch_size]
            if self.scores_steps:
                values = self._worst_steps(batch)
            else:
                values = score_batch(self.model, [ids for ids, _ in batch])
            if not values.isfinite().all():
                raise BurnishError(f"The reward model {self.source.location} gave a score that is not finite.")
            scores += values.tolist()
        return scores

    def _tokens(self, rollout: Rollout) -> TokenizedConversation | None:
        """Tokenise a rollout. Return None if the template refuses it, or it is longer than the model's context."""
        row = rollout.row
        step_ends: list[int] = []
        try:
            if self.scores_steps:
                lines = [line for line in rollout.text.split("\n") if line.strip()]
                ids, step_ends = self.encoder.steps(row, lines or [""])
            else:
                messages = row["prompt"] + rollout.completion
                ids = self.encoder.conversation(messages, row.get("tools"), row.get(TEMPLATE_ARGS))
        except Unencodable:
            return None
        limit = context_length(self.model.config)
        if limit and len(ids) > limit:
            return None
        return tuple(ids), tuple(step_ends)

    @torch.no_grad()
    def _worst_steps(self, batch: Sequence[TokenizedConversation]) -> torch.Tensor:
        """Return, for each conversation, the lowest of its reasoning steps' probabilities of being right."""
        scores = token_scores(self.model, *_padded(self.model, [ids for ids, _ in batch]))
        return torch.stack([row[list(ends)].min() for row, (_, ends) in zip(scores, batch, strict=True)]).sigmoid()


@torch.no_grad()
def score_batch(model: PreTrainedModel, conversations: Sequence[Sequence[int]]) -> torch.Tensor:
    """Return an outcome reward model's score for each tokenised conversation."""
    input_ids, attention_mask = _padded(model, conversations)
    return model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits[:, 0].float()


def _padded(model: PreTrainedModel, conversations: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return input ids and an attention mask, padded on the right."""
    rows = [torch.tensor(ids, device=model.device) for ids in conversations]
    input_ids = pad_sequence(rows, batch_first=True, padding_value=model.config.get_text_config().pad_token_id)
    return input_ids, pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
