"""The settings of an evaluation. `promote` reads them too, to measure the champion in the same way."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from burnish.core.settings import Resources
from burnish.data.records import DatasetType, prompt_key, questions
from burnish.errors import Key, SettingError, UserError, suggest, under
from burnish.evaluation.columns import column_for, renamed_columns
from burnish.kinds.context import Context
from burnish.kinds.generating import InferenceStage, ScoringStage
from burnish.kinds.stage import ORIGIN, Estimate, Input, Product, Stage
from burnish.metrics.classification import BY_CLASS, CLASS_METRICS, is_class_metric, needs_probabilities
from burnish.metrics.measurement import ANSWERS, SCORES, Measurement
from burnish.scoring.settings import SOLUTION, Benchmark, Judge, Reward

if TYPE_CHECKING:
    from burnish.models.hardware import Hardware
    from burnish.training.memory.workload import RolloutSize

HeldOut = Literal["validation", "test"]
MODELS = (Product.model, Product.reward_model)
# What `metrics` may list, besides pass@k and the metrics of a classifier.
METRICS = ("loss", "length", "stops", "kl", "total_kl", "success", "turns", "tool_errors", "tool_crashes")
# Those that only episodes have. They and `success` are measured whenever the evaluation has tools.
EPISODE_METRICS = ("turns", "tool_errors", "tool_crashes")
# The divergence from the model that this one was trained from: the mean over a completion's tokens, and the sum.
KL_METRICS = ("kl", "total_kl")
# The metrics that a judge gives.
WIN_RATE = "win_rate"
UNREADABLE = "unreadable"
# The metrics of a reward model.
PAIR_ACCURACY = "pair_accuracy"
LONGER_WINS = "longer_wins"


class EvaluationStage(ScoringStage):
    """What an evaluation measures, and on which rows. Its subclasses add the model or the models."""

    default_temperature: ClassVar[float] = 0.0
    plays_episodes: ClassVar[bool] = True

    data: str = Field("", description="The stage that made the dataset. Only `benchmarks` can do without one.")
    rewards: list[Reward] = Field(
        default_factory=list, description="Rewards that score each completion. Each becomes a metric of its own."
    )
    metrics: list[str] = Field(
        default_factory=list,
        description="Further metrics, out of `loss`, `length`, `stops`, `kl`, `total_kl`, `success` and "
        "`pass@K`, and for "
        "labels `macro_f1`, `precision`, `recall`, `calibration_error` and `accuracy@PERCENT`.",
    )
    judge: Judge | None = Field(
        None, description="A judge that compares each completion with a rival's, which gives the metric `win_rate`."
    )
    benchmarks: list[Benchmark] = Field(
        default_factory=list, description="Tasks of lm-evaluation-harness to run. They need the `benchmarks` extra."
    )
    by: list[str] | dict[str, str] = Field(
        default_factory=list,
        description="Columns by which every metric is broken down, under their names in the data or in its files. A "
        "mapping gives each a title, as in `{topic: solution}`.",
    )
    splits: list[HeldOut] = Field(
        ["validation", "test"], min_length=1, description="The splits to measure on. `limit` applies to each."
    )
    n: PositiveInt = Field(
        1,
        description="How many completions to generate for each prompt. They are greedy unless "
        "`generation.temperature` is set, which more than one needs.",
    )

    @field_validator("metrics", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _accept_single_metric(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("by", mode="before", json_schema_input_type=str | list[str] | dict[str, str])
    @classmethod
    def _accept_single_column(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _can_be_measured(self) -> Self:
        if self.n > 1 and not self.generation.temperature:
            raise ValueError("greedy completions are all alike; set `generation.temperature`, or remove `n`")
        needs_data = self.rewards or self.metrics or self.judge or self.by or not self.benchmarks
        if needs_data and not self.data:
            raise ValueError("`data` is missing, and only `benchmarks` do without it")
        for name in self.metrics:
            if name not in METRICS and name not in self.passes() and not is_class_metric(name):
                hint = suggest(name, [*METRICS, "pass@1", *CLASS_METRICS, "accuracy@80"])
                raise ValueError(f"{name} is not a metric.{hint} Rewards go in `rewards`")
            if (name in EPISODE_METRICS and not self.is_multi_turn) or (name == "success" and not self.rewards):
                raise ValueError(f"{name} needs {'rewards' if name == 'success' else 'tools or an environment'}")
            if needs_probabilities(name) and not self.generation.choices:
                raise ValueError(f"{name} needs a probability for each label, so set `generation.choices`")
        for name, k in self.passes().items():
            if k > self.n or not self.rewards:
                raise ValueError(f"{name} needs `n` of at least {k}, and a first reward that says what passes")
        names = self.metric_names()
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two metrics are called {name}; remove one, or give it a `label`")
        return self

    def for_smoke(self) -> Self:
        short = [benchmark.model_copy(update={"limit": 2}) for benchmark in self.benchmarks]
        return super().for_smoke().model_copy(update={"benchmarks": short})

    def passes(self) -> dict[str, int]:
        """Return each pass@k metric's name with its k."""
        names = [name for name in self.metrics if re.fullmatch(r"pass@[1-9]\d*", name)]
        return {name: int(name.removeprefix("pass@")) for name in names}

    def metric_names(self) -> list[str]:
        """Return the names of the metrics that a language model gets, the primary metric first."""
        names = [reward.metric for reward in self.rewards]
        if self.judge:
            names += [WIN_RATE, UNREADABLE]
        names += self.metrics
        if self.is_multi_turn:
            unasked = ["success"] if self.rewards else []
            unasked += [name for name in EPISODE_METRICS if name != "tool_crashes" or self.isolation]
            names += [name for name in unasked if name not in names]
        return names + [benchmark.name for benchmark in self.benchmarks]

    def measures(self, metric: str) -> bool:
        """Return whether it has a metric of this name. `precision` and `recall` stand for one metric for each class."""
        kind, slash, _ = metric.partition("/")
        if kind in BY_CLASS and kind in self.metrics:
            return bool(slash)
        return metric in self.metric_names()

    def classifies(self) -> bool:
        """Return whether the completions are labels."""
        return bool(self.generation.choices) or any(map(is_class_metric, self.metrics))

    def wired(self, name: str, stages: Mapping[str, Stage]) -> Self:
        """Map each name under `by` that a source's `columns` has renamed to its name in the dataset."""
        if isinstance(self.by, dict) or not (renamed := renamed_columns(self.by, self.data, stages)):
            return self
        return self.model_copy(update={"by": {title: renamed.get(title, title) for title in self.by}})

    def pairwise_judge(self) -> Judge | None:
        return self.judge

    def measures_validation(self) -> bool:
        """Return whether anything is measured on the validation split. Benchmarks have their own rows."""
        has_only_benchmarks = self.benchmarks and not (self.rewards or self.metrics or self.judge)
        return bool(self.data and "validation" in self.splits and not has_only_benchmarks)

    def measures_kl(self) -> bool:
        """Return whether a metric compares the model with the one that it was trained from."""
        return any(name in self.metrics for name in KL_METRICS)

    def needs_completions(self) -> bool:
        """Return whether the model must generate for the dataset's prompts, which `loss` alone does not need."""
        return bool(self.rewards or self.judge or self.is_multi_turn or set(self.metrics) - {"loss"})

    def product(self) -> Product:
        return Product.evaluation

    def outputs(self) -> list[str]:
        return [ANSWERS, SCORES, "breakdown.json"] if self.by else [ANSWERS, SCORES]

    def inputs(self) -> list[Input]:
        inputs = [inherited for inherited in super().inputs() if inherited.key != ("data",)]
        if self.data:
            dataset_type: DatasetType = "prompts" if self.needs_completions() else "demonstrations"
            inputs.append(Input(("data",), self.data, (Product.dataset,), dataset_type))
        if self.judge and self.judge.model:
            inputs.append(Input(("judge", "model"), self.judge.model, MODELS))
        if self.judge and isinstance(self.judge.against, str) and self.judge.against != SOLUTION:
            inputs.append(Input(("judge", "against"), self.judge.against, (Product.model,)))
        return inputs

    def files(self) -> dict[Key, str]:
        task_files: dict[Key, str] = {}
        for index, benchmark in enumerate(self.benchmarks):
            for file_index, file in enumerate(benchmark.files()):
                task_files["benchmarks", index, "task", file_index] = file
        return super().files() | task_files

    def needs_verifying(self) -> bool:
        return super().needs_verifying() or bool(self.benchmarks)

    def verify(self, root: Path) -> None:
        from burnish.evaluation.benchmarks import check_task

        for index, benchmark in enumerate(self.benchmarks):
            with under("benchmarks", index):
                check_task(benchmark, root)
        super().verify(root)

    def filled_splits(self, context: Context, splits: Sequence[HeldOut]) -> list[HeldOut]:
        """Return those of `splits` in which the dataset has any rows."""
        from burnish.data.store import count_rows

        return [split for split in dict.fromkeys(splits) if self.data and count_rows(context.path(self.data), split)]


class ModelEvaluation(EvaluationStage, InferenceStage):
    """An evaluation of a single model."""

    checks_training_data: ClassVar[bool] = True
    roles: ClassVar = {"judge": "afterwards"}

    def inputs(self) -> list[Input]:
        model = Input(("model",), self.local_model, MODELS, with_training_data=True, with_origin=self.measures_kl())
        return [model if inherited.key == ("model",) else inherited for inherited in super().inputs()]

    @abstractmethod
    def measure(self, context: Context) -> Measurement:
        """Score the model on every split."""

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        if resources.tensor_parallel > 1 and self.measures_kl():
            raise SettingError(
                ("resources", "tensor_parallel"),
                "does not go with the metric kl, which needs two whole models on one device. Remove one of them.",
            )
        return super().check_resources(resources, device_type)

    def hardware_for(self, context: Context, model: str) -> "Hardware":
        """Return the device and the precision in which to hold a model.

        The measured model, and those it is compared with, keep the type of their files: those weights are what ships.
        """
        from burnish.models.weight_files import stored_dtype

        if model not in (self.local_model, ORIGIN, self.judge and self.judge.against):
            return context.hardware()
        return context.hardware().for_measuring(stored_dtype(context.model(model)), context.resources.precision)

    def splits_read(self, context: Context) -> list[str]:
        """Return the splits to measure on. Raise if there are none, or if the model was trained on their prompts."""
        splits = self.filled_splits(context, self.splits)
        if self.data and not splits:
            raise SettingError(
                ("data",), f"is {self.data}, which has no {' or '.join(self.splits)} rows. Give it some."
            )
        for split in splits:
            self._refuse_leaks(context, split)
        return list(splits)

    def check_data(self, context: Context) -> None:
        if self.data in context.inputs:
            self.splits_read(context)

    def estimate_on_data(self, context: Context) -> Estimate:
        if self.data in context.inputs:
            self.check_columns(context)
        return super().estimate_on_data(context) if self.needs_completions() else self.estimate_from_config(context)

    def asked(self, prompts: int, longest: int) -> "RolloutSize | None":
        return super().asked(prompts, longest) if self.needs_completions() else None

    def check_columns(self, context: Context) -> dict[str, str]:
        """Return the column for each name under `by`. Raise a `SettingError` if the rows lack one."""
        from burnish.scoring.functions import columns_of

        columns = columns_of([record for split in self.splits_read(context) for record in self.records(context, split)])
        found = {}
        for index, title in enumerate(self.by):
            name = self.by[title] if isinstance(self.by, dict) else title
            column = column_for(name, columns)
            if column is None:
                raise SettingError(("by", index), f"is {name}, which the data lacks.{suggest(name, columns)}")
            found[title] = column
        return found

    def _refuse_leaks(self, context: Context, split: str) -> None:
        """Raise a `UserError` if the model was trained on any prompt of this split."""
        from burnish.data.store import prompt_keys

        held_out = {prompt_key(record): record for record in self.records(context, split)}
        for name, location in context.training_data.items():
            trained = prompt_keys(context.root / str(location.path), "train", earlier_turns=True)
            if leaked := [record for key, record in held_out.items() if key in trained]:
                raise UserError(
                    f"{len(leaked)} of the {split} prompts of {self.data} are in the train split of {name}, on which "
                    f"{self.model} is trained, so its score would mean nothing. "
                    f"One is {questions(leaked[0])[-1]!r:.120}. "
                    f"Have the stage that prepares those rows list {{stage: {self.data}, split: {split}}} "
                    "under `decontaminate.sources`."
                )
