"""Look at a file's first rows for a `columns` setting that the user has probably left out."""

import json
import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from burnish.data.readers.cells import as_text
from burnish.data.readers.expressions import as_variable
from burnish.data.readers.images import IMAGE_COLUMNS, IMAGE_FILE
from burnish.data.records import FIELDS, Record, Shape, extra_columns, shape_of
from burnish.data.row_template import find_column, fold_name

_BOOKKEEPING = re.compile(r"(.*_)?(u?u?id|idx|index|date|time|timestamp|at|url|link|path|file|filename|split|source)")
_LIKE_A_TARGET = re.compile(r"label|categor|class|intent|topic|tag|sentiment|summary|translation|answer|sql|code")
# Words that are followed by a space, or the characters of scripts that have no spaces.
_WORD = re.compile(r"[^\W\d_]{2,}[,.:;!?]?(?:\s|$)|[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{3}")
_FEWEST_WORDS = 3
_CAPTION_PROMPT = "\"{{ 'Describe it.' }}\""
_ROW_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale", "loss_mask", "completion_mask", "mask")
_MEDIA_FILE = re.compile(r"[^\n]*\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|wav|mp3|flac)", re.IGNORECASE)


def suggested_columns(rows: Sequence[Mapping[str, Any]], prompt: str | None = None) -> str | None:
    """Return the likeliest setting, such as `columns: {prompt: text, completion: category}`, or None.

    The prompt is the column with the longest texts, unless it is given. The completion is one that is named like a
    target, or else the next longest.
    """
    names = rows[0] if rows else ()
    image = next((name for name in names if all(IMAGE_FILE.fullmatch(str(row.get(name))) for row in rows)), None)
    texts: dict[str, list[str]] = {}
    for row in rows:
        for name, value in row.items():
            if name != image and isinstance(value, str | int | float) and (name == prompt or not _is_bookkeeping(name)):
                texts.setdefault(name, []).append(as_text(value))
    varying = [name for name, values in texts.items() if len(set(values)) > 1 or len(rows) == 1]
    longest_first = sorted(varying, key=lambda name: -fmean(map(len, texts[name])))
    seen = f"image: {_as_yaml(image)}, " if image else ""
    if image and len(varying) == 1:
        return f"`columns: {{{seen}prompt: {_CAPTION_PROMPT}, completion: {_as_yaml(varying[0])}}}`"
    targets = [name for name in longest_first if name != prompt and _LIKE_A_TARGET.search(fold_name(name))]
    others = [name for name in longest_first if name != prompt and name not in targets]
    if prompt is None and others:
        prompt = others.pop(0)
    elif prompt is not None:
        # Beside raw text, a column of numbers is more often a score or a count than something to learn.
        others = [name for name in others if any(re.search(r"[^\W\d]", text) for text in texts[name])]
    if prompt is None or not targets + others:
        return None
    return f"`columns: {{{seen}prompt: {_as_yaml(prompt)}, completion: {_as_yaml((targets + others)[0])}}}`"


def unused_prose(record: Record, named: Mapping[str, Any]) -> dict[str, str]:
    """Return the record's other columns that hold sentences which it does not, without the columns `named`."""
    known = {"solution", *map(fold_name, named)}
    prose = {
        name: value
        for name, value in extra_columns(record).items()
        if isinstance(value, str) and _is_prose(value) and fold_name(name) not in known and not _is_bookkeeping(name)
    }
    if not prose:
        return prose
    # Many datasets repeat the first question in a column of its own.
    used = as_text([record[name] for name in FIELDS[shape_of(record)]])
    return {name: value for name, value in prose.items() if as_text([value.strip()])[2:-2] not in used}


def notes_on(
    rows: Sequence[Mapping[str, Any]], records: Sequence[Record], parts: Mapping[str, str], named: Mapping[str, Any]
) -> list[str]:
    """Return a sentence on each column that is probably meant to be trained on, and is not.

    `parts` says which column holds each part of the records, and `named` is the `columns` setting.
    """
    if shape_of(records[0]) is Shape.text:
        setting = None if "text" in named else suggested_columns(rows, parts["text"])
        if setting is None:
            return []
        return [
            f"it is read as raw text, so a model would learn to write the column `{parts['text']}`. To train it to "
            f"answer that, set {setting}. If raw text is meant, set `columns: {{text: {_as_yaml(parts['text'])}}}`."
        ]
    unused: dict[str, list[str]] = {}
    for record in records:
        media = {
            name: value
            for name, value in extra_columns(record).items()
            if isinstance(value, str)
            and (_MEDIA_FILE.fullmatch(value) or fold_name(name) in IMAGE_COLUMNS)
            and find_column(name, named) is None
        }
        for name, value in (unused_prose(record, named) | media).items():
            unused.setdefault(name, []).append(value)
    weights = [name for name in _ROW_WEIGHTS if name in records[0] and name not in named]
    return [
        f"the column `{name}` has no effect on training. Put a `weight: 0` on the turns that are not to be trained on, "
        f"leave rows out with `where`, or silence this with `columns: {{{name}: null}}`."
        for name in weights
    ] + [
        f"the column `{name}` differs from row to row, and the model does not see it. {_how_to_use(name, texts, parts)}"
        f"To leave it out without this warning, set `columns: {{{_as_yaml(name)}: null}}`."
        for name, texts in unused.items()
        if len(set(texts)) > max(1, len(records) / 4)
    ]


def _how_to_use(name: str, texts: list[str], parts: Mapping[str, str]) -> str:
    if IMAGE_FILE.fullmatch(texts[0]) or fold_name(name) in IMAGE_COLUMNS:
        return f"To show it these images, set `columns: {{image: {_as_yaml(name)}}}`. "
    if _MEDIA_FILE.fullmatch(texts[0]) or "prompt" not in parts or "messages" in parts:
        return ""
    template = f"{as_variable(name)}\n\n{as_variable(parts['prompt'])}"
    return f"To put it in the prompt, set `columns: {{prompt: {json.dumps(template, ensure_ascii=False)}}}`. "


def _is_prose(text: str) -> bool:
    return len(_WORD.findall(text[:500])) >= _FEWEST_WORDS


def _is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(fold_name(name)))


def _as_yaml(name: str) -> str:
    is_plain = re.fullmatch(r"\w+( \w+)*", name) and name.lower() not in ("null", "true", "false", "yes", "no")
    return name if is_plain else json.dumps(name, ensure_ascii=False)
