"""Sample the next token of each unfinished completion from its logits."""

from collections.abc import Collection, Sequence
from math import exp

import numpy as np
import torch
from llguidance import LLMatcher
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from burnish.data.images import without_images
from burnish.errors import BurnishError
from burnish.sampling.generation import Completion, Generation, SampleRequest
from burnish.sampling.grammar import mask_logits


class ActiveRequest:
    """A request whose completion is being generated.

    `budget` is the most tokens that it may get, and `matcher` says which tokens a grammar allows next.
    """

    def __init__(self, request: SampleRequest, budget: int, matcher: LLMatcher | None = None) -> None:
        self.prompt = request.prompt
        self.budget = budget
        self.random = np.random.default_rng(list(request.seed))
        self.matcher = matcher
        self.tokens: list[int] = []
        self.log_prob = 0.0  # of its tokens so far, at temperature 1
        self.done = False

    def completion(self) -> Completion:
        """Return the tokens so far, with their probability."""
        return Completion(self.tokens, exp(self.log_prob))


def sample_next_tokens(
    answers: Sequence[ActiveRequest], logits: torch.Tensor, generation: Generation, stop_ids: Collection[int]
) -> None:
    """Add one token to each request's completion, sampled from its row of `logits`."""
    logits = logits.float()
    if matchers := [request.matcher for request in answers if request.matcher]:
        logits = mask_logits(logits, matchers)
    tokens = _pick(answers, logits, generation)
    log_probs = (logits[range(len(tokens)), tokens] - logits.logsumexp(dim=1)).tolist()
    for request, token, log_prob in zip(answers, tokens, log_probs, strict=True):
        request.tokens.append(token)
        request.log_prob += log_prob
        request.done = token in stop_ids or len(request.tokens) >= request.budget
        if request.matcher and not request.done:
            request.matcher.consume_token(token)


def _pick(requests: Sequence[ActiveRequest], logits: torch.Tensor, generation: Generation) -> list[int]:
    penalty = generation.repetition_penalty
    if penalty != 1:
        logits = logits.clone()
        for row, request in zip(logits, requests, strict=True):
            seen = [*without_images(request.prompt), *request.tokens]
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
    draws = torch.tensor([[1 - request.random.random()] for request in requests], device=logits.device)
    return torch.searchsorted(cumulative, draws * cumulative[:, -1:]).flatten().tolist()
