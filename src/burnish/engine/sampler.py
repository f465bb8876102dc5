"""The built-in samplers: one on the engine, and one on `generate` for models that the engine cannot run."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedModel

from burnish.data.encoder import Encoder
from burnish.engine.attention import Attend, Kernel, Rule, TreeLayout, allowed
from burnish.engine.generation import Finished, Generation, Request
from burnish.engine.picking import Answer, extend
from burnish.engine.probe import accelerate
from burnish.engine.shared import SharedPrefix
from burnish.engine.tree import PrefixTree
from burnish.errors import UserError
from burnish.models.hardware import Hardware, keep_freed_memory
from burnish.models.loading import context_length, fit_to_tokenizer, load_model
from burnish.models.outputs import evaluating
from burnish.models.source import ModelSource
from burnish.reporting import Reporter

MAX_ROWS = 128


@dataclass
class BuiltinSampler:
    model: PreTrainedModel
    engine: SharedPrefix | None
    stop_ids: Collection[int]
    cached_tokens: int  # how many tokens' keys and values may be held at once

    @torch.no_grad()
    def __call__(
        self,
        requests: Sequence[Request],
        generation: Generation,
        finished: Finished = lambda *_: None,
    ) -> list[list[int]]:
        answers = [Answer(request, self._budget(request, generation)) for request in requests]
        if not answers:
            return []
        length = max(len(answer.prompt) + answer.budget for answer in answers)
        rows = min(len(answers), MAX_ROWS, max(1, self.cached_tokens // length))
        with evaluating(self.model):
            if self.engine:
                steps = _Decoder(self.engine, generation, self.stop_ids, rows, length).steps(answers)
            else:
                steps = self._generate(answers, generation, rows)
            pending = dict(enumerate(answers))
            for _ in steps:
                for index in [index for index, answer in pending.items() if answer.done]:
                    finished(index, pending.pop(index).tokens)
        return [answer.tokens for answer in answers]

    def _budget(self, request: Request, generation: Generation) -> int:
        limit = context_length(self.model.config)
        if limit is None:
            return generation.max_new_tokens
        if len(request.prompt) >= limit:
            raise UserError(
                f"A prompt of {len(request.prompt)} tokens leaves no room for an answer in the model's {limit}. "
                "Set max_length on the prepare stage to drop such rows."
            )
        return min(generation.max_new_tokens, limit - len(request.prompt))

    def _generate(self, answers: list[Answer], generation: Generation, rows: int) -> Iterator[None]:
        # Prompts of one length need no padding, which some recurrent layers get wrong.
        by_length: dict[int, list[Answer]] = {}
        for answer in answers:
            by_length.setdefault(len(answer.prompt), []).append(answer)
        for group in by_length.values():
            for start in range(0, len(group), rows):
                self._generate_batch(group[start : start + rows], generation)
                yield

    def _generate_batch(self, answers: list[Answer], generation: Generation) -> None:
        def force_our_pick(_input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            live = [row for row, answer in enumerate(answers) if not answer.done]
            if live:
                extend([answers[row] for row in live], scores[live], generation, self.stop_ids)
            picked = torch.tensor([[answer.tokens[-1]] for answer in answers], device=scores.device)
            return torch.full_like(scores, -torch.inf).scatter(1, picked, 0)

        input_ids = torch.tensor([list(answer.prompt) for answer in answers], device=self.model.device)
        # `generate` fills unset options from the model's config, whose penalties would alter the scores.
        stop_ids, own_config = list(self.stop_ids), self.model.generation_config
        self.model.generation_config = GenerationConfig(eos_token_id=stop_ids, pad_token_id=stop_ids[0])
        try:
            self.model.generate(
                input_ids=input_ids,
                attention_mask=torch.ones_like(input_ids),
                max_new_tokens=answers[0].budget,
                use_cache=True,
                logits_processor=[force_our_pick],
            )
        finally:
            self.model.generation_config = own_config


def load_sampler(
    source: ModelSource, encoder: Encoder, hardware: Hardware, shared_prefix: bool, reporter: Reporter
) -> BuiltinSampler:
    keep_freed_memory()
    model = load_model(source, "language", hardware.dtype, hardware.device)
    fit_to_tokenizer(model, encoder)
    engine = accelerate(model, reporter) if shared_prefix else None
    return BuiltinSampler(model, engine, encoder.stop_ids, hardware.cached_tokens)


class _Decoder:
    """Prefills each distinct prefix once, drops finished answers from the batch, and refills it."""

    def __init__(
        self, engine: SharedPrefix, generation: Generation, stop_ids: Collection[int], rows: int, length: int
    ) -> None:
        self.engine, self.generation, self.stop_ids = engine, generation, stop_ids
        self.rows, self.length = rows, length
        self.device = engine.model.device
        self.live: list[Answer] = []  # answer i owns row i of the cache
        self.cache: list[tuple[torch.Tensor, ...]] = []  # a layer's keys and values: [rows, heads, length, width]

    def steps(self, answers: list[Answer]) -> Iterator[None]:
        waiting = deque(sorted(answers, key=lambda answer: list(answer.prompt)))
        while waiting or self.live:
            # Waiting for a few free rows keeps prefills large enough to share prefixes.
            if waiting and len(self.live) <= self.rows * 3 // 4:
                self._prefill([waiting.popleft() for _ in range(min(len(waiting), self.rows - len(self.live)))])
            else:
                self._decode()
            self._drop_finished()
            yield

    def _prefill(self, answers: list[Answer]) -> None:
        tree = PrefixTree.of([np.array(answer.prompt) for answer in answers])
        rows = np.repeat(len(self.live) + np.arange(len(answers)), [len(path) for path in tree.paths])
        nodes = np.concatenate(tree.paths)
        row, position, node = (torch.from_numpy(x).to(self.device) for x in (rows, tree.positions[nodes], nodes))
        layers = count()

        def store(*states: torch.Tensor) -> None:
            if (layer := next(layers)) == len(self.cache):
                self.cache.append(tuple(x.new_zeros(self.rows, x.shape[1], self.length, x.shape[3]) for x in states))
            for cached, new in zip(self.cache[layer], states, strict=True):
                cached[row, :, position] = new[0].transpose(0, 1)[node]

        output = self.engine.run(tree.tokens, tree.positions, TreeLayout(tree, self.device, store))
        ends, end_of_answer = torch.tensor([path[-1] for path in tree.paths]).unique(return_inverse=True)
        logits = self.engine.logits(output.last_hidden_state[0, ends])
        extend(answers, logits[end_of_answer], self.generation, self.stop_ids)
        self.live += answers

    def _decode(self) -> None:
        tokens = np.array([answer.tokens[-1] for answer in self.live])
        positions = np.array([len(answer.prompt) + len(answer.tokens) - 1 for answer in self.live])
        output = self.engine.run(tokens, positions, _NextTokens(self.cache, positions, self.device))
        extend(self.live, self.engine.logits(output.last_hidden_state[0]), self.generation, self.stop_ids)

    def _drop_finished(self) -> None:
        """Move the last live answers into the finished ones' rows, so that the live rows stay in front."""
        remaining = sum(not answer.done for answer in self.live)
        holes = [row for row in range(remaining) if self.live[row].done]
        movers = [row for row in range(remaining, len(self.live)) if not self.live[row].done]
        if holes:
            for layer in self.cache:
                for cached in layer:
                    cached[holes] = cached[movers]
        for hole, mover in zip(holes, movers, strict=True):
            self.live[hole] = self.live[mover]
        del self.live[remaining:]


class _NextTokens:
    """The layout of a decoding step: token i continues row i of the cache."""

    def __init__(self, cache: list[tuple[torch.Tensor, ...]], positions: np.ndarray, device: torch.device) -> None:
        self.layers = iter(cache)
        self.positions = torch.from_numpy(positions).to(device)
        self.rows = torch.arange(len(positions), device=device)
        self.columns = torch.arange(int(positions.max()) + 1, device=device)

    def under(self, rule: Rule) -> Attend:
        rows, columns = len(self.rows), len(self.columns)
        sees = allowed(rule, self.positions[:, None], self.columns)[:, None, None]

        def attend(kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            layer = next(self.layers)
            for cached, new in zip(layer, (key, value), strict=True):
                cached[self.rows, :, self.positions] = new[0].transpose(0, 1)
            keys, values = (cached[:rows, :, :columns] for cached in layer)
            # The query heads that share a key head pose as its tokens.
            grouped = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
            return kernel(grouped, keys, values, sees).flatten(1, 2)[None]

        return attend
