"""The settings for generating completions, and the interface of a sampler."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from burnish.core.settings import Settings

# The settings that restrict what a completion can be.
CONSTRAINTS = ("choices", "json_schema", "regex")
# The value of `choices` that stands for the labels of the training rows.
LABELS = "labels"
# The file, in an exported model's folder, with the settings that it was measured with.
GENERATION_FILE = "burnish_generation.json"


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
    choices: list[str] | Literal["labels"] | None = Field(
        default=None,
        description="The only completions that are allowed, each of which gets a probability. `labels` takes them from "
        "the training rows of the stage's `data`.",
    )
    json_schema: dict[str, JsonValue] | str | None = Field(
        default=None, description="A JSON Schema that every completion must meet, or the file that holds one."
    )
    regex: str | None = Field(
        default=None, min_length=1, description="A regular expression that the whole of every completion must match."
    )

    @field_validator("choices", mode="before")
    @classmethod
    def _check_choices(cls, choices: Any) -> Any:
        if choices is None or choices == LABELS:
            return choices
        if not isinstance(choices, list) or not all(type(choice) in (str, int) for choice in choices):
            raise ValueError("give `labels`, or a list of texts. Put a choice such as true or 1.5 in quotes")
        texts = [str(choice).strip() for choice in choices]
        if len(texts) < 2 or len(set(texts)) < len(texts) or "" in texts:
            raise ValueError("give at least two choices, all different and none empty")
        return texts

    @model_validator(mode="after")
    def _check_single_constraint(self) -> Self:
        if len(self.constraint()) > 1:
            raise ValueError("give only one of `choices`, `json_schema` and `regex`")
        return self

    @classmethod
    def saved_in(cls, folder: Path) -> "Generation | None":
        """Return the settings that an exported model's folder holds, if it holds any."""
        file = folder / GENERATION_FILE
        return cls.model_validate_json(file.read_bytes()) if file.is_file() else None

    def constraint(self) -> dict[str, Any]:
        """Return the one of `choices`, `json_schema` and `regex` that is set, by its name, or else nothing."""
        return self.model_dump(include=set(CONSTRAINTS), exclude_none=True)

    def with_constraint_of(self, other: "Generation") -> "Generation":
        """Return these settings with another's constraint, or with none if that has none."""
        return self.model_copy(update=other.model_dump(include=set(CONSTRAINTS)))

    def sampling(self) -> dict[str, Any]:
        """Return the settings that decide which tokens are generated, for a cache's key."""
        # As text, since the order of a schema's properties is the order in which they are generated.
        constraint = {name: json.dumps(value) for name, value in self.constraint().items()}
        return self.model_dump(exclude={"fixed_length", *CONSTRAINTS}) | constraint

    def at_default_temperature(self, temperature: float) -> "Generation":
        """Return these settings, with `temperature` filled in if the recipe left it out."""
        return self if self.temperature is not None else self.model_copy(update={"temperature": temperature})


@dataclass(eq=False)
class Memory:
    """The keys and values of an episode's first `length` tokens, which the built-in sampler keeps between turns."""

    length: int = 0
    layers: list[Any] = field(default_factory=list)  # for each, a pair of [heads, length, width]


class ResumedPrompt(list[int]):
    """A prompt that continues an earlier one and its completion, both of which `memory` may hold."""

    def __init__(self, tokens: Iterable[int], memory: Memory) -> None:
        super().__init__(tokens)
        self.memory = memory


class SampleRequest(NamedTuple):
    """A request for one completion. It has its own seed, so its result does not depend on the rest of the batch."""

    prompt: Sequence[int]
    seed: Sequence[int]


class Completion(list[int]):
    """The tokens of a completion, with how sure the model is of them.

    `confidence` is the completion's probability. With `generation.choices`, `probabilities` has that of every choice.
    """

    def __init__(
        self, tokens: Iterable[int] = (), confidence: float | None = None, probabilities: dict[str, float] | None = None
    ) -> None:
        super().__init__(tokens)
        self.confidence = confidence
        self.probabilities = probabilities

    @classmethod
    def of(cls, tokens: Sequence[int]) -> "Completion":
        """Return tokens as a `Completion`, which they may be already."""
        return tokens if isinstance(tokens, cls) else cls(tokens)


# A callback for each finished completion. It takes the request's index and the completion's tokens.
Finished = Callable[[int, list[int]], None]


class Sampler(Protocol):
    """Anything that generates completions: the built-in sampler, vLLM or llama.cpp."""

    def __call__(
        self,
        requests: Sequence[SampleRequest],
        generation: Generation,
        finished: Finished = ...,
    ) -> list[list[int]]:
        """Return each request's `Completion`, with its stop token if it has one. `finished` is called as each ends."""
