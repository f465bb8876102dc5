"""The built-in rewards. They have TRL's signature, as a user's own do."""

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
    """1 if the answer is the solution, apart from space at either end."""
    return [
        float(_text(answer) == _solution_text(wanted)) for answer, wanted in zip(completions, solution, strict=True)
    ]


def normalised_match(completions: list[CompletionMessages], solution: list[Any], **_: Any) -> list[float]:
    """1 if the answer is the solution, apart from case, spacing, punctuation and English articles."""
    pairs = zip(completions, solution, strict=True)
    return [float(_bare_words(_text(answer)) == _bare_words(_solution_text(wanted))) for answer, wanted in pairs]


def regex(completions: list[CompletionMessages], *, pattern: str, **_: Any) -> list[float]:
    """1 if the pattern is found in the answer."""
    compiled = re.compile(pattern)
    return [float(bool(compiled.search(_text(answer)))) for answer in completions]


def json_valid(completions: list[CompletionMessages], **_: Any) -> list[float]:
    """1 if the answer is JSON alone."""
    return _compare_json(completions, [{}] * len(completions), lambda *_: 1)


def json_schema(completions: list[CompletionMessages], *, schema: Any, **_: Any) -> list[float]:
    """1 if the answer is JSON alone and meets the schema, which may be given as a file."""
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    schema = json.loads(Path(schema).read_bytes()) if isinstance(schema, str) else schema
    draft = validators.validator_for(schema, Draft202012Validator)
    try:
        draft.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"this is not a JSON Schema: {error.message}") from error
    # With an empty registry, a `$ref` to an address is an error and not a download.
    validator = draft(schema, registry=Registry())
    return _compare_json(completions, [{}] * len(completions), lambda ours, _: validator.is_valid(ours))


def json_match(completions: list[CompletionMessages], solution: list[Any], **_: Any) -> list[float]:
    """1 if the answer is JSON alone and equals the solution, in any order of keys."""
    return _compare_json(completions, solution, lambda ours, wanted: _canonical(ours) == _canonical(wanted))


def json_fields(completions: list[CompletionMessages], solution: list[Any], **_: Any) -> list[float]:
    """F1 over fields. A field is a path of keys with its value, and each item of a list counts as one."""

    def f1(ours: Any, wanted: Any) -> float:
        given, expected = Counter(_fields(ours)), Counter(_fields(wanted))
        return 2 * (given & expected).total() / (given.total() + expected.total())

    return _compare_json(completions, solution, f1)


def tool_call_match(
    completions: list[CompletionMessages], solution: list[Any], solution_calls: list[Any] | None = None, **_: Any
) -> list[float]:
    """1 if the answer makes the solution's tool calls and no others, in any order."""

    def calls(text: str) -> list[str]:
        return sorted(_canonical(json.loads(json.dumps(call), parse_float=_number)) for call in calls_in(text))

    rows = zip(completions, solution, solution_calls or [None] * len(solution), strict=True)
    return [float(calls(_text(answer)) == calls(_solution_text(made or wanted))) for answer, wanted, made in rows]


def math_match(completions: list[CompletionMessages], solution: list[Any], **_: Any) -> list[float]:
    """1 if the final results are equal. Either side may mark its own as `#### n` or `\\boxed{n}`."""
    pairs = zip(completions, solution, strict=True)
    return [float(same_result(_text(answer), _solution_text(wanted))) for answer, wanted in pairs]


def think_format(completions: list[CompletionMessages], **_: Any) -> list[float]:
    """1 if the answer opens with one `<think>` block."""
    from trl.rewards import think_format_reward

    return think_format_reward(completions)


def length_penalty(
    completion_ids: list[list[int]], *, max_tokens: int, ramp: int | None = None, **_: Any
) -> list[float]:
    """DAPO's soft penalty: 0, then falling to -1 over the last `ramp` tokens (a fifth) up to `max_tokens`."""
    from trl.rewards import get_soft_overlong_punishment

    if not 0 <= (ramp := max_tokens // 5 if ramp is None else ramp) <= max_tokens:
        raise ValueError("`ramp` must lie between 0 and `max_tokens`")
    return get_soft_overlong_punishment(max_tokens, ramp)(completion_ids)


_ALL: tuple[Callable[..., list[float]], ...] = (
    *(exact_match, normalised_match, regex, json_valid, json_schema, json_match, json_fields),
    *(tool_call_match, math_match, think_format, length_penalty),
)
BUILTINS = {reward.__name__: reward for reward in _ALL}


def _text(completion: CompletionMessages) -> str:
    return completion[-1]["content"].strip()


def _bare_words(text: str) -> list[str]:
    """Signs and points inside numbers stay. So does a lone "A", which is a choice and not an article."""
    pieces = re.split(r"((?<!\w)-(?=\d)|\.(?=\d))", normalise(text))
    pieces[::2] = ["".join(one for one in piece if unicodedata.category(one)[0] != "P") for piece in pieces[::2]]
    words = "".join(pieces).split()
    return [word for word in words if word not in ("a", "an", "the")] or words or [text]


def _solution_text(solution: Any) -> str:
    if solution is None:
        raise ValueError("the row has no `solution`")
    return solution.strip() if isinstance(solution, str) else json.dumps(solution, ensure_ascii=False)


def _compare_json(
    completions: list[CompletionMessages], solutions: list[Any], compare: Callable[[Any, Any], float]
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


def _number(digits: str) -> float:
    return int(value) if (value := float(digits)).is_integer() else value


def _parse(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # Otherwise an answer could guess twice at a field and keep full marks.
        if len(value := dict(pairs)) < len(pairs):
            raise ValueError("a key is repeated")
        return value

    return json.loads(text, parse_float=_number, parse_constant=refuse, object_pairs_hook=distinct)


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
