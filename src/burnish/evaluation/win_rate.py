"""Have a judge compare a model's completions with a rival's, for `win_rate`. Importing this imports torch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial

from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import SettingError
from burnish.evaluation.stages import ModelEvaluation
from burnish.kinds.context import Context
from burnish.kinds.endpoints import client_for
from burnish.kinds.generating import ScoringStage
from burnish.metrics.measurement import row_id
from burnish.models.loading import context_length, is_reward_model, load_config, load_encoder
from burnish.sampling.endpoint import Endpoint
from burnish.sampling.generation import Sampler, SampleRequest
from burnish.sampling.sampler import load_sampler
from burnish.scoring.completions import encode_prompts, text_prompts
from burnish.scoring.functions import Rollout
from burnish.scoring.judges import Ask, CompletionPair, PairwiseJudge, ask_endpoint, win_share, wins
from burnish.scoring.reward_model import ModelReward
from burnish.scoring.settings import SOLUTION, Judge
from burnish.system.memo import Memo
from burnish.system.storage import digest

# Opens a sampler, given a model's name, its encoder, and the most tokens in a question with its reply.
OpenSampler = Callable[[str, Encoder, int], AbstractContextManager[Sampler]]


def pairwise_results(stage: ModelEvaluation, context: Context, ours: Sequence[Rollout]) -> dict[int, float | None]:
    """Judge each completion that has a rival, and return the results by its index in `ours`.

    A win is 1, a tie 0.5, a loss 0 and an unreadable verdict None. Identical completions count as a tie, without
    calling the judge.
    """
    judge = stage.judge
    assert judge is not None
    rivals = _rivals(stage, judge, context, ours)
    rivals = {index: rival for index, rival in rivals.items() if not (rival.refusal or ours[index].refusal)}
    differing = [
        index for index, rival in rivals.items() if rival.response.reply.strip() != ours[index].response.reply.strip()
    ]
    pairs = [(ours[index], rivals[index]) for index in differing]
    shares = _pairwise_judge(stage, judge, context, partial(stage.sampler, context))(pairs) if pairs else []
    if shares and shares.count(None) == len(shares):
        raise SettingError(("judge",), f"gave no verdict that could be read, on {len(shares)} pairs of completions.")
    if None in shares:
        context.reporter.note(f"{shares.count(None)} of {len(rivals)} verdicts were unreadable, and are left out.")
    return dict.fromkeys(rivals, 0.5) | dict(zip(differing, shares, strict=True))


def _rivals(stage: ModelEvaluation, judge: Judge, context: Context, ours: Sequence[Rollout]) -> dict[int, Rollout]:
    """Return the completion with which each of our completions is compared, by index. Some may have none."""
    rivals = {}
    if judge.against == SOLUTION:
        for index, rollout in enumerate(ours):
            if rollout.row.get(SOLUTION) is not None:
                rivals[index] = Rollout(rollout.row, str(rollout.row[SOLUTION]), ())
        if not rivals:
            raise SettingError(("judge", "against"), f"is {SOLUTION}, and no row of {stage.data} has one.")
        return rivals

    name = stage.local_model if isinstance(judge.against, Endpoint) else judge.against
    source = context.model(name)
    encoder = load_encoder(source, context.chat_for(name))
    rows = (rollout.row for rollout in ours[:: stage.n])
    if isinstance(judge.against, Endpoint):
        prompts = text_prompts(rows)
    else:
        prompts = encode_prompts(rows, encoder, context_length(load_config(source)), context.reporter)
    by_row = defaultdict(list)
    for chunk in stage.answers(context, judge.against, encoder, prompts, stage.n):
        for rollout in chunk:
            by_row[row_id(rollout.row)].append(rollout)
    for index, rollout in enumerate(ours):
        if unused := by_row[row_id(rollout.row)]:
            rivals[index] = unused.pop(0)
    return rivals


def persistent_judge(stage: ScoringStage, judge: Judge, context: Context) -> PairwiseJudge:
    """Return a judge for a stage that calls it at every step. A local model stays loaded, in the built-in sampler."""

    @cache
    def loaded(model: str, encoder: Encoder) -> Sampler:
        shared_prefix = context.resources.shared_prefix
        return load_sampler(context.model(model), encoder, context.hardware(), shared_prefix, context.reporter)

    return _pairwise_judge(stage, judge, context, lambda model, encoder, _: nullcontext(loaded(model, encoder)))


def _pairwise_judge(stage: ScoringStage, judge: Judge, context: Context, open_sampler: OpenSampler) -> PairwiseJudge:
    """Return a function that compares pairs with a reward model, a local language model or an endpoint."""
    if judge.model and is_reward_model(load_config(context.model(judge.model))):
        return partial(_compare_by_reward, stage.reward_model(context, judge.model))
    if judge.model:
        judge_id = digest(context.content_id(judge.model), judge.generation.sampling())
    else:
        judge_id = digest(judge.endpoint, judge.name, judge.args)
    memo = Memo(context.cache / "verdicts" / f"{judge_id}.jsonl")
    ask = _ask_function(judge, context, open_sampler)

    def verdicts(pairs: Sequence[tuple[Rollout, Rollout]]) -> list[float | None]:
        texts = [
            CompletionPair(ours.row["prompt"], ours.response.reply, theirs.response.reply) for ours, theirs in pairs
        ]
        return wins(texts, judge, ask, memo)

    if judge.model:
        return lambda pairs: context.world.share(pairs, verdicts)
    # From one rank, so that the endpoint gets no more requests at once than the recipe allows.
    return lambda pairs: context.world.broadcast(partial(verdicts, pairs))


def _compare_by_reward(model: ModelReward, pairs: list[tuple[Rollout, Rollout]]) -> list[float | None]:
    scores = model([side for pair in pairs for side in pair], {})
    paired = zip(scores[::2], scores[1::2], strict=True)
    return [None if ours is None or theirs is None else win_share(ours, theirs) for ours, theirs in paired]


def _ask_function(judge: Judge, context: Context, open_sampler: OpenSampler) -> Ask:
    """Return a function that puts questions to the judge. One that is too long for it gets an empty reply."""
    if judge.model is None:
        return partial(ask_endpoint, client_for(context, judge.as_endpoint()))
    model = judge.model
    source = context.model(model)
    # The recipe's system prompt is for the model under test, so the judge keeps its own chat format.
    encoder = load_encoder(source, ChatFormat())
    limit = context_length(load_config(source))

    def ask(questions: list[str], earlier_tries: int) -> list[str]:
        prompts = {}
        for question in questions:
            token_ids = encoder.prompt({"prompt": [{"role": "user", "content": question}]})
            if limit is None or len(token_ids) < limit:
                prompts[question] = token_ids
        requests = [
            SampleRequest(token_ids, (context.seed, earlier_tries, int(digest(question)[:15], 16)))
            for question, token_ids in prompts.items()
        ]
        # A greedy judge would repeat its unreadable reply, so a retry samples at temperature 1.
        temperature = judge.generation.temperature or min(earlier_tries, 1)
        generation = judge.generation.model_copy(update={"temperature": temperature})
        longest = max(map(len, prompts.values()), default=0) + generation.max_new_tokens
        with open_sampler(model, encoder, longest) as sampler:
            replies = dict(zip(prompts, map(encoder.answer, sampler(requests, generation)), strict=True))
        return [replies.get(question, "") for question in questions]

    return ask
