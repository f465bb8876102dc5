"""The tool of params/calculator.yaml."""

import re

from burnish.scoring.tools import ToolError


def calculate(expression: str) -> int:
    """Add and subtract.

    Args:
        expression: Such as 1 + 2 - 3.
    """
    terms = expression.replace(" ", "")
    if not re.fullmatch(r"-?\d+([+-]\d+)*", terms):
        raise ToolError("Give whole numbers with + or - between them.")
    return sum(map(int, re.findall(r"-?\d+", terms)))
