"""Lay out the settings with which a stage trains, together with where each comes from."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from burnish.core.settings import CHOSEN, EffectiveSettings


def settings_table(by_stage: Mapping[str, EffectiveSettings]) -> tuple[list[str], list[list[str]]]:
    """Return the header and rows of a table with a row for each stage and source, starting with the chosen values."""
    rows = []
    for stage, settings in by_stage.items():
        by_source = defaultdict(list)
        for name, setting in settings.items():
            is_pending = setting["value"] is None and setting["source"].startswith(CHOSEN)
            shown = name.removeprefix("trainer.")
            by_source[setting["source"]].append(shown if is_pending else f"{shown}={as_text(setting['value'])}")
        for source in sorted(by_source, key=lambda source: not source.startswith(CHOSEN)):
            rows.append([stage, ", ".join(by_source[source]), source])
    return ["stage", "trains with", "from"], rows


def as_text(value: Any) -> str:
    """Return a setting's value as a recipe could write it."""
    return value if isinstance(value, str) else json.dumps(value)
