"""Whether an answer's final result equals a solution's, by math-verify."""

import re
from contextlib import suppress
from typing import Any

from burnish.errors import AnswerTimeout

_MARK = re.compile(r"####|\\boxed\b")
_WORDS = re.compile(r"\s[A-Za-z]{3,}")


def same_result(answer: str, solution: str) -> bool:
    from math_verify import verify
    from math_verify.errors import TimeoutException

    try:
        # A bare solution is the result itself, often LaTeX without its dollar signs.
        wanted = _result(solution if _MARK.search(solution) or len(solution) > 200 else f"#### {solution}")
        if not wanted:
            raise ValueError(f"the row's solution holds no result that can be read: {solution[-80:]!r}")
        if answer == solution:
            return True
        # math-verify raises whatever SymPy does on a malformed answer, which is then simply wrong.
        with suppress(Exception):
            return verify(wanted, _result(answer), raise_on_error=True)
    except TimeoutException:
        raise AnswerTimeout from None
    return False


def _result(text: str) -> list[Any]:
    """What follows the last `####` or `\\boxed`. Without either, math-verify looks for a final expression."""
    from math_verify import parse

    marks = [mark for mark in _MARK.finditer(text) if mark[0] != "####" or re.search(r"[\d\\]", _line_after(mark))]
    if marks := marks or list(_MARK.finditer(text)):
        line = _line_after(marks[-1])
        as_boxed = line if _WORDS.search(f" {line}") else f"\\boxed{{{line.strip('$.')}}}"
        text = as_boxed if marks[-1][0] == "####" else text[marks[-1].start() :]
    return parse(text, raise_on_error=True)


def _line_after(mark: re.Match[str]) -> str:
    """`####` also opens a Markdown heading, which this lets one tell from a result."""
    return mark.string[mark.end() :].strip().partition("\n")[0].strip()
