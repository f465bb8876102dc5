"""From logits to the next token of each unfinished answer."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from burnish.errors import BurnishError
from burnish.sampling.generation import Generation, SampleRequest


class ActiveRequest:
    """A request being answered."""

    def __init__(self, request: SampleRequest, budget: int) -> None:
        self.prompt = request.prompt
        self.budget = budget
        self.random = np.random.default_rng(list(request.seed))
        self.tokens: list[int] = []
        self.done = False


def sample_next_tokens(
    answers: Sequence[ActiveRequest], logits: torch.Tensor, generation: Generation, stop_ids: Collection[int]
) -> None:
    """Add a token to each answer from its row of `logits`."""
    for answer, token in zip(answers, _pick(answers, logits.float(), generation), strict=True):
        answer.tokens.append(token)
        answer.done = token in stop_ids or len(answer.tokens) >= answer.budget


def _pick(answers: Sequence[ActiveRequest], logits: torch.Tensor, generation: Generation) -> list[int]:
    if (penalty := generation.repetition_penalty) != 1:
        logits = logits.clone()
        for row, answer in zip(logits, answers, strict=True):
            seen = [*answer.prompt, *answer.tokens]
            row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
    best = logits.max(dim=1)
    if not best.values.isfinite().all():
        raise BurnishError("The model's logits are not finite, so nothing can be sampled from it.")
    if not generation.temperature:
        return best.indices.tolist()
    logits = logits / generation.temperature
    if generation.top_k:
        logits = TopKLogitsWarper(generation.top_k)(None, logits)
    if generation.top_p < 1:
        logits = TopPLogitsWarper(generation.top_p)(None, logits)
    if generation.min_p:
        logits = MinPLogitsWarper(generation.min_p)(None, logits)
    cumulative = logits.softmax(dim=1).cumsum(dim=1)
    # Drawn from (0, 1], so that a token without probability is never the first to reach the draw.
    draws = torch.tensor([[1 - answer.random.random()] for answer in answers], device=logits.device)
    return torch.searchsorted(cumulative, draws * cumulative[:, -1:]).flatten().tolist()
