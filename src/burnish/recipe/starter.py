"""Write a first recipe for a data file, with the method and the metric that suit its rows."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path

from burnish.data.labels import count_labels
from burnish.data.readers.read import no_rows_error, read_source
from burnish.data.records import DESCRIPTIONS, Record, Shape, convert_record, images_of, shape_of
from burnish.data.sources import Source
from burnish.errors import SettingError, UserError
from burnish.recipe.validation import validated

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_ROWS_READ = 5000
_KINDS = {Shape.pair: "dpo", Shape.unpaired: "kto", Shape.steps: "prm"}


def starter_recipe(
    data: Path, path: str, model: str | None, columns: Mapping[str, str | None], note: Callable[[str], None]
) -> str:
    """Return the text of a recipe that trains `model` on the file `data`, which the workspace has at `path`."""
    records = _first_records(data, columns, note)
    shape = Counter(map(shape_of, records)).most_common(1)[0][0]
    records = [record for record in records if shape_of(record) is shape]
    source = {"path": path, "columns": dict(columns)} if columns else {"path": path}
    share = 0.1 if len(records) < _ROWS_READ else 0.05
    model = model or (_SEEING_MODEL if any(map(images_of, records)) else _MODEL)
    lines = [
        "# yaml-language-server: $schema=recipe.schema.json",
        f"model: {json.dumps(model, ensure_ascii=False)}",
        *(["image_processor: {do_image_splitting: false}"] if model == _SEEING_MODEL else []),
        "",
        "stages:",
        "  data:",
        "    kind: prepare",
        f"    sources: [{json.dumps(source, ensure_ascii=False)}]",
        f"    validation: {share}",
        f"    test: {share}",
    ]
    if shape in _KINDS:
        kind = _KINDS[shape]
        lines += ["", f"  {kind}: {{kind: {kind}, data: data, validation: true}}", ""]
        lines += ["  # To release the model, add `evaluate` with a reward or a judge, and then `promote`."]
        note(f"The rows are {DESCRIPTIONS[shape]}, so the recipe trains with {kind}. It has no metric to release by.")
    else:
        lines += _trained_and_released(data, shape, records, note)
    return "\n".join(lines) + "\n"


def _first_records(data: Path, columns: Mapping[str, str | None], note: Callable[[str], None]) -> list[Record]:
    try:
        source = validated(Source, {"path": data.name, "columns": dict(columns)}, "source")
        rows = list(islice(read_source(source, data.parent.absolute()), _ROWS_READ))
    except SettingError as error:
        raise UserError(f"--column {error.problem}") from error
    except UserError as error:
        hint = " With `init`, name a column as in --column prompt=NAME." if "`columns" in str(error) else ""
        raise UserError(f"{error}{hint}") from error
    if not rows:
        raise no_rows_error(source)
    for warning in dict.fromkeys(warning for row in rows for warning in row.notes):
        note(warning)
    records = [row.record for row in rows if row.record]
    if not records:
        raise UserError(f"No row of {data} can be used. Row {rows[0].number}: {rows[0].rejected}")
    return records


def _trained_and_released(data: Path, shape: Shape, records: list[Record], note: Callable[[str], None]) -> list[str]:
    """Return the lines of the stages that train, evaluate and release."""
    solutions = []
    if shape is not Shape.text:
        solutions = [convert_record(record, "prompts")[0].get("solution") for record in records]
    if shape is Shape.prompt and None in solutions:
        raise UserError(
            f"{data} has prompts, and nothing to learn from. Name the column with the wanted replies, as in "
            "--column completion=NAME."
        )
    texts = [text if isinstance(text, str) else json.dumps(text, ensure_ascii=False) for text in solutions]
    if texts and sum(map(_is_json_object, texts)) > 0.9 * len(texts):
        what, rewards = "JSON", "json_match, json_fields"
    elif shape is Shape.prompt:
        what, rewards = "solutions", "normalised_match"
    elif count_labels(records):
        what, rewards = "labels", "exact_match"
    else:
        what, rewards = "free text", ""

    kind = "grpo" if shape is Shape.prompt else "sft"
    rewarded = f", rewards: [{rewards}]" if kind == "grpo" else ""
    lines = ["", f"  {kind}: {{kind: {kind}, data: data{rewarded}}}", ""]
    lines += ["  eval:", "    kind: evaluate", f"    models: [base, {kind}]", "    data: data"]
    lines.append(f"    rewards: [{rewards}]" if rewards else "    metrics: [loss]")
    if what == "labels":
        lines.append("    metrics: [macro_f1, precision, recall, calibration_error]")
        lines.append("    generation: {choices: labels}")
    elif rewards and kind == "sft":
        # A token holds at least one byte, and a few more tokens end the turn.
        lines.append(f"    generation: {{max_new_tokens: {max(len(text.encode()) for text in texts) + 8}}}")
    lines += ["", "  release: {kind: promote, evaluation: eval}"]
    metric = rewards.partition(",")[0] or "loss"
    note(f"The file holds {what}, so the recipe trains with {kind} and releases by {metric}.")
    return lines


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except ValueError:
        return False
