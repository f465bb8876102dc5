"""A reward, as a recipe says it."""

from pathlib import PurePath
from typing import Any, Self

from pydantic import Field, JsonValue, model_validator

from burnish.errors import suggest
from burnish.scoring.builtin import BUILTINS
from burnish.settings import Settings


class Reward(Settings):
    name: str | None = None  # a built-in's, or file.py:function
    model: str | None = Field(None, min_length=1)
    args: dict[str, JsonValue] = Field(default_factory=dict)
    weight: float = 1.0
    when: dict[str, JsonValue] = Field(default_factory=dict)
    label: str | None = Field(None, min_length=1)
    self_test: bool = True

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.name is None) == (self.model is None):
            raise ValueError("give one of `name` and `model`")
        if self.model is not None and self.args:
            raise ValueError("a reward model takes no `args`")
        if self.name is not None and self.file is None and self.name not in BUILTINS:
            hint = suggest(self.name, BUILTINS)
            raise ValueError(f"{self.name} is neither a built-in reward nor file.py:function.{hint}")
        return self

    @property
    def file(self) -> str | None:
        file = (self.name or "").rpartition(":")[0]
        return file if file.endswith(".py") else None

    @property
    def function(self) -> str:
        return (self.name or "").rpartition(":")[2]

    @property
    def metric(self) -> str:
        """What its scores are called."""
        return self.label or self.function or PurePath(str(self.model)).name
