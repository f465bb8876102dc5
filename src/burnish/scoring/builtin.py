"""The built-in rewards. They have TRL's signature for reward functions, as a user's own do.

They grade a completion's reply, which is what is left without its reasoning.
"""

import json
import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from burnish.data.records import normalise
from burnish.scoring.maths import same_result
from burnish.scoring.responses import Response

CompletionMessages = list[dict[str, Any]]
Field = tuple[tuple[str, ...], str]
Parsed = list[Response] | None

_NAMES_REASONING_TAG = re.compile(r"think(?:ing)?\\?[>\]]|<\\?\|?channel", re.IGNORECASE)


def exact_match(
    completions: list[CompletionMessages], solution: list[Any], parsed_completions: Parsed = None, **_: Any
) -> list[float]:
    """Score 1 if the reply equals the solution, apart from space at either end."""
    return _compare(_responses(completions, parsed_completions), solution, operator.eq)


def normalised_match(
    completions: list[CompletionMessages], solution: list[Any], parsed_completions: Parsed = None, **_: Any
) -> list[float]:
    """Score 1 if the reply equals the solution, apart from case, spacing, punctuation and English articles."""
    responses = _responses(completions, parsed_completions)
    return _compare(responses, solution, lambda text, expected: _bare_words(text) == _bare_words(expected))


def regex(
    completions: list[CompletionMessages], *, pattern: str, parsed_completions: Parsed = None, **_: Any
) -> list[float]:
    """Score 1 if the pattern is found anywhere in the reply. One that names a reasoning tag sees the reasoning too."""
    compiled = re.compile(pattern)
    if _NAMES_REASONING_TAG.search(pattern):
        return [float(bool(compiled.search(completion[-1]["content"].strip()))) for completion in completions]
    responses = _responses(completions, parsed_completions)
    return _compare(responses, [""] * len(responses), lambda text, _: bool(compiled.search(text)))


def json_valid(completions: list[CompletionMessages], parsed_completions: Parsed = None, **_: Any) -> list[float]:
    """Score 1 if the reply is only JSON."""
    return _compare_json(_responses(completions, parsed_completions), [{}] * len(completions), lambda *_: 1)


def json_schema(
    completions: list[CompletionMessages], *, schema: Any, parsed_completions: Parsed = None, **_: Any
) -> list[float]:
    """Score 1 if the reply is only JSON and meets the schema, which may be given as a file's path."""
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
    responses = _responses(completions, parsed_completions)
    return _compare_json(responses, [{}] * len(responses), lambda parsed, _: validator.is_valid(parsed))


def json_match(
    completions: list[CompletionMessages], solution: list[Any], parsed_completions: Parsed = None, **_: Any
) -> list[float]:
    """Score 1 if the reply is only JSON and equals the solution, in any order of keys."""
    responses = _responses(completions, parsed_completions)
    return _compare_json(responses, solution, lambda parsed, expected: _canonical(parsed) == _canonical(expected))


def json_fields(
    completions: list[CompletionMessages], solution: list[Any], parsed_completions: Parsed = None, **_: Any
) -> list[float]:
    """Score the F1 over the fields of the reply's and the solution's JSON.

    A field is a path of keys with its value. Each item of a list counts as one.
    """

    def f1(parsed: Any, expected: Any) -> float:
        fields = Counter(_fields(parsed))
        expected_fields = Counter(_fields(expected))
        return 2 * (fields & expected_fields).total() / (fields.total() + expected_fields.total())

    return _compare_json(_responses(completions, parsed_completions), solution, f1)


def tool_call_match(
    completions: list[CompletionMessages],
    solution: list[Any],
    solution_calls: list[Any] | None = None,
    parsed_completions: Parsed = None,
    **_: Any,
) -> list[float]:
    """Score 1 if the completion makes the solution's tool calls and no others, in any order."""

    def calls(response: Response) -> list[str]:
        # The round trip through JSON makes 1.0 equal to 1.
        return sorted(_canonical(json.loads(json.dumps(call), parse_float=_number)) for call in response.calls)

    scores = []
    # A turn with both text and calls has its calls in `solution_calls`.
    rows = zip(solution_calls or [None] * len(solution), solution, strict=True)
    for response, (row_calls, row_solution) in zip(_responses(completions, parsed_completions), rows, strict=True):
        expected = Response(solution_text(row_calls or row_solution), tools=response.tools)
        scores.append(
            float(response.is_finished and not response.has_malformed_call and calls(response) == calls(expected))
        )
    return scores


def math_match(
    completions: list[CompletionMessages], solution: list[Any], parsed_completions: Parsed = None, **_: Any
) -> list[float]:
    """Score 1 if the final results are equal. Either side may mark its result as `#### n` or `\\boxed{n}`."""
    return _compare(_responses(completions, parsed_completions), solution, same_result)


def token_f1(
    completions: list[CompletionMessages], solution: list[Any], parsed_completions: Parsed = None, **_: Any
) -> list[float]:
    """Score SQuAD's F1, which is ROUGE-1 over words without case, punctuation and English articles."""
    return _rouge(_responses(completions, parsed_completions), solution, "rouge1", _bare_words)


def rouge(
    completions: list[CompletionMessages],
    solution: list[Any],
    parsed_completions: Parsed = None,
    *,
    variant: str = "rougeL",
    **_: Any,
) -> list[float]:
    """Score the F-measure of ROUGE between the reply and the solution, without stemming."""
    if not re.fullmatch(r"rouge([1-9]|L|Lsum)", variant):
        raise ValueError("`variant` must be rouge1, rouge2, rougeL or rougeLsum")
    # The library's own tokenizer gives the same words for English, and drops every letter outside a to z.
    responses = _responses(completions, parsed_completions)
    return _rouge(responses, solution, variant, lambda text: re.findall(r"[^\W_]+", text.lower()))


def chrf(
    completions: list[CompletionMessages], solution: list[Any], parsed_completions: Parsed = None, **_: Any
) -> list[float]:
    """Score sacreBLEU's chrF between the reply and the solution, on a scale from 0 to 1."""
    from sacrebleu import CHRF

    metric = CHRF()
    responses = _responses(completions, parsed_completions)
    return _compare(responses, solution, lambda text, expected: metric.sentence_score(text, [expected]).score / 100)


def think_format(completions: list[CompletionMessages], parsed_completions: Parsed = None, **_: Any) -> list[float]:
    """Score 1 if the completion opens with one reasoning block, and closes it. The prompt may have opened it."""
    return [float(response.has_one_first_block) for response in _responses(completions, parsed_completions)]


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


def environment(environment_rewards: list[float | None], **_: Any) -> list[float | None]:
    """What the environment's own `get_reward` returned at the episode's end."""
    return environment_rewards


_ALL: tuple[Callable[..., Any], ...] = (
    exact_match,
    normalised_match,
    regex,
    json_valid,
    json_schema,
    json_match,
    json_fields,
    tool_call_match,
    math_match,
    token_f1,
    rouge,
    chrf,
    think_format,
    length_penalty,
    environment,
)
BUILTINS: dict[str, Callable[..., Any]] = {reward.__name__: reward for reward in _ALL}


def _responses(completions: list[CompletionMessages], parsed: Parsed) -> list[Response]:
    """Return the parsed completions. A caller other than burnish passes only their text."""
    return parsed or [Response.of_text(completion[-1]["content"]) for completion in completions]


def _compare(responses: list[Response], solutions: list[Any], score: Callable[[str, str], float]) -> list[float]:
    """Score each reply against its solution. Unfinished reasoning has no answer."""
    return [
        float(score(response.reply.strip(), solution_text(solution)) * response.is_finished)
        for response, solution in zip(responses, solutions, strict=True)
    ]


def _rouge(
    responses: list[Response], solutions: list[Any], variant: str, words: Callable[[str], list[str]]
) -> list[float]:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer([variant], tokenizer=SimpleNamespace(tokenize=words))
    return _compare(responses, solutions, lambda text, expected: scorer.score(expected, text)[variant].fmeasure)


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


def solution_text(solution: Any) -> str:
    """Return a row's solution as the text with which a reply is compared."""
    if solution is None:
        raise ValueError("the row has no `solution`")
    if not isinstance(solution, str):
        return json.dumps(solution, ensure_ascii=False)
    return Response.of_text(solution).reply.strip() or solution.strip()


def _compare_json(responses: list[Response], solutions: list[Any], compare: Callable[[Any, Any], float]) -> list[float]:
    """Return `compare(completion, solution)` for each pair, both parsed as JSON.

    A completion that is not JSON scores 0. A solution that is not JSON is an error.
    """
    scores = []
    for response, solution in zip(responses, solutions, strict=True):
        text = solution_text(solution)
        try:
            expected = _parse(text)
        except ValueError as error:
            raise ValueError(f"the row's solution is not JSON: {text[:80]!r}") from error
        try:
            scores.append(float(compare(_parse(response.reply.strip()), expected)))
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
