"""What vLLM's samplers share, in this process or behind a server. Importing this does not import vLLM."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from burnish.engine.generation import Finished, Generation, Request
from burnish.errors import BurnishError
from burnish.models.hardware import Hardware
from burnish.models.source import ModelSource

# Left alone, vLLM and its collectives listen on the machine's outward address.
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class VllmFailure(BurnishError):
    """vLLM does not start, answer or follow the trainer."""


class Reply(NamedTuple):
    tokens: list[int]
    log_probs: list[float]  # of the tokens; or where the prompt's were asked for, of the prompt's after its first


# A prompt's tokens, with the fields of vLLM's `SamplingParams`.
Order = tuple[list[int], dict[str, Any]]


@dataclass(frozen=True)
class Launch:
    source: ModelSource
    hardware: Hardware
    stop_ids: Sequence[int]
    max_length: int  # of a prompt with its answer
    memory_share: float

    def engine_arguments(self) -> dict[str, Any]:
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
            "enforce_eager": is_cpu,
            "worker_extension_cls": "burnish.engine.vllm_worker.CpuWeights" if is_cpu else "",
            # The model's own generation config must not add penalties or a temperature.
            "generation_config": "vllm",
            # After the temperature, as the trainer's are.
            "logprobs_mode": "processed_logprobs",
        }


class VllmSampler(ABC):
    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    @abstractmethod
    def serve(self, orders: Sequence[Order], replied: Callable[[int, Reply], None]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def __call__(
        self, requests: Sequence[Request], generation: Generation, finished: Finished = lambda *_: None
    ) -> list[list[int]]:
        return [reply.tokens for reply in self.rollouts(requests, generation, finished)]

    def rollouts(
        self, requests: Sequence[Request], generation: Generation, finished: Finished = lambda *_: None
    ) -> list[Reply]:
        common = generation.model_dump(exclude={"max_new_tokens"}, exclude_none=True) | {
            # Our stop tokens, and none of the tokenizer's besides.
            "stop_token_ids": list(self.launch.stop_ids),
            "ignore_eos": True,
            "logprobs": 0,
        }
        orders = []
        for prompt, seed in requests:
            room = min(generation.max_new_tokens, self.launch.max_length - len(prompt))
            own = {"max_tokens": room, "seed": int(np.random.SeedSequence(list(seed)).generate_state(1)[0])}
            orders.append((list(prompt), common | own))
        return self._replies(orders, finished)

    def log_probs(self, tokens: Sequence[int]) -> list[float]:
        """Of each token after the first, under the sampler's present weights."""
        return self._replies([(list(tokens), {"max_tokens": 1, "prompt_logprobs": 0})], lambda *_: None)[0].log_probs

    def _replies(self, orders: Sequence[Order], finished: Finished) -> list[Reply]:
        replies = {}

        def replied(index: int, reply: Reply) -> None:
            if not np.isfinite(reply.log_probs).all():
                raise BurnishError("The model's logits are not finite, so nothing can be sampled from it.")
            replies[index] = reply
            finished(index, reply.tokens)

        self.serve(orders, replied)
        return [replies[index] for index in range(len(orders))]
