"""The settings that let a model call tools, or act in an environment, over several turns."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt, field_validator, model_validator

from burnish.core.settings import Settings
from burnish.errors import Key, suggest

_IN_FILE = r"^.+\.py:\w+$"
# A function or class in one of the user's files, as file.py:name.
InFile = Annotated[str, Field(pattern=_IN_FILE)]
# The environments that burnish ships, by the name of their extra.
ADAPTERS = {"openenv": "OpenEnv", "reasoning-gym": "ReasoningGym"}
# vLLM is started before any environment, so it gets this much room for what `reset` adds to a prompt.
_LONGEST_OPENING = 4096


class Isolation(Settings):
    """The limits on tools that run in a process of their own. This is not a security sandbox."""

    seconds: PositiveFloat = Field(30, description="The most time for the tool calls of one turn.")
    memory_mb: PositiveInt = Field(
        1024, description="The most memory that an episode's tools may add to what their file needs to be imported."
    )


class AgentSettings(Settings):
    """The tools and the environment of a stage's episodes."""

    tools: list[InFile] = Field(
        default_factory=list, description="Functions that the model may call, each as `file.py:function`."
    )
    environment: str | None = Field(
        None,
        description="A class, as `file.py:Class`, whose public methods the model may call, or `openenv` or "
        "`reasoning-gym`. Each episode gets a new instance.",
    )
    max_turns: int = Field(
        4, ge=2, description="The most turns that the model takes in one episode with `tools` or an `environment`."
    )
    environment_args: dict[str, JsonValue] = Field(
        default_factory=dict, description="Keyword arguments for the environment's constructor."
    )
    tool_errors: Literal["stop", "tell"] = Field(
        "stop",
        description="What follows when a tool raises anything but `ToolError`. `stop` fails the stage or, with "
        "`isolation`, ends that episode. `tell` gives the model the error's text, as TRL does.",
    )
    isolation: Isolation | None = Field(
        None,
        description="Run each episode's tools in a separate process, so that one that hangs or crashes ends only its "
        "episode. `true` turns it on with its defaults.",
    )

    @field_validator("isolation", mode="before", json_schema_input_type=Isolation | bool | None)
    @classmethod
    def _accept_boolean_isolation(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return {} if value else None
        return value

    @field_validator("environment")
    @classmethod
    def _check_environment(cls, name: str | None) -> str | None:
        if name is not None and name not in ADAPTERS and not re.match(_IN_FILE, name):
            raise ValueError(f"{name} is neither file.py:Class nor an adapter.{suggest(name, ADAPTERS)}")
        return name

    @model_validator(mode="after")
    def _check_has_tools(self) -> Self:
        if self.environment_args and not self.environment:
            raise ValueError("`environment_args` needs an `environment`")
        if not self.is_multi_turn and (given := self.agent_settings()):
            raise ValueError(f"`{next(iter(given))}` needs `tools` or an `environment`")
        return self

    @property
    def is_multi_turn(self) -> bool:
        """Whether a rollout is an episode, which may have several turns with tools' results between them."""
        return bool(self.tools or self.environment)

    def agent_settings(self) -> dict[str, Any]:
        """Return those of these settings that are not at their defaults, without a subclass's own."""
        changed = self.model_dump(include=set(AgentSettings.model_fields), exclude_defaults=True)
        return {name: value for name, value in changed.items() if name in AgentSettings.model_fields}

    def episode_length(self, longest: int, context_length: int | None) -> int:
        """Return the most tokens in an episode, if `longest` is that of a prompt with `max_new_tokens` after it."""
        length = longest + (_LONGEST_OPENING if self.environment else 0)
        return min(length, context_length or length)

    def tool_files(self) -> dict[Key, str]:
        """Return the user's files that hold the tools and the environment."""
        references: dict[Key, str] = {("tools", index): tool for index, tool in enumerate(self.tools)}
        if self.environment and self.environment not in ADAPTERS:
            references[("environment",)] = self.environment
        return {key: reference.rpartition(":")[0] for key, reference in references.items()}
