"""Measure models on held-out rows. Each model is a job of its own, so a change reruns only that model."""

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
from burnish.metrics.tables import by_class, changes, comparison, overall
from burnish.sampling.endpoint import Endpoint, ModelOrEndpoint
from burnish.system import markdown
from burnish.system.storage import write_json
from burnish.views.teachers import compared_with_endpoints, provenance


class EvaluateModel(ModelEvaluation):
    """The job that measures one of an evaluation's models."""

    def measure(self, context: Context) -> Measurement:
        from burnish.evaluation.evaluator import Evaluator

        return Evaluator(self, context).measure()

    def run(self, context: Context) -> Result:
        replica = replica_context(context)
        if replica is None:
            return Result()
        from burnish.evaluation.label_checks import label_details

        measurement = self.measure(replica)
        measurement.details |= label_details(self, replica, measurement)
        result = _report(self, replica, {str(self.model): measurement})
        return replace(result, summary=self._summary(result.metrics))

    def _summary(self, metrics: dict[str, Any]) -> str:
        """Return one line with the means on the last split and on the benchmarks."""
        shown = [split for split in metrics if split != BENCHMARKS][-1:]
        if self.benchmarks and BENCHMARKS in metrics:
            shown.append(BENCHMARKS)
        parts = []
        for split in shown:
            means = [
                f"{name} {summary['mean']:.3f}" for name, summary in overall(metrics[split][str(self.model)]).items()
            ]
            parts.append(f"{split}: {', '.join(means)}")
        return "; ".join(parts)


class Evaluate(EvaluationStage):
    """Measure models on held-out rows and on benchmarks, with a 95% interval for each metric."""

    revision: ClassVar[int] = 2
    uses_device: ClassVar[bool] = False
    part_class: ClassVar[type[Stage]] = EvaluateModel

    models: list[ModelOrEndpoint] = Field(
        [BASE],
        min_length=1,
        description="The language models, reward models or endpoints to measure. Each is a job of its own.",
    )

    @model_validator(mode="after")
    def _check_models_are_distinct(self) -> Self:
        names = list(map(str, self.models))
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"`models` lists {name} twice")
        return self

    def endpoint_names(self) -> list[str]:
        """Return the names of the models behind an endpoint, which cannot be released."""
        return [str(model) for model in self.models if isinstance(model, Endpoint)]

    def inputs(self) -> list[Input]:
        models = [
            Input((), BASE, MODELS)  # for its tokenizer
            if isinstance(model, Endpoint)
            else Input(("models", index), model, MODELS, with_training_data=True)
            for index, model in enumerate(self.models)
        ]
        # A gate needs them all, to measure the champion in the same way.
        return [replace(stage_input, passed_on=True) for stage_input in (*super().inputs(), *models)]

    def check_wiring(self, stages: Mapping[str, Stage]) -> None:
        for index, model in enumerate(self.models):
            if isinstance(model, Endpoint) and str(model) in (BASE, *stages):
                raise SettingError(("models", index), f"is called {model}, as a stage or `base` is. Give it a `label`.")
        if self.metric_names():
            return
        # Only reward models have metrics without being given any.
        for name in self.models:
            if (
                isinstance(name, Endpoint)
                or name == BASE
                or (name in stages and stages[name].product() is Product.model)
            ):
                raise SettingError((), f"measures nothing of {name}. Give it rewards, metrics, a judge or benchmarks.")

    def part(self, model: str | Endpoint, **changed: Any) -> EvaluateModel:
        """Return this evaluation for a single model, with any settings `changed`."""
        return EvaluateModel(**self.model_dump(exclude={"models"}) | changed, model=model)

    def parts(self) -> dict[str, Stage]:
        return {str(model): self.part(model) for model in self.models}

    def run(self, context: Context) -> Result:
        """Gather the results of the jobs that measured each model."""
        measurements = {}
        for name in map(str, self.models):
            folder = context.path(name)
            measurements[name] = read_measurements(folder / SCORES, folder / ANSWERS)[name]
        return _report(self, context, measurements)


def _report(stage: EvaluationStage, context: Context, models: dict[str, Measurement]) -> Result:
    """Write the evaluation's outputs, and return its metrics and its card."""
    write_measurements(context.out, models)
    metrics: dict[str, Any] = defaultdict(dict)  # by split, then by model, then by metric
    for name, measurement in models.items():
        for split, summaries in measurement.summaries().items():
            metrics[split][name] = summaries

    blocks = [f"Means with 95% intervals. Every completion is in `{ANSWERS}`, and every score in `{SCORES}`."]
    blocks += map(markdown.escape, provenance(models))
    breakdown: dict[str, Any] = defaultdict(dict)  # by split, column, model and the column's value
    for split, by_model in metrics.items():
        blocks += [f"## {split}", markdown.table(*comparison(by_model))]
        header, rows = changes({name: models[name].scores[split] for name in by_model})
        if rows:
            blocks.append(markdown.table(header, rows))
        if split == BENCHMARKS:
            continue
        blocks += [markdown.table(*table) for table in compared_with_endpoints(models, split)]
        for name, summaries in by_model.items():
            header, rows = by_class(summaries)
            if rows:
                blocks += [f"### {markdown.escape(name)}, by class", markdown.table(header, rows)]
        for column in stage.by:
            groups = {name: models[name].breakdown(split, column) for name in by_model}
            breakdown[split][column] = groups
            blocks += [f"### By {markdown.escape(column)}", _breakdown_table(groups)]
    if stage.by:
        write_json(context.out / "breakdown.json", breakdown)
    return Result(dict(metrics), "\n\n".join(blocks))


def _breakdown_table(groups: dict[str, dict[str, Any]]) -> str:
    """Return a table with a line for each model and each value of a column."""
    lines = {}
    for model, by_value in groups.items():
        for value, summaries in by_value.items():
            lines[f"{model}, {value}"] = summaries
    return markdown.table(*comparison(lines))
