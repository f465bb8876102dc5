"""The release gate: pick a candidate on validation, judge it on test against the champion, and register it."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from pydantic import Field

from burnish.core.settings import Resources
from burnish.errors import BurnishError, Key, SettingError, UserError, suggest
from burnish.evaluation.champion import ChampionComparison, as_text
from burnish.evaluation.gate import Check, Gate
from burnish.evaluation.stages import KL_METRICS
from burnish.kinds.context import Context
from burnish.kinds.generating import check_sampler
from burnish.kinds.resources import check_tensor_parallel
from burnish.kinds.stage import BASE, RECEIPT, Input, Product, Result, Stage
from burnish.metrics.classification import BY_CLASS
from burnish.metrics.measurement import (
    ANSWERS,
    BENCHMARKS,
    SCORES,
    Measurement,
    read_measurements,
    with_unscored_at_worst,
    write_measurements,
)
from burnish.metrics.tables import changes, comparison, with_interval
from burnish.sampling.generation import Generation
from burnish.system import markdown
from burnish.system.storage import digest, read_json, write_json
from burnish.tasks.evaluate import Evaluate
from burnish.tracking import versions
from burnish.tracking.versions import ALIAS, Version
from burnish.views.cards import model_card
from burnish.views.lineage import labels_of, lineage_of


@dataclass
class _Verdict:
    """What the gate has found out about its candidate."""

    candidate: str
    metric: str
    identity: str  # a digest of the candidate as it would be served
    champion: Version | None
    checks: list[Check] = field(default_factory=list)
    comparison: ChampionComparison | None = None  # None if the candidate was not compared with a rival
    sides: dict[str, Measurement] = field(default_factory=dict)  # the rival, then the candidate
    best_champion: Version | None = None  # of the champion and those before it, if the gate has a margin

    @property
    def outcome(self) -> str:
        """`promoted`, `refused`, or `unchanged` if the candidate is the champion already."""
        if self.champion and self.champion.digest == self.identity:
            return "unchanged"
        return "promoted" if all(check.passed for check in self.checks) else "refused"


class Promote(Stage, Gate):
    """Pick the best model of an evaluation, and make it the champion if it passes every rule."""

    revision: ClassVar[int] = 3
    uses_device: ClassVar[bool] = True  # it may have to measure the champion

    evaluation: str = Field(min_length=1, description="The `evaluate` stage whose models are the candidates.")
    metric: str | None = Field(
        None,
        description="The metric by which the candidate is picked and judged. By default it is the evaluation's first.",
    )
    name: str | None = Field(
        None,
        pattern=r"^[^/:@]+$",
        description="The name under which models are registered. By default it is the recipe's name.",
    )

    def product(self) -> Product:
        return Product.release

    def outputs(self) -> list[str]:
        return [*super().outputs(), ANSWERS, SCORES]

    def inputs(self) -> list[Input]:
        evaluation = Input(("evaluation",), self.evaluation, (Product.evaluation,), with_settings=True)
        return [evaluation, Input((), BASE, (Product.model,))]

    def extra_devices(self, resources: Resources, device_type: str) -> int:
        return check_sampler(resources, device_type) + check_tensor_parallel(resources, device_type)

    def check_wiring(self, stages: Mapping[str, Stage]) -> None:
        """Raise a `SettingError` for a rule about a metric that the evaluation does not measure."""
        evaluation = stages[self.evaluation]
        if not isinstance(evaluation, Evaluate):
            return
        known = evaluation.metric_names()
        if not known or len(evaluation.endpoint_names()) == len(evaluation.models):
            raise SettingError(("evaluation",), f"is {self.evaluation}, which measures no language model to release.")
        named: dict[Key, str] = {("metric",): self.metric or known[0]}
        for rule in ("min", "max", "max_drop"):
            named |= {(rule, name): name for name in getattr(self, rule)}
        for key, name in named.items():
            if name in BY_CLASS and name in evaluation.metrics:
                raise SettingError(key, f"is {name}, which has a value for each class. Name one, as in {name}/LABEL.")
            if not evaluation.measures(name):
                raise SettingError(key, f"is {name}, which {self.evaluation} does not measure.{suggest(name, known)}")
            if name in KL_METRICS and key[0] in ("metric", "max_drop"):
                raise SettingError(key, f"is {name}, which has no value for the champion. Limit it with `max`.")

    def check_data(self, context: Context) -> None:
        """Check the test rows, which the gate measures itself if the evaluation leaves them out."""
        evaluation = context.stages.get(self.evaluation)
        if not isinstance(evaluation, Evaluate) or evaluation.data not in context.inputs:
            return
        split = _judged_split(evaluation, context)
        if split != BENCHMARKS:
            evaluation.part("a candidate", splits=[split]).check_data(context)

    def run(self, context: Context) -> Result:
        """Choose a candidate, judge it, register it if it passes, and write the receipt."""
        name = self.name or context.recipe
        results = read_json(context.path(self.evaluation))  # by split, then by model, then by metric
        chosen_on, metric, candidate = self._choose(results, context)
        chat = [context.chat.model_dump(), context.chat.template_text()] if context.is_foreign(candidate) else None
        # With another constraint, the same weights give other answers.
        constraint = self._generation(context).constraint()
        identity = digest(context.content_id(candidate), chat, *([constraint] if constraint else []))
        verdict = _Verdict(candidate, metric, identity, self._champion(context, name, identity))
        if verdict.outcome != "unchanged":
            self._judge(verdict, results, context, name)

        scores = {split: by_model[candidate] for split, by_model in results.items() if candidate in by_model}
        if verdict.sides:
            scores |= verdict.sides[candidate].summaries()
        best_score = with_interval(results[chosen_on][candidate][metric])
        explanation = _explanation(f"{candidate} has the best {metric} on {chosen_on}: {best_score}.", verdict)

        champion = verdict.champion
        if verdict.outcome == "promoted" and context.registry:
            champion = self._release(verdict, context, name, scores, explanation)
        write_measurements(context.out, verdict.sides)
        receipt = self._receipt(verdict, context, name, champion)
        write_json(context.out / RECEIPT, receipt)
        card = f"{markdown.escape(receipt['summary'])}\n\n{explanation}"
        return Result(_metrics(verdict, champion, scores), card, receipt["summary"], _champion_facts(verdict, context))

    def _generation(self, context: Context) -> Generation:
        """Return the settings with which the evaluation generated, which a released model keeps."""
        evaluation = context.stages.get(self.evaluation)
        return evaluation.resolved(context, evaluation.generation) if isinstance(evaluation, Evaluate) else Generation()

    def _choose(self, results: dict[str, Any], context: Context) -> tuple[str, str, str]:
        """Return the split, the metric and the best model. Choosing on validation keeps its test score unbiased."""
        evaluation = context.stages.get(self.evaluation)
        metric = self.metric or _first_metric(evaluation, results)
        for split in ("validation", "test", BENCHMARKS):
            by_model = results.get(split, {})
            if isinstance(evaluation, Evaluate):
                by_model = {model: by_model[model] for model in by_model if model not in evaluation.endpoint_names()}
            means = {model: metrics[metric]["mean"] for model, metrics in by_model.items() if metric in metrics}
            if not means:
                continue
            is_cost = self._is_cost(context, next(iter(means)), split, metric)
            if isinstance(evaluation, Evaluate):
                # Its own means leave out unscored completions, which the gate counts as the worst score.
                outputs = context.path(self.evaluation).parent
                measurements = read_measurements(outputs / SCORES, outputs / ANSWERS)
                filled = with_unscored_at_worst([measurements[model].for_gate(split)[metric] for model in means])
                means = {model: series.mean() for model, series in zip(means, filled, strict=True)}
            sign = -1 if is_cost else 1
            # A tie goes to the model listed last.
            return split, metric, max(reversed(means), key=lambda model: sign * means[model])
        raise UserError(f"{self.evaluation} has no {metric}, so no model can be chosen.")

    def _is_cost(self, context: Context, model: str, split: str, metric: str) -> bool:
        """Return whether a lower value of the metric is better."""
        scores = context.path(self.evaluation).with_name(SCORES)
        return scores.exists() and read_json(scores)["models"][model]["scores"][split][metric]["is_cost"]

    def _champion(self, context: Context, name: str, identity: str) -> Version | None:
        """Return the champion against which the candidate is judged.

        If an earlier try was killed just after it had promoted this candidate, return the champion from before that,
        so that the promotion is still reported.
        """
        if context.registry is None:
            return None
        champion = context.registry.version(name, ALIAS)
        noted = context.scratch / "champion.json"
        if champion and champion.digest == identity and noted.exists():
            number = read_json(noted)
            return context.registry.version(name, number) if number else None
        write_json(noted, champion.number if champion else None)
        return champion

    def _judge(self, verdict: _Verdict, results: dict[str, Any], context: Context, name: str) -> None:
        """Measure the candidate and its rival, and put the outcome of every rule into `verdict`."""
        candidate, registry = verdict.candidate, context.registry
        number = registry.find(name, verdict.identity) if registry else None
        earlier = registry.version(name, number) if registry and number else None
        if earlier and earlier.is_rejected:
            verdict.checks = [Check(False, f"It is version {number}, which was rolled back.")]
            return
        evaluation = context.stages.get(self.evaluation)
        if not isinstance(evaluation, Evaluate):
            context.reporter.note(f"{self.evaluation} keeps no scores by row, so only `min` and `max` are checked.")
            summaries = results["test" if "test" in results else "validation"][candidate]
            verdict.checks = list(self.bounds({metric: summary["mean"] for metric, summary in summaries.items()}))
            return

        split = _judged_split(evaluation, context)
        was_chosen_elsewhere = split == "test" and verdict.metric in results.get("validation", {}).get(candidate, {})
        if len(evaluation.models) - len(evaluation.endpoint_names()) > 1 and not was_chosen_elsewhere:
            context.reporter.note("The candidate is chosen and judged on the same rows, so its score is optimistic.")
        on_one_split = partial(evaluation.part, by=[], splits=["test" if split == BENCHMARKS else split])
        outputs = context.path(self.evaluation).parent
        compared = ChampionComparison(context, outputs, split, on_one_split, evaluation.revision)
        verdict.comparison = compared

        candidate_scores = compared.of_model(candidate)
        if verdict.champion:
            rival = f"version {verdict.champion.number}"
            rival_scores = compared.of_champion(verdict.champion)
        else:
            rival = BASE
            rival_scores = compared.of_model(BASE)
        verdict.sides = {rival: rival_scores, candidate: candidate_scores}
        verdict.checks = self.checks(
            verdict.metric, candidate_scores.for_gate(split), rival_scores.for_gate(split), rival
        )
        if self.margin is not None and verdict.champion:
            verdict.checks += self._margin_checks(verdict, compared, verdict.champion, context, number)

    def _margin_checks(
        self, verdict: _Verdict, compared: ChampionComparison, champion: Version, context: Context, number: int | None
    ) -> list[Check]:
        """Hold the margin against the best earlier champion too, or small losses would add up night after night.

        `number` is the candidate's, if it has been a version before.
        """
        metric, split = verdict.metric, compared.split
        candidate_scores = verdict.sides[verdict.candidate].for_gate(split)
        checks = []
        best, best_scores = compared.best_champion(champion, metric)
        verdict.best_champion = best
        if best.number not in (champion.number, number):
            rival = f"version {best.number}, the best earlier champion,"
            checks += Gate(margin=self.margin).checks(metric, candidate_scores, best_scores.for_gate(split), rival)
        # A version that another gate replaced needs a significant gain to come back. Two gates that share a name
        # would otherwise take turns for ever, each within the margin of the other.
        is_from_other_gate = champion.tags.get(versions.GATE) not in (None, self._gate_id(context))
        if number and number < champion.number and is_from_other_gate:
            champion_scores = compared.of_champion(champion).for_gate(split)
            (gain,) = Gate().checks(metric, candidate_scores, champion_scores, "the champion")
            checks.append(Check(gain.passed, f"It is version {number}, which another gate replaced. {gain.says}"))
        return checks

    def _gate_id(self, context: Context) -> str:
        return "/".join(filter(None, (context.recipe, self.evaluation, self.metric)))

    def _release(
        self, verdict: _Verdict, context: Context, name: str, scores: dict[str, Any], explanation: str
    ) -> Version:
        """Register the candidate and make it the champion.

        The alias moves last, and everything before that is safe to repeat after a kill.
        """
        candidate, registry = verdict.candidate, context.registry
        assert registry is not None
        lineage = lineage_of(context.root, candidate, context.inputs[candidate].model_dump(exclude_defaults=True))
        card = model_card(name, lineage, explanation, {self.evaluation: scores}, is_timed=True)
        tags = {versions.MODEL: candidate, versions.CONTENT: context.content_id(candidate)}
        if verdict.comparison:
            tags[versions.EXAM] = verdict.comparison.evaluation_digest
        if isinstance(context.stages.get(self.evaluation), Evaluate):
            tags[versions.GENERATION] = self._generation(context).model_dump_json(exclude_defaults=True)
        number = registry.find(name, verdict.identity)
        if not number:
            number = registry.register(name, verdict.identity, context.served_folder(candidate), card, tags, scores)
        version = registry.version(name, number)
        assert version is not None

        registry.attach(version, versions.LINEAGE, json.dumps(lineage))
        if verdict.comparison:
            scores_file = versions.EXAM_FILE.format(verdict.comparison.evaluation_digest)
            registry.attach(version, scores_file, as_text(verdict.sides[candidate]))
            registry.attach(version, versions.TRAINED_PROMPTS, json.dumps(verdict.comparison.trained_prompts()))
        if adapter := context.adapter(candidate):
            registry.attach_folder(version, versions.ADAPTER, adapter)

        replaced, best = verdict.champion, verdict.best_champion
        if _number_of(registry.version(name, ALIAS)) not in (number, _number_of(replaced)):
            raise BurnishError(f"The champion of {name} changed while {candidate} was being judged. Run again.")
        registry.tag(version, versions.REPLACED, str(replaced.number) if replaced else None)
        registry.tag(version, versions.BEST, f"{verdict.metric}:{best.number}" if best else None)
        registry.tag(version, versions.GATE, self._gate_id(context))
        registry.set_alias(name, number, ALIAS)
        return version

    def _receipt(self, verdict: _Verdict, context: Context, name: str, champion: Version | None) -> dict[str, Any]:
        """Return the content of receipt.json. `champion` is the one after this verdict.

        `version`, `model` and `path` are always the champion's, so that a script never ships a refused model.
        """
        path = None
        if champion and context.registry:
            path = os.path.relpath(context.registry.download(champion, context.scratch), context.root)
        return {
            "name": name,
            "version": _number_of(champion),
            "alias": ALIAS,
            "model": champion.model if champion else None,
            "path": path,
            "metric": verdict.metric,
            "outcome": verdict.outcome,
            "candidate": verdict.candidate,
            "summary": _summary(verdict, name, champion),
            "checks": [check._asdict() for check in verdict.checks],
        }


def _champion_facts(verdict: _Verdict, context: Context) -> dict[str, Any]:
    """Return the labels on which the rival champion was trained, if it had any, for the diagnosis."""
    if not (verdict.champion and context.registry):
        return {}
    labels = labels_of(json.loads(context.registry.attachment(verdict.champion, versions.LINEAGE) or "[]"))
    return {"champion_labels": labels} if labels else {}


def _number_of(version: Version | None) -> int | None:
    return version.number if version else None


def _judged_split(evaluation: Evaluate, context: Context) -> str:
    """Return the split on which the gate judges: test if it has rows, else validation, else the benchmarks."""
    splits = evaluation.filled_splits(context, ("test", "validation"))
    return splits[0] if splits else BENCHMARKS


def _first_metric(evaluation: Stage | None, results: dict[str, Any]) -> str:
    """Return an evaluation's primary metric. For a plugin's kind, that is the first one in its results."""
    if isinstance(evaluation, Evaluate):
        return evaluation.metric_names()[0]
    first_split = next(iter(results.values()))
    first_model = next(iter(first_split.values()))
    return next(iter(first_model))


def _summary(verdict: _Verdict, name: str, champion: Version | None) -> str:
    candidate = verdict.candidate
    if verdict.outcome == "refused":
        reasons = " ".join(check.says for check in verdict.checks if not check.passed)
        stays = f"Version {champion.number} of {name} stays the champion" if champion else f"{name} has no champion"
        return f"{candidate} is refused. {reasons} {stays}."
    if champion is None:
        return f"{candidate} would be promoted."
    already = ", the champion already" if verdict.outcome == "unchanged" else ""
    return f"{candidate} is version {champion.number} of {name}{already}"


def _explanation(choice: str, verdict: _Verdict) -> str:
    """Return Markdown for the cards: why the candidate was chosen, how each rule went, and both sides' scores."""
    blocks = [markdown.escape(choice)]
    if verdict.checks:
        lines = [
            f"- {'Passed' if check.passed else '**Failed**'}: {markdown.escape(check.says)}" for check in verdict.checks
        ]
        blocks.append("\n".join(lines))
    if verdict.comparison:
        split = verdict.comparison.split
        scores = {model: side.for_gate(split) for model, side in verdict.sides.items()}
        summaries = {}
        for model, metrics in scores.items():
            summaries[model] = {metric: series.summary() for metric, series in metrics.items()}
        blocks += [f"On {split}:", markdown.table(*comparison(summaries))]
        if len(scores) > 1:
            blocks.append(markdown.table(*changes(scores)))
    return "\n\n".join(blocks)


def _metrics(verdict: _Verdict, champion: Version | None, scores: dict[str, Any]) -> dict[str, Any]:
    """Return the stage's metrics: the outcome, the candidate's primary metric by split, and its paired changes."""
    metrics: dict[str, Any] = {"version": champion.number} if champion else {}
    metrics["promoted"] = int(verdict.outcome == "promoted")
    for split, summaries in scores.items():
        if verdict.metric in summaries:
            metrics[split] = {verdict.metric: summaries[verdict.metric]}
    if verdict.comparison and len(verdict.sides) > 1:
        rival, candidate = (side.for_gate(verdict.comparison.split) for side in verdict.sides.values())
        paired = {metric: series.minus(rival[metric]) for metric, series in candidate.items() if metric in rival}
        metrics["change"] = {metric: change for metric, change in paired.items() if change}
    return metrics
