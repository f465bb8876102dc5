"""Measure models on held-out prompts. Each model is a DVC stage of its own, so one change redoes one model."""

from collections import defaultdict
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from burnish import markdown
from burnish.data.records import prompt_key, questions
from burnish.errors import SettingError, UserError
from burnish.kinds.answering import AnsweringStage, OneModelAnswering
from burnish.kinds.context import Context
from burnish.kinds.stage import BASE, Input, Product, Result, Stage
from burnish.scoring.tables import comparison
from burnish.storage import read_json, read_lines, write_lines

HeldOut = Literal["validation", "test"]


class Measuring(AnsweringStage):
    default_temperature: ClassVar[float] = 0.0

    splits: list[HeldOut] = Field(["validation", "test"], min_length=1)
    n: PositiveInt = 1

    @model_validator(mode="after")
    def _answers_can_differ(self) -> Self:
        if self.n > 1 and not self.generation.temperature:
            raise ValueError("greedy answers are all alike; set `generation.temperature`, or remove `n`")
        return self

    def product(self) -> Product:
        return Product.evaluation

    def outputs(self) -> list[str]:
        return ["answers.jsonl"]


class EvaluateModel(Measuring, OneModelAnswering):
    checks_training_data: ClassVar[bool] = True

    def splits_read(self, context: Context) -> list[str]:
        from burnish.data.store import count_rows

        splits = [split for split in dict.fromkeys(self.splits) if count_rows(context.path(self.data), split)]
        if not splits:
            held_out = " or ".join(self.splits)
            raise SettingError(("data",), f"is {self.data}, which has no {held_out} rows. Give it some.")
        for split in splits:
            self._refuse_leaks(context, split)
        return list(splits)

    def run(self, context: Context) -> Result:
        from burnish.models.loading import load_encoder
        from burnish.scoring.answers import answer_row
        from burnish.scoring.intervals import estimate

        encoder = load_encoder(context.model(self.model), context.chat)
        by_split = {split: self.prompts(context, self.model, encoder, split) for split in self.splits_read(context)}
        prompts = [prompt for split in by_split.values() for prompt in split]
        splits = [split for split in by_split for _ in by_split[split]]
        scorer = self.scorer(context, prompts, encoder)
        answers = []
        scores: dict[tuple[str, str], list[tuple[float, int]]] = defaultdict(list)
        for group, split in zip(self.scored_answers(context, encoder, prompts, scorer, self.n), splits, strict=True):
            for attempt, score in group:
                answers.append({"model": self.model, "split": split, **answer_row(attempt, score)})
                for metric, value in score.parts.items():
                    if value is not None:
                        scores[split, metric].append((value, prompt_key(attempt.row)))
        scorer.report(context.reporter)
        metrics: dict[str, Any] = {split: {self.model: {}} for split in by_split}
        for reward in self.rewards:
            measured = [split for split in by_split if (split, reward.metric) in scores]
            if not measured:
                raise UserError(f"The reward {reward.metric} scored none of the {len(answers)} answers.")
            for split in measured:
                metrics[split][self.model][reward.metric] = estimate(*zip(*scores[split, reward.metric], strict=True))
        write_lines(context.out / "answers.jsonl", answers)
        means = [f"{name} {one['mean']:.3f}" for name, one in metrics[splits[-1]][self.model].items()]
        return Result(metrics, _card(metrics), f"{splits[-1]}: {', '.join(means)}")

    def _refuse_leaks(self, context: Context, split: str) -> None:
        from burnish.data.store import prompt_keys

        asked = {prompt_key(record): record for record in self.records(context, split)}
        for name, location in context.training_data.items():
            trained = prompt_keys(context.root / str(location.path), "train", earlier_turns=True)
            if leaked := [record for key, record in asked.items() if key in trained]:
                raise UserError(
                    f"{len(leaked)} of the {split} prompts of {self.data} are in the train split of {name}, on which "
                    f"{self.model} was trained, so its score would mean nothing. "
                    f"One is {questions(leaked[0])[-1]!r:.120}. "
                    f"Have the stage that prepares those rows list {self.data}'s sources under `decontaminate`."
                )


class Evaluate(Measuring):
    uses_device: ClassVar[bool] = False
    part_class: ClassVar[type[Stage]] = EvaluateModel

    models: list[str] = Field([BASE], min_length=1)

    @model_validator(mode="after")
    def _distinct_models(self) -> Self:
        for name in {name for name in self.models if self.models.count(name) > 1}:
            raise ValueError(f"`models` lists {name} twice")
        return self

    def inputs(self) -> list[Input]:
        models = [Input(("models", i), name, (Product.model,), passed_on=True) for i, name in enumerate(self.models)]
        return [*super().inputs(), *models]

    def parts(self) -> dict[str, Stage]:
        shared = self.model_dump(exclude={"models"})
        return {name: EvaluateModel(**shared, model=name) for name in self.models}

    def run(self, context: Context) -> Result:
        metrics: dict[str, Any] = defaultdict(dict)
        for name in self.models:
            for split, measured in read_json(context.path(name) / "metrics.json").items():
                metrics[split] |= measured
        answers = (row for name in self.models for row in read_lines(context.path(name) / "answers.jsonl"))
        write_lines(context.out / "answers.jsonl", answers)
        return Result(metrics, _card(metrics))


def _card(metrics: dict[str, Any]) -> str:
    tables = [f"## {split}\n\n{markdown.table(*comparison(models))}" for split, models in metrics.items()]
    return "\n\n".join(["Means with 95% intervals. Every answer is in `answers.jsonl`.", *tables])
