"""Compare two runs or versions: what differed between them, and how that changed the metrics and completions."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from burnish.core.settings import CHOSEN, FROM_RECIPE, EffectiveSettings
from burnish.metrics.measurement import Measurement
from burnish.tracking.history import History
from burnish.views.report import completions_section, results_section

_Table = tuple[list[str], list[list[str]]]  # a header and rows


@dataclass(frozen=True)
class Side:
    """One side of a comparison: a run, or a released version."""

    label: str
    settings: dict[str, Any]  # by "STAGE.KEY", without defaults
    files: dict[str, str]  # the hash or commit of each file and dataset that was read
    models: dict[str, Measurement]  # by evaluation and model, such as "eval: sft"
    main: str | None  # the model that stands for this side when models cannot be matched by name
    is_version: bool = False
    effective: EffectiveSettings = field(default_factory=dict)  # of its training stages, by "STAGE.KEY"

    def values(self) -> dict[str, Any]:
        """Return every setting that is known, whether the recipe gave it or not."""
        return self.settings | {name: setting["value"] for name, setting in self.effective.items()}


def compare(a: Side, b: Side, history: History) -> dict[str, Any]:
    """Return the sections of the page that compares `b` with the baseline `a`. The terminal shows them too."""
    pairs = _model_pairs(a, b)
    identical = []
    results = []
    completions = []
    for name, (before, after) in pairs.items():
        if before.scores == after.scores and before.answers == after.answers:
            identical.append(name)
            continue
        models = {a.label: before, b.label: after}
        results += [results_section(name, split, models) for split in before.scores | after.scores]
        section = completions_section(name, models)
        if section:
            completions.append(section)

    facts = []
    if identical:
        facts.append(f"The same in both: {', '.join(identical)}.")
    elif not pairs:
        facts.append("No model was evaluated in both.")
    tables = [(header, rows) for header, rows in (_settings_table(a, b), _files_table(a, b)) if rows]
    return {
        "title": f"{b.label} against {a.label}",
        "facts": facts,
        "differences": {"tables": tables, "code": list(_code_diffs(a, b, history))},
        "results": results,
        "completions": completions,
    }


def _model_pairs(a: Side, b: Side) -> dict[str, tuple[Measurement, Measurement]]:
    """Pair the sides' models by name. With a version, or with no name in common, pair the two main models."""
    pairs = {name: (a.models[name], b.models[name]) for name in a.models if name in b.models}
    if (a.is_version or b.is_version or not pairs) and a.main and b.main:
        name = b.main if a.main == b.main else f"{b.main} against {a.main}"
        return {name: (a.models[a.main], b.models[b.main])}
    return pairs


def _sides_in_scope(a: Side, b: Side) -> list[Side]:
    """Return the sides whose stages and files are compared.

    A version knows only the stages that made it. So against a run, the run's other stages and files are left out.
    """
    if a.is_version == b.is_version:
        return [a, b]
    return [a if a.is_version else b]


def _settings_table(a: Side, b: Side) -> _Table:
    """Return the settings that differ."""
    stages = {_stage_of(name) for side in _sides_in_scope(a, b) for name in side.settings}
    rows = []
    before, after = a.values(), b.values()
    # A library's default that only one side has recorded, as against a run of an earlier release, is no difference.
    chosen = [name for side in (a, b) for name, setting in side.effective.items() if CHOSEN in setting["source"]]
    for name in dict.fromkeys([*a.settings, *b.settings, *chosen, *(name for name in before if name in after)]):
        if _stage_of(name) in stages and before.get(name, ...) != after.get(name, ...):
            rows.append([name, _setting_text(a, name), _setting_text(b, name)])
    return ["setting", a.label, b.label], rows


def _stage_of(setting: str) -> str:
    return setting.partition(".")[0]


def _setting_text(side: Side, name: str) -> str:
    setting = side.effective.get(name)
    if setting and setting["source"] != FROM_RECIPE:
        return f"{setting['value']} ({setting['source']})"
    if name in side.settings:
        return str(side.settings[name])
    has_stage = any(_stage_of(other) == _stage_of(name) for other in side.settings)
    return "default" if has_stage else "no such stage"


def _files_table(a: Side, b: Side) -> _Table:
    """Return the files and datasets that differ, with the start of each side's hash or commit."""
    rows = []
    for name in dict.fromkeys(name for side in _sides_in_scope(a, b) for name in side.files):
        before, after = a.files.get(name, "not read"), b.files.get(name, "not read")
        if before != after:
            rows.append([name, before[:10], after[:10]])
    return ["code or data", a.label, b.label], rows


def _code_diffs(a: Side, b: Side, history: History) -> Iterator[list[str]]:
    """Yield the lines of a unified diff for each changed file of which the history has both versions."""
    for name in a.files:
        if name not in b.files or a.files[name] == b.files[name]:
            continue
        copies = [history.kept(side.files[name]) for side in (a, b)]
        if all(copy.is_file() for copy in copies):
            before, after = (copy.read_text(errors="replace").splitlines() for copy in copies)
            yield list(difflib.unified_diff(before, after, f"{name}, {a.label}", f"{name}, {b.label}", lineterm=""))
