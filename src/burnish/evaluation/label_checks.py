"""Check an evaluation's labels: which of them a model wrote, and which look most likely to be wrong.

Rows are ranked by the probability of their own label, as in confident learning (Northcutt et al., 2021). That needs a
classifier that has not seen the row. For held-out rows it is the evaluated model. A fine-tuned model knows its training
rows by heart, so for those it is a cross-validated logistic regression on words.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from burnish.data.records import LABELLED_BY, can_convert, convert_record, questions, shape_of
from burnish.data.store import read_split
from burnish.evaluation.stages import ModelEvaluation
from burnish.kinds.context import Context
from burnish.metrics.measurement import Measurement
from burnish.scoring.builtin import solution_text
from burnish.system.memo import Memo
from burnish.system.storage import digest

_ROWS_LISTED = 20
_MOST_TRAINING_ROWS = 10_000
_MOST_CLASSES = 200
_FOLDS = 5


def label_details(stage: ModelEvaluation, context: Context, measurement: Measurement) -> dict[str, Any]:
    """Return the entries `labelled_by` and `suspects` of a measurement's details, where there are any."""
    if not stage.data:
        return {}
    labelled_by = {}
    suspects = {}
    if stage.classifies():
        suspects["train"] = _cached_training_suspects(stage, context)
    for split in stage.filled_splits(context, stage.splits):
        # A `solution` column was there before the model answered, and is what the row is scored against.
        rows = [row for row in stage.records(context, split) if row.get(LABELLED_BY) and "solution" not in row]
        if rows:
            labelled_by[split] = dict(Counter(str(row[LABELLED_BY]) for row in rows))
        suspects[split] = _held_out_suspects(measurement, split)
    details = {"labelled_by": labelled_by, "suspects": {split: found for split, found in suspects.items() if found}}
    return {name: found for name, found in details.items() if found}


def _suspect(prompt: str, label: str, probabilities: dict[str, float]) -> dict[str, Any]:
    likeliest = max(probabilities, key=probabilities.__getitem__)
    return {
        "prompt": prompt,
        "label": label,
        "probability": round(probabilities.get(label, 0.0), 4),
        "likeliest": likeliest,
        "likeliest_probability": round(probabilities[likeliest], 4),
    }


def _ranked(rows: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the rows whose label is least likely, and how often the classifier agrees with the labels at all."""
    disputed = [row for row in rows if row["likeliest"] != row["label"]]
    disputed.sort(key=lambda row: row["probability"] - row["likeliest_probability"])
    return {"rows": disputed[:_ROWS_LISTED], "checked": len(rows), "disputed": len(disputed)} if disputed else None


def _held_out_suspects(measurement: Measurement, split: str) -> dict[str, Any] | None:
    rows = {}
    for line in measurement.answers:
        solution = line["columns"].get("solution")
        if line["split"] == split and "probabilities" in line and solution not in (None, ""):
            prompt = questions({"prompt": line["prompt"]})[-1]
            rows[line["row"]] = _suspect(prompt, solution_text(solution), line["probabilities"])
    return _ranked(list(rows.values()))


def _cached_training_suspects(stage: ModelEvaluation, context: Context) -> dict[str, Any] | None:
    """Return the suspects among the training rows. They are cached, since every model's job asks for them."""
    if context.images.has_images:
        return None  # their labels depend on more than their words
    texts, labels = [], []
    for record in read_split(context.path(stage.data), "train", limit=_MOST_TRAINING_ROWS):
        row = convert_record(record, "prompts")[0] if can_convert(shape_of(record), "prompts") else {}
        if row.get("solution") not in (None, ""):
            texts.append("\n".join(questions(row)))
            labels.append(solution_text(row["solution"]))
    if len(labels) < 2 * _FOLDS or not 1 < len(set(labels)) <= _MOST_CLASSES:
        return None
    memo, key = Memo(context.cache / "suspects" / "labels.jsonl"), digest(texts, labels)
    if key not in memo.known:
        memo.add(key, training_suspects(texts, labels))
    return memo.known[key]


def training_suspects(texts: list[str], labels: list[str]) -> dict[str, Any] | None:
    """Return the texts whose labels a classifier that has not seen them doubts most, or None if it doubts none."""
    return _ranked(list(map(_suspect, texts, labels, _out_of_fold_probabilities(texts, labels))))


def _out_of_fold_probabilities(texts: list[str], labels: list[str]) -> list[dict[str, float]]:
    """Return each text's probability of each label, from a classifier that was fitted on the other folds."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import KFold

    # Pieces of words, so that it needs no tokenizer for any language.
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True, max_features=20_000)
    features, targets = vectorizer.fit_transform(texts), np.array(labels)
    probabilities: list[dict[str, float]] = [{label: 1.0} for label in labels]
    for fitted, held_out in KFold(_FOLDS, shuffle=True, random_state=0).split(features):
        if len(set(targets[fitted])) > 1:
            classifier = LogisticRegression(C=10, solver="newton-cg", tol=1e-3).fit(features[fitted], targets[fitted])
            for index, row in zip(held_out, classifier.predict_proba(features[held_out]).tolist(), strict=True):
                probabilities[index] = dict(zip(classifier.classes_.tolist(), row, strict=True))
    return probabilities
