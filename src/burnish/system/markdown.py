"""Markdown for cards, in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence


def escape(text: object) -> str:
    """One line of prose. An underscore inside a word means nothing to Markdown."""
    line = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split()))
    return line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [map(escape, header), ["---"] * len(header), *(map(escape, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def without_front_matter(card: str) -> str:
    """MLflow would show it as text."""
    return card.partition("\n---\n")[2].lstrip() if card.startswith("---\n") else card
