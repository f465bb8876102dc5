"""The recipe's settings for rewards, judges and benchmarks."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any, ClassVar, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from burnish import plugins
from burnish.core.settings import Shorthand
from burnish.errors import suggest
from burnish.sampling.endpoint import Endpoint, ModelOrEndpoint
from burnish.sampling.generation import Generation
from burnish.scoring.builtin import BUILTINS

# The value of `Judge.against` that compares with the rows' own solutions.
SOLUTION = "solution"


def named_rewards() -> dict[str, Callable[..., Any]]:
    """Return the rewards that a recipe can give by name: the built-ins and those of plugins."""
    return plugins.with_built_in("reward", BUILTINS)


class Judge(Shorthand):
    """A model or an endpoint that decides which of two completions is the better, or grades one by a rubric."""

    bare_field: ClassVar[str] = "model"

    model: str | None = Field(
        default=None,
        min_length=1,
        description="A reward model or a language model to run locally: a stage, a folder or a Hub id. Give either "
        "this or `endpoint`.",
    )
    generation: Generation = Field(
        default=Generation(), description="How a local language model decodes its replies. For an endpoint, use `args`."
    )
    endpoint: str | None = Field(
        default=None,
        pattern=r"^https?://",
        description="The base URL of an OpenAI-compatible server, without `/chat/completions`. Give either this or "
        "`model`.",
    )
    name: str | None = Field(
        default=None,
        description="The name of the endpoint's model, which an endpoint requires. Verdicts are cached by it, so name "
        "a fixed version.",
    )
    key_variable: str | None = Field(
        default=None,
        description="The environment variable that holds the endpoint's API key. Leaving it unset sends no key.",
    )
    args: dict[str, JsonValue] = Field(
        default_factory=dict, description="Further fields for each request to the endpoint, such as `temperature`."
    )
    against: ModelOrEndpoint = Field(
        default="base",
        description="What an evaluated model is compared with: another model, an endpoint, or `solution` for the "
        "rows' own solutions.",
    )
    criteria: str = Field(
        default="Prefer the one that is more correct, more helpful and closer to what was asked.",
        description="A sentence that tells a language model what makes a completion better.",
    )
    retries: NonNegativeInt = Field(
        default=2,
        description="How many more times to ask after a reply without a readable verdict. Network errors are retried "
        "separately.",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.model is None) == (self.endpoint is None):
            raise ValueError("give one of `model` and `endpoint`")
        if self.endpoint and (not self.name or self.generation != Generation()):
            raise ValueError("an endpoint needs its model's `name`, and takes decoding settings in `args`")
        if self.model and (self.name or self.key_variable or self.args):
            raise ValueError("`name`, `key_variable` and `args` belong to an `endpoint`")
        if self.generation.constraint():
            raise ValueError("a judge's `generation` takes no constraint")
        return self

    def as_endpoint(self) -> Endpoint:
        """Return the settings of a judge that is behind an endpoint."""
        return Endpoint(**self.model_dump(include={"endpoint", "name", "key_variable", "args"}))


class Criterion(Shorthand):
    """One line of a rubric, which a completion meets or does not."""

    bare_field: ClassVar[str] = "criterion"

    criterion: str = Field(min_length=1, description="A statement that is true of a good completion.")
    weight: PositiveFloat = Field(default=1.0, description="Its weight, relative to the rubric's other criteria.")


class Reward(Shorthand):
    """One reward: a function, a reward model, a rubric, or constraints on other rewards."""

    bare_field: ClassVar[str] = "name"

    name: str | None = Field(
        default=None,
        description="The reward function: the name of a built-in or of a plugin's, or `file.py:function`. Give this, "
        "`model`, `rubric` or `all_of`.",
    )
    model: str | None = Field(
        default=None,
        min_length=1,
        description="A reward model or a text classifier: a stage, a folder or a Hub id.",
    )
    probability_of: str | None = Field(
        default=None,
        min_length=1,
        description="For a `model` that is a text classifier: the label whose probability is the score.",
    )
    with_prompt: bool = Field(
        default=False,
        description="Whether a classifier reads the prompt's last turn in front of the completion, as one text.",
    )
    rubric: list[Criterion] = Field(
        default_factory=list,
        description="Criteria by which `judge` grades a completion. The score is the weighted share that it meets.",
    )
    judge: Judge | None = Field(
        default=None, description="For a `rubric`: the language model or the endpoint that grades."
    )
    reference: str | None = Field(
        default=None,
        min_length=1,
        description="For a `rubric`: a column, such as `solution`, that the judge sees as a reference answer.",
    )
    labelled: str | None = Field(
        default=None,
        min_length=1,
        description="For a `rubric`: a stage with preference pairs or unpaired labels, with which the judge's "
        "agreement is reported. Leaving it unset uses the stage's own `data`, if that holds pairs.",
    )
    labelled_limit: NonNegativeInt = Field(
        default=100,
        description="For a `rubric`: on how many labelled rows its agreement is measured. 0 turns that off.",
    )
    all_of: dict[str, float] = Field(
        default_factory=dict,
        description="Constraints that must all hold: earlier rewards of the stage, each with the least score that "
        "passes. A list means 1 for each. The score is 1 or 0.",
    )
    args: dict[str, JsonValue] = Field(
        default_factory=dict, description="Further keyword arguments for the function. A reward model takes none."
    )
    weight: float = Field(default=1.0, description="The factor of this reward's score in the total.")
    when: dict[str, JsonValue] = Field(
        default_factory=dict,
        description="Apply the reward only to rows that match every `{column: value}` or `{column: [values]}` here, "
        "compared as text. By default it applies to every row.",
    )
    label: str | None = Field(
        default=None,
        min_length=1,
        description="The reward's name in metrics. Leaving it unset uses the name of the function or the model.",
    )
    self_test: bool = Field(
        default=True,
        description="Whether to check at the start that a function which reads `solution` scores the rows' own "
        "solutions above junk. Turn it off if a good completion must look unlike its solution.",
    )

    @field_validator("all_of", mode="before", json_schema_input_type=dict[str, float] | list[str])
    @classmethod
    def _accept_listed_constraints(cls, value: Any) -> Any:
        is_listed = isinstance(value, list) and all(isinstance(name, str) for name in value)
        return dict.fromkeys(value, 1) if is_listed else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(map(bool, (self.name, self.model, self.rubric, self.all_of))) != 1:
            raise ValueError("give one of `name`, `model`, `rubric` and `all_of`")
        if self.name is None and self.args:
            raise ValueError(f"a {'reward model' if self.model else 'rubric or `all_of`'} takes no `args`")
        if self.rubric and not self.judge:
            raise ValueError("a `rubric` needs a `judge`")
        if not self.rubric and (self.judge or self.reference or self.labelled):
            raise ValueError("`judge`, `reference` and `labelled` belong to a `rubric`")
        if self.judge and self.judge.model_dump(include={"against", "criteria", "generation"}, exclude_defaults=True):
            raise ValueError("a rubric's judge takes no `against`, `criteria` or `generation`")
        if self.probability_of and self.model is None:
            raise ValueError("`probability_of` needs a `model`")
        if self.with_prompt and not self.probability_of:
            raise ValueError("`with_prompt` is for a classifier, so it needs `probability_of`")
        if self.name is not None and self.file is None and self.name not in named_rewards():
            hint = suggest(self.name, named_rewards())
            raise ValueError(f"{self.name} is neither a built-in reward nor file.py:function.{hint}")
        if self.name in BUILTINS:
            for name, parameter in inspect.signature(BUILTINS[self.name]).parameters.items():
                is_required = parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty
                if is_required and name not in self.args:
                    raise ValueError(f"{self.name} needs `args.{name}`")
        return self

    @property
    def file(self) -> str | None:
        """The Python file in a `file.py:function` name, or None for any other reward."""
        file = (self.name or "").rpartition(":")[0]
        return file if file.endswith(".py") else None

    @property
    def file_read(self) -> str | None:
        """The user's file on which the scores depend: the reward's code, or the schema of `json_schema`."""
        schema = self.args.get("schema") if self.name == "json_schema" else None
        return schema if isinstance(schema, str) else self.file

    @property
    def function(self) -> str:
        """The function's name without its file. It is empty for a reward model."""
        return (self.name or "").rpartition(":")[2]

    @property
    def metric(self) -> str:
        """The name under which the scores are reported."""
        unnamed = "all_of" if self.all_of else "rubric"
        return self.label or self.function or self.probability_of or PurePath(self.model or unnamed).name


class Benchmark(Shorthand):
    """One task of lm-evaluation-harness."""

    bare_field: ClassVar[str] = "task"

    task: str = Field(
        min_length=1, description="The name of a task of lm-evaluation-harness, or the path of a task's YAML file."
    )
    shots: NonNegativeInt | None = Field(
        default=None,
        description="How many few-shot examples go into each prompt. Leaving it unset uses the task's own number.",
    )
    limit: PositiveInt | None = Field(
        default=None, description="The most rows to evaluate. Leaving it unset evaluates all of them."
    )
    chat: bool = Field(default=False, description="Whether the prompts go through the model's chat template.")
    metric: str | None = Field(
        default=None,
        description="Which of the task's metrics to report, with its filter if it has one, as in "
        "`exact_match,strict-match`. Leaving it unset uses the task's first.",
    )
    allow_code_execution: bool = Field(
        default=False,
        description="Whether to allow a task that runs code written by the model. That code runs on the stage's "
        "machine, without a sandbox.",
    )
    label: str | None = Field(
        default=None,
        min_length=1,
        description="The benchmark's name in metrics and in a gate's rules. Leaving it unset uses the task's name.",
    )

    @property
    def is_file(self) -> bool:
        """Whether `task` is a YAML file, and not the name of one of the harness's tasks."""
        return self.task.endswith((".yaml", ".yml"))

    @property
    def name(self) -> str:
        """The name under which the score is reported."""
        return self.label or (PurePath(self.task).stem if self.is_file else self.task)

    def files(self) -> list[str]:
        """Return the task's YAML file and the existing files that it mentions, or nothing for a task of the harness.

        Data is looked for from the workspace, and includes and code from the task's own folder.
        """
        if not self.is_file:
            return []
        task_file = Path(self.task)
        if not task_file.is_file():
            return [self.task]
        text = task_file.read_text(encoding="utf-8", errors="replace")
        names = re.findall(r"[\w./-]+\.\w+", text)
        names += [f"{module}.py" for module in re.findall(r"!function +(\w+)\.", text)]
        files = [self.task]
        for name in names:
            # The system refuses even to look for a very long name.
            if len(name) < 200:
                files += [path.as_posix() for path in (Path(name), task_file.parent / name) if path.is_file()]
        return list(dict.fromkeys(files))
