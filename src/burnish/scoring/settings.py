"""Rewards, judges and benchmarks, as a recipe says them."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any, ClassVar, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, model_validator

from burnish import plugins
from burnish.core.settings import Shorthand
from burnish.errors import suggest
from burnish.sampling.generation import Generation
from burnish.scoring.builtin import BUILTINS

SOLUTION = "solution"


def named_rewards() -> dict[str, Callable[..., Any]]:
    return plugins.with_built_in("reward", BUILTINS)


class Reward(Shorthand):
    bare_field: ClassVar[str] = "name"

    name: str | None = None  # a built-in's, a plugin's, or file.py:function
    model: str | None = Field(None, min_length=1)
    args: dict[str, JsonValue] = Field(default_factory=dict)
    weight: float = 1.0
    when: dict[str, JsonValue] = Field(default_factory=dict)
    label: str | None = Field(None, min_length=1)
    self_test: bool = True

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.name is None) == (self.model is None):
            raise ValueError("give one of `name` and `model`")
        if self.model is not None and self.args:
            raise ValueError("a reward model takes no `args`")
        if self.name is not None and self.file is None and self.name not in named_rewards():
            hint = suggest(self.name, named_rewards())
            raise ValueError(f"{self.name} is neither a built-in reward nor file.py:function.{hint}")
        for one in inspect.signature(BUILTINS[self.name]).parameters.values() if self.name in BUILTINS else ():
            if one.kind is one.KEYWORD_ONLY and one.default is one.empty and one.name not in self.args:
                raise ValueError(f"{self.name} needs `args.{one.name}`")
        return self

    @property
    def file(self) -> str | None:
        file = (self.name or "").rpartition(":")[0]
        return file if file.endswith(".py") else None

    @property
    def file_read(self) -> str | None:
        """The user's file on which its scores depend."""
        schema = self.args.get("schema") if self.name == "json_schema" else None
        return schema if isinstance(schema, str) else self.file

    @property
    def function(self) -> str:
        return (self.name or "").rpartition(":")[2]

    @property
    def metric(self) -> str:
        """What its scores are called."""
        return self.label or self.function or PurePath(str(self.model)).name


class Judge(Shorthand):
    bare_field: ClassVar[str] = "model"

    model: str | None = Field(None, min_length=1)  # a reward model or a language model
    generation: Generation = Generation()
    endpoint: str | None = Field(None, pattern=r"^https?://")  # what stands before /chat/completions
    name: str | None = None  # of the model there
    key_variable: str | None = None  # the environment variable that holds its key
    args: dict[str, JsonValue] = Field(default_factory=dict)  # further fields of each request
    against: str = Field("base", min_length=1)  # a model, or the rows' `solution`
    criteria: str = "Prefer the one that is more correct, more helpful and closer to what was asked."
    retries: NonNegativeInt = 2  # after an unreadable verdict

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.model is None) == (self.endpoint is None):
            raise ValueError("give one of `model` and `endpoint`")
        if self.endpoint and (not self.name or self.generation != Generation()):
            raise ValueError("an endpoint needs its model's `name`, and takes decoding settings in `args`")
        if self.model and (self.name or self.key_variable or self.args):
            raise ValueError("`name`, `key_variable` and `args` belong to an `endpoint`")
        return self


class Benchmark(Shorthand):
    bare_field: ClassVar[str] = "task"

    task: str = Field(min_length=1)  # one of the harness's, or a task's YAML file
    shots: NonNegativeInt | None = None
    limit: PositiveInt | None = None
    chat: bool = False  # whether its prompts go through the chat template
    metric: str | None = None  # by default, the task's first
    allow_code_execution: bool = False  # consent to a task that runs the model's code, without a sandbox
    label: str | None = Field(None, min_length=1)

    @property
    def is_file(self) -> bool:
        return self.task.endswith((".yaml", ".yml"))

    @property
    def name(self) -> str:
        return self.label or (PurePath(self.task).stem if self.is_file else self.task)

    def files(self) -> list[str]:
        """A task's file, and the files that it names: data from the workspace, includes and code from beside it."""
        if not self.is_file or not (file := Path(self.task)).is_file():
            return [self.task] * self.is_file
        text = file.read_text(encoding="utf-8", errors="replace")
        named = re.findall(r"[\w./-]+\.\w+", text) + [f"{name}.py" for name in re.findall(r"!function +(\w+)\.", text)]
        paths = (path for name in named if len(name) < 200 for path in (Path(name), file.parent / name))
        return list(dict.fromkeys([self.task, *(path.as_posix() for path in paths if path.is_file())]))
