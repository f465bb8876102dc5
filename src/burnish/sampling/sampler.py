"""The built-in sampler. It decodes on the engine, or with Transformers' `generate` if the engine cannot."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from math import log2
from weakref import WeakKeyDictionary

import torch
from transformers import GenerationConfig, PreTrainedModel

from burnish.core.reporter import Reporter
from burnish.data.tokenization.encoder import Encoder
from burnish.engine.probe import try_attach_engine
from burnish.engine.shared_prefix import SharedPrefix
from burnish.errors import UserError
from burnish.models.hardware import Hardware, free_memory
from burnish.models.loading import context_length, fit_to_tokenizer, load_model
from burnish.models.outputs import evaluating
from burnish.models.source import ModelSource
from burnish.models.vision import image_inputs_of
from burnish.sampling.choices import choice_log_probs, choose
from burnish.sampling.decoder import Decoder, trunk_length
from burnish.sampling.generation import Finished, Generation, Memory, SampleRequest
from burnish.sampling.grammar import new_matcher
from burnish.sampling.packed_weights import pack_in_place
from burnish.sampling.token_sampling import ActiveRequest, sample_next_tokens

MAX_ROWS = 128


@dataclass
class BuiltinSampler:
    """Generate completions with a model in this process."""

    model: PreTrainedModel
    engine: SharedPrefix | None
    stop_ids: Collection[int]
    # How many tokens' keys and values may be held at once. None is as many as the GPU has room for.
    cached_tokens: int | None
    encoder: Encoder | None = None  # for a `generation` with a constraint
    _kept: WeakKeyDictionary[Memory, int] = field(default_factory=WeakKeyDictionary)  # the open episodes' tokens

    @torch.no_grad()
    def __call__(
        self,
        requests: Sequence[SampleRequest],
        generation: Generation,
        finished: Finished = lambda *_: None,
    ) -> list[list[int]]:
        """Return each request's completion. `finished` is called as each one ends."""
        if not requests:
            return []
        cached_tokens = self.cached_tokens or tokens_that_fit(self.model, free_memory(self.model.device))
        matcher = None
        if generation.constraint():
            assert self.encoder is not None, "a constraint needs the model's tokenizer"
            if generation.choices:
                score = partial(choice_log_probs, self.model, self.engine, cached_tokens // 8)
                with evaluating(self.model):
                    return choose(requests, generation, self.encoder, score, finished)
            matcher = new_matcher(self.encoder, generation)
        active = [
            ActiveRequest(request, self._budget(request, generation), matcher.deep_copy() if matcher else None)
            for request in requests
        ]
        # A recurrent layer keeps no state for the trunk.
        trunk = trunk_length(active) if self.engine and not self.engine.recurrent_layers else 0
        length = max(len(request.prompt) + request.budget for request in active) - trunk
        rows = min(len(active), MAX_ROWS, max(1, cached_tokens // length))
        may_keep = partial(self._may_keep, cached_tokens)
        with evaluating(self.model):
            if self.engine:
                steps = Decoder(self.engine, generation, self.stop_ids, rows, trunk, may_keep).steps(active)
            else:
                steps = self._generate(active, generation, rows)
            pending = dict(enumerate(active))
            for _ in steps:
                for index in [index for index, request in pending.items() if request.done]:
                    finished(index, pending.pop(index).completion())
        return [request.completion() for request in active]

    def _may_keep(self, room: int, memory: Memory, length: int) -> bool:
        """Return whether an episode's memory may grow to `length` tokens. If not, its next turn computes more again."""
        if sum(self._kept.values()) - memory.length + length > room:
            return False
        self._kept[memory] = length
        return True

    def _budget(self, request: SampleRequest, generation: Generation) -> int:
        """Return the most tokens that the completion may have, within the model's context."""
        limit = context_length(self.model.config)
        if limit is None:
            return generation.max_new_tokens
        if len(request.prompt) >= limit:
            raise UserError(
                f"A prompt of {len(request.prompt)} tokens leaves no room for a completion in the model's context of "
                f"{limit}. Set `max_length` on the prepare stage to drop such rows."
            )
        return min(generation.max_new_tokens, limit - len(request.prompt))

    def _generate(self, requests: list[ActiveRequest], generation: Generation, rows: int) -> Iterator[None]:
        # Prompts of one length need no padding, which some recurrent layers get wrong.
        by_length: dict[int, list[ActiveRequest]] = {}
        for request in requests:
            by_length.setdefault(len(request.prompt), []).append(request)
        for group in by_length.values():
            for start in range(0, len(group), rows):
                self._generate_batch(group[start : start + rows], generation)
                yield

    def _generate_batch(self, requests: list[ActiveRequest], generation: Generation) -> None:
        def force_our_pick(_input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            """Sample with our own seeds, and return scores that leave `generate` no other choice."""
            live = [row for row, request in enumerate(requests) if not request.done]
            if live:
                sample_next_tokens([requests[row] for row in live], scores[live], generation, self.stop_ids)
            picked = torch.tensor([[request.tokens[-1]] for request in requests], device=scores.device)
            return torch.full_like(scores, -torch.inf).scatter(1, picked, 0)

        input_ids = torch.tensor([list(request.prompt) for request in requests], device=self.model.device)
        # `generate` fills unset options from the model's config, whose penalties would alter the scores.
        stop_ids = list(self.stop_ids)
        model_config = self.model.generation_config
        self.model.generation_config = GenerationConfig(eos_token_id=stop_ids, pad_token_id=stop_ids[0])
        images = image_inputs_of(self.model)
        try:
            self.model.generate(
                **(images.model_inputs(input_ids) if images else {"input_ids": input_ids}),
                attention_mask=torch.ones_like(input_ids),
                max_new_tokens=requests[0].budget,
                use_cache=True,
                logits_processor=[force_our_pick],
            )
        finally:
            self.model.generation_config = model_config


def tokens_that_fit(model: PreTrainedModel, free_bytes: int) -> int:
    """Return how many tokens the sampler can cache, and prefill in one pass, in half of `free_bytes`."""
    config = model.config.get_text_config()
    width, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
    head_width = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or width // heads
    key_width = head_width * (getattr(config, "num_key_value_heads", None) or heads)
    # Keys are in float32. A pass holds one block's activations, about ten times the model's width.
    per_token = config.num_hidden_layers * key_width * (4 + model.dtype.itemsize) + 10 * width * 4
    # A power of two, so that slightly less free memory does not change the batches, and with them the last bits.
    return 2 ** int(log2(max(1, free_bytes / 2 / per_token)))


def load_sampler(
    source: ModelSource, encoder: Encoder, hardware: Hardware, shared_prefix: bool, reporter: Reporter
) -> BuiltinSampler:
    """Load a model and return a built-in sampler for it, on the engine if `shared_prefix` is set and it can."""
    model = load_model(source, "language", hardware.dtype, hardware.device)
    fit_to_tokenizer(model, encoder)
    engine = try_attach_engine(model, reporter) if shared_prefix else None
    sampler = BuiltinSampler(model, engine, encoder.stop_ids, hardware.cached_tokens, encoder)
    if engine and hardware.device.type == "cpu":
        use_packed_weights(sampler, reporter)
    return sampler


def use_packed_weights(sampler: BuiltinSampler, reporter: Reporter) -> None:
    """Pack the model's weights for good, unless it then fails because its code reads a layer's weight itself."""
    with ExitStack() as undo:
        pack_in_place(sampler.model, undo)
        try:
            sampler([SampleRequest([0, 1, 2], [0])], Generation(max_new_tokens=2, temperature=0))
        except RuntimeError as error:
            reporter.note(f"Sampling is slower, since the model fails on packed weights ({str(error)[:80]}).")
        else:
            undo.pop_all()
