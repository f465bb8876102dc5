"""Two runs or versions: what differed, and what it did."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from burnish.metrics.measurement import Measurement
from burnish.tracking.history import History
from burnish.views.report import completions_section, results_section


@dataclass(frozen=True)
class Side:
    label: str
    settings: dict[str, Any]  # flat, by stage, without defaults
    files: dict[str, str]  # the hash or commit of each file and dataset that was read
    models: dict[str, Measurement]  # by evaluation and model, such as "eval: sft"
    main: str | None  # the one that stands for the side against a version
    is_version: bool = False


def compare(a: Side, b: Side, history: History) -> dict[str, Any]:
    """The sections of the page, which the terminal shows too."""
    pairs = {name: (a.models[name], b.models[name]) for name in a.models if name in b.models}
    if (a.is_version or b.is_version or not pairs) and a.main and b.main:
        pairs = {" against ".join(dict.fromkeys((b.main, a.main))): (a.models[a.main], b.models[b.main])}
    same = [
        name for name, (ours, theirs) in pairs.items() if (ours.scores, ours.answers) == (theirs.scores, theirs.answers)
    ]
    sides = {name: dict(zip((a.label, b.label), pair, strict=True)) for name, pair in pairs.items() if name not in same}
    splits = {
        name: dict.fromkeys(split for one in both.values() for split in one.scores) for name, both in sides.items()
    }
    return {
        "title": f"{b.label} against {a.label}",
        "facts": [
            f"The same in both: {', '.join(same)}." if same else "" if pairs else "No model was measured in both."
        ],
        "differences": {"tables": list(_tables(a, b)), "code": list(_code(a, b, history))},
        "results": [results_section(name, split, both) for name, both in sides.items() for split in splits[name]],
        "answers": list(filter(None, (completions_section(name, both) for name, both in sides.items()))),
    }


def _tables(a: Side, b: Side) -> Iterator[tuple[list[str], list[list[str]]]]:
    """A version knows only the stages behind it, so against a run the others are left out."""
    stages = [{name.partition(".")[0] for name in side.settings} for side in (a, b)]
    known = stages[0] | stages[1] if a.is_version == b.is_version else stages[b.is_version]

    def shown(side: Side, name: str) -> str:
        return str(
            side.settings.get(name, "default" if name.partition(".")[0] in stages[side is b] else "no such stage")
        )

    settings = [
        [name, shown(a, name), shown(b, name)] for name in a.settings | b.settings if name.partition(".")[0] in known
    ]
    names = a.files | b.files if a.is_version == b.is_version else (b if b.is_version else a).files
    files = [[name, *(side.files.get(name, "not read") for side in (a, b))] for name in names]
    if rows := [row for row in settings if row[1] != row[2]]:
        yield ["setting", a.label, b.label], rows
    if rows := [[name, ours[:10], theirs[:10]] for name, ours, theirs in files if ours != theirs]:
        yield ["code or data", a.label, b.label], rows


def _code(a: Side, b: Side, history: History) -> Iterator[list[str]]:
    for name in (name for name in a.files if b.files.get(name, a.files[name]) != a.files[name]):
        kept = [history.kept(side.files[name]) for side in (a, b)]
        if all(file.is_file() for file in kept):
            before, after = (file.read_text(errors="replace").splitlines() for file in kept)
            yield list(difflib.unified_diff(before, after, f"{name}, {a.label}", f"{name}, {b.label}", lineterm=""))
