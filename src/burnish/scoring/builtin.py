"""The built-in rewards. They have TRL's signature, as a user's own do."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

Completion = list[dict[str, Any]]
Field = tuple[tuple[str, ...], str]


def exact_match(completions: list[Completion], solution: list[Any], **_: Any) -> list[float]:
    """1 if the answer is the solution, apart from space at either end."""
    return [
        float(_text(answer) == _solution_text(wanted)) for answer, wanted in zip(completions, solution, strict=True)
    ]


def json_match(completions: list[Completion], solution: list[Any], **_: Any) -> list[float]:
    """1 if the answer is JSON alone and equals the solution, in any order of keys."""
    return _compare_json(completions, solution, lambda ours, wanted: _canonical(ours) == _canonical(wanted))


def json_fields(completions: list[Completion], solution: list[Any], **_: Any) -> list[float]:
    """F1 over fields. A field is a path of keys with its value, and each item of a list counts as one."""

    def f1(ours: Any, wanted: Any) -> float:
        given, expected = Counter(_fields(ours)), Counter(_fields(wanted))
        return 2 * (given & expected).total() / (given.total() + expected.total())

    return _compare_json(completions, solution, f1)


BUILTINS: dict[str, Callable[..., list[float]]] = {
    reward.__name__: reward for reward in (exact_match, json_match, json_fields)
}


def _text(completion: Completion) -> str:
    return completion[-1]["content"].strip()


def _solution_text(solution: Any) -> str:
    if solution is None:
        raise ValueError("the row has no `solution`")
    return solution.strip() if isinstance(solution, str) else json.dumps(solution, ensure_ascii=False)


def _compare_json(
    completions: list[Completion], solutions: list[Any], compare: Callable[[Any, Any], float]
) -> list[float]:
    scores = []
    for completion, solution in zip(completions, solutions, strict=True):
        text = _solution_text(solution)
        try:
            wanted = _parse(text)
        except ValueError as error:
            raise ValueError(f"the row's solution is not JSON: {text[:80]!r}") from error
        try:
            scores.append(float(compare(_parse(_text(completion)), wanted)))
        except (ValueError, RecursionError):
            scores.append(0.0)
    return scores


def _parse(text: str) -> Any:
    def number(digits: str) -> float:
        return int(value) if (value := float(digits)).is_integer() else value

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # Otherwise an answer could guess twice at a field and keep full marks.
        if len(value := dict(pairs)) < len(pairs):
            raise ValueError("a key is repeated")
        return value

    return json.loads(text, parse_float=number, parse_constant=refuse, object_pairs_hook=distinct)


def _canonical(value: Any) -> str:
    """Text, since Python holds true equal to 1."""
    return json.dumps(value, sort_keys=True)


def _fields(value: Any, path: tuple[str, ...] = ()) -> Iterator[Field]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _fields(inner, (*path, key))
    elif isinstance(value, list) and value:
        for inner in value:
            yield from _fields(inner, (*path, "[]"))
    else:
        yield path, _canonical(value)
