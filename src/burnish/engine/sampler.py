"""The built-in samplers: one on the engine, and one on `generate` for models that the engine cannot run."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from transformers import GenerationConfig, PreTrainedModel

from burnish.data.encoder import Encoder
from burnish.engine.decoder import Decoder, trunk_length
from burnish.engine.generation import Finished, Generation, Request
from burnish.engine.picking import Answer, extend
from burnish.engine.probe import accelerate
from burnish.engine.shared import SharedPrefix
from burnish.errors import UserError
from burnish.models.hardware import Hardware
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
        trunk = trunk_length(answers) if self.engine else 0
        length = max(len(answer.prompt) + answer.budget for answer in answers) - trunk
        rows = min(len(answers), MAX_ROWS, max(1, self.cached_tokens // length))
        with evaluating(self.model):
            if self.engine:
                steps = Decoder(self.engine, generation, self.stop_ids, rows, trunk).steps(answers)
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
    model = load_model(source, "language", hardware.dtype, hardware.device)
    fit_to_tokenizer(model, encoder)
    engine = accelerate(model, reporter) if shared_prefix else None
    return BuiltinSampler(model, engine, encoder.stop_ids, hardware.cached_tokens)
