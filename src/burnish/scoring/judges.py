"""Ask a language model which of two completions is the better."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from burnish.data.records import Message, turn_text
from burnish.sampling.endpoint_client import ChatRequest, EndpointClient
from burnish.scoring.functions import Rollout
from burnish.scoring.responses import Response
from burnish.scoring.settings import Judge
from burnish.system.memo import Memo
from burnish.system.storage import digest

# Takes questions and how many times they have been asked before. Returns the replies, in order.
Ask = Callable[[list[str], int], Iterable[str]]
# Returns the first rollout's share of the win for each pair, or None where there is no verdict.
PairwiseJudge = Callable[[list[tuple[Rollout, Rollout]]], list[float | None]]

# Verdicts are cached by this text, so changing it has every pair judged again.
_QUESTION = """Compare two answers to the same conversation. {criteria} Neither their order nor their length matters.

<conversation>
{conversation}
</conversation>

<answer_a>
{a}
</answer_a>

<answer_b>
{b}
</answer_b>

End your reply with [[A]] if answer A is better, [[B]] if answer B is better, or [[C]] for a tie."""
_SHARE_OF_A = {"A": 1.0, "B": 0.0, "C": 0.5}


class CompletionPair(NamedTuple):
    """Two completions of one prompt: that of the model being measured (`ours`), and its rival's."""

    prompt: list[Message]
    ours: str
    theirs: str


def wins(duels: Sequence[CompletionPair], judge: Judge, ask: Ask, memo: Memo) -> list[float | None]:
    """Return our share of the win for each pair, or None if either of its verdicts is unreadable.

    Each pair is judged in both orders and averaged, since judges favour a position. Verdicts are cached in `memo`,
    and a question whose reply has none is asked again up to `judge.retries` times.
    """
    both_orders = [
        (_question(judge, pair.prompt, pair.ours, pair.theirs), _question(judge, pair.prompt, pair.theirs, pair.ours))
        for pair in duels
    ]
    ask_until_read(chain.from_iterable(both_orders), ask, read_verdict, judge.retries, memo)
    shares = []
    for ours_first, theirs_first in both_orders:
        our_share = memo.known.get(digest(ours_first))
        their_share = memo.known.get(digest(theirs_first))
        shares.append(None if our_share is None or their_share is None else (our_share + 1 - their_share) / 2)
    return shares


def ask_until_read(
    questions: Iterable[str], ask: Ask, read: Callable[[str], float | None], retries: int, memo: Memo
) -> None:
    """Put each question's verdict into `memo`, under the question's digest. `read` finds the verdict in a reply."""
    open_questions = list(dict.fromkeys(questions))
    for times_asked in range(retries + 1):
        open_questions = [question for question in open_questions if digest(question) not in memo.known]
        if not open_questions:
            break
        for question, reply in zip(open_questions, ask(open_questions, times_asked), strict=True):
            if (verdict := read(reply)) is not None:
                memo.add(digest(question), verdict)


def win_share(ours: float, theirs: float) -> float:
    """Return 1 if our score is the higher, 0.5 for a tie, and otherwise 0."""
    return 0.5 if ours == theirs else float(ours > theirs)


def read_verdict(reply: str) -> float | None:
    """Return completion A's share of the win: 1, 0, or 0.5 for a tie. None if the reply has no verdict.

    A reply that names several verdicts, as one that repeats the question does, has given none.
    """
    reply = Response.of_text(reply).reply
    letters = set(re.findall(r"\[\[([ABC])\]\]", reply) or re.findall(r"\A\W*([ABC])\W*\Z", reply))
    return _SHARE_OF_A[letters.pop()] if len(letters) == 1 else None


def _question(judge: Judge, prompt: list[Message], a: str, b: str) -> str:
    return _QUESTION.format(criteria=judge.criteria, conversation=transcript(prompt), a=a, b=b)


def transcript(prompt: list[Message]) -> str:
    """Return a conversation as a judge reads it."""
    return "\n".join(f"{turn['role']}: {turn_text(turn)}" for turn in prompt)


def ask_endpoint(client: EndpointClient, questions: list[str], times_asked: int) -> list[str]:
    """Put the questions to a judge behind an endpoint. One that it refuses gets an empty reply."""
    requests = [ChatRequest({"messages": [{"role": "user", "content": text}]}, (times_asked,)) for text in questions]
    return [reply.text for reply in client.ask(requests)]
