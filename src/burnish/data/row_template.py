"""Fill a Jinja template with a row's columns, for training and for predictions alike.

A copy of this file is saved with each released model, so it must import nothing from burnish.
"""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

_WHOLE_ROW = "row"


class _Missing(StrictUndefined):
    """A cell without a value. A template may test it, as in `{% if input %}`, and cannot write it."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class _RowEnvironment(ImmutableSandboxedEnvironment):
    """Jinja, set up so that names mean the user's data, and values are written as they are."""

    def __init__(self) -> None:
        super().__init__(undefined=_Missing, finalize=self._written, keep_trailing_newline=True)
        self.globals.clear()  # a column may be called `range`
        self.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's own sorts keys and escapes for HTML

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Read `order.items` as the field of that name if there is one, and not as the method."""
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)

    @staticmethod
    def _written(value: Any) -> Any:
        """Write a list, an object or a truth value as JSON, and not as Python would."""
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict | bool) else value


_JINJA = _RowEnvironment()


def fold_name(name: str) -> str:
    """Normalise the name of a column or a role, so that `System Prompt` and `system-prompt` give `system_prompt`."""
    return "_".join(re.findall(r"[^\s_\-\ufeff\u200b]+", name.casefold()))


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """Return the column with that name, else one that differs only in case and spacing, else None."""
    if name in columns:
        return name
    wanted = fold_name(name)
    return next((column for column in columns if fold_name(column) == wanted), None)


@cache
def columns_read(template: str) -> tuple[str, ...]:
    """Return the names of the columns that a template reads."""
    tree = _JINJA.parse(template)
    names = meta.find_undeclared_variables(tree) - {_WHOLE_ROW}
    for lookup in tree.find_all((nodes.Getitem, nodes.Getattr)):
        if getattr(lookup.node, "name", None) == _WHOLE_ROW:  # type: ignore[attr-defined]
            if isinstance(lookup, nodes.Getattr) and not hasattr(dict, lookup.attr):
                names.add(lookup.attr)
            elif isinstance(lookup, nodes.Getitem) and isinstance(lookup.arg, nodes.Const):
                names.add(str(lookup.arg.value))
    return tuple(sorted(names))


def fill(template: str, row: Mapping[str, Any]) -> str:
    """Return the template's text for a row, or raise a `ValueError` that says why there is none."""
    present = {name: value for name, value in row.items() if value is not None}
    names = columns_read(template)
    given = {name: present[column] for name in names if (column := find_column(name, present)) is not None}
    if names and not any(str(value).strip() for value in given.values()):
        raise ValueError(f"the row is empty in `{'`, `'.join(names)}`")
    try:
        return compiled(template).render({_WHOLE_ROW: present | given, **given})
    except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise ValueError(f"the template {template!r:.60} cannot be filled: {error}") from None


@cache
def compiled(template: str) -> Template:
    """Compile a template, or raise `TemplateError`."""
    return _JINJA.from_string(template)
