"""Register the best model of an evaluation in MLflow, under the alias `champion`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from burnish import markdown
from burnish.errors import SettingError, UserError, suggest
from burnish.kinds.answering import AnsweringStage
from burnish.kinds.context import Context
from burnish.kinds.stage import Input, Product, Result, Stage
from burnish.scoring.tables import comparison, with_interval
from burnish.storage import digest, read_json, write_json

ALIAS = "champion"


class Promote(Stage):
    evaluation: str = Field(min_length=1)
    metric: str | None = None  # higher is better. By default, the evaluation's first.
    name: str | None = Field(None, pattern=r"^[^/:@]+$")  # in the registry. By default, the recipe's.

    def product(self) -> Product:
        return Product.release

    def inputs(self) -> list[Input]:
        return [Input(("evaluation",), self.evaluation, (Product.evaluation,))]

    def check_wiring(self, stages: Mapping[str, Stage]) -> None:
        evaluation = stages[self.evaluation]
        if self.metric and isinstance(evaluation, AnsweringStage):
            known = [reward.metric for reward in evaluation.rewards]
            if self.metric not in known:
                hint = suggest(self.metric, known)
                raise SettingError(("metric",), f"is {self.metric}, which {self.evaluation} does not measure.{hint}")

    def run(self, context: Context) -> Result:
        results = read_json(context.path(self.evaluation))
        split, metric, best = self._choose(results, context)
        figures = {name: models[best][metric] for name, models in results.items() if metric in models[best]}
        tables = [f"## {name}\n\n{markdown.table(*comparison(models))}" for name, models in results.items()]
        verdict = f"{best} has the best {metric} on {split}: {with_interval(figures[split])}."
        card = "\n\n".join([markdown.escape(verdict), *tables])

        name, registry = self.name or context.recipe, context.registry
        assert registry is not None
        chat = [context.chat.model_dump(), context.chat.template_text()] if self._is_foreign(best, context) else None
        identity = digest(context.content_id(best), chat)
        version = registry.find(name, identity) or registry.register(
            name, identity, self._folder(best, context), card, {"burnish.model": best}
        )
        registry.set_alias(name, version, ALIAS)
        source = context.inputs[best]
        receipt = {"name": name, "version": version, "alias": ALIAS, "model": best}
        write_json(context.out / "receipt.json", receipt | {"path": source.path or source.hub, "metric": metric})
        metrics = {"version": version} | {name: {metric: figure} for name, figure in figures.items()}
        return Result(metrics, card, f"{best} is version {version} of {name}")

    def _choose(self, results: dict[str, Any], context: Context) -> tuple[str, str, str]:
        """On validation, so that the winner's figure on the test split is not flattered by the choice."""
        split = "validation" if "validation" in results else "test"
        models = results[split]
        if split == "test" and len(models) > 1:
            context.reporter.note("There are no validation rows, so the choice is made on the test split.")
        metric = self.metric or next(iter(next(iter(models.values()))))
        means = {name: measured[metric]["mean"] for name, measured in models.items() if metric in measured}
        if not means:
            raise UserError(f"{self.evaluation} has no {metric} on its {split} rows, so no model can be chosen.")
        # A tie goes to the model listed last.
        return split, metric, max(reversed(means), key=means.__getitem__)

    def _is_foreign(self, name: str, context: Context) -> bool:
        return context.inputs[name].is_foreign or context.inputs[name].stage is None

    def _folder(self, name: str, context: Context) -> Path:
        """A model that burnish did not train has yet to get the chat format in which it was measured."""
        if not self._is_foreign(name, context):
            return context.path(name)
        from burnish.models.saving import save_with_format

        save_with_format(context.model(name), context.chat, context.scratch / "model")
        return context.scratch / "model"
