"""Measure the two sides of a release on the same rows, and nothing that has been measured already."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

from burnish import plugins
from burnish.data.records import convert_record
from burnish.evaluation.stages import HeldOut, ModelEvaluation
from burnish.kinds.context import Context, Location
from burnish.kinds.stage import BASE
from burnish.metrics.measurement import ANSWERS, BENCHMARKS, SCORES, Measurement, read_measurements
from burnish.scoring.scorer import applies
from burnish.system.storage import digest
from burnish.tracking.versions import BEST, EXAM_FILE, TRAINED_PROMPTS, Version

_CHAMPION = "the champion"


class ChampionComparison:
    """`measuring` gives the evaluation's settings for one model, on the split on which the release is judged."""

    def __init__(
        self,
        context: Context,
        outputs: Path,
        split: HeldOut | str,
        measuring: Callable[[str], ModelEvaluation],
        revision: int,
    ) -> None:
        self.revision = revision
        self.context, self.split, self.measuring = context, split, measuring
        self.evaluated = read_measurements(outputs / SCORES, outputs / ANSWERS)
        self.exam = self._digest()
        self._champions: dict[int, Measurement] = {}

    def of_model(self, name: str) -> Measurement:
        if name in self.evaluated and self.split in self.evaluated[name].scores:
            return self.evaluated[name].only(self.split)
        self.context.reporter.note(f"Measuring {name} on {self.split}, which the evaluation has not.")
        # What trained the others says nothing of the base model.
        return self._take(name, replace(self.context, training_data={}) if name == BASE else self.context)

    def of_champion(self, champion: Version) -> Measurement:
        """Return the scores of the champion, or of an earlier one."""
        if champion.number not in self._champions:
            self._champions[champion.number] = self._without_seen(self._stored_or_measured(champion), champion)
        return self._champions[champion.number]

    def _stored_or_measured(self, champion: Version) -> Measurement:
        context, registry, file = self.context, self.context.registry, EXAM_FILE.format(self.exam)
        assert registry is not None
        if (stored := registry.attachment(champion, file)) is not None:
            return Measurement.from_data(json.loads(stored))
        context.reporter.note(f"Measuring the champion, version {champion.number}, which has not had these rows.")
        with tempfile.TemporaryDirectory(dir=context.scratch) as scratch:
            folder = registry.download(champion, Path(scratch))
            location = Location(path=str(folder), content=champion.content, has_own_format=True)
            found = self._take(
                _CHAMPION, replace(context, inputs={**context.inputs, _CHAMPION: location}, training_data={})
            )
        context.watch.check_inputs()
        registry.attach(champion, file, as_text(found))
        return found

    def best_champion(self, champion: Version, metric: str) -> tuple[Version, Measurement]:
        """Return the best of the champion and those before it on these rows, with its scores.

        Each version is tagged with the best one before it, so as a rule only that one has to be measured.
        """
        registry = self.context.registry
        assert registry is not None
        others = [one for one in registry.versions(champion.name) if one.source and not one.is_rejected]
        tagged = [one for one in others if champion.tags.get(BEST) == f"{metric}:{one.number}"]
        best, scores = champion, self.of_champion(champion)
        for other in tagged or [one for one in others if one.number < champion.number]:
            theirs = self.of_champion(other)
            ours, found = (one.on(self.split).get(metric) for one in (scores, theirs))
            change = found and ours and found.minus(ours)
            if found and change and (-change["mean"] if found.is_cost else change["mean"]) > 0:
                best, scores = other, theirs
        if not tagged and len(others) > 1:
            registry.tag(champion, BEST, f"{metric}:{best.number}")
        return best, scores

    def trained_prompts(self) -> list[int]:
        from burnish.data.store import prompt_keys

        folders = [self.context.root / str(one.path) for one in self.context.training_data.values()]
        return sorted({key for folder in folders for key in prompt_keys(folder, "train", earlier_turns=True)})

    def _take(self, name: str, context: Context) -> Measurement:
        stage = self.measuring(name)
        # The evaluation read both splits. On one, a reward's `when` may match no row.
        rows = (
            [row for record in stage.records(context, self.split) for row in convert_record(record, "prompts")]
            if stage.rewards
            else []
        )
        rewards = [reward for reward in stage.rewards if any(applies(reward, row) for row in rows)]
        metrics = [one for one in stage.metrics if one not in stage.passes() or rewards[:1] == stage.rewards[:1]]
        return stage.model_copy(update={"rewards": rewards, "metrics": metrics}).measure(context)

    def _without_seen(self, found: Measurement, champion: Version) -> Measurement:
        """New shares or sources can move a row on which the champion was trained into the test split."""
        assert self.context.registry is not None
        trained = set(json.loads(self.context.registry.attachment(champion, TRAINED_PROMPTS) or "[]"))
        metrics = found.scores.get(self.split, {}) if self.split != BENCHMARKS else {}
        if seen := {prompt for series in metrics.values() for prompt in series.prompts} & trained:
            self.context.reporter.note(
                f"The comparison leaves out {len(seen)} prompts that the champion was trained on."
            )
            kept = {
                name: one.at([i for i, key in enumerate(one.prompts) if key not in seen])
                for name, one in metrics.items()
            }
            found.scores[self.split] = {name: series for name, series in kept.items() if series.rows}
        return found

    def _digest(self) -> str:
        """Of all that a model's scores depend on, apart from the model. Rows of other splits are no part of it."""
        context, stage = self.context, self.measuring(BASE)
        rows = [digest(record) for record in stage.records(context, self.split)] if stage.data else []
        scorers = [one.name for one in stage.inputs() if one.key not in (("model",), ("data",))]
        files = [context.file_id(file) for file in stage.files().values()]
        files += [known or context.file_id(file) for file, known in plugins.origins(stage.plugin_uses()).items()]
        chat = [context.chat.model_dump(), context.chat.template_text()] if scorers else None
        settings = stage.model_dump(mode="json", exclude_defaults=True, exclude={"data"})
        code = [self.revision, stage.benchmarks and version("lm_eval")]
        return digest(settings, code, rows, [context.content_id(name) for name in scorers], files, chat, context.seed)[
            :32
        ]


def as_text(found: Measurement) -> str:
    return json.dumps(asdict(found), allow_nan=False)
