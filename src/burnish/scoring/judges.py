"""Which of two answers is the better, in the eyes of a language model."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import httpx

from burnish.data.records import Message, answer_text
from burnish.errors import BurnishError, SettingError
from burnish.scoring.functions import Rollout
from burnish.scoring.memo import Memo
from burnish.scoring.settings import Judge
from burnish.system.retries import with_retries
from burnish.system.storage import digest

# The replies to questions, in order. The number says how many times they have been asked before.
Ask = Callable[[list[str], int], Iterable[str]]
# For each pair, the first answer's share of the verdict. None if there is none.
PairwiseJudge = Callable[[list[tuple[Rollout, Rollout]]], list[float | None]]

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
_AT_ONCE, _SECONDS = 8, 300


class CompletionPair(NamedTuple):
    prompt: list[Message]
    ours: str
    theirs: str


def wins(duels: Sequence[CompletionPair], judge: Judge, ask: Ask, memo: Memo) -> list[float | None]:
    """Our share of each duel over both orders. One verdict alone would carry the judge's taste for a position."""
    orders = [
        (_question(judge, one, one.ours, one.theirs), _question(judge, one, one.theirs, one.ours)) for one in duels
    ]
    for rollout in range(judge.retries + 1):
        unanswered = list(dict.fromkeys(one for both in orders for one in both if digest(one) not in memo.known))
        for question, reply in zip(unanswered, ask(unanswered, rollout) if unanswered else (), strict=True):
            if (verdict := read_verdict(reply)) is not None:
                memo.add(digest(question), verdict)
    verdicts = ([memo.known.get(digest(one)) for one in both] for both in orders)
    return [None if first is None or second is None else (first + 1 - second) / 2 for first, second in verdicts]


def read_verdict(reply: str) -> float | None:
    """A reply that names several, as one that repeats the question does, has given none."""
    reply = reply.rpartition("</think>")[2]
    letters = set(re.findall(r"\[\[([ABC])\]\]", reply) or re.findall(r"\A\W*([ABC])\W*\Z", reply))
    return _SHARE_OF_A[letters.pop()] if len(letters) == 1 else None


def _question(judge: Judge, duel: CompletionPair, a: str, b: str) -> str:
    conversation = "\n".join(f"{turn['role']}: {answer_text(turn)}" for turn in duel.prompt)
    return _QUESTION.format(criteria=judge.criteria, conversation=conversation, a=a, b=b)


class Endpoint:
    """A server with OpenAI's chat API."""

    def __init__(self, judge: Judge, note: Callable[[str], None]) -> None:
        self.judge, self.note = judge, note
        if judge.key_variable and not os.environ.get(judge.key_variable):
            raise SettingError(("judge", "key_variable"), f"is {judge.key_variable}, which is not set.")
        self.headers = {"Authorization": f"Bearer {os.environ[judge.key_variable]}"} if judge.key_variable else {}

    def __call__(self, questions: list[str], _attempt: int) -> Iterable[str]:
        pool = ThreadPoolExecutor(_AT_ONCE)
        with httpx.Client(base_url=str(self.judge.endpoint), headers=self.headers, timeout=_SECONDS) as client:
            try:
                yield from pool.map(partial(self._patient_reply, client), questions)
            finally:
                pool.shutdown(wait=False, cancel_futures=True)

    def _patient_reply(self, client: httpx.Client, question: str) -> str:
        try:
            return with_retries(partial(self._reply, client, question), f"reach {self.judge.endpoint}", self.note)
        except httpx.HTTPStatusError as error:
            problem = f"answered {error.response.status_code}: {error.response.text[:300]}"
            raise SettingError(("judge", "endpoint"), problem) from error
        except SettingError:
            raise
        except BurnishError as error:
            failure = f"{error} The verdicts so far are kept."
        # Without its cause, or the whole stage would be tried as often again.
        raise BurnishError(failure)

    def _reply(self, client: httpx.Client, question: str) -> str:
        body = {"model": self.judge.name, "messages": [{"role": "user", "content": question}], **self.judge.args}
        response = client.post("chat/completions", json=body).raise_for_status()
        try:
            return response.json()["choices"][0]["message"]["content"] or ""
        except (ValueError, LookupError, TypeError) as error:
            problem = f"gave what is not a chat completion: {response.text[:200]!r}"
            raise SettingError(("judge", "endpoint"), problem) from error
