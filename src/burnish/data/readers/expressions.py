"""Evaluate a value of the `columns` setting that is more than a name: a path into a column, or a template."""

import re
from collections.abc import Mapping
from typing import Any

from burnish.data.readers.cells import BadRow, parse_cell
from burnish.data.row_template import columns_read, fill, find_column

_PATH_STEP = re.compile(r"[^.\[\]]+")


def is_template(expression: str) -> bool:
    """Return whether a value of `columns` is a Jinja template."""
    return "{{" in expression or "{%" in expression


def as_variable(column: str) -> str:
    """Return the part of a template that writes a column."""
    return f"{{{{ {column if column.isidentifier() else f'row[{column!r}]'} }}}}"


def columns_in(expression: str) -> tuple[str, ...]:
    """Return the names of the columns that a template or a path reads."""
    return columns_read(expression) if is_template(expression) else tuple(_PATH_STEP.findall(expression)[:1])


def value_of(expression: str, fields: Mapping[str, Any]) -> Any:
    """Return a row's value for a column's name, a path or a template. A path that leads nowhere gives None."""
    if (column := find_column(expression, fields)) is not None:
        return fields[column]
    if not is_template(expression):
        return _follow(expression, fields)
    try:
        return fill(expression, fields)
    except ValueError as error:
        raise BadRow(f"{error}. Fix the row or the template.") from None


def _follow(path: str, value: Any) -> Any:
    for step in _PATH_STEP.findall(path):
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            value = parse_cell(value, f"a cell on the path `{path}`")
        if isinstance(value, Mapping) and (key := find_column(step, value)) is not None:
            value = value[key]
        elif isinstance(value, list) and re.fullmatch(r"-?\d+", step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value
