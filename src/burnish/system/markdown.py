"""Write Markdown for cards, escaping users' text so that it is never read as markup."""

import re
from collections.abc import Iterable, Sequence


def escape(text: object) -> str:
    """Return `text` on one line, with Markdown and HTML escaped.

    An underscore inside a word is left alone, since Markdown gives it no meaning there.
    """
    line = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split()))
    return line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table, with every cell escaped."""
    lines = [_table_line(map(escape, header)), _table_line(["---"] * len(header))]
    lines += [_table_line(map(escape, row)) for row in rows]
    return "\n".join(lines)


def _table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def without_front_matter(card: str) -> str:
    """Return a card without its YAML front matter, which MLflow would show as text."""
    return card.partition("\n---\n")[2].lstrip() if card.startswith("---\n") else card
