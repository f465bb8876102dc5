"""The settings for generating completions, and the interface of a sampler."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from pydantic import Field

from burnish.core.settings import Settings


class Generation(Settings):
    """How a stage generates completions."""

    max_new_tokens: int = Field(default=256, ge=1, description="The most tokens in one completion.")
    temperature: float | None = Field(
        default=None, ge=0, description="The sampling temperature. 0 is greedy. If unset, the stage's kind chooses it."
    )
    top_p: float = Field(
        default=1.0,
        gt=0,
        le=1,
        description="Sample only from the likeliest tokens whose probabilities add up to this. 1 keeps all tokens.",
    )
    top_k: int = Field(default=0, ge=0, description="Sample only from this many likeliest tokens. 0 keeps all tokens.")
    min_p: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="Drop tokens whose probability is below this fraction of the likeliest one's. If unset, drop none.",
    )
    repetition_penalty: float = Field(
        default=1.0,
        gt=0,
        description="Above 1, tokens that are already in the prompt or the completion become less likely. "
        "1 has no effect.",
    )
    fixed_length: bool = Field(
        default=False,
        description="Whether completions are meant to end at `max_new_tokens`, as continuations of plain text are. "
        "They then do not count as cut off. The model may still end one earlier.",
    )

    def sampling(self) -> dict[str, Any]:
        """Return the settings that decide which tokens are generated."""
        return self.model_dump(exclude={"fixed_length"})

    def at_default_temperature(self, temperature: float) -> "Generation":
        """Return these settings, with `temperature` filled in if the recipe left it out."""
        return self if self.temperature is not None else self.model_copy(update={"temperature": temperature})


class SampleRequest(NamedTuple):
    """A request for one completion. It has its own seed, so its result does not depend on the rest of the batch."""

    prompt: Sequence[int]
    seed: Sequence[int]


# A callback for each finished completion. It takes the request's index and the completion's tokens.
Finished = Callable[[int, list[int]], None]


class Sampler(Protocol):
    """Anything that generates completions: the built-in sampler, or vLLM."""

    def __call__(
        self,
        requests: Sequence[SampleRequest],
        generation: Generation,
        finished: Finished = ...,
    ) -> list[list[int]]:
        """Return each request's completion, with its stop token if it has one. `finished` is called as each ends."""
