"""Which of a user's columns plays which part in a record."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from burnish.data.readers.cells import BadRow, fold_name

# The names of each part, in groups of falling rank. Two columns from the best group are ambiguous.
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
# Alpaca and Dolly keep what an instruction works on in a column of its own.
_INPUT_NAMES = (("input",), ("context",))

KNOWN_NAMES = frozenset(name for groups in PARTS.values() for group in groups for name in group)


@dataclass(frozen=True)
class ColumnMapping:
    # Our name: their column.
    parts: dict[str, str]
    # The columns that `columns:` passes on under another name.
    renamed: dict[str, str]


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column of that name, or failing that, the one that differs only in case and spacing."""
    if name in columns:
        return name
    wanted = fold_name(name)
    return next((column for column in columns if fold_name(column) == wanted), None)


def map_columns(columns: tuple[str, ...], mapping: Mapping[str, str | None]) -> ColumnMapping:
    mapped = {
        ours: column
        for ours, theirs in mapping.items()
        if theirs is not None and (column := find_column(theirs, columns)) is not None
    }
    # The mapped names come first, so that `columns: {question: q}` works as well as `{prompt: q}`.
    names = [*mapped.items(), *((fold_name(name), name) for name in columns if name not in mapped.values())]
    parts: dict[str, str] = {}
    for part, groups in PARTS.items():
        if column := mapped.get(part) if part in mapping else _best_column(part, groups, names):
            parts[part] = column
    if "input" in mapping:
        column = mapped.get("input")
    elif ("instruction", parts.get("prompt")) in names:
        column = _best_column("input", _INPUT_NAMES, names)
    else:
        column = None
    if column is not None and column != parts.get("prompt"):
        parts["input"] = column
    renamed = {ours: column for ours, column in mapped.items() if ours not in KNOWN_NAMES}
    return ColumnMapping(parts, renamed)


def _best_column(part: str, groups: tuple[tuple[str, ...], ...], names: list[tuple[str, str]]) -> str | None:
    for group in groups:
        found = [column for name, column in names if name in group]
        if len(found) > 1:
            raise BadRow(
                f"both `{found[0]}` and `{found[1]}` could be the {part}. "
                f"Choose one with `columns: {{{part}: {found[0]}}}`."
            )
        if found:
            return found[0]
    return None


def unknown_columns(columns: Iterable[str]) -> str:
    listed = ", ".join(f"`{name[:40]}`" for name in list(columns)[:12]) or "none"
    return (
        f"no column is known as a conversation, a prompt or text (found: {listed}). "
        "Say which is which, as in `columns: {prompt: THEIRS, completion: THEIRS}`."
    )
