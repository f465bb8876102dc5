"""The release gate: pick a candidate on validation, judge it on test against the champion, and register it."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import Field

from burnish.core.settings import Resources
from burnish.errors import BurnishError, Key, SettingError, UserError, suggest
from burnish.evaluation.champion import ChampionComparison, as_text
from burnish.evaluation.gate import Check, Gate
from burnish.kinds.context import Context
from burnish.kinds.generating import check_sampler
from burnish.kinds.resources import check_tensor_parallel
from burnish.kinds.stage import BASE, RECEIPT, Input, Product, Result, Stage
from burnish.metrics.measurement import ANSWERS, BENCHMARKS, SCORES, Measurement, read_measurements, write_measurements
from burnish.metrics.tables import changes, comparison, with_interval
from burnish.system import markdown
from burnish.system.storage import digest, read_json, write_json
from burnish.tasks.evaluate import Evaluate
from burnish.tracking import versions
from burnish.tracking.versions import ALIAS, Version
from burnish.views.cards import model_card
from burnish.views.lineage import lineage_of


@dataclass
class _Verdict:
    candidate: str
    metric: str
    identity: str
    champion: Version | None
    checks: list[Check] = field(default_factory=list)
    contest: ChampionComparison | None = None
    sides: dict[str, Measurement] = field(default_factory=dict)  # the rival, then the candidate
    best: Version | None = None  # of the champion and those before it, if the gate has a margin

    @property
    def outcome(self) -> str:
        if self.champion and self.champion.digest == self.identity:
            return "unchanged"
        return "promoted" if all(check.passed for check in self.checks) else "refused"


class Promote(Stage, Gate):
    revision: ClassVar[int] = 3
    uses_device: ClassVar[bool] = True  # it may have to measure the champion

    evaluation: str = Field(min_length=1)
    metric: str | None = None  # by default, the evaluation's first
    name: str | None = Field(None, pattern=r"^[^/:@]+$")  # in the registry. By default, the recipe's.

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
        if not isinstance(evaluation := stages[self.evaluation], Evaluate):
            return
        if not (known := evaluation.metric_names()):
            raise SettingError(("evaluation",), f"is {self.evaluation}, which measures no language model.")
        named: dict[Key, str] = {
            (rule, name): name for rule in ("min", "max", "max_drop") for name in getattr(self, rule)
        }
        for key, name in ({("metric",): self.metric or known[0]} | named).items():
            if name not in known:
                raise SettingError(key, f"is {name}, which {self.evaluation} does not measure.{suggest(name, known)}")
            if name == "kl" and key[0] in ("metric", "max_drop"):
                raise SettingError(key, "is kl, which has no value for the champion. Limit it with `max`.")

    def check_data(self, context: Context) -> None:
        """Check the test rows, which the gate measures itself if the evaluation leaves them out."""
        if (
            isinstance(evaluation := context.stages.get(self.evaluation), Evaluate)
            and evaluation.data in context.inputs
        ):
            for split in evaluation.filled_splits(context, ("test", "validation"))[:1]:
                evaluation.part("a candidate", splits=[split]).check_data(context)

    def run(self, context: Context) -> Result:
        results, name = read_json(context.path(self.evaluation)), self.name or context.recipe
        split, metric, best = self._choose(results, context)
        chat = [context.chat.model_dump(), context.chat.template_text()] if context.is_foreign(best) else None
        identity = digest(context.content_id(best), chat)
        verdict = _Verdict(best, metric, identity, self._champion(context, name, identity))
        if verdict.outcome != "unchanged":
            self._judge(verdict, results, context, name)
        measured = {one: models[best] for one, models in results.items() if best in models}
        measured |= verdict.sides[best].figures() if verdict.sides else {}

        chosen = f"{best} has the best {metric} on {split}: {with_interval(results[split][best][metric])}."
        card, standing = _account(chosen, verdict), verdict.champion
        if verdict.outcome == "promoted" and context.registry:
            standing = self._release(verdict, context, name, measured, card)
        write_measurements(context.out, verdict.sides)
        write_json(context.out / RECEIPT, receipt := self._receipt(verdict, context, name, standing))
        figures = {one: {metric: found[metric]} for one, found in measured.items() if metric in found}
        metrics = ({"version": standing.number} if standing else {}) | {"promoted": int(verdict.outcome == "promoted")}
        return Result(
            metrics | figures | _gains(verdict), f"{markdown.escape(receipt['summary'])}\n\n{card}", receipt["summary"]
        )

    def _choose(self, results: dict[str, Any], context: Context) -> tuple[str, str, str]:
        """Return the split, the metric and the best model. Choosing on validation keeps its test score unbiased."""
        evaluation = context.stages.get(self.evaluation)
        first = (
            evaluation.metric_names()
            if isinstance(evaluation, Evaluate)
            else next(iter(next(iter(results.values())).values()))
        )
        metric = self.metric or next(iter(first))
        for split in (split for split in ("validation", "test", BENCHMARKS) if split in results):
            if means := {name: found[metric]["mean"] for name, found in results[split].items() if metric in found}:
                is_cost = self._is_cost(context, next(iter(means)), split, metric)
                if isinstance(evaluation, Evaluate):  # whose own means leave out unscored answers
                    outputs = context.path(self.evaluation).parent
                    models = read_measurements(outputs / SCORES, outputs / ANSWERS)
                    means = {name: models[name].on(split)[metric].worst_mean(None, is_cost) for name in means}
                sign = -1 if is_cost else 1
                # A tie goes to the model listed last.
                return split, metric, max(reversed(means), key=lambda name: sign * means[name])
        raise UserError(f"{self.evaluation} has no {metric}, so no model can be chosen.")

    def _is_cost(self, context: Context, model: str, split: str, metric: str) -> bool:
        scores = context.path(self.evaluation).with_name(SCORES)
        return scores.exists() and read_json(scores)["models"][model]["scores"][split][metric]["is_cost"]

    def _champion(self, context: Context, name: str, identity: str) -> Version | None:
        """If a kill came just after the alias had moved, the one before, so that the promotion is still reported."""
        if context.registry is None:
            return None
        champion, before = context.registry.version(name, ALIAS), context.scratch / "champion.json"
        if champion and champion.digest == identity and before.exists():
            return (number := read_json(before)) and context.registry.version(name, number)
        write_json(before, champion and champion.number)
        return champion

    def _judge(self, verdict: _Verdict, results: dict[str, Any], context: Context, name: str) -> None:
        best, registry, evaluation = verdict.candidate, context.registry, context.stages.get(self.evaluation)
        number = registry.find(name, verdict.identity) if registry else None
        if registry and number and (known := registry.version(name, number)) and known.is_rejected:
            verdict.checks = [Check(False, f"It is version {number}, which was rolled back.")]
            return
        if not isinstance(evaluation, Evaluate):
            context.reporter.note(f"{self.evaluation} keeps no scores by row, so only `min` and `max` are checked.")
            found = results["test" if "test" in results else "validation"][best]
            verdict.checks = list(self.bounds({metric: figure["mean"] for metric, figure in found.items()}))
            return
        split = next(iter(evaluation.filled_splits(context, ("test", "validation"))), BENCHMARKS)
        is_apart = split == "test" and verdict.metric in results.get("validation", {}).get(best, {})
        if len(evaluation.models) > 1 and not is_apart:
            context.reporter.note("The candidate is chosen and judged on the same rows, so its score is optimistic.")
        changed = {"by": [], "splits": ["test" if split == BENCHMARKS else split]}
        outputs = context.path(self.evaluation).parent
        contest = verdict.contest = ChampionComparison(
            context, outputs, split, lambda model: evaluation.part(model, **changed), evaluation.revision
        )
        ours = contest.of_model(best)
        rival = f"version {verdict.champion.number}" if verdict.champion else BASE
        theirs = contest.of_champion(verdict.champion) if verdict.champion else contest.of_model(BASE)
        verdict.sides = {rival: theirs, best: ours}
        verdict.checks = self.checks(verdict.metric, ours.on(split), theirs.on(split), rival)
        if self.margin is not None and verdict.champion:
            verdict.checks += self._margin_checks(verdict, contest, verdict.champion, context, number)

    def _margin_checks(
        self, verdict: _Verdict, contest: ChampionComparison, champion: Version, context: Context, number: int | None
    ) -> list[Check]:
        """Hold the margin against the best earlier champion too, or small losses would add up night after night.

        `number` is the candidate's, if it has been a version before.
        """
        metric, ours, checks = verdict.metric, verdict.sides[verdict.candidate].on(contest.split), []
        verdict.best, theirs = contest.best_champion(champion, metric)
        if verdict.best.number not in (champion.number, number):
            rival = f"version {verdict.best.number}, the best earlier champion,"
            checks += Gate(margin=self.margin).checks(metric, ours, theirs.on(contest.split), rival)
        # Two gates that share a name would otherwise take turns for ever, each within the margin of the other.
        if number and number < champion.number and champion.tags.get(versions.GATE) not in (None, self._id(context)):
            (gain,) = Gate().checks(metric, ours, contest.of_champion(champion).on(contest.split), "the champion")
            checks.append(Check(gain.passed, f"It is version {number}, which another gate replaced. {gain.says}"))
        return checks

    def _id(self, context: Context) -> str:
        return "/".join(filter(None, (context.recipe, self.evaluation, self.metric)))

    def _release(
        self, verdict: _Verdict, context: Context, name: str, measured: dict[str, Any], account: str
    ) -> Version:
        """The alias moves last, and each step before it is safe to repeat."""
        best, registry, location = verdict.candidate, context.registry, context.inputs[verdict.candidate]
        assert registry is not None
        lineage = lineage_of(context.root, best, location.model_dump(exclude_defaults=True))
        card = model_card(name, lineage, account, {self.evaluation: measured}, is_timed=True)
        tags = {versions.MODEL: best, versions.CONTENT: context.content_id(best)}
        tags |= {versions.EXAM: verdict.contest.exam} if verdict.contest else {}
        number = registry.find(name, verdict.identity) or registry.register(
            name, verdict.identity, context.served_folder(best), card, tags, measured
        )
        version = registry.version(name, number)
        assert version is not None
        registry.attach(version, versions.LINEAGE, json.dumps(lineage))
        if verdict.contest:
            registry.attach(version, versions.EXAM_FILE.format(verdict.contest.exam), as_text(verdict.sides[best]))
            registry.attach(version, versions.TRAINED_PROMPTS, json.dumps(verdict.contest.trained_prompts()))
        if adapter := context.adapter(best):
            registry.attach_folder(version, versions.ADAPTER, adapter)
        now, before = registry.version(name, ALIAS), verdict.champion
        if (now and now.number) not in (number, before and before.number):
            raise BurnishError(f"The champion of {name} changed while {best} was being judged. Run again.")
        registry.tag(version, versions.REPLACED, str(before.number) if before else None)
        registry.tag(version, versions.BEST, f"{verdict.metric}:{verdict.best.number}" if verdict.best else None)
        registry.tag(version, versions.GATE, self._id(context))
        registry.set_alias(name, number, ALIAS)
        return version

    def _receipt(self, verdict: _Verdict, context: Context, name: str, standing: Version | None) -> dict[str, Any]:
        """`version`, `model` and `path` are always the champion's, so that a script never ships a refused model."""
        best = verdict.candidate
        reasons = [check.says for check in verdict.checks if not check.passed]
        champion = {"model": standing and standing.model, "path": None}
        if standing and context.registry:
            champion["path"] = os.path.relpath(context.registry.download(standing, context.scratch), context.root)
        if verdict.outcome == "refused":
            stays = f"Version {standing.number} of {name} stays the champion" if standing else f"{name} has no champion"
            summary = f"{best} is refused. {' '.join(reasons)} {stays}."
        elif standing is None:
            summary = f"{best} would be promoted."
        else:
            already = ", the champion already" if verdict.outcome == "unchanged" else ""
            summary = f"{best} is version {standing.number} of {name}{already}"
        return {
            **{"name": name, "version": standing and standing.number, "alias": ALIAS, **champion},
            **{"metric": verdict.metric, "outcome": verdict.outcome, "candidate": best, "summary": summary},
            "checks": [check._asdict() for check in verdict.checks],
        }


def _account(chosen: str, verdict: _Verdict) -> str:
    lines = [
        f"- {'Passed' if check.passed else '**Failed**'}: {markdown.escape(check.says)}" for check in verdict.checks
    ]
    blocks = [markdown.escape(chosen), "\n".join(lines)]
    if verdict.contest:
        series = {name: side.on(verdict.contest.split) for name, side in verdict.sides.items()}
        figures = {name: {metric: one.figure() for metric, one in found.items()} for name, found in series.items()}
        blocks += [f"On {verdict.contest.split}:", markdown.table(*comparison(figures))]
        blocks += [markdown.table(*changes(series))] if len(series) > 1 else []
    return "\n\n".join(filter(None, blocks))


def _gains(verdict: _Verdict) -> dict[str, Any]:
    if verdict.contest is None or len(verdict.sides) < 2:
        return {}
    theirs, ours = (side.on(verdict.contest.split) for side in verdict.sides.values())
    paired = {metric: ours[metric].minus(theirs[metric]) for metric in ours if metric in theirs}
    return {"change": {metric: change for metric, change in paired.items() if change}}
