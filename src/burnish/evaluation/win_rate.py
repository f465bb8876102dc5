"""Set a model's answers against others, before a judge. Importing this imports torch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial

from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import SettingError
from burnish.evaluation.stages import ModelEvaluation
from burnish.kinds.context import Context
from burnish.kinds.generating import ScoringStage
from burnish.metrics.measurement import row_id
from burnish.models.loading import context_length, is_reward_model, load_config, load_encoder
from burnish.sampling.generation import Sampler, SampleRequest
from burnish.sampling.sampler import load_sampler
from burnish.scoring.completions import encode_prompts
from burnish.scoring.functions import Rollout
from burnish.scoring.judges import Ask, CompletionPair, Endpoint, PairwiseJudge, wins
from burnish.scoring.memo import Memo
from burnish.scoring.reward_model import ModelReward
from burnish.scoring.settings import SOLUTION, Judge
from burnish.system.storage import digest

# Takes a model, its encoder and the most tokens of a question with its reply.
OpenSampler = Callable[[str, Encoder, int], AbstractContextManager[Sampler]]


def pairwise_results(stage: ModelEvaluation, context: Context, ours: Sequence[Rollout]) -> dict[int, float | None]:
    """By index, for each answer that has a rival: 1 for a win, 0.5 for a tie, None for an unreadable verdict."""
    judge = stage.judge
    assert judge is not None
    rivals = _rivals(stage, judge, context, ours)
    differing = [index for index, text in rivals.items() if text.strip() != ours[index].text.strip()]
    pairs = [(ours[index], Rollout(ours[index].row, rivals[index], ())) for index in differing]
    shares = _referee(stage, judge, context, partial(stage.sampler, context))(pairs) if pairs else []
    if shares and shares.count(None) == len(shares):
        raise SettingError(("judge",), f"gave no verdict that could be read, on {len(shares)} pairs of answers.")
    if None in shares:
        context.reporter.note(f"{shares.count(None)} of {len(rivals)} verdicts were unreadable, and are left out.")
    return dict.fromkeys(rivals, 0.5) | dict(zip(differing, shares, strict=True))


def _rivals(stage: ModelEvaluation, judge: Judge, context: Context, ours: Sequence[Rollout]) -> dict[int, str]:
    if judge.against == SOLUTION:
        found = {index: str(one.row[SOLUTION]) for index, one in enumerate(ours) if one.row.get(SOLUTION) is not None}
        if not found:
            raise SettingError(("judge", "against"), f"is {SOLUTION}, and no row of {stage.data} has one.")
        return found
    source = context.model(judge.against)
    encoder = load_encoder(source, context.chat_for(judge.against))
    rows = (one.row for one in ours[:: stage.n])
    prompts = encode_prompts(rows, encoder, context_length(load_config(source)), context.reporter)
    texts = defaultdict(list)
    for chunk in stage.answers(context, judge.against, encoder, prompts, stage.n):
        for rollout in chunk:
            texts[row_id(rollout.row)].append(rollout.text)
    return {index: left.pop(0) for index, one in enumerate(ours) if (left := texts[row_id(one.row)])}


def persistent_judge(stage: ScoringStage, judge: Judge, context: Context) -> PairwiseJudge:
    """For a stage that asks at every step. A local judge stays loaded, in the built-in sampler."""

    @cache
    def loaded(model: str, encoder: Encoder) -> Sampler:
        hardware, shared = context.hardware(), context.resources.shared_prefix
        return load_sampler(context.model(model), encoder, hardware, shared, context.reporter)

    return _referee(stage, judge, context, lambda model, encoder, _: nullcontext(loaded(model, encoder)))


def _referee(stage: ScoringStage, judge: Judge, context: Context, opened: OpenSampler) -> PairwiseJudge:
    if judge.model and is_reward_model(load_config(context.model(judge.model))):
        return partial(_by_scores, stage.reward_model(context, judge.model))
    who = [judge.endpoint, judge.name, judge.args]
    if judge.model:
        who = [context.content_id(judge.model), judge.generation.model_dump()]
    memo = Memo(context.cache / "verdicts" / f"{digest(*who)}.jsonl")
    ask = _asking(judge, context, opened)

    def verdicts(pairs: Sequence[tuple[Rollout, Rollout]]) -> list[float | None]:
        return wins([CompletionPair(a.row["prompt"], a.text, b.text) for a, b in pairs], judge, ask, memo)

    if judge.model:
        return lambda pairs: context.world.share(pairs, verdicts)
    # From one rank, so that the endpoint gets no more requests at once than the recipe allows.
    return lambda pairs: context.world.broadcast(partial(verdicts, pairs))


def win_share(ours: float, theirs: float) -> float:
    return 0.5 if ours == theirs else float(ours > theirs)


def _by_scores(model: ModelReward, pairs: list[tuple[Rollout, Rollout]]) -> list[float | None]:
    scores = model([side for pair in pairs for side in pair], {})
    both = zip(scores[::2], scores[1::2], strict=True)
    return [None if a is None or b is None else win_share(a, b) for a, b in both]


def _asking(judge: Judge, context: Context, opened: OpenSampler) -> Ask:
    if judge.model is None:
        return Endpoint(judge, context.reporter.note)
    model, source = judge.model, context.model(judge.model)
    # The recipe's system prompt is for the model under test.
    encoder, limit = load_encoder(source, ChatFormat()), context_length(load_config(source))

    def ask(questions: list[str], rollout: int) -> list[str]:
        prompts = {one: encoder.prompt({"prompt": [{"role": "user", "content": one}]}) for one in questions}
        prompts = {one: ids for one, ids in prompts.items() if limit is None or len(ids) < limit}
        requests = [
            SampleRequest(ids, (context.seed, rollout, int(digest(one)[:15], 16))) for one, ids in prompts.items()
        ]
        # Asked again, a greedy judge would say the same.
        generation = judge.generation.model_copy(
            update={"temperature": judge.generation.temperature or min(rollout, 1)}
        )
        longest = max(map(len, prompts.values()), default=0) + generation.max_new_tokens
        with opened(model, encoder, longest) as sampler:
            replies = dict(zip(prompts, map(encoder.answer, sampler(requests, generation)), strict=True))
        return [replies.get(one, "") for one in questions]

    return ask
