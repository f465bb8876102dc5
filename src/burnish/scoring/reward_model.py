"""Score conversations with a reward model, in its own template and tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from burnish.data.chat import ChatFormat
from burnish.data.encoder import Unencodable
from burnish.engine.probe import accelerate
from burnish.errors import BurnishError
from burnish.models.hardware import Hardware
from burnish.models.loading import context_length, fit_to_tokenizer, load_encoder, load_model
from burnish.models.source import ModelSource
from burnish.reporting import Reporter
from burnish.scoring.functions import Attempt


class ModelReward:
    timeouts = 0

    def __init__(
        self,
        source: ModelSource,
        system: str | None,
        hardware: Hardware,
        shared_prefix: bool,
        reporter: Reporter,
    ) -> None:
        self.source, self.batch_tokens = source, 2 * hardware.batch_tokens
        self.encoder = load_encoder(source, ChatFormat(system=system))
        self.model = load_model(source, "score", hardware.dtype, hardware.device)
        fit_to_tokenizer(self.model, self.encoder)
        if shared_prefix:
            accelerate(self.model, reporter)

    def __call__(self, attempts: Sequence[Attempt], extras: dict[str, Any]) -> list[float | None]:
        """An answer that the model cannot read whole is left unscored."""
        encoded = [self._tokens(attempt) for attempt in attempts]
        distinct = sorted({ids for ids in encoded if ids is not None})
        rows = max(1, self.batch_tokens // max(map(len, distinct), default=1))
        scores: dict[tuple[int, ...], float] = {}
        for start in range(0, len(distinct), rows):
            batch = distinct[start : start + rows]
            values = score_batch(self.model, batch)
            if not values.isfinite().all():
                raise BurnishError(f"The reward model {self.source.location} gave a score that is not finite.")
            scores.update(zip(batch, values.tolist(), strict=True))
        return [None if ids is None else scores[ids] for ids in encoded]

    def _tokens(self, attempt: Attempt) -> tuple[int, ...] | None:
        try:
            ids = self.encoder.conversation(attempt.row["prompt"] + attempt.completion, attempt.row.get("tools"))
        except Unencodable:
            return None
        return tuple(ids) if len(ids) <= (context_length(self.model.config) or len(ids)) else None


@torch.no_grad()
def score_batch(model: PreTrainedModel, conversations: Sequence[Sequence[int]]) -> torch.Tensor:
    rows = [torch.tensor(ids, device=model.device) for ids in conversations]
    input_ids = pad_sequence(rows, True, model.config.get_text_config().pad_token_id)
    attention_mask = pad_sequence([torch.ones_like(row) for row in rows], True)
    return model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits[:, 0].float()
