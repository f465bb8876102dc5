"""Compare the final result of a completion with that of a solution, using math-verify."""

import re
from contextlib import suppress
from typing import Any

from burnish.errors import AnswerTimeout

_MARK = re.compile(r"####|\\boxed\b")
_WORDS = re.compile(r"\s[A-Za-z]{3,}")


def same_result(answer: str, solution: str) -> bool:
    """Return whether the two final results are mathematically equal. Raise `AnswerTimeout` if that takes too long."""
    from math_verify import verify
    from math_verify.errors import TimeoutException

    try:
        # A bare solution is the result itself, often LaTeX without its dollar signs.
        expected = _result(solution if _MARK.search(solution) or len(solution) > 200 else f"#### {solution}")
        if not expected:
            raise ValueError(f"the row's solution holds no result that can be read: {solution[-80:]!r}")
        if answer == solution:
            return True
        # math-verify raises whatever SymPy does on a malformed completion, which is then simply wrong.
        with suppress(Exception):
            return verify(expected, _result(answer), raise_on_error=True)
    except TimeoutException:
        raise AnswerTimeout from None
    return False


def _result(text: str) -> list[Any]:
    """Parse what follows the last `####` or `\\boxed`. Without either, math-verify looks for a final expression."""
    from math_verify import parse

    marks = list(_MARK.finditer(text))
    if marks:
        # `####` also opens a Markdown heading, so prefer one that is followed by a digit or a LaTeX command.
        likely = [mark for mark in marks if mark[0] != "####" or re.search(r"[\d\\]", _line_after(mark))]
        last = (likely or marks)[-1]
        if last[0] == "####":
            line = _line_after(last)
            # A line with words is left for math-verify to search. Any other is taken whole, as LaTeX.
            text = line if _WORDS.search(f" {line}") else f"\\boxed{{{line.strip('$.')}}}"
        else:
            text = text[last.start() :]
    return parse(text, raise_on_error=True)


def _line_after(mark: re.Match[str]) -> str:
    """Return the first line of text after a mark."""
    return mark.string[mark.end() :].strip().partition("\n")[0].strip()
