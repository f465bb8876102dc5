"""Work out which of a user's columns holds which part of a record: the prompt, the completion and so on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from burnish.data.readers.cells import BadRow
from burnish.data.readers.expressions import columns_in
from burnish.data.row_template import find_column, fold_name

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
    "rejected": (("rejected",), ("rejected_response", "response_rejected", "rejected_messages")),
    "label": (("label",), ("kto_tag",)),
    "completions": (("completions",),),
    "labels": (("labels",),),
    "text": (("text",),),
    "system": (("system",), ("system_prompt", "system_message")),
    "history": (("history",),),
    "tools": (("tools",), ("functions",)),
    "solution": (("solution",),),
    "images": (("images",), ("image",)),
}
# Alpaca and Dolly keep the text that an instruction refers to in a column of its own.
_INPUT_NAMES = (("input",), ("context",))

KNOWN_NAMES = frozenset(name for groups in PARTS.values() for group in groups for name in group)


@dataclass(frozen=True)
class ColumnMapping:
    """What the columns of a row stand for. Both fields map burnish's name to the file's column."""

    parts: dict[str, str]  # the parts of the record
    renamed: dict[str, str]  # other columns, which the `columns` setting passes on under a new name


def map_columns(columns: tuple[str, ...], mapping: Mapping[str, str | None]) -> ColumnMapping:
    """Match a row's columns to the parts of a record. `mapping`, the `columns` setting, overrides the usual names."""
    if "image" in mapping:  # either name will do, also to say that no column holds images
        mapping = {"images": mapping["image"]} | {name: one for name, one in mapping.items() if name != "image"}
    mapped: dict[str, str] = {}
    for name, wanted in mapping.items():
        if wanted is not None and (column := find_column(wanted, columns)) is not None:
            mapped[name] = column
    # A mapped column goes by its new name, so that `columns: {question: q}` works as well as `{prompt: q}`.
    named_columns = list(mapped.items())
    named_columns += [(fold_name(column), column) for column in columns if column not in mapped.values()]

    # A column that a template reads, such as `label`, has no meaning of its own, unless as the prompt or the solution.
    read = {find_column(name, columns) for column in mapped.values() for name in columns_in(column)}
    unread_columns = [
        (name, column) for name, column in named_columns if column in mapped.values() or column not in read
    ]

    parts: dict[str, str] = {}
    for part, groups in PARTS.items():
        may_be_read = part in ("prompt", "solution") or (part == "messages" and not mapping.get("prompt"))
        candidates = named_columns if may_be_read else unread_columns
        column = mapped.get(part) if part in mapping else _best_column(part, groups, candidates)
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


def unknown_columns(columns: Iterable[str], setting: str | None = None) -> str:
    """Return the message for columns of which none has a known name. `setting` is the likeliest `columns`."""
    listed = ", ".join(f"`{name[:40]}`" for name in list(columns)[:12]) or "none"
    return (
        f"no column is recognised as a conversation, a prompt or text (found: {listed}). "
        f"Say which is which, as in {setting or '`columns: {prompt: YOUR_COLUMN, completion: YOUR_COLUMN}`'}."
    )
