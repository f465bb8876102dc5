"""The models that lm-evaluation-harness is given: one on Transformers and one on vLLM. This imports the harness."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text

from burnish.errors import SettingError
from burnish.models.hardware import Hardware, free_memory
from burnish.models.loading import empty_model
from burnish.sampling.generation import Generation, SampleRequest
from burnish.sampling.sampler import tokens_that_fit
from burnish.sampling.vllm.base import MAX_COMPLETIONS, VllmFailure, VllmSampler
from burnish.sampling.vllm.start import VllmLauncher

# vLLM is first started for this many tokens, since a model's whole context may need more cache than the device has.
_FIRST_LENGTH = 4096


class TransformersModel(HFLM):
    """The harness's Transformers model, with each batch sized from the lengths of its requests.

    The harness's own `batch_size="auto"` tries the model's whole context instead.
    """

    def __init__(self, model: Any, tokenizer: Any, hardware: Hardware, note: Callable[[str], None]) -> None:
        super().__init__(model, tokenizer=tokenizer, batch_size=MAX_COMPLETIONS)
        self.hardware = hardware
        self.note = note

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[Any]:
        lengths = [len(context) + len(continuation) for _, context, continuation in requests]
        return self._by_length(super()._loglikelihood_tokens, requests, lengths, self.hardware.batch_tokens)

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[Any]:
        """Generate a text for each request, in batches whose keys and values fit in memory."""
        lengths = []
        for request in requests:
            context, options = request.args
            new_tokens = normalize_gen_kwargs(options, self.max_gen_toks)["max_gen_toks"]
            lengths.append(len(self.tok_encode(context)) + new_tokens)
        # Scoring holds every token's logits. Generation holds only keys and values, as the built-in sampler does.
        tokens = self.hardware.cached_tokens or tokens_that_fit(self.model, free_memory(self.hardware.device))
        return self._by_length(super().generate_until, requests, lengths, tokens)

    def _by_length(
        self, run: Callable[[list[Any]], list[Any]], requests: Sequence[Any], lengths: Sequence[int], tokens: int
    ) -> list[Any]:
        """Run requests of similar length together, in batches of about `tokens` tokens."""
        groups = defaultdict(list)
        for index, length in enumerate(lengths):
            groups[length.bit_length()].append(index)
        results: dict[int, Any] = {}
        for indices in groups.values():
            longest = min(self.max_length, max(lengths[index] for index in indices))
            rows = min(MAX_COMPLETIONS, max(1, tokens // longest))
            outputs = self._in_batches(run, [requests[index] for index in indices], rows)
            results.update(zip(indices, outputs, strict=True))
        return [results[index] for index in range(len(requests))]

    def _in_batches(self, run: Callable[[list[Any]], list[Any]], requests: list[Any], rows: int) -> list[Any]:
        """Run the requests in batches of `rows`, and halve that whenever the device runs out of memory."""
        while True:
            self.batch_size_per_gpu = rows
            try:
                return run(requests)
            except torch.OutOfMemoryError:
                if rows == 1:
                    raise
            rows //= 2
            self.note(f"The benchmark ran out of memory, and goes on with batches of {rows}.")


class VllmModel(HFLM):
    """The harness's model on vLLM.

    It wraps a Transformers model without weights, so that requests are tokenised exactly as they are without vLLM.
    """

    def __init__(self, plan: VllmLauncher, sampler: VllmSampler, seed: int) -> None:
        super().__init__(
            empty_model(plan.source, "language"), tokenizer=plan.encoder.tokenizer, batch_size=MAX_COMPLETIONS
        )
        self.plan = plan
        self.seed = seed
        self.sampler: VllmSampler | None = sampler
        self.context_length = self.max_length
        # The harness scores one token more than its `max_length`, and vLLM one less than the context.
        self._max_length = self.context_length - 2

    @classmethod
    def start(cls, plan: VllmLauncher, seed: int) -> "VllmModel | None":
        """Start vLLM, or return None if the stage samples without it."""
        sampler = plan.start_scoring(_FIRST_LENGTH)
        if sampler is None:
            return None
        try:
            return cls(plan, sampler, seed)
        except BaseException:
            sampler.close()
            raise

    def close(self) -> None:
        """Stop vLLM."""
        if self.sampler:
            self.sampler.close()
        self.sampler = None

    def _sampler_for(self, longest: int) -> VllmSampler:
        """Return a vLLM that takes `longest` tokens, restarting it for the next power of two if necessary."""
        if self.sampler is None or longest > self.sampler.launch.max_length:
            self.close()
            self.sampler = self.plan.start_scoring(2 ** (longest - 1).bit_length())
        if self.sampler is None:
            raise VllmFailure(
                f"vLLM did not start for a benchmark's requests of {longest} tokens. "
                "`resources.sampler: builtin` does without vLLM."
            )
        return self.sampler

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        sequences = [(context + continuation)[-self.max_length - 1 :] for _, context, continuation in requests]
        sampler = self._sampler_for(max(map(len, sequences), default=0) + 1)
        results = []
        for (*_texts, continuation), reply in zip(requests, sampler.score(sequences), strict=True):
            last = slice(-len(continuation), None)
            is_greedy = reply.tokens[last] == continuation
            results.append((sum(reply.log_probs[last]), is_greedy))
        return results

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        """Generate a text for each request. Those with the same options go to vLLM together."""
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            groups[repr(request.args[1])].append(index)
        texts: dict[int, str] = {}
        for indices in groups.values():
            contexts = {index: requests[index].args[0] for index in indices}
            options = requests[indices[0]].args[1]
            texts.update(zip(indices, self._generate(contexts, options), strict=True))
        return [texts[index] for index in range(len(requests))]

    def _generate(self, contexts: dict[int, str], task_options: dict[str, Any]) -> list[str]:
        options = dict(normalize_gen_kwargs(task_options, self.max_gen_toks))
        end = self.tok_decode(self.eot_token_id, skip_special_tokens=False)
        stops = [stop for stop in handle_stop_sequences(options.pop("until"), eos=end) if stop]
        generation = _generation(options)
        room = self.context_length - generation.max_new_tokens
        if room < 1:
            raise SettingError(
                ("task",),
                f"asks for {generation.max_new_tokens} new tokens, and the model's context has {self.context_length}. "
                "Lower the task's `max_gen_toks`.",
            )
        requests = [
            SampleRequest(self.tok_encode(text)[-room:], (self.seed, index)) for index, text in contexts.items()
        ]
        sampler = self._sampler_for(max(len(request.prompt) for request in requests) + generation.max_new_tokens)
        replies = sampler.sample_with_log_probs(requests, generation, stop_texts=stops)
        return [postprocess_generated_text(self.tok_decode(reply.tokens), stops, None) for reply in replies]


def _generation(options: dict[str, Any]) -> Generation:
    """Turn a task's `generation_kwargs` into a `Generation`."""
    options["max_new_tokens"] = options.pop("max_gen_toks")
    options["temperature"] = options.get("temperature", 1.0) if options.pop("do_sample") else 0.0
    if options.get("num_beams") == 1:
        del options["num_beams"]
    if unknown := sorted(options.keys() - Generation.model_fields.keys()):
        raise SettingError(
            ("task",), f"generates with {', '.join(unknown)}, which vLLM lacks. Set `resources.sampler: builtin`."
        )
    return Generation(**options)
