"""The base class of the two vLLM samplers, colocated and server. Importing this does not import vLLM."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import exp
from typing import Any, NamedTuple, TypeVar

import numpy as np

from burnish.core.world import World
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import BurnishError
from burnish.models.hardware import Hardware
from burnish.models.source import ModelSource
from burnish.sampling.choices import choose
from burnish.sampling.generation import CONSTRAINTS, Completion, Finished, Generation, SampleRequest
from burnish.sampling.grammar import lark_grammar

T = TypeVar("T")

# Without these, vLLM and its collectives listen on the machine's external address.
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# The most completions and tokens in one of vLLM's passes. Its own limits grow with the GPU, and its overhead with them.
MAX_COMPLETIONS = 256
MAX_PASS_TOKENS = 4096
# How many sequences it is given to score at once. Their scores are held as Python objects until all are done.
_SCORED_AT_ONCE = 4 * MAX_COMPLETIONS


class VllmFailure(BurnishError):
    """vLLM failed to start, to reply, or to take the trainer's weights."""


def on_all_ranks(world: World, call: Callable[[], T]) -> T:
    """Make the call, and raise on every rank if vLLM fails on any. Otherwise the others would wait for that rank."""
    try:
        result = call()
    except VllmFailure as failure:
        world.gather(str(failure))
        raise
    for message in world.gather(""):
        if message:
            raise VllmFailure(message)
    return result


class VllmOutput(NamedTuple):
    """A completion from vLLM, or its scores for a prompt from the second position on."""

    tokens: list[int]  # the completion's, or the likeliest at each of the prompt's positions
    log_probs: list[float]  # of the completion's tokens, or of the prompt's

    def completion(self) -> Completion:
        """Return the tokens with their probability."""
        return Completion(self.tokens, exp(sum(self.log_probs)))

    @classmethod
    def of_prompt(cls, prompt: Sequence[int], choices: Sequence[Mapping[int, float]]) -> "VllmOutput":
        """Read the log-probabilities that vLLM gives for some tokens at each position after the first."""
        likeliest = [max(log_probs, key=log_probs.__getitem__) for log_probs in choices]
        return cls(likeliest, [log_probs[token] for token, log_probs in zip(prompt[1:], choices, strict=True)])


# A prompt's tokens, with the fields of vLLM's `SamplingParams`.
VllmRequest = tuple[list[int], dict[str, Any]]


@dataclass(frozen=True)
class VllmArgs:
    """Everything that is needed to start vLLM."""

    source: ModelSource
    hardware: Hardware
    stop_ids: Sequence[int]
    max_length: int  # tokens of a prompt and its completion together
    memory_share: float  # the fraction of a device's memory that vLLM takes
    tensor_parallel: int = 1  # for a server
    sleeps: bool = False  # whether it gives its memory back to a trainer between batches of rollouts
    has_other_ranks: bool = False
    encoder: Encoder | None = None  # for a `generation` with a constraint

    def engine_arguments(self) -> dict[str, Any]:
        """Return the arguments of vLLM's `LLM`, which are also its server's options."""
        is_cpu = self.hardware.device.type == "cpu"
        return {
            "model": self.source.location,
            "revision": self.source.commit,
            "tokenizer_revision": self.source.commit,
            "trust_remote_code": self.source.trust_remote_code,
            "load_format": "safetensors",
            "dtype": str(self.hardware.dtype).removeprefix("torch."),
            "max_model_len": self.max_length,
            "gpu_memory_utilization": self.memory_share,
            "max_num_seqs": MAX_COMPLETIONS,
            "max_num_batched_tokens": min(MAX_PASS_TOKENS, MAX_COMPLETIONS * self.max_length),
            "enable_sleep_mode": self.sleeps and not is_cpu,
            "enforce_eager": is_cpu,
            "worker_extension_cls": "burnish.sampling.vllm.loader.WorkerExtension",
            # The model's own generation config must not add penalties or a temperature.
            "generation_config": "vllm",
            # Log-probabilities are taken after the temperature is applied, as the trainer's are.
            "logprobs_mode": "processed_logprobs",
            # The built-in sampler's library, so that one grammar serves both.
            "structured_outputs_config": {"backend": "guidance"},
        }


class VllmSampler(ABC):
    """Generate completions and score tokens with vLLM. A subclass says how requests reach it."""

    def __init__(self, launch: VllmArgs) -> None:
        self.launch = launch

    @abstractmethod
    def serve(self, orders: Sequence[VllmRequest], replied: Callable[[int, VllmOutput], None]) -> None:
        """Run the requests, and call `replied` with each one's index and output as it ends."""

    @abstractmethod
    def close(self) -> None:
        """Stop vLLM and free its memory."""

    def __call__(
        self, requests: Sequence[SampleRequest], generation: Generation, finished: Finished = lambda *_: None
    ) -> list[list[int]]:
        """Return each request's completion. `finished` is called as each one ends."""
        if generation.choices:
            return choose(requests, generation, self._encoder(), self._choice_log_probs, finished)
        return [reply.completion() for reply in self.sample_with_log_probs(requests, generation, finished)]

    def _encoder(self) -> Encoder:
        assert self.launch.encoder is not None, "a constraint needs the model's tokenizer"
        return self.launch.encoder

    def _choice_log_probs(self, prompts: Sequence[list[int]], choices: list[list[int]]) -> Iterator[list[float]]:
        replies = self.score([prompt + choice for prompt in prompts for choice in choices])
        for _ in prompts:
            yield [sum(next(replies).log_probs[-len(choice) :]) for choice in choices]

    def sample_with_log_probs(
        self,
        requests: Sequence[SampleRequest],
        generation: Generation,
        finished: Finished = lambda *_: None,
        stop_texts: Sequence[str] = (),
    ) -> list[VllmOutput]:
        """Return each request's completion with its tokens' log-probabilities. Any of `stop_texts` also ends one."""
        common = generation.model_dump(exclude={"max_new_tokens", "fixed_length", *CONSTRAINTS}, exclude_none=True) | {
            # Stop at our stop tokens only, and not at the tokenizer's as well.
            "stop_token_ids": list(self.launch.stop_ids),
            "ignore_eos": True,
            "logprobs": 0,
        }
        if generation.constraint():
            common["structured_outputs"] = {"grammar": lark_grammar(self._encoder(), generation)}
        if stop_texts:
            common |= {"stop": list(stop_texts), "skip_special_tokens": False}
        vllm_requests = []
        for prompt, seed in requests:
            room = min(generation.max_new_tokens, self.launch.max_length - len(prompt))
            per_request = {"max_tokens": room, "seed": int(np.random.SeedSequence(list(seed)).generate_state(1)[0])}
            vllm_requests.append((list(prompt), common | per_request))
        return self._replies(vllm_requests, finished)

    def log_probs(self, tokens: Sequence[int]) -> list[float]:
        """Return the log-probability of each token after the first, under the sampler's present weights."""
        return next(self.score([tokens])).log_probs

    def score(self, sequences: Sequence[Sequence[int]]) -> Iterator[VllmOutput]:
        """Yield each sequence's scores. Each must be shorter than `max_length`, since vLLM always adds a token."""
        vllm_requests = [(list(tokens), {"max_tokens": 1, "prompt_logprobs": 1}) for tokens in sequences]
        for start in range(0, len(vllm_requests), _SCORED_AT_ONCE):
            yield from self._replies(vllm_requests[start : start + _SCORED_AT_ONCE], lambda *_: None)

    def _replies(self, vllm_requests: Sequence[VllmRequest], finished: Finished) -> list[VllmOutput]:
        replies = {}

        def replied(index: int, reply: VllmOutput) -> None:
            if not np.isfinite(reply.log_probs).all():
                raise BurnishError("The model's logits are not finite, so nothing can be sampled from it.")
            replies[index] = reply
            finished(index, reply.completion())

        self.serve(vllm_requests, replied)
        return [replies[index] for index in range(len(vllm_requests))]
