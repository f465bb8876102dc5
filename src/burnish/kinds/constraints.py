"""Complete a stage's constraint with what it refers to: the labels of a dataset, or a schema's file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from burnish.data.records import Record, convert_record
from burnish.errors import Key, SettingError, under
from burnish.sampling.generation import LABELS, Generation
from burnish.scoring import builtin

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder

# Every label is scored for every prompt, and a released version keeps them all in a tag of MLflow's.
_MOST_LABELS = 1000
_MOST_CHARACTERS = 50_000


def files_of(generation: Generation) -> dict[Key, str]:
    """Return the schema's file, if the constraint is in one."""
    return {("generation", "json_schema"): generation.json_schema} if isinstance(generation.json_schema, str) else {}


def resolved(generation: Generation, root: Path, dataset: Path | None, is_smoke: bool = False) -> Generation:
    """Return settings that stand alone: with a list for `choices: labels`, and a schema in place of its file."""
    with under("generation"):
        if generation.choices == LABELS:
            return generation.model_copy(update={"choices": _labels(dataset, is_smoke)})
        if isinstance(generation.json_schema, str):
            return generation.model_copy(update={"json_schema": _read_schema(root, generation.json_schema)})
    return generation


def verify(generation: Generation, root: Path) -> None:
    """Raise a `SettingError` for a schema or a regular expression that cannot be enforced."""
    if generation.constraint() and not generation.choices:
        from burnish.sampling.grammar import check_grammar

        generation = resolved(generation, root, None)
        with under("generation"):
            check_grammar(generation)


def most_tokens(generation: Generation, encoder: "Encoder") -> int:
    """Return the room that a sampler needs after a prompt. Choices are never cut off."""
    from burnish.sampling.choices import answer_ids

    if not generation.choices:
        return generation.max_new_tokens
    return 1 + max(len(answer_ids(encoder, choice)) for choice in generation.choices)  # vLLM adds one as it scores


def notes_on_choices(generation: Generation, rows: Sequence[Record]) -> list[str]:
    """Warn if some rows have a solution that the model is not allowed to give."""
    solutions = [builtin.solution_text(row["solution"]) for row in rows if row.get("solution") not in (None, "")]
    outside = [text for text in solutions if generation.choices and text not in generation.choices]
    if not outside:
        return []
    return [
        f"The solutions of {len(outside):,} of {len(rows):,} rows are none of the choices, such as {outside[0]!r:.60}."
    ]


def violation(reply: str, generation: Generation) -> str | None:
    """Say how a reply breaks the constraint, as an endpoint's can. Return None if it does not."""
    if generation.choices and reply not in generation.choices:
        return "the completion was none of the choices"
    if generation.regex:
        from burnish.sampling.grammar import matches

        if not matches(reply, generation):
            return "the completion did not match the regular expression"
    schema = generation.json_schema
    if schema is not None and builtin.json_schema([[{"content": reply}]], schema=schema) != [1]:
        return "the completion did not meet the schema"
    return None


def _labels(dataset: Path | None, is_smoke: bool) -> list[str]:
    """Return the distinct solutions of a dataset's training rows or, if it has only held-out rows, of those."""
    from burnish.data.store import count_rows, read_split

    if dataset is None:
        raise SettingError(("choices",), "is labels, and the stage has no `data` to take them from. List them.")
    labels = set()
    for split in ("train",) if count_rows(dataset, "train") else ("validation", "test"):
        for record in read_split(dataset, split):
            if (solution := convert_record(record, "prompts")[0].get("solution")) not in (None, ""):
                labels.add(builtin.solution_text(solution))
            if len(labels) > _MOST_LABELS:
                break
    if len(labels) > _MOST_LABELS or sum(map(len, labels)) > _MOST_CHARACTERS:
        raise SettingError(
            ("choices",),
            f"is labels, and the rows have over {_MOST_LABELS:,} different completions or {_MOST_CHARACTERS:,} "
            "characters of them. Remove it, or list the choices.",
        )
    if len(labels) < 2:
        if not is_smoke:  # whose few rows may well be alike
            raise SettingError(
                ("choices",), f"is labels, and the rows have {'only one' if labels else 'none'}. List them."
            )
        labels |= {"a", "b"}
    return sorted(labels)


def _read_schema(root: Path, file: str) -> dict[str, object]:
    try:
        schema = json.loads((root / Path(file).expanduser()).read_bytes())
    except (OSError, ValueError) as error:
        raise SettingError(("json_schema",), f"is {file}, which cannot be read as JSON: {error}.") from error
    if not isinstance(schema, dict):
        raise SettingError(("json_schema",), f"is {file}, which holds no JSON object.")
    return schema
