"""What a model makes of given tokens: its loss on them, and its distance from another model."""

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
    def __init__(self, model: PreTrainedModel, engine: SharedPrefix | None, batch_tokens: int) -> None:
        self.model, self.engine, self.batch_tokens = model.eval(), engine, batch_tokens

    @torch.no_grad()
    def losses(self, sequences: Sequence[encoder.TokenSequence]) -> Iterator[float]:
        """Each one's cross-entropy, summed over its targets."""
        for one, chunks in zip(sequences, self._log_probs(sequences), strict=True):
            targets = torch.tensor(one.labels, device=self.model.device)[_predicting(one) + 1].split(_POSITIONS)
            yield -sum(
                float(ours.gather(1, wanted[:, None]).sum()) for ours, wanted in zip(chunks, targets, strict=True)
            )

    @torch.no_grad()
    def divergences(self, other: "LikelihoodScorer", sequences: Sequence[encoder.TokenSequence]) -> Iterator[float]:
        """KL(self, other) over the whole vocabulary, summed over each one's targets."""
        for ours, theirs in zip(self._log_probs(sequences), other._log_probs(sequences), strict=True):
            yield sum(float((p.exp() * (p - q)).sum()) for p, q in zip(ours, theirs, strict=True))

    def _log_probs(self, sequences: Sequence[encoder.TokenSequence]) -> Iterator[Iterator[torch.Tensor]]:
        """For each sequence, [positions, vocabulary] in chunks. Use them up before asking for the next."""
        size = max(1, self.batch_tokens // max((len(one.input_ids) for one in sequences), default=1))
        for start in range(0, len(sequences), size):
            batch = sequences[start : start + size]
            rows = [torch.tensor(one.input_ids, device=self.model.device) for one in batch]
            if self.engine is None:
                for one, row in zip(batch, rows, strict=True):
                    logits = self.model(input_ids=row[None], use_cache=False).logits[0, _predicting(one)]
                    yield map(_normalised, logits.split(_POSITIONS))
                continue
            mask = pad_sequence([torch.ones_like(row) for row in rows], True)
            tree = self.engine.run_batch(pad_sequence(rows, True), mask)
            for one, nodes in zip(batch, tree.nodes, strict=True):
                hidden = tree.hidden[nodes[_predicting(one)]]
                yield map(_normalised, map(self.engine.logits, hidden.split(_POSITIONS)))


def count_targets(sequence: encoder.TokenSequence) -> int:
    return len(_predicting(sequence))


def _predicting(sequence: encoder.TokenSequence) -> np.ndarray:
    return np.flatnonzero(np.array(sequence.labels[1:]) != encoder.IGNORED)


def _normalised(logits: torch.Tensor) -> torch.Tensor:
    return logits.float() - logits.float().logsumexp(dim=1, keepdim=True)
