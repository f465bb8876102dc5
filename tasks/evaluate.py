"""Measure models on held-out rows. Each model is a DVC stage of its own, so one change redoes one model."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from burnish.errors import SettingError
from burnish.evaluation.stages import MODELS, EvaluationStage, ModelEvaluation
from burnish.kinds.context import Context
from burnish.kinds.resources import replica_context
from burnish.kinds.stage import BASE, Input, Product, Result, Stage
from burnish.metrics.measurement import ANSWERS, BENCHMARKS, SCORES, Measurement, read_measurements, write_measurements
from burnish.metrics.tables import changes, comparison
from burnish.system import markdown
from burnish.system.storage import write_json


class EvaluateModel(ModelEvaluation):
    def measure(self, context: Context) -> Measurement:
        from burnish.evaluation.evaluator import Evaluator

        return Evaluator(self, context).take()

    def run(self, context: Context) -> Result:
        if (replica := replica_context(context)) is None:
            return Result()
        result = _report(self, replica, {self.model: self.measure(replica)})
        splits = [split for split in result.metrics if split != BENCHMARKS][-1:] + [BENCHMARKS] * bool(self.benchmarks)
        means = {split: result.metrics[split][self.model] for split in splits if split in result.metrics}
        lines = (
            f"{split}: " + ", ".join(f"{name} {one['mean']:.3f}" for name, one in found.items())
            for split, found in means.items()
        )
        return replace(result, summary="; ".join(lines))


class Evaluate(EvaluationStage):
    revision: ClassVar[int] = 2
    uses_device: ClassVar[bool] = False
    part_class: ClassVar[type[Stage]] = EvaluateModel

    models: list[str] = Field([BASE], min_length=1)

    @model_validator(mode="after")
    def _distinct_models(self) -> Self:
        for name in {name for name in self.models if self.models.count(name) > 1}:
            raise ValueError(f"`models` lists {name} twice")
        return self

    def inputs(self) -> list[Input]:
        models = [Input(("models", i), name, MODELS, with_training_data=True) for i, name in enumerate(self.models)]
        return [replace(one, passed_on=True) for one in (*super().inputs(), *models)]

    def check_wiring(self, stages: Mapping[str, Stage]) -> None:
        for name in () if self.metric_names() else self.models:
            if name == BASE or (name in stages and stages[name].product() is Product.model):
                raise SettingError((), f"measures nothing of {name}. Give it rewards, metrics, a judge or benchmarks.")

    def part(self, model: str, **changed: Any) -> EvaluateModel:
        return EvaluateModel(**self.model_dump(exclude={"models"}) | changed, model=model)

    def parts(self) -> dict[str, Stage]:
        return {name: self.part(name) for name in self.models}

    def run(self, context: Context) -> Result:
        folders = {name: context.path(name) for name in self.models}
        return _report(
            self, context, {name: read_measurements(one / SCORES, one / ANSWERS)[name] for name, one in folders.items()}
        )


def _report(stage: EvaluationStage, context: Context, models: dict[str, Measurement]) -> Result:
    write_measurements(context.out, models)
    metrics: dict[str, Any] = defaultdict(dict)
    for name, found in models.items():
        for split, figures in found.figures().items():
            metrics[split][name] = figures
    blocks = [f"Means with 95% intervals. Every answer is in `{ANSWERS}`, and every score in `{SCORES}`."]
    breakdown: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    for split, figures in metrics.items():
        blocks += [f"## {split}", markdown.table(*comparison(figures))]
        header, rows = changes({name: models[name].scores[split] for name in figures})
        blocks += [markdown.table(header, rows)] if rows else []
        for column in stage.by if split != BENCHMARKS else ():
            groups = breakdown[split][column] = {name: models[name].breakdown(split, column) for name in figures}
            lines = {f"{name}, {value}": one for name, values in groups.items() for value, one in values.items()}
            blocks += [f"### By {markdown.escape(column)}", markdown.table(*comparison(lines))]
    if stage.by:
        write_json(context.out / "breakdown.json", breakdown)
    return Result(dict(metrics), "\n\n".join(blocks))
