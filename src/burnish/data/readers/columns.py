"""Work out which of a user's columns holds which part of a record: the prompt, the completion and so on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from burnish.data.readers.cells import BadRow, fold_name

# For each part, the column names that can hold it, in groups from most to least preferred.
# The first group with a match wins. Two matches in that group are ambiguous.
PARTS: dict[str, tuple[tuple[str, ...], ...]] = {
    "messages": (("messages",), ("conversations", "conversation"), ("dialog", "dialogue", "chat")),
    "prompt": (
        ("prompt",),
        ("instruction", "question", "query", "problem"),
        ("input", "inputs", "user", "human"),
    ),
    "completion": (("completion",), ("output", "response", "reply", "assistant"), ("answer",), ("target",)),
    "chosen": (("chosen",), ("chosen_response", "response_chosen")),
    "rejected": (("rejected",), ("rejected_response", "response_rejected")),
    "label": (("label",), ("kto_tag",)),
    "completions": (("completions",),),
    "labels": (("labels",),),
    "text": (("text",),),
    "system": (("system",), ("system_prompt", "system_message")),
    "history": (("history",),),
    "tools": (("tools",), ("functions",)),
    "solution": (("solution",),),
}
# Alpaca and Dolly keep the text that an instruction refers to in a column of its own.
_INPUT_NAMES = (("input",), ("context",))

KNOWN_NAMES = frozenset(name for groups in PARTS.values() for group in groups for name in group)


@dataclass(frozen=True)
class ColumnMapping:
    """What the columns of a row stand for. Both fields map burnish's name to the file's column."""

    parts: dict[str, str]  # the parts of the record
    renamed: dict[str, str]  # other columns, which the `columns` setting passes on under a new name


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """Return the column with that name, else one that differs only in case and spacing, else None."""
    if name in columns:
        return name
    wanted = fold_name(name)
    return next((column for column in columns if fold_name(column) == wanted), None)


def map_columns(columns: tuple[str, ...], mapping: Mapping[str, str | None]) -> ColumnMapping:
    """Match a row's columns to the parts of a record. `mapping`, the `columns` setting, overrides the usual names."""
    mapped: dict[str, str] = {}
    for name, wanted in mapping.items():
        if wanted is not None and (column := find_column(wanted, columns)) is not None:
            mapped[name] = column
    # A mapped column goes by its new name, so that `columns: {question: q}` works as well as `{prompt: q}`.
    named_columns = list(mapped.items())
    named_columns += [(fold_name(column), column) for column in columns if column not in mapped.values()]

    parts: dict[str, str] = {}
    for part, groups in PARTS.items():
        column = mapped.get(part) if part in mapping else _best_column(part, groups, named_columns)
        if column:
            parts[part] = column

    if "input" in mapping:
        input_column = mapped.get("input")
    elif ("instruction", parts.get("prompt")) in named_columns:
        input_column = _best_column("input", _INPUT_NAMES, named_columns)
    else:
        input_column = None
    if input_column is not None and input_column != parts.get("prompt"):
        parts["input"] = input_column

    renamed = {name: column for name, column in mapped.items() if name not in KNOWN_NAMES}
    return ColumnMapping(parts, renamed)


def _best_column(part: str, groups: tuple[tuple[str, ...], ...], named_columns: list[tuple[str, str]]) -> str | None:
    for group in groups:
        matches = [column for name, column in named_columns if name in group]
        if len(matches) > 1:
            raise BadRow(
                f"both `{matches[0]}` and `{matches[1]}` could be the {part}. "
                f"Choose one with `columns: {{{part}: {matches[0]}}}`."
            )
        if matches:
            return matches[0]
    return None


def unknown_columns(columns: Iterable[str]) -> str:
    """Return the message for columns of which none has a known name."""
    listed = ", ".join(f"`{name[:40]}`" for name in list(columns)[:12]) or "none"
    return (
        f"no column is recognised as a conversation, a prompt or text (found: {listed}). "
        "Say which is which, as in `columns: {prompt: YOUR_COLUMN, completion: YOUR_COLUMN}`."
    )
