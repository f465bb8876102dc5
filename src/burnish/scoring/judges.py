"""Ask a language model which of two completions is the better."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import NamedTuple

import httpx

from burnish.data.records import Message, turn_text
from burnish.errors import BurnishError, SettingError
from burnish.scoring.functions import Rollout
from burnish.scoring.memo import Memo
from burnish.scoring.responses import Response
from burnish.scoring.settings import Judge
from burnish.system.retries import with_retries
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
_CONCURRENT_REQUESTS = 8
_TIMEOUT_SECONDS = 300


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
    questions = list(dict.fromkeys(chain.from_iterable(both_orders)))
    for times_asked in range(judge.retries + 1):
        questions = [question for question in questions if digest(question) not in memo.known]
        if not questions:
            break
        for question, reply in zip(questions, ask(questions, times_asked), strict=True):
            if (verdict := read_verdict(reply)) is not None:
                memo.add(digest(question), verdict)

    shares = []
    for ours_first, theirs_first in both_orders:
        our_share = memo.known.get(digest(ours_first))
        their_share = memo.known.get(digest(theirs_first))
        shares.append(None if our_share is None or their_share is None else (our_share + 1 - their_share) / 2)
    return shares


def read_verdict(reply: str) -> float | None:
    """Return completion A's share of the win: 1, 0, or 0.5 for a tie. None if the reply has no verdict.

    A reply that names several verdicts, as one that repeats the question does, has given none.
    """
    reply = Response.of_text(reply).reply
    letters = set(re.findall(r"\[\[([ABC])\]\]", reply) or re.findall(r"\A\W*([ABC])\W*\Z", reply))
    return _SHARE_OF_A[letters.pop()] if len(letters) == 1 else None


def _question(judge: Judge, prompt: list[Message], a: str, b: str) -> str:
    conversation = "\n".join(f"{turn['role']}: {turn_text(turn)}" for turn in prompt)
    return _QUESTION.format(criteria=judge.criteria, conversation=conversation, a=a, b=b)


class Endpoint:
    """A judge behind a server with OpenAI's chat API. It is an `Ask` function."""

    def __init__(self, judge: Judge, note: Callable[[str], None]) -> None:
        self.judge = judge
        self.note = note
        if judge.key_variable and not os.environ.get(judge.key_variable):
            raise SettingError(("judge", "key_variable"), f"is {judge.key_variable}, which is not set.")
        self.headers = {"Authorization": f"Bearer {os.environ[judge.key_variable]}"} if judge.key_variable else {}

    def __call__(self, questions: list[str], _times_asked: int) -> Iterable[str]:
        """Yield the replies in order, with several requests under way at once."""
        pool = ThreadPoolExecutor(_CONCURRENT_REQUESTS)
        with httpx.Client(base_url=str(self.judge.endpoint), headers=self.headers, timeout=_TIMEOUT_SECONDS) as client:
            try:
                yield from pool.map(partial(self._reply_with_retries, client), questions)
            finally:
                # After an error or a stop, send no more requests and do not wait for those under way.
                pool.shutdown(wait=False, cancel_futures=True)

    def _reply_with_retries(self, client: httpx.Client, question: str) -> str:
        try:
            return with_retries(partial(self._reply, client, question), f"reach {self.judge.endpoint}", self.note)
        except httpx.HTTPStatusError as error:
            problem = f"answered {error.response.status_code}: {error.response.text[:300]}"
            raise SettingError(("judge", "endpoint"), problem) from error
        except SettingError:
            raise
        except BurnishError as error:
            failure = f"{error} The verdicts so far are kept."
        # Raised outside `except`, so that it has no network error as its cause. That would retry the whole stage.
        raise BurnishError(failure)

    def _reply(self, client: httpx.Client, question: str) -> str:
        body = {"model": self.judge.name, "messages": [{"role": "user", "content": question}], **self.judge.args}
        response = client.post("chat/completions", json=body).raise_for_status()
        try:
            return response.json()["choices"][0]["message"]["content"] or ""
        except (ValueError, LookupError, TypeError) as error:
            problem = f"sent a reply that is not a chat completion: {response.text[:200]!r}"
            raise SettingError(("judge", "endpoint"), problem) from error
