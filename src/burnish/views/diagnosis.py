"""Say what went wrong in a run's training, and which setting to change. A healthy run has no findings.

It reads only what the history keeps of a run, so it computes nothing and makes no stage stale. The limits were set by
the runs of benchmarks/defaults.py, and docs/guides/diagnose.md lists them.
"""

from collections.abc import Iterator
from math import ceil
from statistics import fmean, pstdev
from typing import Any, NamedTuple

from burnish.metrics.classification import reply_of
from burnish.metrics.measurement import Measurement, MetricSummary, Series
from burnish.metrics.tables import as_change, overall
from burnish.sampling.generation import Generation
from burnish.tracking.history import Run
from burnish.views.gains import input_models
from burnish.views.lineage import labels_of

# Metrics that describe a model, and do not say whether it is better.
_DESCRIPTIVE = ("length", "turns", "stops", "kl", "total_kl", "unreadable", "longer_wins")
# Underfitting: the last two fifths of the steps, with a sixth of the learning rate's sum, still lowered the validation
# loss by this share of its whole fall, or by this many nats.
_LATE_SHARE, _LATE_FALL = 0.1, 0.15
# A loss has risen if it is this many times what it was, and at least this many nats above that.
_RISE_FACTOR, _RISE = 1.1, 0.1
_MOST_CUT_OFF = 0.1
_MOST_UNKNOWN_LABELS = 0.05
_MOST_PREFERRING_LONGER = 0.8
_FEWEST_PAIRS = 10
_MOST_LABEL_SHIFT = 0.15  # the share of rows that would need another label
_GAIN_WORTH_SHOWING = 0.02
_FEWEST_TEST_ROWS = 10
# Twice the rows at which a true gain is just significant give it a chance of 80% to be shown.
_ROWS_FOR_POWER = 2


class Finding(NamedTuple):
    """One problem of one stage."""

    stage: str
    problem: str  # a few words that name it
    text: str  # what was seen, and what to change

    def __str__(self) -> str:
        return f"{self.problem.capitalize()}. {self.text}"


class _Change(NamedTuple):
    """A model's paired difference from its input, on one metric and split."""

    metric: str
    split: str
    summary: MetricSummary
    sign: int  # -1 if lower is better

    @property
    def is_gain(self) -> bool:
        return self.sign * self.summary["mean"] > 0

    @property
    def is_significant_loss(self) -> bool:
        return self.summary["low"] is not None and max(self.sign * self.summary[end] for end in ("low", "high")) < 0

    def __str__(self) -> str:
        return f"{self.metric} changed by {as_change(self.summary)} on {self.split}"


def diagnose(run: Run) -> list[Finding]:
    """Return the findings of a run's training stages, and then those of its gates."""
    evaluations = {stage: run.measurements(stage) for stage in run.stages("evaluation")}
    findings: list[Finding] = []
    for stage, source in input_models(run).items():
        findings += _TrainedStage(run, stage, source, evaluations).findings()
    for gate in run.stages("release"):
        findings += filter(None, (_label_shift(run, gate), _too_few_rows(run, gate)))
    return findings


class _TrainedStage:
    """What a run recorded of one training stage, and the checks on it."""

    def __init__(self, run: Run, name: str, source: str, evaluations: dict[str, dict[str, Measurement]]) -> None:
        self.run = run
        self.name = name
        self.source = source
        self.evaluations = {stage: models for stage, models in evaluations.items() if name in models}
        self.manifest = run.read(name, "manifest.json")
        self.metrics = run.read(name, "metrics.json")
        self.curves = run.read(name, "curves.json")
        self.kind = self.manifest["spec"]["kind"]

    def findings(self) -> Iterator[Finding]:
        """Yield the first of the problems of learning, which explain each other, and then any of the rest."""
        checks = (self._divergence, self._overfitting, self._reward_hacking, self._underfitting, self._no_gain)
        learning = next(filter(None, (check() for check in checks)), None)
        labels = self._unknown_labels(is_explained=learning is not None)
        yield from filter(None, (learning, self._cut_off(), labels, self._length_bias()))

    def _setting(self, field: str) -> str:
        """Name a `trainer` field as --set takes it, with its effective value if the stage recorded one."""
        known = self.manifest.get("facts", {}).get("settings", {}).get(f"trainer.{field}")
        return f"{self.name}.trainer.{field}" + (f" (now {known['value']})" if known else "")

    def _duration(self) -> str:
        return self._setting(
            "max_steps" if f"{self.name}.trainer.max_steps" in self.run.record.settings else "num_train_epochs"
        )

    def _validated(self, metric: str) -> dict[int, float]:
        """Return the validation scores by step, from step 0 to the step that was kept."""
        if f"validation/initial_{metric}" not in self.metrics:
            return {}
        name, kept = f"validation/{metric}", self.metrics["kept_step"]
        earlier = {point["step"]: point[name] for point in self.curves if name in point and point["step"] < kept}
        return {0: self.metrics[f"validation/initial_{metric}"], **earlier, kept: self.metrics[name]}

    def _ends(self, metric: str) -> tuple[list[float], list[float]]:
        """Return a training metric's values in the first and in the last fifth of the steps."""
        values = [point[metric] for point in self.curves if metric in point]
        count = ceil(len(values) / 5)
        return values[:count], values[len(values) - count :]

    def _changes(self) -> list[_Change]:
        """Return the changes from the input model in each evaluation of both, the primary metric first."""
        changes = []
        for models in self.evaluations.values():
            before = models.get(self.source, Measurement())
            for split, metrics in models[self.name].scores.items():
                for metric, series in overall(metrics).items():
                    # Only SFT and distillation set out to lower the loss on demonstrations.
                    is_aim = metric not in _DESCRIPTIVE and (metric != "loss" or self.kind in ("sft", "distill"))
                    summary = series.minus(before.scores.get(split, {}).get(metric, Series())) if is_aim else None
                    if summary:
                        changes.append(_Change(metric, split, summary, -1 if series.is_cost else 1))
        return changes

    def _divergence(self) -> Finding | None:
        losses = self._validated("loss")
        first, last = self._ends("loss")
        if not losses or not _has_risen(losses[0], losses[max(losses)]) or fmean(last) < fmean(first):
            return None
        return Finding(
            self.name,
            "training diverged",
            f"The training loss rose from {fmean(first):.3f} to {fmean(last):.3f}, and the validation loss from "
            f"{losses[0]:.3f} to {losses[max(losses)]:.3f}. Lower {self._setting('learning_rate')}.",
        )

    def _overfitting(self) -> Finding | None:
        losses = self._validated("loss")
        if not losses:
            return None
        best, final = min(losses, key=losses.__getitem__), losses[max(losses)]
        first, last = self._ends("loss")
        if not _has_risen(losses[best], final) or fmean(last) >= fmean(first):
            return None
        return Finding(
            self.name,
            "overfitting",
            f"The validation loss rose from {losses[best]:.3f} at step {best} to {final:.3f}, while the training loss "
            f"fell to {fmean(last):.3f}. Lower {self._duration()}, or set {self.name}.validation to true, which keeps "
            "the best step.",
        )

    def _underfitting(self) -> Finding | None:
        losses = self._validated("loss")
        if self.kind != "sft" or len(losses) < 3 or max(losses) < self.metrics["steps"]:
            return None
        last = max(losses)
        late = min(list(losses)[1:-1], key=lambda step: abs(step - 0.6 * last))
        whole_fall, late_fall = losses[0] - losses[last], losses[late] - losses[last]
        if whole_fall <= 0 or late_fall < min(_LATE_SHARE * whole_fall, _LATE_FALL):
            return None
        return Finding(
            self.name,
            "underfitting",
            f"The validation loss was still falling at the end, from {losses[late]:.3f} at step {late} to "
            f"{losses[last]:.3f}. Raise {self._setting('learning_rate')}, or {self._duration()}.",
        )

    def _reward_hacking(self) -> Finding | None:
        first, last = self._ends("reward")
        if not first or fmean(last) - fmean(first) <= pstdev(first) / len(first) ** 0.5:
            return None
        fallen = [str(change) for change in self._changes() if change.is_significant_loss]
        rewards = self._validated("reward")
        if rewards and rewards[0] - rewards[max(rewards)] > fmean(last) - fmean(first):
            fallen.append(f"the validation reward fell from {rewards[0]:.3f} to {rewards[max(rewards)]:.3f}")
        if not fallen:
            return None
        return Finding(
            self.name,
            "reward up, held-out metric down",
            f"The training reward rose from {fmean(first):.3f} to {fmean(last):.3f}, but {fallen[0]}. Read its "
            f"answers.jsonl for what {self.name}.rewards pay for, or keep the model nearer to {self.source} by raising "
            f"{self._setting('kl_coef' if self.kind == 'ppo' else 'beta')}.",
        )

    def _no_gain(self) -> Finding | None:
        """Judge by the evaluations if they measured the input too, and otherwise by the stage's own validation."""
        changes = self._changes()
        primary = [change for change in changes if change.metric == changes[0].metric]
        metric, sign = ("reward", 1) if self._validated("reward") else ("loss", -1)
        scores = list(self._validated(metric).values())
        if primary and not any(change.is_gain for change in primary):
            seen = str(primary[0])
            is_worse = primary[0].is_significant_loss
        elif not primary and scores and sign * (scores[-1] - scores[0]) <= 0:
            seen = f"the validation {metric} went from {scores[0]:.3f} to {scores[-1]:.3f}"
            is_worse = abs(scores[-1] - scores[0]) > 0.1 * abs(scores[0])
        else:
            return None
        rate = self._setting("learning_rate")
        advice = f"Lower {rate}" if is_worse else f"Raise {rate}, give it more rows"
        return Finding(
            self.name, "no better than its input", f"Against {self.source}, {seen}. {advice}, or leave the stage out."
        )

    def _cut_off(self) -> Finding | None:
        shares = {self.name: self.metrics.get("final/completions/clipped_ratio", 0)}
        for stage, models in self.evaluations.items():
            if lines := models[self.name].answers:
                shares[stage] = fmean(line["tokens"] >= self._generation(stage).max_new_tokens for line in lines)
        for stage, share in shares.items():
            if share > _MOST_CUT_OFF and not (self._generation(stage).fixed_length or self._generation(stage).choices):
                return Finding(
                    self.name,
                    "completions cut off",
                    f"In {stage}, {share:.0%} of its completions reached the limit of tokens. Raise "
                    f"{stage}.generation.max_new_tokens (now {self._generation(stage).max_new_tokens}). If they should "
                    "be shorter, the model has not learnt to stop, and needs more SFT.",
                )
        return None

    def _generation(self, stage: str) -> Generation:
        return Generation(**self.run.read(stage, "manifest.json")["spec"]["settings"].get("generation", {}))

    def _unknown_labels(self, is_explained: bool) -> Finding | None:
        """`is_explained` says that another finding has advised on the training, which this must not contradict."""
        labels = labels_of(self.manifest.get("lineage", []))
        lines = [line for models in self.evaluations.values() for line in models[self.name].answers]
        texts = list(map(reply_of, lines))
        unknown = [text for text in texts if text not in labels]
        if not labels or len(unknown) <= max(1, _MOST_UNKNOWN_LABELS * len(texts)):
            return None
        way = "Raise" if self.kind == "sft" else "Lower"
        advice = f"{way} {self._setting('learning_rate')}, or {self._duration()}. "
        return Finding(
            self.name,
            "completions that are not labels",
            f"{len(unknown) / len(texts):.0%} of its completions are none of the {len(labels)} labels that it was "
            f"trained on, such as {unknown[0][:60]!r}. {'' if is_explained else advice}"
            "To allow only labels, give the evaluation `generation: {choices: labels}`.",
        )

    def _length_bias(self) -> Finding | None:
        share = self.metrics.get("length/prefers_longer", 0)
        if self.metrics.get("length/pairs", 0) < _FEWEST_PAIRS or share < _MOST_PREFERRING_LONGER:
            return None
        return Finding(
            self.name,
            "biased towards length",
            f"It prefers the longer completion in {share:.0%} of {self.metrics['length/pairs']} pairs, and the data "
            f"does in {self.metrics['length/longer_is_chosen']:.0%}. A model that is trained against it will ramble. "
            f"Add pairs whose shorter side is chosen to {self.name}.data, or reward with length_penalty too.",
        )


def _has_risen(earlier: float, loss: float) -> bool:
    return loss >= max(_RISE_FACTOR * earlier, earlier + _RISE)


def _label_shift(run: Run, gate: str) -> Finding | None:
    """Compare the labels in the candidate's training data with those in the champion's."""
    before = run.read(gate, "manifest.json").get("facts", {}).get("champion_labels")
    candidate = str(run.read(gate, "receipt.json").get("candidate")).partition("/")[0]
    if not before or candidate not in run.stages("model"):
        return None
    after = labels_of(run.read(candidate, "manifest.json").get("lineage", []))
    if not after:
        return None
    from scipy.stats import chi2_contingency  # slow to import

    labels = list(before | after)
    counts = [[side.get(label, 0) for label in labels] for side in (before, after)]
    old, new = ({label: count / sum(row) for label, count in zip(labels, row, strict=True)} for row in counts)
    moved = sum(abs(new[label] - old[label]) for label in labels) / 2
    if moved < _MOST_LABEL_SHIFT or chi2_contingency(counts).pvalue > 0.01:
        return None
    label = max(labels, key=lambda label: abs(new[label] - old[label]))
    return Finding(
        gate,
        "label mix has shifted",
        f"The label {label!r} is {new[label]:.0%} of the training rows of {candidate}, and was {old[label]:.0%} of the "
        "champion's. If that is not intended, check the `sources` of the stage that prepares them, and their `weight`.",
    )


def _too_few_rows(run: Run, gate: str) -> Finding | None:
    """Say how many rows the gate needs, if it refused a candidate only because the interval is too wide."""
    receipt: dict[str, Any] = run.read(gate, "receipt.json")
    change = run.read(gate, "metrics.json").get("change", {}).get(receipt.get("metric"))
    if not change or receipt["outcome"] != "refused" or receipt["checks"][0]["passed"]:
        return None
    advice = "Raise the `test` share of the stage that prepares them, or the evaluation's `limit`, or add rows."
    if change["low"] is None:
        return Finding(gate, "too few test rows", f"One prompt cannot show a gain. {advice}")
    candidate = run.measurements(gate)[receipt["candidate"]]
    is_cost = any(
        metrics[receipt["metric"]].is_cost for metrics in candidate.scores.values() if receipt["metric"] in metrics
    )
    gain = -change["mean"] if is_cost else change["mean"]
    margin = run.record.settings.get(f"{gate}.margin")
    if gain < (_GAIN_WORTH_SHOWING if not margin else 0):
        hopeless = Finding(gate, "too few test rows", f"{change['n']} rows can hardly show a gain. {advice}")
        return hopeless if change["n"] < _FEWEST_TEST_ROWS else None
    half_width = (change["high"] - change["low"]) / 2
    rows = ceil(_ROWS_FOR_POWER * change["n"] * (half_width / (gain + (margin or 0))) ** 2)
    sought = f"that any loss is within the margin of {margin:g}" if margin else f"a gain of {gain:.3f}"
    return Finding(
        gate,
        "too few test rows",
        f"{receipt['metric']} changed by {as_change(change)} on {change['n']} rows. Showing {sought} takes about "
        f"{rows:,} rows. {advice}",
    )
