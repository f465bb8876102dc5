"""The built-in rewards. They have TRL's signature for reward functions, as a user's own do."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from burnish.data.records import normalise
from burnish.scoring.maths import same_result
from burnish.scoring.tool_calls import calls_in

CompletionMessages = list[dict[str, Any]]
Field = tuple[tuple[str, ...], str]


def exact_match(completions: list[CompletionMessages], solution: list[Any], **_: Any) -> list[float]:
    """Score 1 if the completion equals the solution, apart from space at either end."""
    return [float(text == expected) for text, expected in _text_pairs(completions, solution)]


def normalised_match(completions: list[CompletionMessages], solution: list[Any], **_: Any) -> list[float]:
    """Score 1 if the completion equals the solution, apart from case, spacing, punctuation and English articles."""
    return [float(_bare_words(text) == _bare_words(expected)) for text, expected in _text_pairs(completions, solution)]


def regex(completions: list[CompletionMessages], *, pattern: str, **_: Any) -> list[float]:
    """Score 1 if the pattern is found anywhere in the completion."""
    compiled = re.compile(pattern)
    return [float(bool(compiled.search(_text(completion)))) for completion in completions]


def json_valid(completions: list[CompletionMessages], **_: Any) -> list[float]:
    """Score 1 if the completion is only JSON."""
    return _compare_json(completions, [{}] * len(completions), lambda *_: 1)


def json_schema(completions: list[CompletionMessages], *, schema: Any, **_: Any) -> list[float]:
    """Score 1 if the completion is only JSON and meets the schema, which may be given as a file's path."""
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    schema = json.loads(Path(schema).read_bytes()) if isinstance(schema, str) else schema
    validator_class = validators.validator_for(schema, Draft202012Validator)
    try:
        validator_class.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"this is not a JSON Schema: {error.message}") from error
    # With an empty registry, a `$ref` to an address is an error and not a download.
    validator = validator_class(schema, registry=Registry())
    return _compare_json(completions, [{}] * len(completions), lambda parsed, _: validator.is_valid(parsed))


def json_match(completions: list[CompletionMessages], solution: list[Any], **_: Any) -> list[float]:
    """Score 1 if the completion is only JSON and equals the solution, in any order of keys."""
    return _compare_json(completions, solution, lambda parsed, expected: _canonical(parsed) == _canonical(expected))


def json_fields(completions: list[CompletionMessages], solution: list[Any], **_: Any) -> list[float]:
    """Score the F1 over the fields of the completion's and the solution's JSON.

    A field is a path of keys with its value. Each item of a list counts as one.
    """

    def f1(parsed: Any, expected: Any) -> float:
        fields = Counter(_fields(parsed))
        expected_fields = Counter(_fields(expected))
        return 2 * (fields & expected_fields).total() / (fields.total() + expected_fields.total())

    return _compare_json(completions, solution, f1)


def tool_call_match(
    completions: list[CompletionMessages], solution: list[Any], solution_calls: list[Any] | None = None, **_: Any
) -> list[float]:
    """Score 1 if the completion makes the solution's tool calls and no others, in any order."""

    def calls(text: str) -> list[str]:
        # The round trip through JSON makes 1.0 equal to 1.
        return sorted(_canonical(json.loads(json.dumps(call), parse_float=_number)) for call in calls_in(text))

    # A turn with both text and calls has its calls in `solution_calls`.
    rows = zip(solution_calls or [None] * len(solution), solution, strict=True)
    solutions = [row_calls or row_solution for row_calls, row_solution in rows]
    return [float(calls(text) == calls(expected)) for text, expected in _text_pairs(completions, solutions)]


def math_match(completions: list[CompletionMessages], solution: list[Any], **_: Any) -> list[float]:
    """Score 1 if the final results are equal. Either side may mark its result as `#### n` or `\\boxed{n}`."""
    return [float(same_result(text, expected)) for text, expected in _text_pairs(completions, solution)]


def think_format(completions: list[CompletionMessages], **_: Any) -> list[float]:
    """Score 1 if the completion opens with one `<think>` block."""
    from trl.rewards import think_format_reward

    return think_format_reward(completions)


def length_penalty(
    completion_ids: list[list[int]], *, max_tokens: int, ramp: int | None = None, **_: Any
) -> list[float]:
    """Apply DAPO's soft penalty for long completions.

    The score is 0, and falls to -1 over the last `ramp` tokens before `max_tokens`. By default `ramp` is a fifth.
    """
    from trl.rewards import get_soft_overlong_punishment

    if ramp is None:
        ramp = max_tokens // 5
    if not 0 <= ramp <= max_tokens:
        raise ValueError("`ramp` must lie between 0 and `max_tokens`")
    return get_soft_overlong_punishment(max_tokens, ramp)(completion_ids)


_ALL: tuple[Callable[..., list[float]], ...] = (
    exact_match,
    normalised_match,
    regex,
    json_valid,
    json_schema,
    json_match,
    json_fields,
    tool_call_match,
    math_match,
    think_format,
    length_penalty,
)
BUILTINS = {reward.__name__: reward for reward in _ALL}


def _text(completion: CompletionMessages) -> str:
    return completion[-1]["content"].strip()


def _text_pairs(completions: list[CompletionMessages], solutions: list[Any]) -> Iterator[tuple[str, str]]:
    for completion, solution in zip(completions, solutions, strict=True):
        yield _text(completion), _solution_text(solution)


def _bare_words(text: str) -> list[str]:
    """Return the words without case, punctuation and articles.

    A number keeps its minus sign and decimal point, and the mark in "1/2", "3-4" or "1:30". A lone "A" stays too, since
    it is a choice and not an article.
    """
    # The split puts the marks to keep at the odd indices.
    pieces = re.split(r"((?<!\w)-(?=\d)|\.(?=\d)|(?<=\d)[-/:](?=\d))", normalise(text))
    pieces[::2] = map(_without_punctuation, pieces[::2])
    words = "".join(pieces).split()
    return [word for word in words if word not in ("a", "an", "the")] or words or [text]


def _without_punctuation(text: str) -> str:
    return "".join(character for character in text if not unicodedata.category(character).startswith("P"))


def _solution_text(solution: Any) -> str:
    if solution is None:
        raise ValueError("the row has no `solution`")
    return solution.strip() if isinstance(solution, str) else json.dumps(solution, ensure_ascii=False)


def _compare_json(
    completions: list[CompletionMessages], solutions: list[Any], compare: Callable[[Any, Any], float]
) -> list[float]:
    """Return `compare(completion, solution)` for each pair, both parsed as JSON.

    A completion that is not JSON scores 0. A solution that is not JSON is an error.
    """
    scores = []
    for completion, solution in zip(completions, solutions, strict=True):
        text = _solution_text(solution)
        try:
            expected = _parse(text)
        except ValueError as error:
            raise ValueError(f"the row's solution is not JSON: {text[:80]!r}") from error
        try:
            scores.append(float(compare(_parse(_text(completion)), expected)))
        except (ValueError, RecursionError):
            scores.append(0.0)
    return scores


def _number(digits: str) -> float:
    """Parse a float, as an int if it is whole, so that 1.0 and 1 have the same JSON."""
    value = float(digits)
    return int(value) if value.is_integer() else value


def _parse(text: str) -> Any:
    """Parse JSON strictly: NaN, infinity and repeated keys are errors."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        value = dict(pairs)
        # Otherwise a completion could guess twice at a field and keep full marks.
        if len(value) < len(pairs):
            raise ValueError("a key is repeated")
        return value

    return json.loads(text, parse_float=_number, parse_constant=refuse, object_pairs_hook=distinct)


def _canonical(value: Any) -> str:
    """Return JSON with sorted keys. Values are compared as text, since in Python `True == 1`."""
    return json.dumps(value, sort_keys=True)


def _fields(value: Any, path: tuple[str, ...] = ()) -> Iterator[Field]:
    """Yield (path of keys, value as JSON) for each leaf."""
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _fields(inner, (*path, key))
    elif isinstance(value, list) and value:
        for inner in value:
            yield from _fields(inner, (*path, "[]"))
    else:
        yield path, _canonical(value)
