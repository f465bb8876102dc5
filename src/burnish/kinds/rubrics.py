"""Give a rubric its judge, and measure how well it agrees with labelled rows. Importing this imports torch."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import islice

from burnish.data.records import Record, Shape, extra_columns, prompt_key, shape_of, turn_text
from burnish.data.store import read_split, shapes_in
from burnish.data.tokenization.chat import ChatFormat
from burnish.errors import UserError
from burnish.kinds.context import Context
from burnish.kinds.endpoints import client_for
from burnish.metrics.measurement import MetricSummary, Series
from burnish.metrics.tables import with_interval
from burnish.models.loading import context_length, load_config, load_encoder
from burnish.sampling.choices import answer_ids
from burnish.sampling.generation import Completion, Generation, Sampler, SampleRequest
from burnish.sampling.sampler import load_sampler
from burnish.scoring.functions import Rollout
from burnish.scoring.judges import ask_endpoint, ask_until_read, win_share
from burnish.scoring.rubric import NO, YES, Grade, RubricReward, read_yes
from burnish.scoring.scorer import RewardFunction
from burnish.scoring.settings import Judge, Reward
from burnish.system.memo import Memo
from burnish.system.storage import digest


def load_rubric(context: Context, reward: Reward) -> RubricReward:
    """Return the reward with its judge. A local judge is loaded when a verdict is first missing from the cache."""
    judge = reward.judge
    assert judge is not None
    return RubricReward(reward, _by_model(context, judge.model) if judge.model else _by_endpoint(context, judge))


def _by_endpoint(context: Context, judge: Judge) -> Grade:
    ask = partial(ask_endpoint, client_for(context, judge.as_endpoint()))
    memo = Memo(context.cache / "verdicts" / f"{digest(judge.endpoint, judge.name, judge.args)}.jsonl")

    def grade(questions: list[str]) -> list[float | None]:
        ask_until_read(questions, ask, read_yes, judge.retries, memo)
        return [memo.known.get(digest(question)) for question in questions]

    return grade


def _by_model(context: Context, model: str) -> Grade:
    """A local judge generates nothing. Its verdict is the probability that it gives Yes, against No."""
    source = context.model(model)
    # The recipe's system prompt is for the model under test, so the judge keeps its own chat format.
    encoder = load_encoder(source, ChatFormat())
    limit = context_length(load_config(source)) or float("inf")
    room = limit - max(len(answer_ids(encoder, word)) for word in (YES, NO))
    judge_id = digest(context.content_id(model), YES, context.resources.chosen_precision())
    memo = Memo(context.cache / "verdicts" / f"{judge_id}.jsonl")

    @cache
    def sampler() -> Sampler:
        return load_sampler(source, encoder, context.hardware(), context.resources.shared_prefix, context.reporter)

    def grade(questions: list[str]) -> list[float | None]:
        missing = [question for question in dict.fromkeys(questions) if digest(question) not in memo.known]
        prompts = {digest(text): encoder.prompt({"prompt": [{"role": "user", "content": text}]}) for text in missing}
        keys = [key for key, token_ids in prompts.items() if len(token_ids) <= room]

        def finished(index: int, completion: list[int]) -> None:
            memo.add(keys[index], (Completion.of(completion).probabilities or {})[YES])

        if keys:
            sampler()([SampleRequest(prompts[key], (0,)) for key in keys], Generation(choices=[YES, NO]), finished)
        return [memo.known.get(digest(question)) for question in questions]

    return grade


def measure_agreement(context: Context, reward: Reward, rubric: RewardFunction, data: str) -> MetricSummary | None:
    """Return the share of labelled rows on which the rubric agrees with the label, or None if there are no such rows.

    It agrees with a pair if the chosen side scores higher, and with an unpaired label if the score is on that label's
    side of one half. A tie counts half.
    """
    name = reward.labelled or data
    rows = list(islice(_labelled_rows(context, name), reward.labelled_limit))
    if not rows:
        return None
    sides = [("chosen", "rejected") if shape_of(row) is Shape.pair else ("completion",) for row in rows]
    rollouts = [
        Rollout({"prompt": row["prompt"], **extra_columns(row)}, turn_text(row[side][-1]), ())
        for row, names in zip(rows, sides, strict=True)
        for side in names
    ]
    scores = iter(context.world.broadcast(partial(rubric, rollouts, {})))
    series = Series()
    for row, names in zip(rows, sides, strict=True):
        first = next(scores)
        second = next(scores) if len(names) == 2 else 0.5
        if first is not None and second is not None:
            share = win_share(first, second)
            series.add("", prompt_key(row), share if len(names) == 2 or row["label"] else 1 - share)
    if not series.values:
        raise UserError(
            f"The judge of {reward.metric} gave no verdict that could be read, on {len(rows)} rows of {name}."
        )
    summary = series.summary()
    context.reporter.note(
        f"The judge of {reward.metric} agrees with {with_interval(summary)} of {summary['n']} labelled rows of {name}. "
        "Guessing gives 0.5."
    )
    return summary


def _labelled_rows(context: Context, name: str) -> Iterator[Record]:
    """Yield a dataset's pairs and unpaired labels, the held-out ones first."""
    labelled = {Shape.pair, Shape.unpaired}
    for split in ("test", "validation", "train"):
        if shapes_in(context.path(name), split) & labelled:
            yield from (row for row in read_split(context.path(name), split) if shape_of(row) in labelled)
