"""The settings of an evaluation. `promote` reads them too, to measure the champion in the same way."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from burnish.core.settings import Resources
from burnish.data.records import DatasetType, prompt_key, questions
from burnish.errors import Key, SettingError, UserError, suggest, under
from burnish.kinds.context import Context
from burnish.kinds.generating import InferenceStage, ScoringStage
from burnish.kinds.stage import ORIGIN, Estimate, Input, Product
from burnish.metrics.measurement import ANSWERS, SCORES, Measurement
from burnish.scoring.settings import SOLUTION, Benchmark, Judge, Reward

if TYPE_CHECKING:
    from burnish.models.hardware import Hardware
    from burnish.training.memory.workload import RolloutSize

HeldOut = Literal["validation", "test"]
MODELS = (Product.model, Product.reward_model)
METRICS = ("loss", "length", "stops", "kl")
WIN_RATE, UNREADABLE, PAIR_ACCURACY, LONGER_WINS = "win_rate", "unreadable", "pair_accuracy", "longer_wins"


class EvaluationStage(ScoringStage):
    default_temperature: ClassVar[float] = 0.0

    data: str = ""
    rewards: list[Reward] = Field(default_factory=list)
    metrics: list[str] = Field(default_factory=list)
    judge: Judge | None = None
    benchmarks: list[Benchmark] = Field(default_factory=list)
    by: list[str] = Field(default_factory=list)
    splits: list[HeldOut] = Field(["validation", "test"], min_length=1)
    n: PositiveInt = 1

    @field_validator("by", "metrics", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _can_be_measured(self) -> Self:
        if self.n > 1 and not self.generation.temperature:
            raise ValueError("greedy answers are all alike; set `generation.temperature`, or remove `n`")
        if not self.data and (self.rewards or self.metrics or self.judge or self.by or not self.benchmarks):
            raise ValueError("`data` is missing, and only `benchmarks` do without it")
        for name in (name for name in self.metrics if name not in (*METRICS, *self.passes())):
            raise ValueError(f"{name} is not a metric.{suggest(name, [*METRICS, 'pass@1'])} Rewards go in `rewards`")
        for name, k in self.passes().items():
            if k > self.n or not self.rewards:
                raise ValueError(f"{name} needs `n` of at least {k}, and a first reward that says what passes")
        for name in (name for name in self.metric_names() if self.metric_names().count(name) > 1):
            raise ValueError(f"two metrics are called {name}; remove one, or give it a `label`")
        return self

    def for_smoke(self) -> Self:
        few = [one.model_copy(update={"limit": 2}) for one in self.benchmarks]
        return super().for_smoke().model_copy(update={"benchmarks": few})

    def passes(self) -> dict[str, int]:
        return {name: int(name[5:]) for name in self.metrics if re.fullmatch(r"pass@[1-9]\d*", name)}

    def metric_names(self) -> list[str]:
        """Those of a language model, the main one first."""
        judged = [WIN_RATE, UNREADABLE] if self.judge else []
        return [*(one.metric for one in self.rewards), *judged, *self.metrics, *(one.name for one in self.benchmarks)]

    def needs_completions(self) -> bool:
        return bool(self.rewards or self.judge or set(self.metrics) - {"loss"})

    def product(self) -> Product:
        return Product.evaluation

    def outputs(self) -> list[str]:
        return [ANSWERS, SCORES, *(["breakdown.json"] if self.by else [])]

    def inputs(self) -> list[Input]:
        inputs = [one for one in super().inputs() if one.key != ("data",)]
        dataset_type: DatasetType = "prompts" if self.needs_completions() else "demonstrations"
        inputs += [Input(("data",), self.data, (Product.dataset,), dataset_type)] if self.data else []
        if self.judge and self.judge.model:
            inputs.append(Input(("judge", "model"), self.judge.model, MODELS))
        if self.judge and self.judge.against != SOLUTION:
            inputs.append(Input(("judge", "against"), self.judge.against, (Product.model,)))
        return inputs

    def files(self) -> dict[Key, str]:
        tasks = {
            ("benchmarks", i, "task", j): file
            for i, one in enumerate(self.benchmarks)
            for j, file in enumerate(one.files())
        }
        return super().files() | tasks

    def needs_verifying(self) -> bool:
        return super().needs_verifying() or bool(self.benchmarks)

    def verify(self, root: Path) -> None:
        from burnish.evaluation.benchmarks import check_task

        for index, benchmark in enumerate(self.benchmarks):
            with under("benchmarks", index):
                check_task(benchmark, root)
        super().verify(root)

    def filled_splits(self, context: Context, splits: Sequence[HeldOut]) -> list[HeldOut]:
        from burnish.data.store import count_rows

        return [split for split in dict.fromkeys(splits) if self.data and count_rows(context.path(self.data), split)]


class ModelEvaluation(EvaluationStage, InferenceStage):
    checks_training_data: ClassVar[bool] = True
    roles: ClassVar = {"judge": "afterwards"}

    def inputs(self) -> list[Input]:
        model = Input(("model",), self.model, MODELS, with_training_data=True, with_origin="kl" in self.metrics)
        return [model if one.key == ("model",) else one for one in super().inputs()]

    @abstractmethod
    def measure(self, context: Context) -> Measurement:
        """Score the model on every split."""

    def check_resources(self, resources: Resources, device_type: str) -> list[str]:
        if resources.tensor_parallel > 1 and "kl" in self.metrics:
            raise SettingError(
                ("resources", "tensor_parallel"),
                "does not go with the metric kl, which needs two whole models on one device. Remove one of them.",
            )
        return super().check_resources(resources, device_type)

    def hardware_for(self, context: Context, model: str) -> "Hardware":
        """Hold the measured model, and those it is compared with, as their files are: those weights are what ships."""
        from burnish.models.weight_files import stored_dtype

        if model not in (self.model, ORIGIN, self.judge and self.judge.against):
            return context.hardware()
        return context.hardware().for_measuring(stored_dtype(context.model(model)), context.resources.precision)

    def splits_read(self, context: Context) -> list[str]:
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
        if self.judge and self.judge.endpoint:
            from burnish.scoring.judges import Endpoint

            Endpoint(self.judge, context.reporter.note)
        return super().estimate_on_data(context) if self.needs_completions() else self.estimate_from_config(context)

    def asked(self, prompts: int, longest: int) -> "RolloutSize | None":
        return super().asked(prompts, longest) if self.needs_completions() else None

    def check_columns(self, context: Context) -> None:
        from burnish.scoring.functions import columns_of

        columns = columns_of([record for split in self.splits_read(context) for record in self.records(context, split)])
        for index, column in enumerate(self.by):
            if column not in (*columns, SOLUTION):
                raise SettingError(("by", index), f"is {column}, which the data lacks.{suggest(column, columns)}")

    def _refuse_leaks(self, context: Context, split: str) -> None:
        from burnish.data.store import prompt_keys

        asked = {prompt_key(record): record for record in self.records(context, split)}
        for name, location in context.training_data.items():
            trained = prompt_keys(context.root / str(location.path), "train", earlier_turns=True)
            if leaked := [record for key, record in asked.items() if key in trained]:
                raise UserError(
                    f"{len(leaked)} of the {split} prompts of {self.data} are in the train split of {name}, on which "
                    f"{self.model} is trained, so its score would mean nothing. "
                    f"One is {questions(leaked[0])[-1]!r:.120}. "
                    f"Have the stage that prepares those rows list {{stage: {self.data}, split: {split}}} "
                    "under `decontaminate.sources`."
                )
