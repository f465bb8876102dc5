"""Say where an evaluation's labels and verdicts come from, and how near each model comes to a teacher."""

from collections.abc import Iterator, Mapping

from burnish.data.records import prompt_key
from burnish.metrics.classification import reply_of
from burnish.metrics.measurement import Measurement, Series
from burnish.metrics.tables import as_change, overall, with_interval


def provenance(models: Mapping[str, Measurement]) -> list[str]:
    """Return a sentence for each split that a model labelled, and for each rubric's agreement with labelled rows."""
    sentences = []
    for model in models.values():
        for split, counts in model.details.get("labelled_by", {}).items():
            sentences += [
                f"{count:,} {split} rows are model-labelled, by {author}. On those, a score measures agreement with "
                "that model."
                for author, count in counts.items()
            ]
        for metric, summary in model.details.get("agreement", {}).items():
            sentences.append(
                f"The judge of {metric} agrees with {with_interval(summary)} of {summary['n']} labelled rows. "
                "Guessing gives 0.5."
            )
    return list(dict.fromkeys(sentences))


def compared_with_endpoints(
    models: Mapping[str, Measurement], split: str
) -> Iterator[tuple[list[str], list[list[str]]]]:
    """Yield a table for each endpoint: how often each other model gives its reply, and their paired differences."""
    for teacher_name, teacher in models.items():
        if "endpoint" not in teacher.details or split not in teacher.scores:
            continue
        metrics = overall(teacher.scores[split])
        rows = []
        for name, model in models.items():
            if "endpoint" not in model.details and (same := _same_reply(model, teacher, split)).values:
                scores = model.scores.get(split, {})
                changes = [as_change(scores[key].minus(metrics[key])) if key in scores else "" for key in metrics]
                rows.append([name, with_interval(same.summary()), *changes])
        if rows:
            yield [f"compared with {teacher_name}", "same reply", *metrics], rows


def _same_reply(model: Measurement, teacher: Measurement, split: str) -> Series:
    theirs = {line["row"]: reply_of(line) for line in teacher.answers if "refusal" not in line}
    series = Series()
    for line in model.answers:
        if line["split"] == split and line["row"] in theirs:
            series.add(line["row"], prompt_key({"prompt": line["prompt"]}), reply_of(line) == theirs[line["row"]])
    return series
