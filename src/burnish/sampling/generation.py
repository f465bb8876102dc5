"""Decoding settings, and what a sampler is asked and answers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from pydantic import Field

from burnish.core.settings import Settings


class Generation(Settings):
    """A stage's `generation:`. A temperature of 0 is greedy; left out, it is the kind's default."""

    max_new_tokens: int = Field(256, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)

    def at_default_temperature(self, temperature: float) -> "Generation":
        return self if self.temperature is not None else self.model_copy(update={"temperature": temperature})


class SampleRequest(NamedTuple):
    """One answer to make. It has its own seed, so that it does not depend on what it is batched with."""

    prompt: Sequence[int]
    seed: Sequence[int]


# Takes a request's index and its answer.
Finished = Callable[[int, list[int]], None]


class Sampler(Protocol):
    def __call__(
        self,
        requests: Sequence[SampleRequest],
        generation: Generation,
        finished: Finished = ...,
    ) -> list[list[int]]:
        """Each request's new tokens, with the stop token if it reached one. `finished` hears of each in turn."""
