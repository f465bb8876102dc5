"""Measure a model on given tokens: its cross-entropy, and its KL divergence from another model."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from burnish.data.tokenization import encoder
from burnish.engine.shared_prefix import SharedPrefix

# The logits of this many positions are held at once.
_POSITIONS = 256


class LikelihoodScorer:
    """Score token sequences under a model, on the engine if one is given."""

    def __init__(self, model: PreTrainedModel, engine: SharedPrefix | None, batch_tokens: int) -> None:
        self.model = model.eval()
        self.engine = engine
        self.batch_tokens = batch_tokens

    @torch.no_grad()
    def losses(self, sequences: Sequence[encoder.TokenSequence]) -> Iterator[float]:
        """Yield each sequence's cross-entropy, summed over its targets."""
        for sequence, chunks in zip(sequences, self._log_probs(sequences), strict=True):
            labels = torch.tensor(sequence.labels, device=self.model.device)
            target_chunks = labels[_predicting(sequence) + 1].split(_POSITIONS)
            yield -sum(
                float(log_probs.gather(1, targets[:, None]).sum())
                for log_probs, targets in zip(chunks, target_chunks, strict=True)
            )

    @torch.no_grad()
    def divergences(self, other: "LikelihoodScorer", sequences: Sequence[encoder.TokenSequence]) -> Iterator[float]:
        """Yield each sequence's KL(self, other) over the whole vocabulary, summed over its targets."""
        for chunks, other_chunks in zip(self._log_probs(sequences), other._log_probs(sequences), strict=True):
            yield sum(float((p.exp() * (p - q)).sum()) for p, q in zip(chunks, other_chunks, strict=True))

    def _log_probs(self, sequences: Sequence[encoder.TokenSequence]) -> Iterator[Iterator[torch.Tensor]]:
        """Yield each sequence's [positions, vocabulary] log-probabilities, in chunks.

        Consume one sequence's chunks before asking for the next sequence.
        """
        size = max(1, self.batch_tokens // max((len(sequence.input_ids) for sequence in sequences), default=1))
        for start in range(0, len(sequences), size):
            batch = sequences[start : start + size]
            rows = [torch.tensor(sequence.input_ids, device=self.model.device) for sequence in batch]
            if self.engine is None:
                for sequence, row in zip(batch, rows, strict=True):
                    logits = self.model(input_ids=row[None], use_cache=False).logits[0, _predicting(sequence)]
                    yield map(_normalised, logits.split(_POSITIONS))
                continue
            mask = pad_sequence([torch.ones_like(row) for row in rows], True)
            tree = self.engine.run_batch(pad_sequence(rows, True), mask)
            for sequence, nodes in zip(batch, tree.nodes, strict=True):
                hidden = tree.hidden[nodes[_predicting(sequence)]]
                yield map(_normalised, map(self.engine.logits, hidden.split(_POSITIONS)))


def count_targets(sequence: encoder.TokenSequence) -> int:
    """Return how many of the sequence's tokens are predicted."""
    return len(_predicting(sequence))


def _predicting(sequence: encoder.TokenSequence) -> np.ndarray:
    """Return the positions whose next token is a target."""
    return np.flatnonzero(np.array(sequence.labels[1:]) != encoder.IGNORED)


def _normalised(logits: torch.Tensor) -> torch.Tensor:
    return logits.float() - logits.float().logsumexp(dim=1, keepdim=True)
