"""Measure a candidate and its rival on the same rows, reusing every score that exists already."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from burnish import plugins
from burnish.data.records import Record, convert_record, prompt_key
from burnish.evaluation.stages import HeldOut, ModelEvaluation
from burnish.kinds.context import Context, Location
from burnish.kinds.stage import BASE
from burnish.metrics.measurement import ANSWERS, BENCHMARKS, SCORES, Measurement, read_measurements
from burnish.sampling.generation import Generation
from burnish.scoring.scorer import applies
from burnish.system.storage import digest
from burnish.tracking.versions import BEST, EXAM_FILE, TRAINED_PROMPTS, Version

# The name of the input under which a champion is measured.
_CHAMPION = "the champion"


class ChampionComparison:
    """Supplies the gate with the scores of the recipe's models and of champions, on the split that it judges.

    `outputs` is the evaluation's output folder, and `revision` is that of its kind. `measuring` returns the
    evaluation's settings for one model on that split.
    """

    def __init__(
        self,
        context: Context,
        outputs: Path,
        split: HeldOut | str,
        measuring: Callable[[str], ModelEvaluation],
        revision: int,
    ) -> None:
        self.context = context
        self.split = split
        self.measuring = measuring
        self.revision = revision
        self.evaluated = read_measurements(outputs / SCORES, outputs / ANSWERS)
        self.evaluation_digest = self._digest()  # the key under which a version's scores on this evaluation are stored
        self._champions: dict[int, Measurement] = {}

    def of_model(self, name: str) -> Measurement:
        """Return the scores of one of the recipe's models, measuring it if the evaluation has not."""
        if name in self.evaluated and self.split in self.evaluated[name].scores:
            return self.evaluated[name].only(self.split)
        self.context.reporter.note(f"Measuring {name} on {self.split}, which the evaluation has not.")
        # The base model was not trained on the other models' data, so that cannot have leaked into it.
        context = replace(self.context, training_data={}) if name == BASE else self.context
        return self._measure(name, context)

    def of_champion(self, champion: Version) -> Measurement:
        """Return the scores of the champion, or of an earlier one."""
        if champion.number not in self._champions:
            measurement = self._stored_or_measured(champion)
            self._champions[champion.number] = self._without_trained_prompts(measurement, champion)
        return self._champions[champion.number]

    def _stored_or_measured(self, champion: Version) -> Measurement:
        context, registry = self.context, self.context.registry
        assert registry is not None
        file = EXAM_FILE.format(self.evaluation_digest)
        stored = registry.attachment(champion, file)
        if stored is not None:
            return Measurement.from_data(json.loads(stored))
        context.reporter.note(f"Measuring the champion, version {champion.number}, which has no scores on these rows.")
        with tempfile.TemporaryDirectory(dir=context.scratch) as scratch:
            folder = registry.download(champion, Path(scratch))
            location = Location(path=str(folder), content=champion.content, has_own_format=True)
            with_champion = replace(context, inputs={**context.inputs, _CHAMPION: location}, training_data={})
            measurement = self._measure(_CHAMPION, with_champion, champion.generation)
        context.watch.check_inputs()
        registry.attach(champion, file, as_text(measurement))
        return measurement

    def best_champion(self, champion: Version, metric: str) -> tuple[Version, Measurement]:
        """Return the best of the champion and those before it on these rows, with its scores.

        Each version is tagged with the best one before it, so as a rule only that one has to be measured. A champion
        that lacks the tag gets it here.
        """
        registry = self.context.registry
        assert registry is not None
        usable = [other for other in registry.versions(champion.name) if other.source and not other.is_rejected]
        tagged = [other for other in usable if champion.tags.get(BEST) == f"{metric}:{other.number}"]
        earlier = [other for other in usable if other.number < champion.number]
        best, best_scores = champion, self.of_champion(champion)
        for other in tagged or earlier:
            scores = self.of_champion(other)
            if self._is_better(scores, best_scores, metric):
                best, best_scores = other, scores
        if not tagged and len(usable) > 1:
            registry.tag(champion, BEST, f"{metric}:{best.number}")
        return best, best_scores

    def _is_better(self, scores: Measurement, rival_scores: Measurement, metric: str) -> bool:
        series = scores.for_gate(self.split).get(metric)
        rival_series = rival_scores.for_gate(self.split).get(metric)
        if series is None or rival_series is None:
            return False
        change = series.minus(rival_series)
        if change is None:
            return False
        return change["mean"] < 0 if series.is_cost else change["mean"] > 0

    def trained_prompts(self) -> list[int]:
        """Return the keys of the prompts on which the evaluated models were trained, to store with a version."""
        from burnish.data.store import prompt_keys

        keys: set[int] = set()
        for dataset in self.context.training_data.values():
            keys.update(prompt_keys(self.context.root / str(dataset.path), "train", earlier_turns=True))
        return sorted(keys)

    def _measure(self, name: str, context: Context, released_with: Generation | None = None) -> Measurement:
        stage = self.measuring(name)
        if released_with:
            # A champion keeps the constraint with which it is served, even if there are new labels today.
            stage = stage.model_copy(update={"generation": stage.generation.with_constraint_of(released_with)})
        # The evaluation read both splits. On one alone, a reward's `when` may match no row, so it is left out.
        rows: list[Record] = []
        if stage.rewards:
            for record in stage.records(context, self.split):
                rows += convert_record(record, "prompts")
        rewards = [reward for reward in stage.rewards if any(applies(reward, row) for row in rows)]
        # pass@k goes by the first reward.
        has_first_reward = rewards[:1] == stage.rewards[:1]
        metrics = [metric for metric in stage.metrics if has_first_reward or metric not in stage.passes()]
        return stage.model_copy(update={"rewards": rewards, "metrics": metrics}).measure(context)

    def _without_trained_prompts(self, measurement: Measurement, champion: Version) -> Measurement:
        """Drop the rows on which the champion was trained. New shares or sources can move them into the test split."""
        assert self.context.registry is not None
        trained = set(json.loads(self.context.registry.attachment(champion, TRAINED_PROMPTS) or "[]"))
        metrics = measurement.scores.get(self.split, {}) if self.split != BENCHMARKS else {}
        # A row whose completions all went unscored is among the answers, but in no series.
        answered = [prompt_key({"prompt": line["prompt"]}) for line in measurement.answers]
        seen = {*answered, *(prompt for series in metrics.values() for prompt in series.prompts)} & trained
        if not seen:
            return measurement
        self.context.reporter.note(f"The comparison leaves out {len(seen)} prompts that the champion was trained on.")
        kept = {}
        for name, series in metrics.items():
            if unseen := [index for index, prompt in enumerate(series.prompts) if prompt not in seen]:
                kept[name] = series.at(unseen)
        measurement.scores[self.split] = kept
        lines = zip(measurement.answers, answered, strict=True)
        measurement.answers = [line for line, prompt in lines if prompt not in seen]
        return measurement

    def _digest(self) -> str:
        """Return a digest of all that a model's scores depend on, apart from the model and the other splits' rows."""
        context = self.context
        stage = self.measuring(BASE)
        rows = [digest(record) for record in stage.records(context, self.split)] if stage.data else []
        scorers = [
            scorer.name
            for scorer in stage.inputs()
            if scorer.key not in (("model",), ("data",)) and not scorer.dataset_type
        ]
        files = [context.file_id(file) for file in stage.files().values()]
        for origin, package_version in plugins.origins(stage.plugin_uses()).items():
            files.append(package_version or context.file_id(origin))
        chat = [context.chat.model_dump(exclude_defaults=True), context.chat.template_text()] if scorers else None
        settings = stage.model_dump(mode="json", exclude_defaults=True, exclude={"data"})
        code = [self.revision, version("lm_eval") if stage.benchmarks else []]
        scorer_ids = [context.content_id(name) for name in scorers]
        return digest(settings, code, rows, scorer_ids, files, chat, context.seed)[:32]


def as_text(found: Measurement) -> str:
    """Return a measurement as the JSON that is stored with a version."""
    return json.dumps(found.as_data(), allow_nan=False)
