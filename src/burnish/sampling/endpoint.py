"""The settings of a model behind an OpenAI-compatible endpoint."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue, StringConstraints

from burnish.core.settings import Settings


class Endpoint(Settings):
    """A model behind an OpenAI-compatible server, which can only answer prompts."""

    endpoint: str = Field(pattern=r"^https?://", description="The server's base URL, without `/chat/completions`.")
    name: str = Field(
        min_length=1, description="The model's name on that server. Replies are cached by it, so name a fixed version."
    )
    key_variable: str | None = Field(
        default=None, description="The environment variable that holds the API key. Leaving it unset sends no key."
    )
    system: str | None = Field(
        default=None,
        description="A system prompt that only this model gets, such as a teacher's instructions. Leaving it unset "
        "sends the recipe's.",
    )
    args: dict[str, JsonValue] = Field(
        default_factory=dict,
        description="Further fields for each request, such as `reasoning_effort`. A null removes a field that burnish "
        "would send.",
    )
    label: str | None = Field(
        default=None, min_length=1, description="The model's name in results. Leaving it unset uses `name`."
    )

    def __str__(self) -> str:
        return self.label or self.name


def _as_endpoint(value: Any) -> Any:
    """Validate a mapping here, so that a mistake in it is not reported as "should be text"."""
    return Endpoint.model_validate(value) if isinstance(value, dict) else value


# A model's name in the recipe, or an endpoint. `str` of either is its name in results.
ModelOrEndpoint = Annotated[Annotated[str, StringConstraints(min_length=1)] | Endpoint, BeforeValidator(_as_endpoint)]
